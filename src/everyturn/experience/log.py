"""The log: one row per observation, one array per leaf, linked per agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.experience import rules
from everyturn.spaces.layout import Array, Layout, Tree
from everyturn.spaces.masks import MASK

SINGLE_AGENT = "agent"  # the id of the agent of a single-agent environment
INFOS = "infos"
GLOBAL_STATE = "global_state"
LOGP = "action_logp"
STATE_IN, STATE_OUT = "state_in", "state_out"  # a recurrent model's, before and after a step
# The extra columns that arrive with an observation. The others arrive with the action.
OBSERVED = (MASK, GLOBAL_STATE, INFOS)


class Log:
    """The rows of agents that share their spaces. `rules` says what the bookkeeping means.

    Rows are only ever appended. `cut` reclaims them, by moving on with those still needed.
    """

    def __init__(self, obs: Layout, actions: Layout, capacity: int = 16) -> None:
        self.obs_layout, self.action_layout = obs, actions
        self.size = 1
        self.obs, self.actions = obs.zeros(capacity), actions.zeros(capacity)
        self.extras: dict[str, Array] = {LOGP: np.zeros(capacity, np.float32)}
        # The bookkeeping of a row lies in one cache line, and is copied in one call.
        self.numbers = np.zeros((capacity, 8), np.int64)
        self.objects = np.empty((capacity, 3), object)
        self._name_columns()
        self.t[0] = -1

    def _name_columns(self) -> None:
        # `episode` and `rank` order a batch: by episode, then by the agents' first appearance.
        self.status, self.prev, self.next, self.t, self.tick, self.episode, self.rank, rewards = (
            self.numbers.T
        )
        self.rewards = rewards.view(np.float64)
        self.eps_id, self.agent_id, self.delayed = self.objects.T

    @property
    def capacity(self) -> int:
        return len(self.numbers)

    def arrays(self) -> list[Array]:
        return [self.numbers, self.objects, *self.obs, *self.actions, *self.extras.values()]

    def grow(self, count: int) -> slice:
        """Add `count` rows of zeros."""
        start, self.size = self.size, self.size + count
        if self.size > len(self.numbers):
            self.resize(2 * self.size)
        return slice(start, self.size)

    def append(self, count: int) -> Array:
        """`grow`, with the new rows as an array."""
        return np.arange(self.grow(count).start, self.size)

    def resize(self, capacity: int) -> None:
        def resized(column: Array, name: str = "") -> Array:
            new = _blank(name, capacity, column)
            new[: len(column)] = column[:capacity]
            return new

        self.numbers, self.objects = resized(self.numbers), resized(self.objects)
        self.obs = [resized(column) for column in self.obs]
        self.actions = [resized(column) for column in self.actions]
        self.extras = {name: resized(column, name) for name, column in self.extras.items()}
        self._name_columns()

    def write_extra(self, name: str, rows: Array | slice, values: Array) -> None:
        """Write to an extra column, which the first write creates."""
        if name not in self.extras:
            self.extras[name] = _blank(name, self.capacity, values)
        self.extras[name][rows] = values

    def repeat(self, rows: Array) -> Array:
        """Copy the observations of `rows` to new rows of the same agents."""
        new = self.append(len(rows))
        observed = [self.extras[name] for name in OBSERVED if name in self.extras]
        for column in (self.episode, self.rank, self.eps_id, self.agent_id, *self.obs, *observed):
            column[new] = column[rows]
        return new

    def closed(self) -> Array:
        """The steps that this log delivers."""
        return (self.status[1 : self.size] == rules.CLOSED).nonzero()[0] + 1

    def in_order(self, rows: Array) -> Array:
        """`rows` by episode, agent and step, so that each agent's steps are neighbours."""
        return rows[np.lexsort((self.t[rows], self.rank[rows], self.episode[rows]))]

    def read(self, name: str, rows: Array, leaves: Sequence[int] | None = None) -> Tree:
        """A copy of one batch column at `rows`, of any shape.

        With `leaves`, a list of just those leaves of a nested column.
        """
        if name == "obs" or name == "actions":
            stored = self.obs if name == "obs" else self.actions
            if leaves is not None:
                return [stored[leaf].take(rows, axis=0) for leaf in leaves]
            layout = self.obs_layout if name == "obs" else self.action_layout
            return layout.join([column.take(rows, axis=0) for column in stored])
        if name in self.extras:
            return self.extras[name].take(rows, axis=0)
        if name == "rewards":
            return self.rewards[rows].astype(np.float32)
        if name in ("t", "eps_id", "agent_id"):
            return getattr(self, name)[rows]
        following = self.next[rows]
        if name == "durations":
            return self.tick[following] - self.tick[rows]
        if name == "new_obs":
            return self.read("obs", following, leaves)
        return (
            self.status[following]
            == {"terminateds": rules.TERMINATED, "truncateds": rules.TRUNCATED}[name]
        )

    def needed_by(self, rows: Array, history: int) -> Array:
        """Which rows [size] are `rows`, follow them, or lie up to `history` steps before them."""
        needed = np.zeros(self.size, bool)
        needed[rows] = needed[self.next[rows]] = True
        for _ in range(history):
            rows = self.prev[rows]
            needed[rows] = True
        needed[0] = False
        return needed

    def paste(self, source: "Log", rows: Array, places: Array) -> None:
        """Copy `rows` of `source` to `places[rows]` here. Links to rows placed at 0 are dropped.

        `places` is [source.size], and `places[0]` is 0.
        """
        targets = places[rows]
        self.numbers[targets] = source.numbers.take(rows, axis=0)
        self.objects[targets] = source.objects.take(rows, axis=0)
        self.prev[targets] = places[source.prev[rows]]
        self.next[targets] = places[source.next[rows]]
        for mine, theirs in zip(self.obs + self.actions, source.obs + source.actions, strict=True):
            mine[targets] = theirs.take(rows, axis=0)
        for name, column in source.extras.items():
            self.write_extra(name, targets, column.take(rows, axis=0))
        for name in self.extras.keys() - source.extras.keys():
            self.extras[name][targets] = _blank(name, 1, self.extras[name])

    def cut(self, heads: Array, history: int) -> tuple["Log", Array]:
        """A successor with `heads` and their history, and where `heads` lie in it.

        This log stays as it is. Its closed steps are history in the successor, and its open steps
        move on whole, so each step is delivered once: by the log in which it closes.
        """
        rows = self.needed_by(heads[heads != 0], history).nonzero()[0]
        successor = Log(
            self.obs_layout, self.action_layout, max(self.size, len(rows) + 1) * 9 // 8 + 8
        )
        places = np.zeros(self.size, np.int64)
        places[rows] = kept = successor.append(len(rows))
        successor.paste(self, rows, places)
        successor.status[kept[self.status[rows] == rules.CLOSED]] = rules.HISTORY
        for row in successor.delayed[: successor.size].nonzero()[0]:
            successor.delayed[row] = list(successor.delayed[row])
        return successor, places[heads]

    def __getstate__(self) -> dict[str, Any]:
        """Only the rows in use travel to another process."""
        return {
            "obs_layout": self.obs_layout,
            "action_layout": self.action_layout,
            "size": self.size,
            "numbers": self.numbers[: self.size],
            "objects": self.objects[: self.size],
            "obs": [column[: self.size] for column in self.obs],
            "actions": [column[: self.size] for column in self.actions],
            "extras": {name: column[: self.size] for name, column in self.extras.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._name_columns()


def _blank(name: str, rows: int, like: Array) -> Array:
    """An unwritten column. A row without a mask allows every action."""
    shape = (rows, *like.shape[1:])
    if like.dtype.hasobject:
        return np.empty(shape, object)
    return np.ones(shape, bool) if name == MASK else np.zeros(shape, like.dtype)
