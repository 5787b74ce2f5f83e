"""Ticks from environments that answer with dicts: each agent gets a slot when it first observes."""

import functools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from everyturn.core.envs.adapter import NOT_AGENTS, AdapterGroup, Answer, GroupedEnvs
from everyturn.core.envs.tick import (
    Actions,
    Agent,
    ContractError,
    Info,
    Observations,
    SeedOf,
    Tick,
    checked_observations,
    checked_reward,
)
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Tree

_NO_INFO: Info = {}


@functools.lru_cache(maxsize=8)
def _no_ends(size: int, slots: int) -> tuple[Array, Array, Array, Array]:
    return (np.zeros((size, slots), bool),) * 2 + (np.zeros(size, bool),) * 2


@dataclass(slots=True)
class Seating:
    """The agents of one running episode."""

    places: dict[Agent, int] = field(default_factory=dict)  # of those that can be paid
    spaces: dict[Agent, AgentSpaces] = field(default_factory=dict)  # of those that have not ended
    ended: set[Agent] = field(default_factory=set)
    free: list[int] = field(default_factory=list)  # places that agents have left
    leaving: deque[tuple[int, Agent]] = field(default_factory=deque)  # with its last tick of pay
    now: int = -1

    def free_places(self) -> None:
        """Those of the agents that can no longer be paid."""
        while self.leaving and self.leaving[0][0] <= self.now:
            self.free.append(self.places.pop(self.leaving.popleft()[1]))


class SlottedEnvs(GroupedEnvs):
    """A slot is reused `patience` ticks after its agent ends, as that can be paid until then."""

    def __init__(self, group: AdapterGroup, keep_infos: bool, patience: int) -> None:
        self.group, self.size, self.objects = group, group.size, group.objects
        self.agents, self.single_agent = group.agents, False
        self._keep_infos, self._patience = keep_infos, patience
        self._seatings = [Seating() for _ in range(self.size)]
        self._agent_at: dict[int, Agent] = {}
        self._slots = 1
        self._asked = 0  # the environment to ask about a new agent
        # Bounded, since an environment may invent ids without end.
        self._spaces_of = functools.lru_cache(maxsize=2048)(self._ask_spaces)

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self._spaces_of(agent)

    def _ask_spaces(self, agent: Agent) -> AgentSpaces:
        return AgentSpaces.shared(*self.group.spaces(self._asked, agent))

    def reset(self, seed_of: SeedOf) -> Tick:
        return self._reset(np.arange(self.size), seed_of)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick | None:
        return self._reset(ended, seed_of) if len(ended) else None

    def _reset(self, ended: Array, seed_of: SeedOf) -> Tick:
        for env in ended.tolist():
            self._seatings[env] = Seating()
        seeds = [(env, seed_of(env)) for env in ended.tolist()]
        return self._scatter(ended, self.group.call("reset", seeds))

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        given: dict[int, dict[Agent, Tree]] = {env: {} for env in envs.tolist()}
        size, agent_at = self.size, self._agent_at
        for spaces, places, columns in actions:
            values = spaces.actions.unstack(columns, len(places))
            for place, action in zip(places.tolist(), values):  # noqa: B905 (a keyword is slow)
                given[place % size][agent_at[place]] = action
        answers = self.group.call("step", given.items())
        return self._usual(envs, answers) or self._scatter(envs, answers)

    def _usual(self, envs: Array, answers: list[Answer]) -> Tick | None:
        """What `_scatter` gives, more quickly, if nobody joins or ends and all have one space."""
        size, seatings, only = self.size, self._seatings, None
        rewards, timed = [0.0] * (size * self._slots), answers[0].time is not None
        observers, seen, infos, payments = [], [], [], []
        try:
            for env, answer in zip(listed := envs.tolist(), answers):  # noqa: B905
                seating = seatings[env]
                if answer.ended or answer.over or seating.leaving:
                    return None
                places = seating.places
                for agent, reward in answer.rewards.items():
                    if type(reward) not in (float, int) or not -3e38 < reward < 3e38:
                        reward = checked_reward(reward)
                    rewards[env * self._slots + places[agent] // size] = reward
                for agent, obs in answer.obs.items():
                    if seating.spaces[agent] is not only:
                        if only:
                            return None
                        only = seating.spaces[agent]
                    observers.append(places[agent])
                    seen.append(obs)
                    infos.append(answer.infos.get(agent, _NO_INFO) if answer.infos else _NO_INFO)
                if timed:
                    for agent, amount, time in answer.payments:
                        payments.append((places[agent], amount, time))
                elif answer.time is not None:
                    return None
            if not only:
                return None
            found = checked_observations(
                only, np.array(observers), seen, infos, True, self._keep_infos
            )
        except (KeyError, BadValueError):
            return None
        for env in listed:
            seatings[env].now += 1
        paid = np.array(rewards, float).reshape(size, -1)
        tick = Tick(envs, [found], paid, *_no_ends(size, self._slots))
        if timed:
            tick.times, tick.payments = np.array([x.time for x in answers], float), payments
        return tick

    def _scatter(self, envs: Array, answers: list[Answer]) -> Tick:
        all_terminated, all_truncated = np.zeros(self.size, bool), np.zeros(self.size, bool)
        seen: dict[Any, list[tuple[int, Tree, Info, bool]]] = defaultdict(list)
        paid_places, amounts, ends, joined, unplaced, last_infos = [], [], [], [], [], []
        payments: list[tuple[int, float, float]] = []
        end_times: list[tuple[int, float]] = []
        timed = False
        for env, answer in zip(envs.tolist(), answers, strict=True):
            seating, ended, infos = self._seatings[env], answer.ended, answer.infos
            places, spaces_of, over = seating.places, seating.spaces, answer.over
            seating.now += 1
            if answer.time is not None:
                timed = True
                payments += [(places[x], y, time) for x, y, time in answer.payments if x in places]
                if ended:
                    end_times += [(places[x], y) for x, y in answer.end_times if x in spaces_of]
            for agent, reward in answer.rewards.items():
                if type(reward) not in (float, int) or not -3e38 < reward < 3e38:
                    try:
                        reward = checked_reward(reward)
                    except BadValueError as error:
                        raise ContractError(env, agent, error) from None
                if reward and agent in places:
                    paid_places.append(places[agent])
                    amounts.append(reward)
                    seen[spaces_of.get(agent)]  # groups act in the order of their first mention
                elif reward and agent in NOT_AGENTS:
                    problem = f"a reward under {agent!r} reaches no step. Pay each agent by its id"
                    raise ContractError(env, None, problem)
                elif reward:
                    unplaced.append((env, agent, float(reward), agent in seating.ended))
            for agent, obs in answer.obs.items():
                must_act = not (over or agent in ended)
                if (spaces := spaces_of.get(agent)) is None:
                    if agent in seating.ended and must_act:
                        problem = "it must act again after its end. Give it a new id"
                        raise ContractError(env, agent, problem)
                    if agent in seating.ended:
                        continue
                    spaces = self._seat(env, agent)
                    joined.append((places[agent], agent, spaces))
                seen[spaces].append((places[agent], obs, infos.get(agent, _NO_INFO), must_act))
            if not (ended or over or seating.leaving):
                continue
            (all_terminated if answer.terminated else all_truncated)[env] = over
            for agent in infos.keys() - answer.obs.keys() if self._keep_infos else ():
                if agent in spaces_of and infos[agent] and (over or agent in ended):
                    last_infos.append((places[agent], infos[agent]))
            for agent, terminated in ended.items():
                if spaces_of.pop(agent, None):
                    ends.append((places[agent], terminated))
                    seating.ended.add(agent)
                    seating.leaving.append((seating.now + self._patience, agent))
            seating.free_places()

        shape = self.size, self._slots
        rewards, flags = np.zeros(shape), np.zeros((2, *shape), bool)
        if amounts:
            rewards.T.flat[paid_places] = amounts
        for place, terminated in ends:
            flags[int(not terminated), place % self.size, place // self.size] = True
        observations = [self._checked(spaces, each) for spaces, each in seen.items() if each]
        ending = flags[0], flags[1], all_terminated, all_truncated
        tick = Tick(envs, observations, rewards, *ending, joined, unplaced, last_infos)
        if timed:
            tick.times = np.array([answer.time for answer in answers], float)
            tick.payments, tick.end_times = payments, end_times
        return tick

    def _seat(self, env: int, agent: Agent) -> AgentSpaces:
        seating, self._asked = self._seatings[env], env
        place = seating.free.pop() if seating.free else len(seating.places) * self.size + env
        seating.places[agent], self._agent_at[place] = place, agent
        seating.spaces[agent] = spaces = self.spaces(agent)
        self._slots = max(self._slots, place // self.size + 1)
        return spaces

    def _checked(self, spaces: AgentSpaces, entries: list[Any]) -> Observations:
        places, obs, infos, must_act = zip(*entries, strict=True)
        try:
            return checked_observations(
                spaces, np.array(places), obs, infos, must_act, self._keep_infos
            )
        except BadValueError as error:
            place = places[error.index]
            raise ContractError(place % self.size, self._agent_at[place], error) from None
