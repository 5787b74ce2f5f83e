"""What a policy that serves has seen of each agent."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from everyturn.core.collecting.actors import Actor
from everyturn.core.collecting.writer import LogWriter
from everyturn.core.envs.tick import Agent, Observations
from everyturn.core.experience import rules
from everyturn.core.experience.ids import Ids
from everyturn.core.spaces.layout import Array

_MOST_ROWS = 1024  # of a log, beyond twice those that are still needed


class _Before(NamedTuple):
    """Some agents' latest rows before they observed, and what those rows held."""

    agents: Sequence[Agent]
    heads: list[int]
    rows: Array


class Histories:
    """A log, as the runner keeps one, so that views and memory are the same as in training."""

    def __init__(self, actor: Actor) -> None:
        self.writer = LogWriter(actor, None, Ids())
        self.heads: dict[Agent, int] = {}  # each agent's latest row
        self._now = 0
        # For `undo`: the log's extra columns, and the rows that the last `observe` changed.
        self._columns: set[str] = set()
        self._before = _Before([], [], self.writer.log.rows[:0])

    def trial(self, agents: Sequence[Agent]) -> "Histories":
        """A copy of what is known of `agents`, in which to try something."""
        other, known = copy.copy(self), [each for each in agents if each in self.heads]
        other.writer, other.heads = copy.copy(self.writer), {x: self.heads[x] for x in known}
        other._shorten()
        return other

    def observe(self, agents: Sequence[Agent], seen: Observations, rewards: Array) -> Array:
        """Pay each agent's open step, and close it. Returns their new rows [N]."""
        if self.writer.log.size > _MOST_ROWS + 2 * len(self.heads) * (self.writer.history + 1):
            self._shorten()
        log, self._now = self.writer.log, self._now + 1
        self._columns = {*log.extras}
        if self.writer.actor.remembers:
            heads = [self.heads.get(agent, 0) for agent in agents]
            self._before = _Before(agents, heads, log.rows.take(heads))
        log.reserve(len(agents), len(agents))
        rows = log.append(len(agents))
        for agent, row, reward in zip(agents, rows.tolist(), rewards.tolist(), strict=True):
            head, self.heads[agent] = self.heads.get(agent, 0), row
            rules.pay(log.rows, log.payments, head, reward, self._now - 1)
            rules.observe(log.rows, head, row, self._now - 1)
        log.rows["agent"][rows] = list(map(log.ids.code, agents))
        self.writer.store(rows, seen)
        return rows

    def undo(self) -> None:
        """Take back the last `observe`. Nothing leads to its rows any more."""
        (agents, heads, rows), log = self._before, self.writer.log
        log.rows[heads], self._now = rows, self._now - 1
        log.extras = {name: each for name, each in log.extras.items() if name in self._columns}
        for agent, head in zip(agents, heads, strict=True):
            if head:
                self.heads[agent] = head
            else:
                self.heads.pop(agent, None)

    def only(self, agent: Agent, seen: Observations) -> Array:
        """Make the log hold nothing but `seen`, as first observations. Returns their rows [N]."""
        log = self.writer.log
        log.size, self._columns = 1, {*log.extras}
        rows = log.append(count := len(seen.places))
        log.rows["agent"][1 : count + 1] = log.ids.code(agent)
        self.writer.store(slice(1, count + 1), seen)
        return rows

    def _shorten(self) -> None:
        writer, heads = self.writer, np.array([*self.heads.values()], np.int64)
        writer.log, heads = writer.log.cut(heads, writer.history)
        self.heads = dict(zip(self.heads, heads.tolist(), strict=True))
        # Those that were forgotten must not pile up among the ids.
        old, writer.log.ids = writer.log.ids, Ids()
        own = writer.log.rows["agent"][: writer.log.size]
        own[1:] = [writer.log.ids.code(old.values[each]) for each in own[1:].tolist()]
