import functools
import gc
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from benchmarks.ray_guard import guard_ray

HOME = guard_ray()
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit it, and so compile each thing once
    os.environ["EVERYTURN_CACHE"] = str(HOME / "compiled")
os.environ["MINARI_DATASETS_PATH"] = str(HOME / "minari")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"

ROOT = os.path.dirname(os.path.dirname(__file__))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))

SCORED = Path(ROOT, "tests", "scored.txt").read_text().split()  # the tests that train to a score


def pytest_addoption(parser):
    parser.addoption(
        "--seeds", help="Run only the tests of tests/scored.txt, with these seeds, such as 0,1,2."
    )


def pytest_generate_tests(metafunc):
    if seeds := metafunc.config.getoption("seeds"):
        metafunc.parametrize("other_seed", seeds.split(","), indirect=True, ids="seed{}".format)


def pytest_collection_modifyitems(config, items):
    if config.getoption("seeds"):
        items[:] = [each for each in items if f"{each.path.name}::{each.originalname}" in SCORED]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests import, which takes a second


@pytest.fixture(autouse=True)
def other_seed(request, monkeypatch):
    """Moves the seed of every new trainer, and that of torch. Seed 0 is the test's own."""
    if not hasattr(request, "param"):
        return
    import torch

    from everyturn import Trainer

    shift, init = 1000 * int(request.param), Trainer.__init__

    @functools.wraps(init)
    def shifted(self, *arguments, seed=0, **settings):
        init(self, *arguments, seed=seed + shift, **settings)

    monkeypatch.setattr(Trainer, "__init__", shifted)
    torch.manual_seed(shift)


@pytest.fixture
def draws_of_the_releases(monkeypatch):
    """Actions are drawn from the collector's generator, so that a run can equal an older one."""
    always_zero = property(lambda log: 0, lambda log, seed: None)
    monkeypatch.setattr("everyturn.core.experience.log.Log.noise_seed", always_zero)


@pytest.fixture
def python():
    """Runs code in a new process, and returns what it printed."""

    def run(code):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in an empty folder. Returns its output or error."""
    from everyturn.parts.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["everyturn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert bool(exit.value.code) == fails, err
        return err if fails else out

    return run


@pytest.fixture
def raw_units(monkeypatch):
    """Inputs and values keep the environment's units, so that a test can work them out by hand."""
    from everyturn.core.models.standardizers import Standardizer
    from everyturn.core.models.values import ReturnScale

    def unchanged(self, values):
        return values.reshape(len(values), self.moments.shape[1]).astype("float32")

    monkeypatch.setattr(Standardizer, "__call__", unchanged)
    monkeypatch.setattr(ReturnScale, "observe", lambda self, batch: None)
