"""The batched trees against a naive one, and against games whose answers are known."""

import jax
import numpy as np
import pgx
import pyspiel
import pytest

import everyturn as et
from everyturn.search import gumbel, trees
from everyturn.search.gumbel import Search, gumbel_search
from everyturn.search.making import positions_of
from tests import naive_search
from tests.game_toys import Gamble, Nim, Tangle, started


def hashed_network(players, actions):
    def network(obs):
        keys = obs["observation"][:, 0].astype(int)
        draws = [np.random.default_rng([key, 1]).normal(size=actions + players) for key in keys]
        return np.split(np.float32(draws), [actions], axis=1)

    return network


def search(games, simulations, seed=0, **options):
    """With a network that knows nothing."""
    positions = positions_of(games)
    players = positions.simulator.spec.num_players

    def blank(obs):
        return np.zeros(obs["action_mask"].shape), np.zeros((len(obs["action_mask"]), players))

    return gumbel_search(positions, blank, simulations, np.random.default_rng(seed), **options)


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize(
    ("players", "actions", "simulations", "gamma"),
    [(2, 7, 32, 1), (1, 3, 20, 0.9), (3, 5, 50, 0.95), (2, 30, 40, 1), (4, 9, 3, 1), (2, 2, 1, 1)],
)
def test_a_batch_agrees_with_naive_trees(players, actions, simulations, gamma, explore):
    games = [started(Tangle(players, actions, key)) for key in range(10)]
    network, rng = hashed_network(players, actions), np.random.default_rng(5)

    result = gumbel_search(
        positions_of(games), network, simulations, rng, explore=explore, gamma=gamma
    )

    rng = np.random.default_rng(5)
    for game, *found in zip(games, *result, strict=True):
        noise = np.zeros(actions)
        noise[game.legal] = explore * rng.gumbel(size=len(game.legal))
        action, weights, values = naive_search.search(game, network, simulations, noise, gamma)
        assert found[0] == action
        np.testing.assert_allclose(found[1], weights, atol=1e-5)
        np.testing.assert_allclose(found[2], values, atol=1e-5)


def test_sequential_halving_of_32_simulations_over_7_moves():
    # Three phases: 32 // (3 * 7) = 1 round of 7, 32 // (3 * 3) = 3 rounds of 3, and then pairs.
    expected = [0] * 7 + [1, 1, 1, 2, 2, 2, 3, 3, 3] + np.repeat(range(4, 12), 2).tolist()
    assert trees.halving_schedule(7, 32) == expected

    calls = []

    def network(obs):
        calls.append(len(obs["observation"]))
        return np.zeros((calls[-1], 7)), np.zeros((calls[-1], 2))

    tree = Search(positions_of([[], [3], [0, 1]]), network, 32, 1.0)
    tree.run(np.random.default_rng(0), explore=True)

    for visits in tree.edges["visits"][:21].reshape(3, 7):
        assert sorted(visits, reverse=True) == [12, 12, 4, 1, 1, 1, 1]
    assert calls == [3] * 33  # once for the roots, and once for each simulation


@pytest.mark.parametrize(
    ("columns", "best", "simulations"),
    [
        ([0, 1, 0, 1, 0, 1], {0}, 7),  # four in a column
        ([6, 1, 0, 1, 0, 1], {1}, 200),  # the only block
        ([2, 2, 3, 3], {1, 4}, 2000),  # three in a row, open at both ends
    ],
)
def test_forced_moves_in_connect_four_need_no_training(columns, best, simulations):
    result = search([columns], simulations)
    assert result.action[0] in best
    assert result.weights[0, list(best)].sum() > 0.9


def test_a_state_of_pgx_is_searched_like_the_same_position_of_our_own_game():
    game, lines = pgx.make("connect_four"), [[6, 1, 0, 1, 0, 1], [2, 2, 3], [0] * 6]
    step, states = jax.jit(game.step), []
    for seed, columns in enumerate(lines):  # the seed decides which player begins
        states.append(game.init(jax.random.PRNGKey(seed)))
        for column in columns:
            states[-1] = step(states[-1], column)
    np.testing.assert_equal(tuple(search(states, 100)), tuple(search(lines, 100)))


def test_nim_is_solved_for_both_players():
    games = [started(Nim(7)) for _ in range(4)]
    for game, stones in zip(games, (5, 6, 7, 4), strict=True):
        game.stones, game.mover = stones, stones % 2

    result = search(games, 300)

    assert result.action[:3].tolist() == [0, 1, 2]  # each leaves 4
    np.testing.assert_allclose(result.values, [[1, -1]] * 3 + [[-1, 1]], atol=0.2)
    assert [game.stones for game in games] == [5, 6, 7, 4]


def test_a_player_who_moves_again_keeps_its_own_value():
    game = pyspiel.load_game("dots_and_boxes(num_rows=1,num_cols=2)")

    def value(position, seat):
        if position.is_terminal():
            return position.returns()[seat]
        pick = max if position.current_player() == seat else min
        return pick(value(position.child(move), seat) for move in position.legal_actions())

    rng, positions = np.random.default_rng(0), []
    for _ in range(30):
        positions.append(game.new_initial_state())
        for move in rng.permutation(7)[:4]:
            positions[-1].apply_action(move)
    result = search(positions, 200)

    repeats = 0
    for position, move in zip(positions, result.action, strict=True):
        seat, child = position.current_player(), position.child(move)
        assert value(child, seat) == value(position, seat)
        repeats += child.current_player() == seat
    assert repeats > 5


@pytest.mark.parametrize(("sure", "best"), [(0.2, 1), (2.0, 0)])
def test_chance_is_averaged_and_not_foreseen(sure, best):
    result = search([started(Gamble(sure))] * 8, 2000)
    assert result.action.tolist() == [best] * 8
    assert result.values.mean() == pytest.approx(max(sure, 1), abs=0.25)  # the die pays 1


def test_the_discount_counts_moves():
    game = started(Nim(5))  # take 1, the other takes some, take the rest: paid on the third move
    assert search([game], 1000, gamma=0.5).values[0] == pytest.approx([0.25, -0.25], abs=0.02)


def test_many_positions_are_searched_in_parts(monkeypatch):
    openings = [[a, b] for a in range(3) for b in range(3)] + [[0, 1, 0, 1, 0, 1]]
    whole = search(openings, 50)
    monkeypatch.setattr(gumbel, "_MOST_NODES", 200)
    np.testing.assert_equal(tuple(search(openings, 50)), tuple(whole))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda obs: (np.zeros((1, 7)), np.zeros(1)), r"values \(1, 2\), but the network gave"),
        (lambda obs: (np.zeros((1, 7)), np.full((1, 2), np.nan)), "NaN"),
    ],
)
def test_a_bad_answer_of_the_network_is_named(network, message):
    with pytest.raises(et.UsageError, match=message):
        gumbel_search(positions_of([[]]), network, 4, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("positions", "simulations", "message"),
    [
        ([[0, 1, 0, 1, 0, 1, 0]], 4, "The game is over"),
        ([[0] * 7], 4, "move 0 in .* is not legal"),
        ([[7]], 4, "move 7 in .* is not legal"),
        ([{"observation": 0}], 4, "A position is an et.Game"),
        ([started(Nim()), [3]], 4, "must be a Nim"),
        ([pyspiel.load_game("2048").new_initial_state()], 4, "Chance moves next"),
        (started(Nim()), 4, "a list of one or more positions"),
        ([[]], 0, "simulations"),
        ([[]], 10**9, "100,000 at most"),
    ],
)
def test_what_cannot_be_searched_is_refused(positions, simulations, message):
    with pytest.raises(et.UsageError, match=message):
        search(positions, simulations)
