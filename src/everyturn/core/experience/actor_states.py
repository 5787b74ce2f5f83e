"""The state that an actor carries for each agent, kept once for the agent and not for each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from everyturn.core.experience import rules
from everyturn.core.experience.columns import ACTOR_STATE
from everyturn.core.experience.log import STATE_PLACE, Log
from everyturn.core.spaces.layout import Array, Tree
from everyturn.errors import UsageError


class InitialState:
    """One agent's first state, which gives the structure, shapes and dtypes of all states.

    A log's `actor_states` has one array [places, ...] for each leaf. Place 0 is the first state,
    and the row of each agent's latest step names the place of its present one.
    """

    def __init__(self, tree: Tree) -> None:
        leaves, self._structure = optree.tree_flatten(tree)
        self._leaves = [np.asarray(leaf) for leaf in leaves]
        if not leaves or any(leaf.dtype.kind not in "biuf" for leaf in self._leaves):
            raise UsageError(f"initial_state must give arrays of numbers, not {tree!r:.60}.")
        self._names = [f"{ACTOR_STATE} {i}" for i in range(len(leaves))]

    def repeated(self, count: int) -> Tree:
        return self._structure.unflatten(np.repeat(x[None], count, axis=0) for x in self._leaves)

    def read(self, log: Log, rows: Array) -> Tree:
        """A copy of the states [N, ...] with which agents come to `rows`."""
        if not log.actor_states:
            return self.repeated(len(rows))
        places = log.extras[STATE_PLACE][log.prev[rows]]
        return self._structure.unflatten(leaf.take(places, axis=0) for leaf in log.actor_states)

    def leaves_of(self, tree: Tree, count: int) -> list[Array]:
        """Raises ValueError unless `tree` holds `count` states."""
        leaves = [np.asarray(leaf) for leaf in self._structure.flatten_up_to(tree)]
        for leaf, first in zip(leaves, self._leaves, strict=True):
            if leaf.shape != (wanted := (count, *first.shape)):
                raise ValueError(f"a leaf has the shape {list(leaf.shape)}, not {list(wanted)}")
            if not np.can_cast(leaf.dtype, first.dtype, "same_kind"):
                raise ValueError(f"a leaf is {leaf.dtype}, which {first.dtype} cannot hold")
        return leaves

    def write(self, log: Log, rows: Array, leaves: list[Array]) -> None:
        """Keep the states with which agents leave `rows`."""
        if not log.actor_states:
            log.actor_states = [leaf[None].copy() for leaf in self._leaves]
            log.write_extra(STATE_PLACE, slice(0), np.zeros(0, np.int64))
        places = log.extras[STATE_PLACE][log.prev[rows]]
        if count := int(np.count_nonzero(places == 0)):
            places[places == 0] = _free_places(log, count)
        log.extras[STATE_PLACE][rows] = places
        for column, leaf in zip(log.actor_states, leaves, strict=True):
            column[places] = leaf

    def as_columns(self, tree: Tree) -> dict[str, Array]:
        return dict(zip(self._names, optree.tree_leaves(tree), strict=True))

    def in_batch(self, steps: Mapping[str, Any]) -> Tree:
        """The inverse of `as_columns`."""
        if self._names[0] not in steps:
            raise UsageError("These steps lack the actor's states, which only its own play has.")
        return self._structure.unflatten(steps[name] for name in self._names)


def _free_places(log: Log, count: int) -> Array:
    """A place is in use while its step is open, or the next observation awaits an action."""
    status, following = log.status[: log.size], log.next[: log.size]
    live = (status == rules.OPEN) | ((following > 0) & (log.status[following] == rules.SEEN))
    free = np.ones(len(log.actor_states[0]), bool)
    free[0] = free[log.extras[STATE_PLACE][: log.size][live]] = False
    if (missing := count - int(free.sum())) > 0:
        more = max(missing, len(free))
        log.actor_states = [
            np.concatenate([x, np.zeros_like(x, shape=(more, *x.shape[1:]))])
            for x in log.actor_states
        ]
        free = np.append(free, np.ones(more, bool))
    return np.flatnonzero(free)[:count]
