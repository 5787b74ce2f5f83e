"""The compiled search against the plain one, and when each of them runs."""

import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.errors import EnvError
from everyturn.parts.search import compiler, lanes
from everyturn.parts.search.gumbel import Search
from everyturn.parts.search.making import positions_of
from everyturn.parts.search.records import RecordSimulator
from everyturn.parts.search.simulator import Positions
from everyturn.parts.simulators.program import Program
from tests.game_toys import Nim, started

FOUR = "everyturn:connect_four"
OPENINGS = [[a, b, a] for a in range(7) for b in range(7)] + [[3] * 6, [0, 1, 0, 1, 0, 1]] * 4
STRIDES = [1, 2]


@et.compiled
class Race(et.Game):
    """Go one of the `STRIDES` ahead, or as far as a die says. Whoever passes `goal` wins."""

    place: int

    num_players, num_actions, zero_sum, hidden_information = 2, 3, True, False
    observation_space = spaces.Box(0, 30, (2,))
    goal, trap = 12, -1

    def reset(self, rng):
        self.mover = self.place = 0

    def legal_actions(self):
        return range(3 * (self.place < self.goal))

    def play(self, action, rng):
        if self.place == self.trap:
            raise ValueError("it is a trap")
        self.place += STRIDES[action] if action < 2 else rng.integers(1, 7)
        result = (self.place >= self.goal) * (1 - 2 * self.mover)
        self.mover = 1 - self.mover
        return result, -result

    def observation(self):
        return self.place, self.mover


def race_at(place, **constants):
    game = started(Race())
    vars(game).update(constants, place=place)
    return game


def policy_for(env, compile=True, **settings):
    algorithm = et.AlphaZero(**{"width": 16, "blocks": 1} | settings)
    return et.Trainer(env, algorithm, num_envs=4, compile=compile).policy()._actor


def compiled_of(policy, positions):
    return compiler.compiler_of(policy.inference, positions.simulator).compiled


def search(policy, positions, simulations=8):
    return policy.search(positions, np.random.default_rng(0), simulations)


@pytest.fixture
def calls(monkeypatch):
    """The thread of each call of the whole loop."""
    found, grow = [], lanes._grow
    monkeypatch.setattr(lanes, "_grow", lambda *x: found.append(threading.get_ident()) or grow(*x))
    return found


@pytest.mark.parametrize("env", [FOUR, Race])
def test_lanes_and_threads_give_what_the_plain_loop_gives(env, calls, monkeypatch):
    policy = policy_for(env, blocks=0)
    with torch.no_grad():  # sums of these are exact in any order
        for weights in policy.network.parameters():
            weights.copy_(torch.randint_like(weights, -2, 3) / 16)
    positions = positions_of(OPENINGS if env == FOUR else [race_at(i % 12) for i in range(57)])
    search(policy, positions)
    evaluate, rng = compiled_of(policy, positions)._evaluate(0, None), np.random.default_rng(1)
    expected, upcoming = Search(positions, evaluate, 60, 1, 0.98).run(rng, True), rng.random()
    policy.explore = True
    for threads, widest in ((1, 256), (1, 5), (3, 256), (2, 7)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr(lanes, "_WIDEST_LANE", widest)
        calls.clear()
        found = policy.search(positions, rng := np.random.default_rng(1), 60)
        np.testing.assert_equal(tuple(found), tuple(expected))
        assert rng.random() == upcoming
        assert (len({*calls}) > 1) == (threads > 1)
        assert calls


def test_a_lane_makes_room_for_more_edges(monkeypatch):
    policy, positions = policy_for(FOUR), positions_of(OPENINGS)
    expected, begin = search(policy, positions, 30), Search.begin

    def cramped(self, *draws):
        begin(self, *draws)
        self.edges = self.edges[: self._edge_count].copy()

    monkeypatch.setattr(Search, "begin", cramped)
    np.testing.assert_equal(tuple(search(policy, positions, 30)), tuple(expected))


@pytest.mark.parametrize("env", [FOUR, Nim])
def test_the_compiled_network_follows_the_plain_one(env):
    policy = policy_for(env, hidden=(8,))
    positions = positions_of(OPENINGS if env == FOUR else [started(Nim())])
    _, seen, masks = positions.simulator.turns(positions.rows)
    obs, net = {"observation": seen, "action_mask": masks.view(np.int8)}, policy.network
    changes = [
        lambda: None,
        lambda: [each.normal_(0, 0.3) for each in net.parameters()],
        lambda: net.scale.fill_(3),
        lambda: setattr(net, "origin", torch.ones(())),
        lambda: setattr(net.average[0].model[-2][0], "eps", 1.0),
        lambda: net.average[0].model.__setitem__(-1, torch.nn.Tanh()),
    ]
    for change in changes:
        with torch.no_grad():
            change()
        for _ in range(4):  # after many changes, it waits before it compiles again
            search(policy, positions, 2)
        found = np.hstack(compiled_of(policy, positions)._evaluate(0, None)(obs))
        expected = policy.inference.outputs({"obs": obs, "action_mask": masks})[0]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


class OwnLayer(torch.nn.ReLU):
    pass


class OwnNetwork(et.AlphaZero):
    def network(self, spec):
        return super().network(spec)


def test_what_is_not_declared_pure_is_not_compiled(calls):
    positions, seen = positions_of(OPENINGS), []
    hooked, altered = policy_for(FOUR), policy_for(FOUR)
    for policy in (hooked, altered):
        search(policy, positions)
    assert calls
    calls.clear()
    hooked.network.average.register_forward_hook(lambda *_: seen.append(1))
    altered.network.average[0].model[-1] = OwnLayer()
    own = et.Trainer(FOUR, OwnNetwork(width=8), num_envs=4, compile=True).policy()._actor
    for policy in (hooked, altered, own, policy_for(FOUR, channels=2)):
        search(policy, positions)
    assert (len(seen), calls) == (9, [])


@pytest.mark.parametrize(
    ("compile", "watched", "first"), [(None, 0, 3), (None, 1, 3), (True, 0, 0), (False, 0, None)]
)
def test_it_switches_at_a_fixed_move(compile, watched, first, calls, monkeypatch):
    monkeypatch.setattr(compiler, "_WORTH_COMPILING", 4 * (4 + compiler._CALL) * 2)
    algorithm = et.AlphaZero(width=8, blocks=0, simulations=2, train_every=4, updates=1)
    trainer, used = et.Trainer(FOUR, algorithm, num_envs=4, compile=compile), []
    for _ in range(5):
        if watched:
            trainer.evaluate(1, "random", simulations=4)
            trainer.policy().search([], 20)
        calls.clear()
        trainer.train(4)
        used.append(bool(calls))
    assert used == [first is not None and move >= first for move in range(5)]


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("constants", "error", "message"),
    [
        ({"trap": 7}, EnvError, "Race during search: ValueError: it is a trap"),
        ({"hidden_information": None}, et.UsageError, "it draws at random"),
        ({}, et.UsageError, "The network gave NaN"),
    ],
)
def test_a_failure_in_any_lane_is_explained(constants, error, message, calls, monkeypatch):
    policy, games = policy_for(Race), [race_at(x, **constants) for x in (11, 11, 11, 6)]
    if not constants:  # the roots give numbers, and those further on do not
        games, stem = [race_at(0)] * 4, policy.network.average[0].model[0]
        stem.weight[:, 0] = 3e38
    program = Program(games[0])
    simulator = RecordSimulator(lambda: program)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(error, match=message):
        search(policy, Positions(simulator, simulator.rows(games)), 600)
    assert calls


def test_ctrl_c_ends_the_other_threads(monkeypatch):
    policy, positions = policy_for(FOUR), positions_of(OPENINGS)
    expected, going = search(policy, positions, 40), threading.Event()
    caller = threading.get_ident()

    def endless(*_):
        if threading.get_ident() != caller:
            going.set()
            return lanes._PAUSED
        going.wait()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(lanes._Lane, "grow", endless)
        search(policy, positions, 40)
    np.testing.assert_equal(tuple(search(policy, positions, 40)), tuple(expected))


def test_a_users_game_keeps_its_code_until_its_rules_change(monkeypatch):
    def after_a_stride(game):
        simulator, rows = positions_of([game])
        _, rewards, _, turns = simulator.play_and_look(rows, np.array([1]), np.random.default_rng())
        return simulator._program(), turns.observations[:, 0].tolist(), rewards[0, 0]

    first, second = after_a_stride(race_at(0)), after_a_stride(race_at(3))
    assert (first[1:], second) == (([2], 0), (first[0], [5], 0))
    assert after_a_stride(race_at(3, goal=5))[1:] == ([], 1)
    with monkeypatch.context() as patch:
        patch.setattr(Race, "goal", 5)
        assert after_a_stride(race_at(3))[1:] == ([], 1)
    assert first[0].suits(race_at(1))
    for change in (
        lambda patch: patch.setitem(globals(), "STRIDES", [1, 3]),
        lambda patch: patch.setattr(Race.play, "__code__", Race.play.__code__.replace()),
        lambda patch: patch.setenv("EVERYTURN_UNCOMPILED", "1"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert not first[0].suits(race_at(1))
    STRIDES.reverse()
    try:
        assert not first[0].suits(race_at(1))
    finally:
        STRIDES.reverse()
