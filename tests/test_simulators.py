"""Each simulator against the environment that it looks ahead for, and the games that have none."""

import copy
import random
import threading
from contextlib import closing

import numpy as np
import pytest

import everyturn as et
from everyturn.envs.ids import factory_of
from everyturn.sampling.actors import PerSpaces, RandomActor
from everyturn.sampling.collector import Collector
from everyturn.search.making import simulator_of
from examples.three_in_a_row import ThreeInARow
from tests.game_toys import Gamble, Nim, Tangle

SYMMETRIC = {
    "everyturn:connect_four": 2,
    "openspiel:connect_four": 2,
    "openspiel:tic_tac_toe": 8,
    "openspiel:othello": 8,
    "openspiel:go(board_size=5)": 8,
    "pgx:connect_four": 2,
    "pgx:tic_tac_toe": 8,
}
OTHERS = ["openspiel:mancala", "openspiel:cliff_walking", lambda: Tangle(players=3)]


def collector_of(env, size=4, **options):
    mapping = PerSpaces(lambda spaces: RandomActor("random", spaces))
    seed = np.random.SeedSequence(0)
    return closing(Collector(factory_of(env), lambda *_: mapping, size, seed, **options))


def random_moves(masks, rng):
    return (rng.random(masks.shape) * masks).argmax(axis=1)


@pytest.mark.parametrize("env", [*SYMMETRIC, *OTHERS])
def test_a_simulator_foresees_its_environment(env):
    with collector_of(env, size=1) as collector:
        simulator, rng = simulator_of(collector.envs), np.random.default_rng(0)
        collector.advance(0)
        (writer,) = collector.writers.values()
        while len(collector.results) < 3:
            games, returns = len(collector.results), 0
            position = copy.deepcopy(simulator.live(np.array([0])))
            while (turns := simulator.turns(position)).movers[0] >= 0:
                assert len(collector.results) == games
                row = np.array([writer.log.size - 1])
                assert writer.log.agent_id(row[0]) == f"player_{turns.movers[0]}"
                seen = writer.log.read("obs", row)
                np.testing.assert_array_equal(seen["observation"], turns.observations)
                np.testing.assert_array_equal(seen["action_mask"], turns.masks)
                collector.advance(1)
                move = writer.log.read("actions", row)
                position, rewards, by_chance = simulator.play(position, move, rng)
                returns += rewards[0]
                assert not by_chance
            paid = collector.results[games].returns
            assert returns == pytest.approx([paid.get(agent, 0) for agent in collector.agents])


@pytest.mark.parametrize(("env", "count"), SYMMETRIC.items())
def test_the_rules_are_the_same_under_each_symmetry(env, count):
    with collector_of(env, size=1) as collector:
        simulator, rng = simulator_of(collector.envs), np.random.default_rng(0)
        collector.advance(0)
        spec, start = simulator.spec, simulator.live(np.array([0]))
    assert len(np.unique(spec.obs_orders, axis=0)) == count
    first = simulator.turns(start).observations.ravel()
    # Othello's first position has only half of the symmetries of its rules.
    keeps = (first[spec.obs_orders] == first).all(axis=1)
    assert keeps.sum() >= count // 2
    obs_orders, action_orders = spec.obs_orders[keeps], spec.action_orders[keeps]
    positions = start.repeat(keeps.sum(), axis=0)
    while (turns := simulator.turns(positions)).movers[0] >= 0:
        flat = turns.observations.reshape(len(positions), -1)
        np.testing.assert_array_equal(flat, flat[0][obs_orders])
        np.testing.assert_array_equal(turns.masks, turns.masks[0][action_orders])
        moves = (action_orders == random_moves(turns.masks[:1], rng)).argmax(axis=1)
        positions, rewards, _ = simulator.play(positions, moves, rng)
        assert (rewards == rewards[0]).all()


@pytest.mark.parametrize(
    ("env", "outcomes"), [("openspiel:pig", {6}), (Gamble, {2}), ("pgx:2048", range(14, 31))]
)
def test_chance_is_drawn_anew_for_each_copy(env, outcomes):
    with collector_of(env, size=1) as collector:
        simulator = simulator_of(collector.envs)
        collector.advance(0)
        copies = simulator.live(np.zeros(200, int))
    roll = np.ones(200, int) if env is Gamble else simulator.turns(copies).masks.argmax(axis=1)
    after, rewards, by_chance = simulator.play(copies, roll, np.random.default_rng(0))
    results = rewards if env is Gamble else simulator.turns(after).observations
    assert by_chance.all()
    assert len(np.unique(results, axis=0)) in outcomes


class Dealt(Gamble):
    def reset(self, rng):
        self.over, self.sure = False, rng.random()  # a card that lies face down


class OwnDice(Gamble):
    def reset(self, rng):
        self.over, self.dice = False, rng


class GlobalDice(Gamble):
    def play(self, action, rng):
        self.over = True
        return [random.random()]


class Locked(Nim):
    def reset(self, rng):
        super().reset(rng)
        self.lock = threading.Lock()


class Shallow(Gamble):
    def reset(self, rng):
        self.over, self.moves = False, []

    def play(self, action, rng):
        self.moves.append(action)

    def legal_actions(self):
        return [] if self.moves else [0]

    def copy(self):
        other = Shallow()
        vars(other).update(vars(self))
        return other


class Lopsided(Nim):
    def symmetries(self, obs, moves):
        yield obs, moves * 0


class Unpaired(Nim):
    def symmetries(self, obs, moves):
        return obs[::-1], moves[::-1]


class Pennies(Gamble):
    """The second move pays if it matches the first, which is not shown."""

    def reset(self, rng):
        self.over, self.coin = False, None

    def play(self, action, rng):
        if self.coin is None:
            self.coin = self.lay(action, rng)
            return None
        self.over = True
        return [action == self.coin]

    def lay(self, action, rng):
        return action


class TossedPennies(Pennies):
    def lay(self, action, rng):
        return rng.integers(2)


class OpenPennies(TossedPennies):
    def observation(self):
        return [self.coin == 0, self.coin == 1]

    def symmetries(self, obs, moves):
        yield obs[::-1], moves[::-1]


class HalfTurned(ThreeInARow):
    def symmetries(self, obs, moves):
        yield from super().symmetries(obs, moves)
        yield obs[:, ::-1], moves


class Unfair(Gamble):
    def play(self, action, rng):
        self.over = True
        return [action]

    def symmetries(self, obs, moves):
        yield obs, moves[::-1]


@pytest.mark.parametrize(("env", "count"), [(OpenPennies, 2), (ThreeInARow, 4)])
def test_open_chance_and_true_symmetries_pass_the_trial_games(env, count):
    with collector_of(env) as collector:
        assert len(simulator_of(collector.envs).spec.obs_orders) == count


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("openspiel:kuhn_poker", r"hidden information. Use et.PPO\(magnet"),
        ("openspiel:oshi_zumo", "move simultaneously"),
        ("openspiel:stones_and_gems", "future random draws"),
        ("pgx:kuhn_poker", "hidden information"),
        ("Pendulum-v1", "continuous. Use et.SAC"),
        ("CartPole-v1", "cannot be copied.*et.Game"),
        ("pettingzoo:classic/connect_four-v3", "Use everyturn:connect_four"),
        (Dealt, "looked alike went on differently"),
        (GlobalDice, "looked alike went on differently"),
        (OwnDice, "generator self.dice"),
        (Locked, "cannot be copied.*copy()"),
        (Shallow, "changed the original"),
        (Lopsided, "only rearrange the entries of moves"),
        (Unpaired, "must yield pairs"),
        (Pennies, "looked alike went on differently"),
        (TossedPennies, "looked alike went on differently"),
        (HalfTurned, "Symmetry 4 of HalfTurned.* does not hold"),
        (Unfair, "Symmetry 1 of Unfair.* does not hold"),
    ],
)
def test_a_game_that_search_cannot_play_fairly_is_refused(env, message):
    with collector_of(env) as collector, pytest.raises(et.UsageError, match=message):
        simulator_of(collector.envs)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"num_actions": 0}, "num_actions is 0"),
        ({"legal_actions": lambda self: []}, "empty after reset"),
        ({"legal_actions": lambda self: [-1]}, r"legal_actions\(\) gave \[-1\]"),
        ({"legal_actions": lambda self: [True, False]}, "not actions below num_actions"),
        ({"legal_actions": lambda self: [1, 1, 0]}, "each once, and give no mask"),
        ({"legal_actions": lambda self: None}, r"gave None.*give \[\]"),
        ({"play": lambda self, *_: setattr(self, "mover", 2)}, "mover is 2"),
        ({"play": lambda self, *_: 1.0}, "one reward for each player"),
        ({"play": lambda self, *_: [1, 0]}, "do not add up to 0"),
        ({"observation": lambda self: {"stones": 1}}, "not an array of finite numbers"),
        ({"observation": lambda self: [1] * self.stones}, "changed its shape"),
    ],
)
def test_a_game_that_breaks_its_contract_is_told_how(members, message):
    with pytest.raises(et.UsageError, match=f"Broken.*{message}"):
        et.Runner(type("Broken", (Nim,), members)).sample(5)
