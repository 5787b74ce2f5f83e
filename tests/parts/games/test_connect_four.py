"""Our Connect Four is PettingZoo's, move for move."""

import json
import os

import numpy as np
import pettingzoo
import pytest
from PIL import Image

import everyturn as et
from everyturn.parts.games.connect_four import ConnectFour
from tests.release.golden import columns_of

OURS, THEIRS = "everyturn:connect_four", "pettingzoo:classic/connect_four-v3"
DRAW = "010101101010232323323232454545545454666666"


def test_random_play_gives_the_rollouts_of_pettingzoo():
    ours, theirs = (et.Runner(env, num_envs=5, seed=3) for env in (OURS, THEIRS))
    for steps in (1, 30, 200):
        mine, other = ours.sample(steps), theirs.sample(steps)
        np.testing.assert_equal(columns_of(mine.batch(), {}), columns_of(other.batch(), {}))
        assert list(mine._results) == list(other._results)
    assert len(mine._results) > 30


@pytest.mark.parametrize(
    ("moves", "returns"),
    [
        ("0101010", [1, -1]),  # up
        ("03041516", [-1, 1]),  # across, to the edge
        ("01122323353", [1, -1]),
        ("65544343313", [1, -1]),
        (DRAW, [0, 0]),
    ],
)
def test_each_kind_of_end_is_that_of_pettingzoo(moves, returns):
    ours, theirs = ConnectFour(), pettingzoo.make("aec", "classic/connect_four-v3")
    ours.reset(None)
    theirs.reset()
    for number, move in enumerate(map(int, moves)):
        seen = theirs.last()[0]
        assert ours.mover == number % 2
        assert list(ours.legal_actions()) == np.flatnonzero(seen["action_mask"]).tolist()
        np.testing.assert_equal(ours.observation(), seen["observation"])
        rewards = ours.play(move, None)
        theirs.step(move)
    assert not list(ours.legal_actions())
    ours.copies = [ours]
    assert ours.history(0) == list(map(int, moves))
    assert list(rewards) == list(theirs.rewards.values()) == returns


def test_a_run_plays_on_both_games_against_mcts_on_film_and_in_the_terminal(cli, monkeypatch):
    cli("train", OURS, "--steps", 256, "--set", "num_envs=32", "--out", "run")
    versus = ("eval", "run", "--episodes", 6, "--json", "--opponent")
    ours, theirs = (json.loads(cli(*versus, "random", *env)) for env in ((), ("--env", THEIRS)))
    assert "trained on another task" in theirs.pop("notes")[0] and ours == theirs
    assert json.loads(cli(*versus, "mcts:200", "--gif", "game.gif"))["loss_rate"] == 1
    with Image.open("game.gif") as film:
        assert film.size == (420, 360)
        assert film.n_frames >= 8  # the empty board, and at least seven moves

    columns = iter("0123456" * 42)
    monkeypatch.setattr("builtins.input", lambda prompt: next(columns))
    shown = cli("play", "run")
    assert "X . . " in shown
    assert "(X is player_0)" in shown
    assert "Returns: player_0" in shown


def test_an_unknown_game_is_named():
    with pytest.raises(et.UsageError, match="Did you mean 'connect_four'"):
        et.Runner("everyturn:connect4")


def test_importing_everyturn_loads_no_compiler(python):
    assert python("import sys, everyturn; print('numba' in sys.modules)") == "False\n"


def test_kernels_run_where_no_cache_can_be_written(python, tmp_path):
    # Permissions do not bind root, but no one can make a folder where a file has its name.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "loops.py").write_text(
        "from everyturn.kernels import kernel\n@kernel\ndef twice(x):\n    return 2 * x\n"
    )
    blocked = os.path.join(tmp_path, "__pycache__", "cache")
    found = python(
        f"import os, sys; sys.path.append({str(tmp_path)!r});"
        f"os.environ.update(dict.fromkeys(['HOME', 'XDG_CACHE_HOME', 'NUMBA_CACHE_DIR'], "
        f"{blocked!r})); import loops; print(loops.twice(21), loops.twice.stats.cache_path)"
    )
    assert found == "42 None\n"


def test_a_wrapper_with_its_own_last_is_asked_and_gives_the_same_steps():
    class Counting(pettingzoo.utils.BaseWrapper):
        calls = 0

        def last(self, observe=True):
            Counting.calls += 1
            return self.env.last(observe)

    def game():
        return pettingzoo.make("aec", "classic/connect_four-v3")

    plain, wrapped = (et.Runner(x).sample(80).batch() for x in (game, lambda: Counting(game())))
    np.testing.assert_equal(wrapped, plain)
    assert Counting.calls > 80
