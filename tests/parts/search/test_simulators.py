"""Each simulator against the environment that it looks ahead for, and the games that have none."""

import copy
import logging
import random
import threading
from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import everyturn as et
from everyturn.core.collecting.actors import PerSpaces, RandomActor
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.ids import factory_of
from everyturn.parts.search.making import positions_of, simulator_of
from examples.dots_and_boxes import DotsAndBoxes
from examples.three_in_a_row import ThreeInARow
from tests.game_toys import Gamble, Nim, Tangle, started

SYMMETRIC = {
    "everyturn:connect_four": 2,
    "openspiel:connect_four": 2,
    "openspiel:tic_tac_toe": 8,
    "openspiel:othello": 8,
    "openspiel:go(board_size=5)": 8,
    "pgx:connect_four": 2,
    "pgx:tic_tac_toe": 8,
    DotsAndBoxes: 8,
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


class BoxedDice(Gamble):
    def __init__(self):
        self.sure, self.box = 0.5, SimpleNamespace(cups=np.array([{"die": random.Random()}]))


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


class HideAndSeek(Pennies):
    num_actions = 400

    def legal_actions(self):
        return [] if self.over else range(400)


class TossedPennies(Pennies):
    def lay(self, action, rng):
        return rng.integers(2)


class Told(Gamble):
    """The first player sees a coin, and the second must guess it."""

    num_players = 2

    def reset(self, rng):
        self.over, self.mover, self.coin = False, 0, rng.integers(2)

    def play(self, action, rng):
        self.over, self.mover = self.mover == 1, 1
        return [0, self.over and action == self.coin]

    def observation(self):
        return [self.coin if self.mover == 0 else -1]


class Hand(Gamble):
    """Five cards of 52 are shown, so no two deals look alike. The sixth lies face down."""

    hidden_information = None

    def reset(self, rng):
        self.over, self.cards = False, self.deal(rng)

    def deal(self, rng):
        return rng.permutation(52)[:6]

    def play(self, action, rng):
        self.over = True
        return [action == self.cards[5] % 2]

    def observation(self):
        return self.cards[:5]


class SpawnedHand(Hand):
    def deal(self, rng):
        return super().deal(rng.spawn(1)[0])


class GlobalHand(Hand):
    def deal(self, rng):
        return random.sample(range(52), 6)


class DeclaredHand(Hand):
    hidden_information = True


class LateDie(Nim):
    def play(self, action, rng):
        self.die = rng.integers(6) if self.stones < 4 else None
        return super().play(action, rng)


class Stalling(Nim):
    """Action 0 passes, so random play ends, but a player who is losing need not let it."""

    def play(self, action, rng):
        return super().play(action or -1, rng)

    def legal_actions(self):
        return range(3 if self.stones > 0 else 0)


class Counted(Stalling):
    """A draw after 12 moves. The count is not shown, but every player knows it."""

    def reset(self, rng):
        super().reset(rng)
        self.moves, self.helpers = 0, [logging.getLogger(), started, Nim]  # no copy has their state

    def play(self, action, rng):
        self.moves += 1
        return super().play(action, rng)

    def legal_actions(self):
        return super().legal_actions() if self.moves < 12 else []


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


@pytest.mark.parametrize(("env", "count"), [(OpenPennies, 2), (ThreeInARow, 4), (Counted, 1)])
def test_open_chance_and_true_symmetries_pass_the_trial_games(env, count):
    with collector_of(env) as collector:
        assert len(simulator_of(collector.envs).spec.obs_orders) == count


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("openspiel:kuhn_poker", r"hidden information. Use et.MMD"),
        ("openspiel:oshi_zumo", "move simultaneously"),
        ("openspiel:stones_and_gems", "future random draws"),
        ("pgx:kuhn_poker", "hidden information"),
        ("Pendulum-v1", "continuous. Use et.SAC"),
        ("CartPole-v1", "cannot be copied.*et.Game"),
        ("pettingzoo:classic/connect_four-v3", "Use everyturn:connect_four"),
        (Dealt, "looked alike went on differently"),
        (GlobalDice, "looked alike went on differently"),
        (OwnDice, "generator in self.dice"),
        (BoxedDice, "generator in self.box"),
        (HideAndSeek, "looked alike went on differently"),
        (Locked, "cannot be copied.*copy()"),
        (Shallow, "changed the original"),
        (Lopsided, "only rearrange the entries of moves"),
        (Unpaired, "must yield pairs"),
        (Pennies, "looked alike went on differently"),
        (TossedPennies, "looked alike went on differently"),
        (Told, "looked alike went on differently"),
        (Hand, "draws at random.*set hidden_information = False"),
        (SpawnedHand, "draws at random"),
        (GlobalHand, "draws at random"),
        (LateDie, "draws at random"),
        (DeclaredHand, r"has hidden information. Use et.MMD"),
        (Stalling, "did not end within max_moves=1,000"),
        (HalfTurned, "Symmetry 4 of HalfTurned.* does not hold"),
        (Unfair, "Symmetry 1 of Unfair.* does not hold"),
    ],
)
def test_a_game_that_search_cannot_play_fairly_is_refused(env, message):
    with collector_of(env) as collector, pytest.raises(et.UsageError, match=message):
        simulator_of(collector.envs)


@pytest.mark.parametrize("kind", [Told, Hand, LateDie, DeclaredHand])
def test_a_position_of_such_a_game_is_refused_too(kind):
    with pytest.raises(et.UsageError, match=f"Search cannot play {kind.__name__}"):
        positions_of([started(kind())])


def test_a_draw_that_no_trial_game_met_is_refused_in_real_play():
    with collector_of(Nim, size=1) as collector:
        simulator, game = simulator_of(collector.envs), collector.envs.objects[0]
        collector.advance(0)
        game.play = lambda action, rng: [0 * rng.random(), 0]
        collector.advance(1)
        with pytest.raises(et.UsageError, match="draws at random"):
            simulator.live(np.array([0]))


@pytest.mark.parametrize(("limit", "refused"), [(11, True), (12, False)])
def test_a_stated_length_is_held_to_in_real_play(limit, refused):
    class Waiting(Counted):
        max_moves = limit

        def legal_actions(self):
            return super().legal_actions()[:1]

    trainer = et.Trainer(Waiting, et.AlphaZero(simulations=2, width=4), num_envs=1)
    with pytest.raises(et.UsageError, match="max_moves=11") if refused else nullcontext():
        trainer.train(30)


@pytest.mark.parametrize("kind", [DeclaredHand, Hand, Stalling])
def test_other_algorithms_train_on_games_that_search_refuses(kind):
    assert et.Trainer(kind, num_envs=2).train(16)["policies"]["policy"]["updates"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"num_actions": 0}, "num_actions is 0"),
        ({"max_moves": 0}, "max_moves is 0"),
        ({"hidden_information": "no"}, "hidden_information is 'no'"),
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
