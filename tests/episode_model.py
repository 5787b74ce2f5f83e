"""A state machine that changes an episode, and checks it against a naive model of the uncut run."""

import pickle
import random
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import everyturn as et


class Run:
    """Everything that was ever passed to an episode, with the tick of each event."""

    def __init__(self):
        self.now, self.over = 0, False
        self.seen, self.acted, self.paid, self.ended = [], [], [], {}
        self.late = []  # the agent, the tick of its last action, and a reward after its end

    def agent(self, name, end):
        """As things stood after tick `end`: observations by tick, and a dict for each step."""
        seen = {tick: obs for tick, agent, obs in self.seen if agent == name and tick <= end}
        steps, last = [], self.ended.get(name, (end + 1,))[0]
        for tick, agent, action in self.acted:
            if agent == name and tick <= end:
                place = max(each for each in seen if each < tick)
                closes = min([each for each in seen if each >= tick] + [last])
                if closes == last <= end:
                    seen.setdefault(last, seen[place])
                paid = [
                    r for at, to, r in self.paid if to == name and tick <= at <= min(closes, end)
                ]
                if closes <= end:
                    paid += [r for to, at, r in self.late if (to, at) == (name, tick)]
                steps.append({"at": place, "closes": closes, "action": action, "reward": sum(paid)})
        return seen, steps


class Chunk(NamedTuple):
    episode: object
    start: int
    end: int
    lookback: int  # on the environment's clock
    oldest: dict  # each agent's first step that is still kept


def listed(batch):
    """A batch as a list of items, whether or not it is made of arrays."""
    if isinstance(batch, dict):
        return [
            dict(zip(batch, row, strict=True))
            for row in zip(*map(listed, batch.values()), strict=True)
        ]
    if isinstance(batch, tuple):
        return list(zip(*map(listed, batch), strict=True))
    return [plain(each) for each in batch]


def plain(item):
    if isinstance(item, dict):
        return {key: plain(part) for key, part in item.items()}
    return (
        tuple(map(plain, item))
        if isinstance(item, tuple)
        else getattr(item, "tolist", lambda: item)()
    )


class Episodes(RuleBasedStateMachine):
    """`chunks` cover the run, and the last one takes the steps."""

    @initialize(seed=st.integers(0, 2**32), nested=st.booleans(), single=st.booleans())
    def begin(self, seed, nested, single):
        self.rng, self.nested, self.single = random.Random(seed), nested, single
        self.run, self.serial, self.open = Run(), 0, set()
        obs = self._observe(["a"] if single else self.rng.sample("abc", self.rng.randint(1, 2)))
        if single:
            episode = et.SingleAgentEpisode()
            episode.add_env_reset(obs["a"], {"of": plain(obs["a"])})
        else:
            episode = et.MultiAgentEpisode()
            episode.add_env_reset(
                observations=obs, infos={a: {"of": plain(o)} for a, o in obs.items()}
            )
        self.chunks = [Chunk(episode, 0, 0, 0, dict.fromkeys("abc", 0))]

    def _value(self):
        self.serial += 1
        return (
            {"k": self.serial, "p": (np.array([self.serial, 0.5]), 1)}
            if self.nested
            else self.serial
        )

    def _observe(self, agents):
        obs = {agent: self._value() for agent in agents}
        self.run.seen += [(self.run.now, agent, plain(each)) for agent, each in obs.items()]
        self.open -= set(agents)
        return obs

    def _some(self, agents, chance):
        return [agent for agent in agents if self.single or self.rng.random() < chance]

    @rule(count=st.integers(1, 3))
    def step(self, count):
        run, rng, names = self.run, self.rng, "a" if self.single else "abc"
        for _ in range(count):
            if run.over:
                return
            run.now += 1
            live = [agent for agent in names if agent not in run.ended]
            known = {agent for _, agent, _ in run.seen}
            actions = {
                a: self._value()
                for a in self._some([a for a in live if a in known - self.open], 0.85)
            }
            run.acted += [(run.now, agent, plain(each)) for agent, each in actions.items()]
            self.open |= set(actions)
            rewards = {agent: rng.randint(-8, 8) / 4 for agent in self._some(names, 0.6)}
            self._pay(rewards)
            obs = self._observe(self._some(live, 0.5))
            known |= set(obs)
            ends = {a: rng.random() < 0.5 for a in live if a in known and rng.random() < 0.07}
            flags = [{a: True for a in ends if ends[a] == kind} for kind in (True, False)]
            if not ends and rng.random() < 0.04:
                kind = rng.random() < 0.5
                ends, flags[not kind] = {a: kind for a in live if a in known}, {"__all__": True}
            run.ended |= {agent: (run.now, kind) for agent, kind in ends.items()}
            run.over = known <= set(run.ended)
            infos = {agent: {"of": plain(each)} for agent, each in obs.items()}
            outputs = {agent: {"v": each} for agent, each in actions.items()}
            episode = self.chunks[-1].episode
            if self.single:
                ended = {"terminated": bool(flags[0]), "truncated": bool(flags[1])}
                episode.add_env_step(
                    obs["a"],
                    actions["a"],
                    rewards["a"],
                    infos["a"],
                    **ended,
                    extra_model_outputs=outputs["a"],
                )
            else:
                ended = {"terminateds": flags[0], "truncateds": flags[1]}
                episode.add_env_step(
                    obs, actions, rewards, infos, **ended, extra_model_outputs=outputs
                )
            self.chunks[-1] = self.chunks[-1]._replace(end=run.now)

    def _pay(self, rewards):
        """Takes out of `rewards` those that the latest chunk must refuse."""
        run, chunk = self.run, self.chunks[-1]
        for agent, reward in list(rewards.items()):
            acted = [tick for tick, name, _ in run.acted if name == agent]
            if not (reward and acted and agent in run.ended):
                run.paid.append((run.now, agent, reward))
            elif run.agent(agent, run.now)[1][-1]["closes"] > chunk.start:
                run.late.append((agent, acted[-1], reward))
            else:
                with pytest.raises(ValueError, match="last step is in an earlier chunk"):
                    chunk.episode.add_env_step({}, {}, {agent: rewards.pop(agent)})

    def _part(self, chunk, episode, start, end, lookback):
        """What lookback is asked for can be no more than what the source has."""
        closed = {a: sum(s["closes"] <= start for s in self.run.agent(a, start)[1]) for a in "abc"}
        oldest = {agent: max(chunk.oldest[agent], closed[agent] - lookback) for agent in closed}
        return Chunk(
            episode, start, end, min(lookback, chunk.lookback + start - chunk.start), oldest
        )

    @rule(lookback=st.integers(0, 4))
    def cut(self, lookback):
        last = self.chunks[-1]
        if not self.run.over:
            self.chunks.append(
                self._part(last, last.episode.cut(lookback), last.end, last.end, lookback)
            )
            self.check(last)

    @rule(share=st.floats(0, 1), lookback=st.integers(0, 4))
    def split(self, share, lookback):
        last = self.chunks[-1]
        at = min(int(share * (last.end - last.start + 1)), last.end - last.start - self.run.over)
        if at >= 0:
            tail = last.episode.slice(slice(at, None), len_lookback_buffer=lookback)
            self.chunks[-1:] = [
                last._replace(episode=last.episode[:at], end=last.start + at),
                self._part(last, tail, last.start + at, last.end, lookback),
            ]
            self.check(self.chunks[-2])
            self.check(last)

    @rule()
    def concat(self):
        if len(self.chunks) > 1:
            later, earlier = self.chunks.pop(), self.chunks.pop()
            earlier.episode.concat_episode(later.episode)
            self.chunks.append(earlier._replace(end=later.end))
            self.later = later  # must stay as it is, whatever happens to the whole
            self.late_by_then = len(self.run.late)

    @rule()
    def to_numpy(self):
        self.chunks[-1].episode.to_numpy()

    @rule()
    def round_trip(self):
        last = self.chunks[-1]
        state = pickle.loads(pickle.dumps(last.episode.get_state()))
        self.chunks[-1] = last._replace(episode=type(last.episode).from_state(state))

    @invariant()
    def latest_chunk_agrees(self):
        self.check(self.chunks[-1])

    def teardown(self):
        if hasattr(self, "chunks"):
            batch = et.to_batch([chunk.episode for chunk in self.chunks])
            steps = [step for name in "abc" for step in self.run.agent(name, self.run.now)[1]]
            closed = [
                str((step["action"], float(step["reward"])))
                for step in steps
                if step["closes"] <= self.run.now
            ]
            rows = zip(listed(batch["actions"]), batch["rewards"].tolist(), strict=True)
            assert sorted(map(str, rows)) == sorted(closed)
        if hasattr(self, "later"):
            del self.run.late[self.late_by_then :]
            self.check(self.later)

    def check(self, chunk):
        episode, start, end, lookback, _ = chunk
        agents = {name: found for name in "abc" if (found := self.run.agent(name, end))[0]}
        assert len(episode) == end - start
        assert episode.is_done == (self.run.over and end == self.run.now)
        if self.single:
            return self._check_member(episode, "a", chunk, *agents["a"])
        assert episode.agent_ids == set(agents)
        for name, found in agents.items():
            self._check_member(episode.agent_episodes[name], name, chunk, *found)

        ticks = range(start - lookback, end + 1)
        whole = {"indices": slice(-lookback, None), "neg_index_as_lookback": True}
        seen = [
            {a: each[tick] for a, (each, _) in agents.items() if tick in each} for tick in ticks
        ]
        assert list(map(plain, episode.get_observations(**whole, return_list=True))) == seen
        assert episode.get_infos(**whole, return_list=True) == [
            {a: {"of": obs} for a, obs in row.items()} for row in seen
        ]
        getters = {"action": episode.get_actions, "reward": episode.get_rewards}
        for column, getter in getters.items():
            values = {
                a: [s[column] for s in steps if s["at"] in ticks]
                for a, (_, steps) in agents.items()
            }
            assert {a: listed(each) for a, each in getter(**whole).items()} == {
                a: each for a, each in values.items() if each
            }
        index = self.rng.randint(-9, 9)
        tick = start + index if index >= 0 else end + index
        mine = [s["at"] for _, steps in agents.values() for s in steps if s["closes"] > start]
        reached = tick >= min([start - lookback, *mine])
        latest = {
            a: next(
                (s["action"] for s in steps[chunk.oldest[a] :] if s["at"] == tick and reached),
                "pad",
            )
            for a, (_, steps) in agents.items()
        }
        assert plain(episode.get_extra_model_outputs("v", index, fill="pad")) == latest
        own = {
            a: [s["reward"] for s in steps if s["closes"] > start]
            for a, (_, steps) in agents.items()
        }
        found = episode.get_rewards(slice(0, None), env_steps=False)
        assert {a: listed(each) for a, each in found.items()} == {
            a: each for a, each in own.items() if each
        }

        def waiting(tick):
            steps = [step for name in agents for step in self.run.agent(name, tick)[1]]
            return sum(step["reward"] for step in steps if step["closes"] > tick)

        paid = sum(reward for tick, _, reward in self.run.paid if start < tick <= end)
        for name, _, reward in self.run.late:  # it counts where its step closes
            paid += reward * (start < self.run.agent(name, self.run.now)[1][-1]["closes"] <= end)
        assert episode.get_return(True) == paid + waiting(start)
        assert episode.get_return() == paid + waiting(start) - waiting(end)
        return None

    def _check_member(self, member, name, chunk, seen, steps):
        closed = [step for step in steps if step["closes"] <= chunk.end]
        before = sum(step["closes"] <= chunk.start for step in closed)
        kept = member.actions.lookback
        assert kept == before - chunk.oldest[name]
        assert (member.t_started, member.t) == (before, len(closed))
        closed = closed[before - kept :]
        whole = {"indices": slice(-9, None), "neg_index_as_lookback": True}
        obs = [seen[step["at"]] for step in closed] + [seen[max(seen)]]
        assert listed(member.get_observations(**whole)) == obs
        assert listed(member.get_actions(**whole)) == [step["action"] for step in closed]
        assert listed(member.get_rewards()) == [step["reward"] for step in closed[kept:]]
        tick, terminated = self.run.ended.get(name, (chunk.end + 1, None))
        assert (member.is_terminated, member.is_truncated) == (
            (terminated, not terminated) if tick <= chunk.end else (False, False)
        )


def run_schedule(seed, operations=8):
    """The same machine under plain random choices, which is quicker for very many schedules."""
    rng, machine = random.Random(seed), Episodes()
    machine.begin(seed, rng.random() < 0.3, rng.random() < 0.15)
    moves = [lambda: machine.step(rng.randint(1, 3))] * 4 + [
        lambda: machine.cut(rng.randint(0, 4)),
        lambda: machine.cut(rng.randint(0, 1)),
        lambda: machine.split(rng.random(), rng.randint(0, 4)),
        machine.concat,
        machine.concat,
        machine.to_numpy,
        machine.round_trip,
    ]
    for move in [moves[0], *rng.choices(moves, k=operations - 1)]:
        move()
        machine.latest_chunk_agrees()
    machine.teardown()
