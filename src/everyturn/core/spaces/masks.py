"""Action masks in all their forms, as one flat row of booleans per observation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary

from everyturn.core.spaces.layout import Array, BadValueError, Layout, Path, Space, Tree, children
from everyturn.core.spaces.tables import Entries, resolve, tables_in

MASK = "action_mask"
MASKS = "action_masks"  # the name of a method, and a mistake as a key
_NOT_DISCRETE = (
    "cannot be applied, since only Discrete, MultiDiscrete and MultiBinary actions take a mask. "
    "Describe an integer Box as one of those. If it is only for the model to read, give it "
    "another name"
)


class Masks:
    """Where each discrete choice of an action space lies in a flat mask.

    A Discrete leaf is one choice; each entry of a MultiDiscrete or MultiBinary leaf is another.
    After their `options`, a mask has the cells of any `tables`, up to its `width`.
    """

    def __init__(self, obs: Layout, actions: Layout) -> None:
        leaves = [(leaf.path, leaf.counts) for leaf in actions.leaves if leaf.counts is not None]
        self._widths = {path: int(counts.sum()) for path, counts in leaves}
        self.options, self.entries = sum(self._widths.values()), Entries(actions)
        self._choice_starts = self.entries.starts[:-1]
        self._choice_paths = [path for path, counts in leaves for _ in counts]
        self._actions, self._leaves = actions.space, actions.leaves
        self._unsorted = list(self._unsorted_dicts(actions.space, ()))
        self.in_obs = obs.under((MASK,)) if self.options else []
        self._given = obs.at((MASK,)) if self.in_obs else obs
        self.tables = tables_in(obs, self.in_obs, self.entries)
        self.width = self.options + sum(table.size for table in self.tables)
        self._tabled = {self._leaves[table.part].path for table in self.tables}
        self._all_discrete = bool(leaves) and len(leaves) == len(actions.leaves)
        sources = {table.source for table in self.tables}
        self.unread = [  # the leaves of the observation that are called masks, and mask nothing
            leaf.path
            for i, leaf in enumerate(obs.leaves)
            if (MASK in leaf.path or MASKS in leaf.path) and i not in sources
            if (not self._applies(leaf.path[1:]) if leaf.path[0] == MASK else not self.in_obs)
        ]

    def _applies(self, path: Path) -> bool:
        """Whether the part of a mask at `path` is for some discrete part of the action."""
        plain = self._widths.keys() - self._tabled
        return any(each[: len(path)] == path[: len(each)] for each in plain)

    def _unsorted_dicts(self, space: Space | None, path: Path) -> Iterator[Path]:
        """Where the choices of a Dict were declared in another order than a flat mask has them."""
        parts = dict(children(space) or ())
        if isinstance(space, Dict):
            used = {each[len(path)] for each in self._widths if each[: len(path)] == path}
            if [key for key in space if key in used] != [key for key in parts if key in used]:
                yield path
        for key, part in parts.items():
            yield from self._unsorted_dicts(part, (*path, key))

    def read(
        self, obs: Sequence[Array], infos: Sequence[Mapping[str, Any]], must_act: Any = True
    ) -> Array | None:
        """Masks [N, width] from N stacked observations or else their infos; None if there are none.

        Where only some infos have a mask, the others allow every action. For the rows that
        `must_act`, an info's mask that would not be obeyed is an error.
        """
        masks = self._observed(obs) if self.in_obs else None
        if not any(infos):
            return masks
        given = [i for i, info in enumerate(infos) if info and info.get(MASK) is not None]
        if given and self.width and not self.in_obs:
            masks = np.ones((len(infos), self.width), bool)
        for i in given:
            try:
                if masks is not None and not self.in_obs:
                    masks[i] = self._flat(infos[i][MASK], 1, self._actions, (), self.width)
                if (self.in_obs or not self._all_discrete) and np.resize(must_act, len(infos))[i]:
                    self._require_obeyed(infos[i][MASK], None if masks is None else masks[[i]])
            except BadValueError as error:
                raise BadValueError(i, error.path, error.problem) from None
        return masks

    def read_batch(
        self, obs: Sequence[Array], given: Tree, rows: int, must_act: Any = True
    ) -> Array | None:
        """Like `read`, where the infos' masks are `given` as one batch, or are None."""
        masks = self._observed(obs) if self.in_obs else None
        if given is None:
            return masks
        self._require_obeyed(given, masks, must_act)
        return masks if self.in_obs else self._flat(given, rows, self._actions, (), self.width)

    def _observed(self, obs: Sequence[Array]) -> Array:
        leaves = [obs[i] for i in self.in_obs]
        given, rows = self._given.join(leaves), len(leaves[0])
        masks = self._flat(given, rows, self._actions, (), self.options)
        cells = [
            _nonzero(obs[table.source].reshape(rows, table.size), self._leaves[table.part].path)
            for table in self.tables
        ]
        return np.hstack([masks, *cells]) if cells else masks

    def _require_obeyed(self, given: Tree, masks: Array | None, must_act: Any = True) -> None:
        """`given` is the infos' mask of the rows whose `masks` [N, width] are applied."""
        for path in () if self._all_discrete else _paths(given, ()):
            if not self._applies(path):
                raise BadValueError(0, path, _NOT_DISCRETE)
        if self.in_obs and masks is not None:
            other = self._flat(given, len(masks), self._actions, (), self.options)
            for row in np.flatnonzero((masks[:, : self.options] & ~other).any(axis=1) & must_act):
                problem = "in the info forbids an action that the one in the observation allows. "
                raise BadValueError(int(row), (), problem + "Make them agree, or give only one")

    def require_read(self, masks: Array | None, must_act: Any) -> None:
        """Raise if the observation holds a mask that the applied `masks` leave out."""
        for path in self.unread:
            if path[0] == MASK:
                raise BadValueError(0, path, _NOT_DISCRETE).within("obs")
            if masks is None and np.any(must_act):
                problem = f"is not applied. Move it to obs[{MASK!r}], or give it another name"
                raise BadValueError(0, path, problem).within("obs")

    def require_named(self, infos: Sequence[Mapping[str, Any]], must_act: Any) -> None:
        """Raise if one of `infos`, which gave no mask, holds one in the wrong place."""
        for i, info in enumerate(infos):
            if info and (path := stray_mask(info)) and np.resize(must_act, len(infos))[i]:
                problem = f"is not applied. Move it to info[{MASK!r}], or give it another name"
                raise BadValueError(i, path, problem).within("info")

    def check(self, masks: Array, must_act: Array | bool = True) -> None:
        """Raise if a row that must act has no legal value for some choice."""
        possible = np.logical_or.reduceat(masks[:, : self.options], self._choice_starts, axis=1)
        if np.count_nonzero(possible) < possible.size:
            for row, choice in np.argwhere(~possible & np.reshape(must_act, (-1, 1))):
                problem = "is empty: it allows no legal action"
                raise BadValueError(int(row), self._choice_paths[choice], problem)

    def given(self, masks: Any, discrete: Any, xp: Any = np) -> tuple[Any, Any]:
        """The masks [N, options] that hold for the choices `discrete` [N, K], and which entries
        apply [N, K + D]. Without tables, that is None."""
        if not self.tables:
            return masks, None
        return resolve(self.entries, self.tables, masks, discrete, xp)

    def choices(self, actions: Sequence[Array]) -> Array:
        """[N, K]: the options that are chosen in one array [N, ...] per leaf."""
        pairs = zip(self._leaves, actions, strict=True)
        return np.hstack([
            column.reshape(len(column), leaf.size).astype(int) - leaf.starts
            for leaf, column in pairs
            if leaf.starts is not None
        ])  # fmt: skip

    def forbidden(self, masks: Array, actions: Sequence[Array]) -> Array:
        """The rows in which `masks` [N, width] forbid `actions`, one array [N, ...] per leaf."""
        chosen = self.choices(actions)
        allowed = np.take_along_axis(self.given(masks, chosen)[0], chosen + self._choice_starts, 1)
        return np.flatnonzero(~allowed.all(axis=1))

    def _flat(self, mask: Tree, rows: int, space: Space | None, path: Path, width: int) -> Array:
        """[rows, width] for the action at `path`. `mask` is one vector, or mirrors `space`."""
        parts = children(space) if _is_nested(mask) else None
        if parts is None:
            if any(each[: len(path)] == path for each in self._unsorted):
                problem = "is one vector, but the keys of the Dict action are not sorted, so its "
                raise BadValueError(0, path, problem + "order is unclear. Give a dict of masks")
            return _booleans(mask, rows, width, path, isinstance(space, MultiBinary))
        given = dict(mask) if isinstance(mask, Mapping) else dict(enumerate(mask))
        for key in given.keys() - dict(parts).keys():
            raise BadValueError(0, (*path, key), "matches no part of the action space")
        pieces = []
        for key, part in parts:
            below = (*path, key)
            size = sum(n for leaf, n in self._widths.items() if leaf[: len(below)] == below)
            if size and given.get(key) is not None and below not in self._tabled:
                pieces.append(self._flat(given[key], rows, part, below, size))
            else:
                pieces.append(np.ones((rows, size), bool))
        return np.hstack(pieces)


def stray_mask(info: Mapping[Any, Any], depth: int = 0) -> Path:
    """Where an info has a mask that is not read, under the wrong key or in a nested dict."""
    if MASKS in info or (depth and MASK in info):
        return (MASKS if MASKS in info else MASK,)
    for key, value in info.items() if depth < 4 else ():
        if isinstance(value, dict) and (path := stray_mask(value, depth + 1)):
            return (key, *path)
    return ()


def only_stray_mask(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """The keys that lead to any `stray_mask`, which are enough to refuse it."""
    found: dict[Any, Any] = {}
    for key in reversed(stray_mask(info)):
        found = {key: found}
    return found


def _is_nested(mask: Tree) -> bool:
    if type(mask) is np.ndarray:
        return False
    if isinstance(mask, tuple | list):
        return not all(np.isscalar(part) for part in mask)
    return isinstance(mask, Mapping)


def _paths(mask: Tree, path: Path) -> Iterator[Path]:
    """Where a nested mask has its vectors."""
    if _is_nested(mask):
        for key, part in mask.items() if isinstance(mask, Mapping) else enumerate(mask):
            yield from _paths(part, (*path, key))
    elif mask is not None:
        yield path


def _booleans(mask: Tree, rows: int, width: int, path: Path, bits: bool) -> Array:
    if not rows:
        return np.zeros((0, width), bool)
    flat = _side_by_side(mask, rows, path)
    if bits and 2 * flat.shape[1] == width:
        return _two_per_bit(flat, path)
    if flat.shape[1] != width:
        raise BadValueError(0, path, f"has {flat.shape[1]} entries, but the action needs {width}")
    return _nonzero(flat, path)


def _nonzero(flat: Array, path: Path) -> Array:
    """Which entries of a mask [N, width] are legal."""
    kind = flat.dtype.kind
    # Integers with no high bit in any byte are not negative, and that is quick to see.
    if kind in "bu" or (kind == "i" and flat.tobytes().isascii()):
        return flat.astype(bool)
    if kind in "if" and flat.min(initial=0) == 0 and flat.max(initial=0) < np.inf:
        return flat.astype(bool)
    finite = np.isfinite(flat).all(axis=1) if kind in "if" else np.zeros(1, bool)
    if not finite.all():
        problem = "holds NaN, infinity or something that is not a number"
        raise BadValueError(int(np.argmin(finite)), path, problem)
    problem = "has a negative entry. Give 1 for each legal action and 0 for the others, "
    raise BadValueError(int(flat.min(axis=1).argmin()), path, problem + "not offsets for logits")


def _two_per_bit(flat: Array, path: Path) -> Array:
    """[N, 2 * bits] from Gymnasium's mask [N, bits]: 0 and 1 force a bit, and 2 frees it."""
    # Booleans could free no bit, so they must have been meant in another way.
    valid = np.isin(flat, (0, 1, 2)).all(axis=1) if flat.dtype.kind in "iuf" else np.zeros(1, bool)
    if not valid.all():
        problem = "has one entry per bit, so each must be the number 0 (off), 1 (on) or 2 (free)"
        raise BadValueError(int(np.argmin(valid)), path, problem)
    return np.stack([flat != 1, flat != 0], axis=2).reshape(len(flat), -1)


def _side_by_side(mask: Tree, rows: int, path: Path) -> Array:
    """Gymnasium's mask for a MultiDiscrete is a tuple of vectors, nested to the space's rank."""
    if not _is_nested(mask):
        return np.asarray(mask).reshape(rows, -1)
    if isinstance(mask, Mapping):
        problem = "is a dict, but the action there is not. A mask that depends on another part "
        raise BadValueError(0, path, problem + "is in the observation, under that part's name")
    return np.hstack([_side_by_side(part, rows, path) for part in mask])
