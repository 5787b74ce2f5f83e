"""Games that declare `stones_in_a_row`."""

import itertools

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from everyturn.errors import EnvError
from everyturn.parts.search.lines import WithThreats, features_of, lines_on
from everyturn.parts.search.simulator import cells_of
from examples.three_in_a_row import ThreeInARow
from tests.parts.algorithms.test_alphazero import FOUR, SAMPLE, SMALL


def game_of(shape, players, length, actions=2):
    cells = cells_of(shape)
    orders = cells.reshape(1, -1), np.arange(actions)[None]
    return tk.GameSpec(players, False, cells, *orders, length)


def walked(owners, players, length):
    """[rows, columns, 2 * players], by a walk from each cell in each direction."""
    chances, threats = np.zeros((2, *owners.shape, players))
    grid = set(np.ndindex(owners.shape))
    for (y, x), (dy, dx) in itertools.product(grid, [(0, 1), (1, 0), (1, 1), (-1, 1)]):
        line = [(y + dy * step, x + dx * step) for step in range(length)]
        for player in range(players if grid.issuperset(line) else 0):
            if all(owners[cell] in (-1, player) for cell in line):
                empty = [cell for cell in line if owners[cell] < 0]
                for cell in empty:
                    chances[cell][player] += 0.5 * (len(empty) <= 2)
                    threats[cell][player] = max(threats[cell][player], 2 * (len(empty) == 1))
    return np.dstack([chances, threats])


@pytest.mark.parametrize(
    ("rows", "columns", "length", "count"), [(3, 3, 3, 8), (6, 7, 4, 69), (15, 15, 5, 572)]
)
def test_the_lines_of_known_games_are_counted(rows, columns, length, count):
    assert lines_on(rows, columns, length).shape == (count, length)


@pytest.mark.parametrize(
    ("shape", "players", "length"),
    [((6, 7, 2), 2, 4), ((4, 4, 3), 3, 3), ((2, 9, 4), 2, 5), ((3, 2, 1), 1, 2)],
)
def test_the_planes_equal_a_walk_over_the_board_in_any_units(shape, players, length):
    rng, threats = np.random.default_rng(0), WithThreats(game_of(shape, players, length))
    for _ in range(30):
        owners = np.where(rng.random(shape[:2]) < 0.5, -1, rng.integers(players, size=shape[:2]))
        board = rng.normal(size=shape)
        board[..., :players] = owners[..., None] == np.arange(players)
        for seen in (board, (board - 0.3) * 7):
            planes = threats(torch.tensor(seen).float().view(1, -1))[0].numpy()[threats.board]
            expected = np.dstack([seen, walked(owners, players, length)])
            np.testing.assert_allclose(planes, expected, rtol=1e-6)


def by_column(owners, planes, players):
    """The chances that count, and [6, players, columns]. `planes` are those of `walked`."""
    chances, threats = np.split(planes.copy(), 2, axis=2)
    rows, columns = owners.shape
    found = np.zeros((6, players, columns))
    for column, player in np.ndindex(columns, players):
        empty = [row for row in reversed(range(rows)) if owners[row, column] < 0]
        for height, row in enumerate(empty[:2]):
            found[2 * height : 2 * height + 2, player, column] = planes[
                row, column, player::players
            ]
        for row in range(rows):
            if row + 1 < rows and np.delete(threats[row + 1, column], player).any():
                chances[row, column, player] = 0
            elif threats[row, column, player]:
                found[4 + row % 2, player, column] = 2
    return chances, found


@pytest.mark.parametrize(("shape", "length"), [((6, 7, 2), 4), ((5, 4, 3), 3)])
def test_each_player_keeps_its_planes_through_a_game_of_falling_stones(shape, length):
    (rows, columns, players), rng = shape, np.random.default_rng(0)
    layers = features_of(game_of(shape, players, length, columns), dense=True)
    for _ in range(5):
        owners = np.full((rows, columns), -1)
        for move, column in enumerate(rng.permutation(rows * columns) % columns):
            board = owners[..., None] == np.arange(players)
            seen = torch.tensor(np.roll(board, -move, axis=2)).float().reshape(1, -1)
            found = torch.nn.Sequential(*layers)(seen)[0].numpy()
            planes = walked(owners, players, length)
            chances, tops = by_column(owners, planes, players)
            expected = np.dstack([board, chances, planes[..., players:]])
            np.testing.assert_array_equal(found[layers[0].board], expected)
            seat = np.where(np.arange(players) == move % players, 1, -1)
            np.testing.assert_array_equal(found[layers[0].size :], [*seat, *tops.ravel()])
            owners[(owners[:, column] < 0).sum() - 1, column] = move % players


def first_layer_of(player):
    layers = player._policy.network.modules()
    return next(x for x in layers if isinstance(x, torch.nn.Linear | torch.nn.Conv2d))


@pytest.mark.parametrize(("channels", "inputs"), [(0, 16 * 9 + 3), (4, 9 + 1)])
def test_a_loaded_policy_sees_them(channels, inputs, tmp_path):
    trainer = et.Trainer(ThreeInARow, et.AlphaZero(**SMALL, channels=channels), num_envs=8)
    trainer.train(256)
    trainer.save(tmp_path)
    assert first_layer_of(et.load_policy(tmp_path)).weight.shape[1] == inputs


def test_a_run_starts_from_one_that_did_not_see_them(tmp_path):
    old = et.load_policy(SAMPLE)
    shape = {x: getattr(old._policy.algorithm, x) for x in ("width", "blocks", "channels")}
    trainer = et.Trainer(FOUR, et.AlphaZero(**shape, tie_gamma=1), start_from=SAMPLE)
    trainer.save(tmp_path)
    for new in (trainer.policy(), et.load_policy(tmp_path)):
        assert first_layer_of(new).weight.equal(first_layer_of(old).weight)


@pytest.mark.parametrize(("old", "new"), [(None, 3), (3, None), (3, 4)])
def test_a_run_does_not_start_from_one_that_saw_other_lines(old, new, tmp_path):
    before, after = (type("Lined", (ThreeInARow,), {"stones_in_a_row": x}) for x in (old, new))
    et.Trainer(before, et.AlphaZero(**SMALL)).save(tmp_path)
    with pytest.raises(et.UsageError, match=f"stones_in_a_row={old}, but this game has {new}"):
        et.Trainer(after, et.AlphaZero(**SMALL), start_from=tmp_path)


def seen_as(change):
    return lambda game: change(ThreeInARow.observation(game))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"stones_in_a_row": 5}, "stones_in_a_row is 5, not a whole number from 2 to .* 4"),
        ({"stones_in_a_row": True}, "stones_in_a_row is True"),
        ({"stones_in_a_row": "3"}, "stones_in_a_row is '3'"),
        ({"observation": lambda self: self.owners.reshape(4, 4)}, r"Its shape is \(4, 4\)"),
        ({"observation": lambda self: self.owners.reshape(4, 4, 1)}, "a plane for each player"),
        ({"stones_in_a_row": 2}, "a complete line in a game that goes on"),
        ({"observation": seen_as(lambda x: np.dstack([~x.any(2), x]))}, "a complete line"),
        (
            {"observation": seen_as(lambda x: x.transpose(2, 0, 1)), "symmetries": lambda *_: ()},
            "goes on",
        ),
        ({"observation": seen_as(lambda x: x[..., [0, 0, 1]])}, "two stones on one cell"),
    ],
)
def test_a_declaration_that_does_not_fit_the_board_is_refused(members, message):
    with pytest.raises(EnvError, match=message):
        et.Trainer(type("Broken", (ThreeInARow,), members), et.AlphaZero())
