"""A bad cache of compiled kernels costs only time."""

import errno
import importlib.util
import os
import sys

import pytest
from numba.core import caching

SOURCE = "from everyturn.kernels import kernel\n@kernel\ndef scaled(x):\n    return {} * x\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads a kernel as a new process would. Gives its result for 21, and its hits in the cache."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "loops.py").write_text(SOURCE.format(2))

    def load():
        spec = importlib.util.spec_from_file_location("loops", tmp_path / "loops.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "loops", module)
        spec.loader.exec_module(module)
        return module.scaled(21), module.scaled.stats.cache_hits.total()

    return load


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: content[:-9]),
        ("nbc", lambda content: b""),
        ("nbc", lambda content: content.replace(b"scaled", b"scolds")),  # it still unpickles
    ],
)
def test_a_damaged_file_is_replaced(start, tmp_path, suffix, damage):
    start()
    (file,) = tmp_path.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [start(), start()] == [(42, 0), (42, 1)]


def test_a_full_disk_never_brings_back_the_code_of_an_older_source(start, tmp_path, monkeypatch):
    start()
    (tmp_path / "loops.py").write_text(SOURCE.format(10))
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", no_space)  # the index still fits
    assert [start(), start()] == [(210, 0), (210, 0)]
