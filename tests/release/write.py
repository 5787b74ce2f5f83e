"""Wrote tests/samples/release-0.1.0, with the code of that release. Those samples never change.

To pin a later release, run `python -m tests.release.write NEW_FOLDER` with its code.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import checkpoints, datasets, golden, interface, rollouts


def write(folder, scratch):
    datasets.write(folder)
    golden.store(folder, "datasets", {name: datasets.held(name) for name in datasets.NAMES})
    golden.store(folder, "rollouts", {name: rollouts.gathered(name) for name in rollouts.NAMES})
    for name in checkpoints.RUNS:
        checkpoints.write(name)
    for path in folder.glob("bc/*.json"):  # a run names its dataset by an absolute path
        path.write_text(path.read_text().replace(f"{folder}{os.sep}", ""))
    runs = {
        name: {
            "answers": checkpoints.answers(name),
            "resumed": checkpoints.resumed(name, scratch / name.replace("/", "-")),
        }
        for name in checkpoints.FOLDERS
    }
    for name in checkpoints.BUFFERED:  # what two seeds share was stored, and not newly played
        one, other = (checkpoints.replayed(name, seed) for seed in (1, 2))
        runs[name]["buffer"] = {step: weight for step, weight in one.items() if step in other}
    golden.store(folder, "checkpoints", runs)
    (folder / "interface.txt").write_text("".join(f"{each}\n" for each in interface.lines(scratch)))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    shutil.copy(golden.SAMPLES / "config.toml", target)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(target):
        write(target, Path(temporary))
