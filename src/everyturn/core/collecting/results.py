"""The episodes that ended, kept as arrays until someone reads one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.ids import Ids
from everyturn.core.spaces.layout import Array


@dataclass(slots=True)
class AgentsWithoutSlot:
    """What an episode knows of the agents that have no slot yet, or have left theirs."""

    returns: dict[Agent, float] = field(default_factory=dict)
    played: list[tuple[int, Agent, str]] = field(default_factory=list)  # rank, agent, actor
    first_paid: dict[Agent, int] = field(default_factory=dict)  # the tick, for those with no slot

    def pay(self, agent: Agent, reward: float) -> None:
        self.returns[agent] = self.returns.get(agent, 0.0) + reward


class Ended(NamedTuple):
    """N episodes that ended, out of `num_envs`."""

    episodes: Array  # [N] of `rules.EPISODE`
    slots: Array  # [N, A] of `rules.SLOT`
    without_slot: Mapping[int, AgentsWithoutSlot]  # by the `order` of their episodes
    ids: Ids
    actors: Mapping[int, str]  # by writer
    num_envs: int
    numbers: list[dict[str, float]]  # for each episode, or empty if none has any
    elapsed: Sequence[float] = ()  # for each episode, or empty without a clock

    def result(self, index: int) -> EpisodeResult:
        now, order, _, code, *_, terminated = self.episodes.item(index)
        env, count = divmod(order, 1 << 32)
        others, ids = self.without_slot.get(order) or AgentsWithoutSlot(), self.ids.values
        returns, played = dict(others.returns), list(others.played)
        for _, total, _, rank, _, agent, writer, *_ in self.slots[index].tolist():
            if writer:
                played.append((rank, ids[agent], self.actors[writer]))
                returns[ids[agent]] = returns.get(ids[agent], 0.0) + total
        actors = {agent: actor for _, agent, actor in sorted(played)}
        returns = dict.fromkeys(actors, 0.0) | returns  # in the order in which they appeared
        number = count * self.num_envs + env
        own = self.numbers[index] if self.numbers else {}
        time = self.elapsed[index] if self.elapsed and math.isfinite(self.elapsed[index]) else None
        return EpisodeResult(ids[code], number, now, bool(terminated), returns, actors, own, time)


class Results(Sequence[EpisodeResult]):
    """With thousands of short games, most results are only ever counted."""

    def __init__(self) -> None:
        self._entries: list[tuple[Ended, int]] = []

    def add(self, ended: Ended) -> None:
        self._entries += zip(itertools.repeat(ended), range(len(ended.episodes)))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [ended.result(row) for ended, row in self._entries[index]]
        return Ended.result(*self._entries[index])
