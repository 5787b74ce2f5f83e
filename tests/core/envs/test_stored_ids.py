"""An id that is said to name no user code imports none."""

import contextlib
import importlib
import itertools
import sys

import pytest

import everyturn as et
from everyturn.core.envs.ids import factory_of, names_user_code

PIECES = ["minigrid", "MiniGrid-x", "everyturn", "pettingzoo", "planted", "", " minigrid"]


def test_no_id_that_passes_the_check_imports_a_file_of_the_current_folder(tmp_path, monkeypatch):
    ids = [":".join(x) for count in (1, 2, 3) for x in itertools.product(PIECES, repeat=count)]
    for name in {*ids, "planted"} - set(PIECES[:1] + PIECES[2:4]):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr("everyturn.core.envs.ids.suggest", lambda *_, **__: "")  # for speed
    importlib.invalidate_caches()
    trusted = [each for each in ids if not names_user_code(each)]
    assert {"minigrid:MiniGrid-x", "pettingzoo:planted:planted", "planted"} < set(trusted)
    for env_id in trusted:
        with contextlib.suppress(et.UsageError):
            factory_of(env_id)()
    with pytest.raises(SystemExit, match="planted was imported"):
        factory_of("planted:make")()
