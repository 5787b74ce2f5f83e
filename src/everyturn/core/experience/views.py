"""Views: columns read at an agent's earlier steps, by following links."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.experience.columns import GLOBAL_STATE, LOGP
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array, Layout, Leaf, Path, Space, Tree, leaf_name
from everyturn.core.spaces.masks import MASK, Masks
from everyturn.errors import UsageError, suggest

LONGEST_SHIFT = 10_000
_KNOWN_WHEN_ACTING = ("obs", "t", MASK, GLOBAL_STATE)
_SCALARS = {
    "rewards": np.float32,
    LOGP: np.float32,
    "t": np.int64,
    "durations": np.int64,
    "terminateds": np.bool_,
    "truncateds": np.bool_,
}
_COLUMNS = ("obs", "actions", "new_obs", MASK, *_SCALARS)
RESERVED = (
    *_COLUMNS,
    GLOBAL_STATE,
    "eps_id",
    "agent_id",
    "discounts",
    "weights",
    "indexes",
    "infos",
)


@dataclass(frozen=True, init=False)
class View:
    """A column of the batch, or the part of it at `path`, read at the agent's earlier steps.

    `shift` counts the agent's own steps, so -1 is its previous step. An int gives the shape
    [N, ...], and a list of ints gives [N, len(shift), ...]. Positions before the start of the
    episode hold `fill`. See [views](views.md).
    """

    column: str
    path: Path
    shift: int | tuple[int, ...]
    fill: float

    def __init__(
        self,
        column: str = "obs",
        path: Sequence[Any] | str | int = (),
        shift: int | Sequence[int] = 0,
        fill: float = 0,
    ) -> None:
        shifts = np.asarray(shift)
        if shifts.ndim > 1 or not shifts.size or shifts.dtype.kind not in "iu":
            raise UsageError(f"A view's shift is an int or a list of ints, not {shift!r}.")
        latest = 0 if column in _KNOWN_WHEN_ACTING else -1
        if shifts.max() > latest:
            raise UsageError(
                f"The view of {column!r} at shift {shift} looks into the future: an agent that is "
                f"about to act knows {column!r} up to shift {latest}."
            )
        if shifts.min() < -LONGEST_SHIFT:
            raise UsageError(f"A view of {column!r} can look back {LONGEST_SHIFT:,} steps at most.")
        fields = {
            "column": column,
            "path": (path,) if isinstance(path, str | Integral) else tuple(path),  # type: ignore[arg-type]
            "shift": tuple(shifts.tolist()) if shifts.ndim else int(shifts),
            "fill": fill,
        }
        self.__dict__.update(fields)

    @property
    def shifts(self) -> tuple[int, ...]:
        return self.shift if isinstance(self.shift, tuple) else (self.shift,)


class Views:
    """Named views, checked against the spaces of a log.

    `extras` has the spaces of further columns, such as a model's own outputs.
    """

    counts_steps = False  # whether a batch says at which of the agent's steps each row ends

    def __init__(
        self,
        views: Mapping[str, View] | None,
        obs: Layout,
        actions: Layout,
        extras: Mapping[str, Space] | None = None,
    ) -> None:
        self.views = dict(views or {})
        self.history = history_of(self.views)
        self._sources: dict[str, tuple[Layout, list[int] | None]] = {}
        nested = {"obs": obs, "new_obs": obs, "actions": actions}
        for name, view in self.views.items():
            if name in RESERVED or name.startswith("new_"):
                raise UsageError(f"View {name!r} has the name of a batch column. Choose another.")
            whole = nested.get(view.column) or Layout(
                _space(name, view, obs, actions, extras or {})
            )
            leaves = whole.under(view.path)
            if not leaves:
                wanted = leaf_name(view.column, view.path)
                known = [leaf_name(view.column, leaf.path) for leaf in whole.leaves]
                raise UsageError(f"View {name!r}: there is no {wanted}. {suggest(wanted, known)}")
            for leaf in (whole.leaves[i] for i in leaves):
                _check_fill(name, view, leaf)
            self._sources[name] = whole.at(view.path), leaves if view.column in nested else None

    def spaces(self) -> dict[str, Space]:
        """The space of one row of each view."""
        found = {}
        for name, (layout, _) in self._sources.items():
            shift = self.views[name].shift
            leaves = [
                _stacked(leaf, len(shift)) if isinstance(shift, tuple) else leaf.space
                for leaf in layout.leaves
            ]
            found[name] = layout.with_leaves(leaves)
        return found

    def read(self, log: Log, rows: Array) -> dict[str, Tree]:
        """Every view at `rows` [N]."""
        if not self.views:
            return {}
        trail = self.trail(log, rows)
        found = {}
        for name, view in self.views.items():
            layout, leaves = self._sources[name]
            earlier = trail[np.negative(view.shift)].T
            values = log.read(view.column, earlier, leaves)
            values = [values] if leaves is None else values
            before_start = earlier == 0
            for column in values:
                column[before_start] = view.fill
            found[name] = layout.join(values)
        return found

    def trail(self, log: Log, rows: Array) -> Array:
        """[history + 1, N]: the rows 0, 1, ... steps before `rows`; 0 before the first step."""
        trail = np.empty((self.history + 1, len(rows)), np.int64)
        trail[0] = rows
        for back in range(self.history):
            trail[back + 1] = log.prev[trail[back]]
        lost = np.count_nonzero(trail, axis=0) <= np.minimum(log.t[rows], self.history)
        for row in rows[lost]:
            raise UsageError(
                f"The views look back {self.history} steps, but the steps of agent "
                f"{log.agent_id(row)!r} before step {log.t[row]} were not kept. Give the runner "
                f"the same views=, or cut episodes with len_lookback_buffer={self.history}."
            )
        return trail


def history_of(views: Mapping[str, View] | None) -> int:
    """How many earlier steps the views need."""
    if not isinstance(views or {}, Mapping) or not all(
        isinstance(view, View) for view in (views or {}).values()
    ):
        raise UsageError(f"views must be a dict of names and et.View objects, not {views!r}.")
    return max((-min(view.shifts) for view in (views or {}).values()), default=0)


def _space(
    name: str, view: View, obs: Layout, actions: Layout, extras: Mapping[str, Space]
) -> Space:
    if view.column in extras:
        return extras[view.column]
    if view.column == MASK:
        return spaces.Box(0, 1, (Masks(obs, actions).width,), np.bool_)
    if view.column not in _SCALARS:
        hint = suggest(view.column, [*_COLUMNS, *extras])
        raise UsageError(f"View {name!r}: there is no column {view.column!r}. {hint}")
    return box_of((), np.dtype(_SCALARS[view.column]))


def box_of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space:
    """The Box that holds every value of a dtype."""
    if dtype.kind in "bu":
        return spaces.Box(0, 1 if dtype.kind == "b" else np.iinfo(dtype).max, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, dtype.type)


def spaces_of_extras(extras: Mapping[str, Array]) -> dict[str, Space]:
    """The spaces of a log's numeric extra columns, for views of them."""
    return {
        name: box_of(column.shape[1:], column.dtype)
        for name, column in extras.items()
        if column.dtype.kind in "biuf"
    }


def _check_fill(name: str, view: View, leaf: Leaf) -> None:
    if leaf.numeric and leaf.dtype.kind != "f":
        with np.errstate(all="ignore"):
            if np.asarray(view.fill).astype(leaf.dtype) != view.fill:
                where = leaf_name(view.column, leaf.path)
                raise UsageError(
                    f"View {name!r}: {where} is {leaf.dtype}, which cannot hold fill={view.fill}."
                )


def _stacked(leaf: Leaf, depth: int) -> Space:
    space, shape = leaf.space, (depth, *leaf.shape)
    if isinstance(space, spaces.Box):
        low, high = (np.broadcast_to(bound, shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, shape, leaf.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    if leaf.counts is None or leaf.starts is None:
        return space
    counts, starts = (
        np.broadcast_to(each.reshape(leaf.shape), shape) for each in (leaf.counts, leaf.starts)
    )
    return spaces.MultiDiscrete(counts, leaf.dtype.type, start=starts)
