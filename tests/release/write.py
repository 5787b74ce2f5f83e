"""Wrote the samples of the latest release, with the code of that release. They never change.

To pin the next one, name it in `golden.RELEASES`, give it runs in `checkpoints.py`, put a config
written by hand in its folder, and run `python -m tests.release.write` with its code.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import everyturn as et
from tests.release import checkpoints, datasets, golden, interface


def write(folder, scratch):
    datasets.write(folder)
    golden.store(folder, "datasets", {name: datasets.held(name) for name in datasets.NAMES})
    shutil.copytree(Path(et.__file__).with_name("parts") / "cli" / "configs", folder / "configs")
    for name in checkpoints.NAMES[folder.name]:
        checkpoints.write(name)
    for path in folder.glob("bc*/*.json"):  # a run names its dataset by an absolute path
        path.write_text(path.read_text().replace(f"{folder}{os.sep}", ""))
    for path in folder.glob("bc*/.everyturn"):  # its record of those files no longer fits them
        shutil.rmtree(path)
    runs = {
        name: {
            "answers": checkpoints.answers(name),
            "resumed": checkpoints.resumed(name, scratch / name.replace("/", "-")),
        }
        for name in checkpoints.FOLDERS[folder.name]
    }
    for name in sorted(runs.keys() & checkpoints.BUFFERED):
        # What two seeds share was stored, and not newly played.
        one, other = (checkpoints.replayed(name, seed) for seed in (1, 2))
        runs[name]["buffer"] = {step: weight for step, weight in one.items() if step in other}
    golden.store(folder, "checkpoints", runs)
    (folder / "interface.txt").write_text("".join(f"{each}\n" for each in interface.lines(scratch)))


if __name__ == "__main__":
    target = golden.SAMPLES / golden.RELEASES[-1]
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(target):
        write(target, Path(temporary))
