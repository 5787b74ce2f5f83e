"""The batched trees against a naive one, and against games whose answers are known."""

import copy

import jax
import numpy as np
import pgx
import pyspiel
import pytest

import everyturn as et
from everyturn.parts.search import gumbel, trees
from everyturn.parts.search.gumbel import Search, gumbel_search
from everyturn.parts.search.making import positions_of
from tests import naive_search
from tests.game_toys import Gamble, Nim, Roads, Tangle, started


def hashed_network(players, actions, ties):
    """With `ties`, its values are so close that many moves count as equal."""

    def network(obs):
        keys, size = obs["observation"][:, 0].astype(int), actions + players * (1 + ties)
        draws = np.array([np.random.default_rng([key, 1]).normal(size=size) for key in keys])
        draws[:, actions : actions + players] += 100 * ties
        return np.split(np.float32(draws), [actions], axis=1)

    return network


def search(games, simulations, seed=0, **options):
    """With a network that knows nothing."""
    positions = positions_of(games)
    width = positions.simulator.spec.num_players * (1 + ("tie_gamma" in options))

    def blank(obs):
        return np.zeros(obs["action_mask"].shape), np.zeros((len(obs["action_mask"]), width))

    return gumbel_search(positions, blank, simulations, np.random.default_rng(seed), **options)


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize(
    ("players", "actions", "simulations", "gamma", "tie_gamma"),
    [
        *[(2, 7, 32, 1, 1), (1, 3, 20, 0.9, 1), (3, 5, 50, 0.95, 1), (2, 30, 40, 1, 1)],
        *[(4, 9, 3, 1, 1), (2, 2, 1, 1, 1), (2, 30, 80, 1, 0.9), (3, 5, 30, 0.999, 0.98)],
    ],
)
def test_a_batch_agrees_with_naive_trees(players, actions, simulations, gamma, tie_gamma, explore):
    games = [started(Tangle(players, actions, key)) for key in range(10)]
    network, rng = hashed_network(players, actions, tie_gamma < 1), np.random.default_rng(5)
    gammas = {"gamma": gamma, "tie_gamma": tie_gamma, "result_range": (-150, 50)}

    result = gumbel_search(
        positions_of(games), network, simulations, rng, explore=explore, **gammas
    )

    rng = np.random.default_rng(5)
    for game, *found in zip(games, *result, strict=True):
        noise = np.zeros(actions)
        noise[game.legal] = explore * rng.gumbel(size=len(game.legal))
        expected = naive_search.search(game, network, simulations, noise, **gammas)
        for ours, naive in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, naive, rtol=1e-5, atol=1e-5)


class Dicey(Tangle):
    """A die with so many `sides` has a part in each move."""

    hidden_information, sides = False, 1

    def play(self, action, rng):
        return super().play(action + 40 * int(rng.integers(self.sides)), rng)


@pytest.mark.parametrize("sides", [3, 50])
def test_chance_agrees_with_a_naive_tree(sides):
    game = started(Dicey(2, 3, key=1))
    game.sides = sides
    assert_like_a_naive_tree(game, hashed_network(2, 3, ties=True), 100)


def assert_like_a_naive_tree(game, network, simulations):
    rules = {"gamma": 1, "tie_gamma": 0.9, "result_range": (-1, 2)}
    ours, naive = np.random.default_rng(0), np.random.default_rng(0)
    found = gumbel_search(positions_of([game]), network, simulations, ours, **rules)
    noise = np.zeros(game.num_actions)
    expected = naive_search.search(game, network, simulations, noise, rng=naive, **rules)
    for each, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(each[0], right, rtol=1e-5, atol=1e-5)


def test_sequential_halving_of_32_simulations_over_7_moves():
    # Three phases: 32 // (3 * 7) = 1 round of 7, 32 // (3 * 3) = 3 rounds of 3, and then pairs.
    expected = [0] * 7 + [1, 1, 1, 2, 2, 2, 3, 3, 3] + np.repeat(range(4, 12), 2).tolist()
    assert trees.halving_schedule(7, 32).tolist() == expected

    calls = []

    def network(obs):
        calls.append(len(obs["observation"]))
        return np.zeros((calls[-1], 7)), np.zeros((calls[-1], 2))

    tree = Search(positions_of([[], [3], [0, 1]]), network, 32)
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


@pytest.mark.parametrize(("moves", "simulations"), [(40, 160), (40, 2000), (300, 1200)])
def test_four_simulations_for_each_move_find_the_only_one_that_wins(moves, simulations):
    winners = [0, 17, moves - 1]
    games = [started(Roads(*[(1, x == one) for x in range(moves)])) for one in winners]
    assert search(games, simulations).action.tolist() == winners


class Needle(Gamble):
    """Take 0.5, or go on to 40 moves, of which one pays 1 and the others 0.2."""

    num_actions, onward = 40, False

    def __init__(self, winner):
        self.winner = winner

    def legal_actions(self):
        return [] if self.over else range(40 if self.onward else 2)

    def play(self, action, rng):
        if action and not self.onward:
            self.onward = True
            return None
        self.over = True
        return [(1 if action == self.winner else 0.2) if self.onward else 0.5]

    def observation(self):
        return [self.onward, self.winner]


def test_more_simulations_try_more_moves_below_the_root():
    # Of 1,000 visits, the first 490 try all 40 moves. The rest pay 1, so the mean is 0.6 or more.
    assert search([started(Needle(x)) for x in (0, 17, 39)], 2000).action.tolist() == [1] * 3


def test_widening_agrees_with_a_naive_tree():
    def network(obs):  # it expects nothing, and likes the first moves best
        rows = len(obs["observation"])
        return np.tile(-np.arange(40.0), (rows, 1)), np.zeros((rows, 2))

    assert_like_a_naive_tree(started(Needle(17)), network, 1200)


def test_a_mate_in_one_is_found_among_all_the_moves_of_chess():
    board = "r1bqkb1r/pppp1ppp/2n2n2/4p2Q/2B1P3/8/PPPP1PPP/RNB1K1NR w KQkq - 4 4"
    position = pyspiel.load_game("chess").new_initial_state(board)
    assert len(position.legal_actions()) == 43
    assert position.action_to_string(int(search([position], 200).action[0])) == "Qxf7#"


class Coin(Gamble):
    """Take `sure`, or toss for 1 or -1, which is paid `delay` moves later. It counts its tosses.

    Each toss also turns up one of so many `cards`, which does not matter.
    """

    tosses, cards = 0, 1

    def __init__(self, sure, delay, heads=0.5):
        self.sure, self.delay, self.heads = sure, delay, heads

    def reset(self, rng):
        self.prize, self.left, self.card = 0, None, 0

    def legal_actions(self):
        return [0, 1] if self.left is None else [0] * (self.left >= 0)

    def play(self, action, rng):
        if self.left is None:
            Coin.tosses += action
            self.prize = (1 if rng.random() < self.heads else -1) if action else self.sure
            self.left, self.card = self.delay * action, rng.integers(self.cards)
        self.left -= 1
        return [self.prize * (self.left < 0)]

    def observation(self):
        return [self.prize, self.card, -1 if self.left is None else self.left]

    def copy(self):
        return copy.copy(self)


class PaidAtOnce(Coin):
    cards = 1000

    def play(self, action, rng):
        first = self.left is None
        super().play(action, rng)
        return [self.prize * first]


@pytest.mark.parametrize("game", [Coin(0.4, 0), Coin(0.4, 2), PaidAtOnce(0.4, 1)])
def test_chance_is_drawn_at_every_visit(game):
    positions, Coin.tosses = positions_of([started(game)] * 10), 0

    def blank(obs):
        return np.zeros(obs["action_mask"].shape), np.zeros((len(obs["action_mask"]), 1))

    result = gumbel_search(positions, blank, 400, np.random.default_rng(0))

    assert Coin.tosses == 10 * 200  # each of the two moves gets 200 visits
    assert not result.action.any()  # 0.4 is over five standard errors of 200 tosses


def test_the_reward_of_each_draw_counts_where_outcomes_seldom_repeat():
    values = search([started(PaidAtOnce(-9, 1))] * 40, 400).values
    assert values.std() < 1.6 * 200**-0.5  # 35 tosses, one for each subtree, would give 2.4 times


def test_outcomes_count_as_often_as_they_are_drawn():
    values = search([started(Coin(-1, delay=1, heads=0.9))] * 10, 400).values
    assert values.mean() == pytest.approx(0.9 - 0.1, abs=0.07)  # five standard errors


class Drifting(Roads):
    """Every move draws a number that is shown, so no outcome comes twice."""

    def play(self, action, rng):
        self.noise = rng.random()
        return super().play(action, rng)

    def observation(self):
        return [*super().observation(), getattr(self, "noise", 0)]


def test_the_tree_grows_deep_where_outcomes_never_repeat():
    result = search([started(Drifting((3, 0), (3, 1)))], 400)
    assert result.action == [1]
    assert result.values > 0.3


@pytest.mark.parametrize(
    ("values", "tie_values", "best"),
    [
        ([1, 1, -1], [0.5, 0.9, 1], 1),  # the quicker of two wins
        ([1, 0.995, -1], [0.5, 0.9, 1], 1),  # which are equal to within 0.5% of the range
        ([1, 0.98, -1], [0.01, 0.98, 1], 0),  # but no worse result, however much quicker
        ([-1, -1, -1], [-0.9, -0.5, -0.7], 1),  # the slowest loss
    ],
)
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1000, 0), (1, 100), (1, -1), (0.01, -5)])
def test_tie_values_decide_only_between_equal_moves(values, tie_values, best, unit, shift):
    def network(obs):
        roads = obs["observation"][:, :3]
        return np.zeros(roads.shape), roads @ np.transpose([values, tie_values]) * unit + shift

    positions = positions_of([started(Roads(*[(9, 1)] * 3))])
    rules = {"tie_gamma": 0.98, "result_range": (shift - unit, shift + unit)}
    assert gumbel_search(positions, network, 3, np.random.default_rng(0), **rules).action == [best]


@pytest.mark.parametrize("loss", [-101, -1, 0, 100])
@pytest.mark.parametrize(
    ("roads", "best"),
    [([(1, 0), (9, 1)], 1), ([(9, 1), (3, 1), (6, 1)], 1), ([(3, 0), (9, 0), (6, 0)], 1)],
)
def test_shifted_payoffs_leave_the_win_the_quickest_win_and_the_slowest_loss(roads, best, loss):
    def network(obs):  # it knows where each road ends
        ends = obs["observation"][:, :-1] @ [loss + chance for _, chance in roads]
        return np.zeros(obs["action_mask"].shape), np.stack([ends, ends], axis=1)

    game = started(Roads(*roads))
    game.win, game.loss = loss + 1, loss
    rules = {"tie_gamma": 0.98, "result_range": (loss, loss + 1)}
    found = gumbel_search(positions_of([game]), network, 60, np.random.default_rng(0), **rules)
    assert found.action == [best]


def test_the_discount_counts_moves():
    game = started(Nim(5))  # take 1, the other takes some, take the rest: paid on the third move
    assert search([game], 1000, gamma=0.5).values[0] == pytest.approx([0.25, -0.25], abs=0.02)
    found = search([started(Roads((3, 1)))], 1000, gamma=0.5, tie_gamma=0.5)
    assert [*found.values[0], *found.tie_values[0]] == pytest.approx([1 / 4, 1 / 16], rel=0.01)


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
