"""The runner delivers every decision exactly once, wherever the cuts fall."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import connect_four_v3
from pettingzoo.utils import BaseWrapper

import everyturn as et
from tests.schedules import Schedules, check_row, check_views, keys_of, view_arguments

KINDS = [{}, {"nested": True}, {"masks": "info"}, {"nested": True, "masks": "obs"}]


@pytest.mark.parametrize("late_rewards", [False, True, 3])
@pytest.mark.parametrize("seed", range(16))
def test_rollouts_hold_the_steps_of_the_ledger(seed, late_rewards):
    rng, kind = np.random.default_rng(seed), KINDS[seed % 4]
    envs = Schedules(seed, mixed_flags=True, grace=3 if late_rewards == 3 else 99, **kind)
    views = {name: et.View(**each) for name, each in view_arguments(**kind).items()}
    views = views if seed % 3 else None
    num_envs = int(rng.integers(1, 5))
    runner = et.Runner(envs, num_envs=num_envs, seed=seed, views=views, late_rewards=late_rewards)

    delivered, ids = set(), set()
    for length in [1, *rng.choice([1, 1, 2, 3, 5, 8, 30], 14)]:
        batch = runner.sample(length).batch()
        ledger, keys = envs.ledger(late_rewards), keys_of(batch)
        # Exactly the steps that closed during this rollout, each once.
        assert sorted(keys) == sorted(ledger.keys() - delivered)
        delivered.update(keys)
        for row, key in enumerate(keys):
            step = ledger[key]
            check_row(batch, row, step)
            legal = 5 if step.mask is None else np.count_nonzero(step.mask)
            assert batch["action_logp"][row] == pytest.approx(-np.log(legal), abs=1e-6)
            ids.add((step.episode, batch["eps_id"][row]))
            if views:
                check_views(batch, row, step)
    assert len(delivered) > 20
    assert len(ids) == len({episode for episode, _ in ids}) == len({id_ for _, id_ in ids})


def test_the_schedules_reach_every_kind_of_step():
    envs, kinds = Schedules(0, mixed_flags=True), Counter()
    et.Runner(envs).sample(900)
    late = envs.ledger(late_rewards=True)
    for key, step in envs.ledger(late_rewards=False).items():
        repeated = np.array_equal(step.obs, step.new_obs)
        kinds["terminated", repeated] += step.terminated
        kinds["truncated", repeated] += step.truncated
        kinds["waited"] += step.duration > 2
        kinds["joined late"] += step.t == 0 and step.tick > 0
        kinds["paid out of turn"] += any(k > 0 for k, _ in step.payments)
        kinds["paid after its end"] += key in late and late[key].payments != step.payments
        last = envs.envs[0].transcripts[step.episode[1]][step.tick + step.duration]
        kinds["truncated as all terminate"] += step.truncated and last.terminateds["__all__"]
    assert len(kinds) == 9
    assert min(kinds.values()) >= 10


class Script:
    """Plays a list of ticks: who observes, who is paid and who terminates. It observes the time."""

    def __init__(self, first, ticks):
        self.first, self.ticks, self.asked = first, ticks, []

    def get_observation_space(self, agent):
        return spaces.Discrete(100)

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.now = 0
        return dict.fromkeys(self.first, 0), {}

    def step(self, actions):
        self.asked += actions
        observers, rewards, ending = self.ticks[self.now]
        self.now += 1
        terminateds = dict.fromkeys(ending, True) | {"__all__": self.now == len(self.ticks)}
        return dict.fromkeys(observers, self.now), rewards, terminateds, {}, {}


def play(env, length, **options):
    """One episode in rollouts of `length`: each agent's (reward, terminated), and the rollouts."""
    runner, steps = et.Runner(lambda: env, **options), defaultdict(list)
    total = len(env.ticks)
    rollouts = [runner.sample(min(length, total - done)) for done in range(0, total, length)]
    for batch in (rollout.batch() for rollout in rollouts):
        for agent, *step in zip(
            batch["agent_id"], batch["rewards"], batch["terminateds"], strict=True
        ):
            steps[agent].append(tuple(step))
    return steps, rollouts


@pytest.mark.parametrize("length", [1, 4])
def test_a_player_is_credited_with_what_the_opponents_move_pays(length):
    ticks = [("B", {}, ""), ("A", {}, ""), ("B", {}, ""), ("", {"A": -1, "B": 1}, "")]
    steps, _ = play(Script("A", ticks), length)
    assert steps == {"A": [(0, False), (-1, True)], "B": [(0, False), (1, True)]}


@pytest.mark.parametrize("length", [1, 3, 10])
def test_a_cut_keeps_the_action_and_rewards_of_a_waiting_agent(length):
    # Move k earns its mover k, paid on move k + 1, when that mover observes again.
    ticks = [("AB"[move % 2], {"AB"[move % 2]: move - 1}, "") for move in range(1, 11)]
    ticks[-1][1]["B"] = 10
    steps, _ = play(Script("A", ticks), length)
    assert [reward for reward, _ in steps["A"]] == [1, 3, 5, 7, 9]
    assert [reward for reward, _ in steps["B"]] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("length", [1, 2, 6])
def test_agents_may_end_right_after_they_arrive(length):
    ticks = [("A", {}, ""), ("AB", {}, ""), ("AB", {}, "B"), ("AC", {}, "C"), *[("A", {}, "")] * 2]
    env = Script("A", ticks)
    steps, _ = play(env, length)
    assert steps == {"A": [(0, False)] * 5 + [(0, True)], "B": [(0, True)]}
    assert Counter(env.asked) == {"A": 6, "B": 1}


class Scorer(BaseWrapper):
    """Notes the number of moves and the result of each finished game."""

    def __init__(self, games):
        super().__init__(connect_four_v3.env())
        self.games = games

    def step(self, action):
        super().step(action)
        if action is not None and all(self.terminations.values()):
            moves = np.count_nonzero(self.unwrapped.board)
            self.games.append((moves, self.rewards["player_0"], self.rewards["player_1"]))


def test_both_seats_get_the_result_of_every_connect_four_game_once():
    games, steps = [], defaultdict(list)
    runner = et.Runner(lambda: Scorer(games), num_envs=3)
    for _ in range(60):
        batch = runner.sample(5).batch()
        columns = (batch[name] for name in ("eps_id", "agent_id", "t", "rewards", "terminateds"))
        for game, seat, *step in zip(*columns, strict=True):
            steps[game, seat].append(step)

    found = []
    for game in {game for (game, _), rows in steps.items() if rows[-1][2]}:
        seats = steps[game, "player_0"], steps[game, "player_1"]
        for rows in seats:
            assert rows[:-1] == [[t, 0, False] for t in range(len(rows) - 1)]
            assert rows[-1][::2] == [len(rows) - 1, True]
        found.append((len(seats[0]) + len(seats[1]), seats[0][-1][1], seats[1][-1][1]))
    assert len(games) > 25
    assert sorted(found) == sorted(games)
