"""Which rows of a table are steps, and what each collects and leads to, by the rules of the log."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from everyturn.core.experience.rules import TERMINATED, TRUNCATED
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError


class Block(NamedTuple):
    """Whole episodes, as arrays [N] sorted by episode, agent and time. NaN is a missing value."""

    episode: Array
    agent: Array
    time: Array
    values: Mapping[str, Mapping[str, Array]]  # by role, such as "obs", and then by column
    error: Callable[[int, str, str], UsageError]  # for a row here, a column and a problem

    def refuse(self, bad: Array, name: str, problem: str) -> None:
        if bad.any():
            raise self.error(int(bad.argmax()), name, problem)

    def require(self, role: str, rows: Array) -> None:
        for name, values in self.values[role].items():
            self.refuse(np.isnan(values) & rows, name, "the value is missing.")

    def where(self, role: str, holds: Callable[[Array], Array]) -> Array:
        """[N]: whether something `holds` for any column of a role."""
        return sum(map(holds, self.values[role].values()), np.zeros(len(self.time), bool))


class Steps:
    """The S steps of a block of N rows.

    A row with an action opens a step, which the agent's next observation closes. A row without one
    pays its reward to the agent's latest step, and may have its final observation. `ends` is the
    status of an agent whose end no flag tells, or 0.
    """

    def __init__(self, block: Block, ends: int, episode_column: str) -> None:
        self._block, index = block, np.arange(len(block.time))
        new_episode = np.diff(block.episode, prepend=-1) != 0
        new_agent = new_episode | (np.diff(block.agent, prepend=-1) != 0)
        self._episodes, self._episode = np.flatnonzero(new_episode), new_episode.cumsum() - 1
        self._agents, self._agent = np.flatnonzero(new_agent), new_agent.cumsum() - 1
        self.acts = acts = block.where("action", np.isfinite)
        self.sees = sees = acts | block.where("obs", np.isfinite)
        flagged, self.episode_end = self._ends(ends)
        self.status = np.where(flagged, flagged, self.episode_end)  # [N], of the row's agent
        block.refuse(
            self.status == 0,
            episode_column,
            'nothing says how this episode ends. Give ends="terminated" if nothing follows an '
            'episode\'s last row, or ends="truncated" if the process goes on and the log stops.',
        )
        last_seen = index == self._of_agent(np.where(sees, index, -1))
        self.is_step = is_step = acts & ~(last_seen & (self.status == TRUNCATED))
        block.require("obs", sees)
        block.require("action", acts | (sees & ~last_seen))
        block.require("reward", is_step | ~sees)
        for role in ("info", "probability", "mask"):
            block.require(role, is_step)

        # [N]: the agent's latest action, and whether it has made one, and that is a step.
        self.latest = np.maximum.accumulate(np.where(acts, index, 0))
        self.acted = acts[self.latest] & (self.latest >= self._agents[self._agent])
        self.credited = self.acted & is_step[self.latest]
        self.step = is_step.cumsum() - 1  # [N]: which step a row that is credited pays
        self.tick = self._ticks()
        self.last_tick = self._of_episode(self.tick + is_step)  # [N]

        self.rows = rows = np.flatnonzero(is_step)  # [S], as all that follow
        seen, repeats = np.append(np.flatnonzero(sees), 0), last_seen[rows]
        self.following = after = np.where(repeats, rows, seen[sees.cumsum()[rows]])
        self.is_first = np.diff(self._agent[rows], prepend=-1) != 0
        self.is_last = np.diff(self._agent[rows], append=-1) != 0
        # With no final observation, an agent ends at its flag, or else with its episode.
        end_tick = np.where(flagged, self._of_agent(self.tick + is_step), self.last_tick)
        end_time = np.where(flagged, self._of_agent(block.time), self._of_episode(block.time))
        self.new_tick = np.where(repeats, end_tick[rows], self.tick[after])
        self.new_time = np.where(repeats, end_time[rows], block.time[after])

    def collected(self, values: Array) -> Array:
        """[S]: the sum of the `values` [N] that each step is paid."""
        paid = np.nan_to_num(values[self.credited])
        return np.bincount(self.step[self.credited], paid, len(self.rows))

    def _of_agent(self, values: Array) -> Array:
        """[N]: the largest of `values` [N] among the rows of the same agent."""
        return np.maximum.reduceat(values, self._agents)[self._agent]

    def _of_episode(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self._episodes)[self._episode]

    def _ends(self, ends: int) -> tuple[Array, Array]:
        """[N]: the status that the flags of a row's agent give or else 0, and that of its episode.

        An episode ends as the agents of its last moment do, if they all have a flag.
        """
        block, index = self._block, np.arange(len(self.acts))
        goes_on, own = index < self._of_agent(np.where(self.acts, index, -1)), np.zeros_like(index)
        for role, status in (("truncated", TRUNCATED), ("terminated", TERMINATED)):
            block.require(role, self.acts)
            for name, flags in block.values[role].items():
                block.refuse(
                    (flags == 1) & goes_on,
                    name,
                    "this flags an end, but the agent acts again in the same episode. Flag only "
                    "its last row, and give what follows an end a new episode or agent id.",
                )
                own[self._of_agent(flags == 1)] = status
        at_end = block.time == self._of_episode(block.time)
        unflagged = self._of_episode(at_end & (own == 0))
        return own, np.where(unflagged, ends, self._of_episode(own * at_end))

    def _ticks(self) -> Array:
        """[N]: at how many earlier moments of its episode some agent acted."""
        order, moment = np.lexsort([self._block.time, self._episode]), np.zeros_like(self._episode)
        changes = (np.diff(self._block.time[order]) != 0) | (np.diff(self._episode[order]) != 0)
        moment[order[1:]] = changes.cumsum()
        anyone = np.bincount(moment, self.acts) > 0
        earlier = (anyone.cumsum() - anyone)[moment]
        return earlier + self._of_episode(-earlier)
