"""Replayed sequences and joint steps equal a naive ledger, over random schedules and cuts."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.collecting.actors import RandomActor
from everyturn.core.collecting.collector import Collector
from everyturn.core.experience.discounts import Discount
from everyturn.core.replay.sequences import Sequences
from everyturn.parts.teams.joint_steps import JointSteps
from tests.core.collecting.test_ticks import Stated
from tests.core.replay.test_replay_ledger import KINDS, through_a_file, views_for
from tests.schedules import (
    Schedules,
    check_row,
    check_views,
    key_of,
    keys_of,
    steps_of,
)
from tests.toys import Toy, counting


@dataclass(eq=False)
class JointStep:
    """From a tick at which any member of a team acts to the next such tick."""

    tick: int
    acting: dict  # the steps that begin, by agent
    reward: float
    discount: float
    following: dict  # the steps that begin next, by agent
    cut: dict  # the steps that are truncated meanwhile, by agent
    usable: bool  # whether all that it depends on has closed, and it is known who would act next
    successor: "JointStep | None" = None

    @property
    def later(self):
        """The observations to bootstrap from, by agent."""
        return {a: x.obs for a, x in self.following.items()} | {
            a: x.new_obs for a, x in self.cut.items()
        }


def joint_steps_of(steps, over, gamma, by_tick):
    """From the `steps` that a team took in one episode, which may be `over`."""
    ticks, found, turns = sorted({step.tick for step in steps}), [], False
    paid = [(step.tick + k + 1, reward) for step in steps for k, reward in step.payments]
    for tick, until in zip(ticks, [*ticks[1:], None], strict=False):
        acting = {step.agent: step for step in steps if step.tick == tick}
        following = {step.agent: step for step in steps if step.tick == until}
        whole = over or (bool(following) and all(x.closed for x in steps if x.tick <= until))
        ends = {x: x.tick + x.duration for x in steps if x.truncated}
        if following:
            turns = turns or any(tick + x.duration > until for x in acting.values())
        else:
            until = max([*ends.values(), *(when for when, x in paid if x), 0])
        cut = {x.agent: x for x, end in ends.items() if tick < end <= until}
        at_once = len({ends[x] for x in cut.values()} | {x.tick for x in following.values()}) == 1
        known = not cut or len(cut | following) == 1 or (at_once and not turns)
        weight = gamma if by_tick else 1
        reward = sum(x * weight ** (when - tick - 1) for when, x in paid if tick < when <= until)
        discount = gamma ** (until - tick if by_tick else 1) if cut or following else 0
        found.append(JointStep(tick, acting, reward, discount, following, cut, whole and known))
    for step, successor in pairwise(found):
        step.successor = None if step.cut else successor
    return found


class Declared(Stated):
    possible_agents = tuple(range(16))

    def _name(self, index):
        return index


class DeclaredSchedules(Schedules):
    def __call__(self):
        self.envs.append(Declared(self.seed, len(self.envs), longest=15, **self.options))
        return self.envs[-1]

    def joint_ledger(self, team, late_rewards, gamma, by_tick):
        """The team's joint steps that are whole, by the keys of their observations."""
        found = {}
        for env in self.envs:
            for episode, ticks in enumerate(env.transcripts):
                steps = steps_of(ticks, late_rewards, (env.number, episode))
                steps, over = (
                    [x for x in steps if x.agent in team],
                    ticks is not env.transcripts[-1],
                )
                for step in joint_steps_of(steps, over, gamma, by_tick):
                    if step.usable:
                        found[keys_by_agent({a: x.obs for a, x in step.acting.items()})] = step
        return found


def keys_by_agent(observations):
    return frozenset((agent, key_of(obs)) for agent, obs in observations.items())


@pytest.mark.parametrize("seed", range(12))
def test_sequences_are_an_agents_own_stored_steps(seed):
    rng, kind, late_rewards = np.random.default_rng(seed), KINDS[seed % 4], seed % 3 == 2
    envs, capacity = Schedules(seed, **kind), [3, 10, 40][seed % 3]
    runner = et.Runner(envs, num_envs=2, seed=seed, late_rewards=late_rewards)
    buffer = et.ReplayBuffer(capacity, seed=seed, views=views_for(kind))
    sequences = Sequences(buffer)
    for _ in range(20):
        buffer.add(runner.sample(rng.choice([1, 2, 3, 12])))
        if not (ledger := envs.ledger(late_rewards)):
            continue
        stored = [ledger[key] for key in set(keys_of(buffer.sample(25 * capacity)))]
        length, burn_in = int(rng.integers(1, 6)), int(rng.integers(4))
        grid, _ = sequences.draw(6, length, 1.0)
        earlier = sequences.links().before(grid[0], burn_in)
        batch = sequences.read(whole := np.concatenate([earlier, grid]), Discount(0.9))
        keys = keys_of(batch)
        for column in range(6):
            (places,) = whole[:, column].nonzero()
            assert places.tolist() == list(range(places[0], places[-1] + 1))
            steps = [ledger[keys[row]] for row in places * 6 + column]
            assert [step.successor for step in steps[:-1]] == steps[1:]
            for row, step in zip(places * 6 + column, steps, strict=True):
                assert step in stored
                check_row(batch, row, step)
                check_views(batch, row, step)
            # Only the episode's start or the buffer's end shortens a burn-in or a sequence.
            at_start = not (steps[0].history and steps[0].history[-1] in stored)
            assert at_start or places[0] == 0
            assert at_start or places[-1] == len(whole) - 1 or steps[-1].successor not in stored
    assert len(ledger) > 2 * capacity


class Recorder(et.Algorithm):
    """It acts at random, and shows `watch` the network and the batch of each update."""

    replay: tk.Replay
    watch: object

    def data(self):
        return self.replay

    def network(self, spec):
        return tk.Network(spec, 1)

    def actor(self, net):
        return lambda decision: decision.uniform()

    def loss(self, net, batch, update):
        self.watch(net, batch)
        return next(net.parameters()).sum() * 0


def test_each_step_weighs_the_same_wherever_it_lies_in_its_episode():
    weights = Counter()

    def watch(net, batch):
        for t, weight in zip(batch["t"].tolist(), batch["weights"].tolist(), strict=True):
            weights[t] += weight

    replay = tk.Replay(sequence_length=4, batch_size=160_000, train_every=12, learning_starts=0)
    algorithm = Recorder(replay=replay.with_columns("t"), watch=watch)
    et.Trainer(lambda: Toy(length=6), algorithm).train(12)
    assert weights == pytest.approx(dict.fromkeys(range(6), 1 / 6), abs=0.005)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(("beta", "share"), [(0, 3 / 4), (1, 1 / 2)])
def test_sequences_are_drawn_by_their_errors_which_the_weights_undo(joint, beta, share):
    """The errors are 1 in the first episode and -3 in the second. Those of padding do not count."""
    shares, sizes = [], iter([1] * 5 + [-3] * 20)

    class Erring(Recorder):
        def loss(self, net, batch, update):
            obs = batch.by_member([batch.policies[0]["obs"]]) if joint else batch["obs"]
            errors, weights = obs.flatten(), batch["weights"]
            shares.append(batch.mean(errors == -3) / weights.sum())
            return tk.Loss(next(net.parameters()).sum() * 0, {}, errors.where(weights > 0, 99))

    replay = tk.Replay(sequence_length=3, batch_size=60_000, learning_starts=8, updates=2)
    replay = replay.replace(joint=joint, prioritized=True, priority_alpha=1, priority_beta=beta)
    algorithm = Erring(replay=replay.with_columns("obs"), watch=None)
    et.Trainer(lambda: Toy(length=4, observe=lambda t: counting(next(sizes))), algorithm).train(8)
    assert shares == pytest.approx([1 / 2, share], abs=0.015)


class Tally(nn.Module):
    """Its state is the sum of the serial numbers that it has seen, times `scale`."""

    state_size = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, batch):
        state = batch["state_in"] + self.scale * batch["obs"][:, -1:]
        return state, state


def tally(steps):
    return sum(key_of(step.obs)[1] for step in steps)


@pytest.mark.parametrize(
    ("burn_in", "first_states"),
    [(0, [0, 1, 3, 6, 10]), (2, [0, 10, 30, 51, 73]), (9, [0, 10, 30, 60, 100])],
)
def test_a_burn_in_renews_the_stored_state_with_the_present_weights(burn_in, first_states):
    """The observations are 1, 2, 3 and so on. They counted once, and now count ten times."""
    batches, model = [], Tally()
    replay = tk.Replay(sequence_length=2, burn_in=burn_in, learning_starts=6, columns="t")
    algorithm = Recorder(replay=replay, watch=lambda net, batch: batches.append(batch))
    trainer = et.Trainer(lambda: Toy(observe=lambda t: counting(t + 1)), algorithm, model=model)
    trainer.train(5)
    model.scale.fill_(10)
    trainer.train(1)
    (batch,) = batches
    firsts = batch["t"][:128].tolist()
    assert set(firsts) == set(range(5))
    assert batch["state_in"][:, 0].tolist() == [first_states[t] for t in firsts]
    assert batch.next["state_in"][:, 0].tolist() == [first_states[t] + 10 * t + 10 for t in firsts]


def test_prepare_may_call_a_recurrent_network_on_its_steps():
    class Preparing(Recorder):
        def prepare(self, net, batch):
            return {"tally": net.features(batch)[:, 0]}

    def watch(net, batch):
        found.update(zip(batch["t"].tolist(), batch["tally"].tolist(), strict=True))

    found, replay = {}, tk.Replay(sequence_length=2, learning_starts=5, columns="t")
    algorithm = Preparing(replay=replay, watch=watch)
    et.Trainer(lambda: Toy(observe=lambda t: counting(t + 1)), algorithm, model=Tally).train(5)
    assert found == {0: 1, 1: 3, 2: 6, 3: 10, 4: 15}


def check_joint_sequence(ledger, acting, later, rewards, discounts):
    """Each argument has one entry for each joint step of a sequence. Returns those steps."""
    steps = [ledger[keys_by_agent(each)] for each in acting]
    assert [step.successor for step in steps[:-1]] == steps[1:]
    assert list(map(keys_by_agent, later)) == [keys_by_agent(step.later) for step in steps]
    np.testing.assert_allclose(rewards, [step.reward for step in steps], atol=1e-5)
    np.testing.assert_allclose(discounts, [step.discount for step in steps], atol=1e-6)
    return steps


@pytest.mark.parametrize("seed", range(16))
def test_joint_steps_equal_the_ledger(seed):
    """Three of four agents are in the team, and their steps lie in two buffers."""
    rng, late_rewards, by_tick = np.random.default_rng(seed), seed % 2 == 1, seed % 3 == 1
    envs, team = DeclaredSchedules(seed, mixed_flags=True), [x for x in range(16) if x % 4 != 2]
    actors = {}

    def mapping(agent, spaces):
        return actors.setdefault(agent % 2, RandomActor(str(agent % 2), spaces))

    entropy, options = np.random.SeedSequence(seed), {"late_rewards": late_rewards}
    collector = Collector(envs, lambda *_: mapping, 3, entropy, **options)
    roomy, capacity = seed % 4 < 2, [5, 30][seed // 8]
    sources = [Sequences(et.ReplayBuffer(10_000 if roomy else 25)) for _ in range(2)]
    settings = {agent: sources[agent % 2] for agent in team}, capacity, 0.5 * (seed % 5 == 0), rng
    joint, drawn = JointSteps(*settings), 0
    for source in sources:
        log = collector.writer_of(mapping(sources.index(source), collector.spaces(0))).log
        source.buffer._reserve(log.obs_layout, log.action_layout)
    for turn in range(20):
        rollout = collector.sample(rng.choice([1, 1, 2, 3, 12]))
        for actor, log, *_ in rollout._parts:
            joint.expect(log, log.closed(), sources[int(actor)].ring.added)
            sources[int(actor)].buffer.add(SimpleNamespace(logs=[log]))
        joint.settle(rollout.logs, [each.eps_id for each in rollout._results])
        ledger = envs.joint_ledger(team, late_rewards, 0.9, by_tick)
        assert len(joint) == min(len(ledger), capacity)
        reader = joint
        if turn % 3 == 0:
            (reader := JointSteps(*settings)).set_state(through_a_file(joint.get_state()))
        if not (sample := reader.draw(8, int(rng.integers(1, 6)), 1.0, Discount(0.9, by_tick))):
            assert not (roomy and ledger)
            continue
        for s, length in enumerate(np.count_nonzero(sample.entries, axis=0)):
            seen = [
                {a: sources[a % 2].ring.log.obs[0][x] for a, x in zip(team, rows, strict=True) if x}
                for rows in sample.rows[: length + 1, s]
            ]
            paid = sample.rewards[:length, s], sample.discounts[:length, s]
            drawn += len(check_joint_sequence(ledger, seen[:-1], seen[1:], *paid))
    assert len(ledger) > 2 * capacity
    assert drawn > 100
    assert roomy or all(source.ring.added > 2 * 25 for source in sources)


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize("seed", range(3))
def test_a_loss_gets_each_teams_joint_steps_with_its_members_states(seed):
    """Two teams of different sizes, and two policies that each play in both."""
    envs, late_rewards, counts = DeclaredSchedules(seed, masks="info"), seed == 1, Counter()
    teams = [[x for x in range(16) if x % 3], [x for x in range(16) if not x % 3]]
    discount_by = "env_step" if seed == 2 else "own_step"

    def watch(net, batch):
        (team,) = [each for each in teams if len(each) == batch["acting"].shape[1]]
        ledger, parts = envs.joint_ledger(team, late_rewards, 0.9, seed == 2), batch.policies
        obs = [steps["obs"] for steps in parts.values()]
        states = [net.policies[i].features(steps)[:, 0] for i, steps in parts.items()]
        actions = batch.by_member([steps["discrete"][:, 0] for steps in parts.values()])
        masks = [steps["action_mask"] for steps in parts.values()]

        def check_member(batch, row, agent, earlier, obs, mask):
            place = row, team.index(agent)
            assert batch.by_member(states)[place] == tally(earlier) + key_of(obs)[1]
            legal = (mask != 0) | (not mask.any())  # a final observation may allow nothing
            assert batch.by_member(masks)[place].tolist() == legal.tolist()

        def seen(batch, rows):
            pairs = zip(batch.by_member(obs)[rows], batch["acting"][rows], strict=True)
            return [{team[i]: x[i] for i in acting.nonzero()[:, 0]} for x, acting in pairs]

        for rows in torch.arange(12).view(3, 4).T:
            rows = rows[batch["weights"][rows] > 0]
            assert batch["continues"][rows].tolist() == [True] * (len(rows) - 1) + [False]
            paid = batch["rewards"][rows], batch["discounts"][rows]
            steps = check_joint_sequence(ledger, seen(batch, rows), seen(batch.next, rows), *paid)
            for row, step in zip(rows, steps, strict=True):
                counts[len(team)] += 1
                for agent, own in step.acting.items():
                    assert batch["global_state"][row].tolist() == [*own.episode, step.tick]
                    assert actions[row, team.index(agent)] == own.action
                    check_member(batch, row, agent, own.history, own.obs, own.mask)
                if step.successor:
                    assert batch.next["global_state"][row, 2] == step.successor.tick
                for agent, own in step.following.items():
                    check_member(batch.next, row, agent, own.history, own.obs, own.mask)
                for agent, own in step.cut.items():
                    counts["cut"] += 1
                    earlier = [*own.history, own]
                    check_member(batch.next, row, agent, earlier, own.new_obs, own.new_mask)
                    if agent == min(step.later):
                        later = own.duration * (key_of(own.obs) != key_of(own.new_obs))
                        assert batch.next["global_state"][row, 2] == own.tick + later

    replay = tk.Replay(joint=True, sequence_length=3, burn_in=seed, batch_size=12, buffer_size=6)
    replay = replay.replace(learning_starts=0, train_every=9, columns=("obs", "global_state"))
    trainer = et.Trainer(
        envs,
        Recorder(replay=replay, watch=watch, gamma=0.9, discount_by=discount_by),
        assign=lambda agent: f"p{agent % 2}",
        teams=teams,
        model=Tally,
        num_envs=3,
        late_rewards=late_rewards,
    )
    trainer.train(270)
    assert min(counts[len(team)] for team in teams) > 100
    assert counts["cut"] > 10
    assert all(
        x.sampler.buffer._ring.added > x.sampler.buffer._capacity
        for x in trainer._learners.values()
    )
