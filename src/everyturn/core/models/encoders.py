"""From nested observations to one vector of features per row.

`inputs` does in NumPy what needs no weights, once per batch. `forward` does the rest.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from everyturn.core import seams
from everyturn.core.connectors.base import name_of
from everyturn.core.connectors.identity import AGENT_INDEX, AGENT_ONE_HOT
from everyturn.core.connectors.observations import require_numeric
from everyturn.core.experience.batch import Arrays, unshared
from everyturn.core.experience.columns import STATE_IN
from everyturn.core.experience.views import View
from everyturn.core.models.batches import CPU, as_tensors
from everyturn.core.models.layers import CNN, Embeddings, ItemReader
from everyturn.core.models.ragged import laid_out
from everyturn.core.models.standardizers import Standardizer
from everyturn.core.spaces.changing import Changing, Set, changing
from everyturn.core.spaces.flat import LeafCode
from everyturn.core.spaces.layout import Array, Layout, Leaf, Path, Space, Tree, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

_MOST_ONE_HOT = 1024
_LARGEST_GRID, _CODES = 256, 12
_POSITION = ("observation",)


class Encoder(nn.Module):
    width: int  # of the features
    state_size = 0
    weightless = False  # whether the features are `inputs(batch)["flat"]`

    def __init__(self) -> None:
        super().__init__()
        self._standardizers: dict[tuple[str, Path], Standardizer] = {}  # by column and path

    def standardizers(self) -> list[Standardizer]:
        return list(self._standardizers.values())

    def numbers(self, batch: Arrays) -> list[Array]:
        """What each of the `standardizers` is given of a batch."""
        return [_at(batch[name], path) for name, path in self._standardizers]

    @property
    def dense(self) -> bool:
        """Whether it is all our own code, and has only layers that gain from compiling."""
        return self.weightless

    def inputs(self, batch: Arrays, prefix: str = "") -> Arrays:
        """The arrays that `forward` reads, from the columns whose names start with `prefix`."""
        raise NotImplementedError


class LeafEncoder(Encoder):
    """The default: an encoder of its own for each image, set or large discrete leaf; the rest flat.

    It reads every leaf of `columns` but those of `obs` at or below the paths in `skipped`.
    `ordered` says whether order counts in the Sequence at a path of the observation. For the items
    of a set, `within` is its path. With `codes`, the entries of a small grid of bytes are also read
    as categories. `ids` is the number of agents that a column `agent_index` tells apart.
    With `standardize`, running statistics take the units out of each Box.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        skipped: Collection[Path],
        views: Mapping[str, View],
        ordered: Callable[[Path], bool],
        within: Path | None = None,
        codes: bool = False,
        ids: int = 0,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self._standardize, self._views = standardize, dict(views)
        self._flat: list[tuple[str, Path, LeafCode, Callable[[Array], Array] | None]] = []
        self._deep: list[tuple[str, Path]] = []
        self._codes, self.width = codes, 0
        self.unscaled = False  # whether these are items with numbers that no bounds put in scale
        self.parts = nn.ModuleList()
        for name, space in sorted(columns.items()):
            for leaf in Layout(space).leaves:
                if name == "obs" and any(leaf.path[: len(path)] == path for path in skipped):
                    continue
                if ids and name == AGENT_INDEX:
                    self._add_ids(ids)
                elif kind := changing(leaf.space):
                    self._add_changing(name, leaf, kind, views.get(name), ordered, within or ())
                else:
                    self._add(name, leaf, within is not None)
        widths: list[Any] = [part.width for part in self.parts]
        self.width += sum(widths) + sum(code.width for _, _, code, _ in self._flat)
        self.weightless = not self._deep
        self._lone_vector = ""  # the column that is all of the input as it is, in the usual case
        if self.weightless and len(self._flat) == 1:
            name, path, code, scale = self._flat[0]
            as_given = not (scale or code.one_hot or self._standardizers)
            if len(code.leaf.shape) == 1 and as_given and not path:
                self._lone_vector = name
        if not self.width and within is None:
            raise UsageError(
                "The observation has nothing left for the model to read. "
                "Give it at least one number, or drop less of it."
            )

    def _add_ids(self, count: int) -> None:
        self.parts.append(part := Embeddings(np.array([count]), np.array([0])))
        part.table.weight.detach().mul_(part.width**-0.5)  # as long as a one-hot vector
        self._deep.append((AGENT_INDEX, ()))

    def _add_changing(
        self, name: str, leaf: Leaf, kind: Changing, view: View | None, ordered: Any, within: Path
    ) -> None:
        path = (*within, *(view.path if view else ()), *leaf.path)

        def inner(layout: Layout, skipped: Collection[Path]) -> LeafEncoder:
            columns, standardize = {"obs": layout.space}, self._standardize
            return LeafEncoder(columns, skipped, {}, ordered, path, standardize=standardize)

        depth = len(view.shifts) if view else 1
        self.parts.append(
            seams.encoder_of(kind, inner, depth, isinstance(kind, Set) and ordered(path))
        )
        self._deep.append((name, leaf.path))

    def _add(self, name: str, leaf: Leaf, in_item: bool) -> None:
        require_numeric(name, leaf, "The default model")
        box = leaf.space if isinstance(leaf.space, spaces.Box) else None
        whole = box is not None and leaf.dtype.kind != "f"
        reach = float(np.abs([box.low, box.high], dtype=float).max(initial=1)) if box else 1.0
        has_units = self._standardize and name != AGENT_ONE_HOT and _has_units(leaf)
        if box is not None and (axis := _image_axis(leaf)) is not None:
            if has_units and leaf.dtype != np.uint8 and not _names_cases(box):
                self._standardizers[name, leaf.path] = _by_channel(leaf, axis)
                reach = 1.0
            self.parts.append(CNN(leaf.shape, axis, 1 / reach if reach < 2**16 else 1.0))
        elif leaf.counts is not None and leaf.counts.max(initial=0) > _MOST_ONE_HOT:
            assert leaf.starts is not None
            self.parts.append(Embeddings(leaf.counts, leaf.starts))
        else:
            scale: Any = _compressed if whole and reach > 1 else None
            if box is not None and in_item and not (whole or has_units):  # no connector reaches it
                if reach < 2**16:
                    scale = functools.partial(_centred, box.low.ravel(), box.high.ravel())
                else:
                    self.unscaled = True
            grid = leaf.dtype == np.uint8 and len(leaf.shape) > 1 and leaf.size <= _LARGEST_GRID
            if self._codes and grid and reach > 1:
                scale, self.width = _with_codes, self.width + _CODES * leaf.size
            elif has_units:
                self._standardizers[name, leaf.path] = Standardizer(leaf.size, leaf.dtype)
            self._flat.append((name, leaf.path, LeafCode(leaf), scale))
            return
        self._deep.append((name, leaf.path))

    def inputs(self, batch: Arrays, prefix: str = "") -> Arrays:
        if self._lone_vector:
            return {"flat": batch[prefix + self._lone_vector].astype(np.float32, copy=False)}
        flat = []
        for name, path, code, scale in self._flat:
            column = _at(batch[prefix + name], path)
            if standardizer := self._standardizers.get((name, path)):
                flat.append(standardizer(column))
            else:
                flat.append(scale(code.encode(column)) if scale else code.encode(column))
        inputs: Arrays = {}
        for i, (name, path) in enumerate(self._deep):
            column, part = _at(batch[prefix + name], path), self.parts[i]
            if standardizer := self._standardizers.get((name, path)):
                column = standardizer(column).reshape(len(column), *column.shape[1:])
            inputs[str(i)] = part.inputs(column) if isinstance(part, ItemReader) else column
        if flat:
            inputs["flat"] = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
        return inputs

    def standardizers(self) -> list[Standardizer]:
        readers = (part for part in self.parts if isinstance(part, ItemReader))
        return super().standardizers() + [x for part in readers for x in part.standardizers()]

    def numbers(self, batch: Arrays) -> list[Array]:
        found = super().numbers(batch)
        for place, (name, _) in enumerate(self._standardizers):
            if name in self._views:
                found[place] = _without_fill(found[place], batch["t"], self._views[name])
        for (name, path), part in zip(self._deep, self.parts, strict=True):
            if isinstance(part, ItemReader) and part.standardizers():
                found += part.numbers(_at(batch[name], path))
        return found

    def forward(self, inputs: Arrays) -> Tensor:
        if self.weightless:
            return inputs["flat"]
        features = [part(inputs[str(i)]) for i, part in enumerate(self.parts)]
        return torch.cat([*features, inputs["flat"]] if self._flat else features, dim=1).float()

    def items(self, inputs: Arrays, path: Path) -> tuple[Tree, Tensor]:
        """The group of the set or of the graph's nodes at `path`, and their features [M, ITEM]."""
        groups = laid_out(inputs[str(i := self._deep.index(("obs", path)))])
        return groups[0], self.parts[i].items(groups)  # type: ignore[operator]


def _has_units(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and MASK not in leaf.path and leaf.size > 0


def _names_cases(box: Any) -> bool:
    """Whole numbers from -1 to 1, as on most boards, cannot have units."""
    return box.dtype.kind != "f" and bool(box.low.min() >= -1 and box.high.max() <= 1)


def _without_fill(values: Array, t: Array, view: View) -> Array:
    """A view's column at the steps `t`, with other rows' values for those before the start."""
    if values[0].size % len(view.shifts):  # a connector has reshaped it
        return values
    values = values.reshape(len(values), len(view.shifts), -1).copy()
    for place, shift in enumerate(view.shifts):
        if len(real := np.flatnonzero(t + shift >= 0)):
            filled = np.flatnonzero(t + shift < 0)
            values[filled, place] = values[np.resize(real, len(filled)), place]
    return values


def _by_channel(leaf: Leaf, axis: int) -> Standardizer:
    """For an image whose height is `axis`."""
    shape = [1 if i - axis in (0, 1) else side for i, side in enumerate(leaf.shape)]
    channels = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), leaf.shape)
    return Standardizer(leaf.size, leaf.dtype, channels.ravel())


def _compressed(values: Array) -> Array:
    """Whole numbers are often counts or ids whose bounds say little about their size."""
    return np.sign(values) * np.log1p(np.abs(values))


def _with_codes(values: Array) -> Array:
    """[N, W] to [N, W * (1 + _CODES)]. In grid worlds, small values name kinds of things."""
    codes = values[:, :, None] == np.arange(_CODES, dtype=np.float32)
    codes = codes.reshape(len(values), values.shape[1] * _CODES).astype(np.float32)
    return np.concatenate([_compressed(values), codes], axis=1)


def _centred(low: Array, high: Array, values: Array) -> Array:
    half = np.where(high > low, (high - low) / 2, 1).astype(np.float32)
    return (values - ((low + high) / 2).astype(np.float32)) / half


class CustomEncoder(Encoder):
    """A user's module, from the nested batch to features [N, width].

    If it has a `state_size`, it also reads `batch["state_in"]` and returns `(features, state)`.
    With `ids`, a column `agent_index` reaches it as that many entries of `agent_one_hot`. Our own
    network for games names the entries that are `_alike`, and so can `standardize` them.
    """

    def __init__(
        self,
        model: Any,
        columns: Mapping[str, Space],
        action_space: Space,
        example: Arrays,
        ids: int = 0,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self._ids = ids
        name = name_of(model)
        if callable(model) and not isinstance(model, nn.Module):
            model = model(*(columns["obs"], action_space)[: _required_arguments(model)])
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"model= is a torch.nn.Module, or a class or function that makes one, not {name}."
            )
        self._in_eval = _parts_in_eval(model)
        self.model, self._columns = model.eval(), list(columns)
        self.state_size = int(getattr(model, "state_size", 0))
        for leaf in Layout(columns["obs"]).leaves if hasattr(model, "_alike") else ():
            if standardize and leaf.path == _POSITION and not _names_cases(leaf.space):
                self._standardizers["obs", _POSITION] = Standardizer(
                    leaf.size,
                    leaf.dtype,
                    getattr(model, "_alike"),  # noqa: B009
                )
        if self.state_size:
            example = example | {STATE_IN: np.zeros((2, self.state_size), np.float32)}
        tensors = [*model.parameters(), *model.buffers()]  # another policy may have moved them
        with torch.no_grad():
            result = self._call(as_tensors(example, tensors[0].device if tensors else CPU))
        features = result[0] if self.state_size and isinstance(result, tuple) else result
        shapes = tree_map(lambda each: tuple(getattr(each, "shape", ())), result)
        fits = isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2
        if not fits or (self.state_size and shapes[1:] != ((2, self.state_size),)):
            wanted = "features [N, width]" + " and a state [N, state_size]" * bool(self.state_size)
            raise UsageError(f"Model {name} must return {wanted}. For 2 rows it gave {shapes}.")
        self.width = features.shape[1]

    @property
    def dense(self) -> bool:
        return bool(getattr(self.model, "_is_dense", False))

    def inputs(self, batch: Arrays, prefix: str = "") -> Arrays:
        inputs = unshared({name: batch[prefix + name] for name in self._columns})
        for standardizer in self._standardizers.values():
            seen = _at(inputs["obs"], _POSITION)
            seen = standardizer(seen).reshape(len(seen), *seen.shape[1:])
            inputs["obs"] = inputs["obs"] | {_POSITION[0]: seen}
        return inputs

    def forward(self, inputs: Arrays) -> Any:
        """The features and any state are float32, whatever the model computes in."""
        result = self._call(inputs)
        return tuple(each.float() for each in result) if self.state_size else result.float()

    def _call(self, inputs: Any) -> Any:
        if self._ids:
            index = (inputs := dict(inputs)).pop(AGENT_INDEX)
            one_hot = index.new_zeros(index.shape[0], self._ids, dtype=torch.float32)
            inputs[AGENT_ONE_HOT] = one_hot.scatter_(1, index[:, None], 1.0)
        # The model may write to its inputs, which a target network reads too.
        return self.model(tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._in_eval:
            part.training = False
        return self

    def require_one_function(self, algorithm: str) -> None:
        """Refuse a layer that computes something else in an update than when it acts."""
        parts = self.train().model.named_modules()
        found = [(name, part) for name, part in parts if part.training and _follows_mode(part)]
        self.eval()
        for name, part in found:
            raise UsageError(
                f"{algorithm} compares its policy with the one that acted, but the model's layer "
                f"{name!r} ({type(part).__name__}) computes something else in an update. Turn "
                "dropout off, and use LayerNorm or GroupNorm in place of batch norm. For a "
                "pretrained part, call .eval() on that part alone, in the model's constructor."
            )


def _follows_mode(layer: nn.Module) -> bool:
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    tracks = getattr(layer, "track_running_stats", False)
    return tracks or isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.RReLU)


def _parts_in_eval(model: nn.Module) -> list[nn.Module]:
    """The parts that the user left in eval mode on purpose, which updates must leave so.

    A model that is in eval mode as a whole, as a trainer leaves it, keeps only its frozen parts
    there, and those that it had there when a trainer first got it.
    """
    if model.training:
        names = [name for name, part in model.named_modules() if not part.training]
        vars(model)["_names_in_eval"] = names
    found: list[nn.Module] = []
    for name, part in model.named_modules():
        if {each.requires_grad for each in part.parameters()} == {False} and not part.training:
            found += [each for each in part.modules() if not each.training]
        elif name in vars(model).get("_names_in_eval", ()):
            found.append(part)
    return found


def _required_arguments(function: Any) -> int:
    return sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(function).parameters.values()
    )


def _at(tree: Tree, path: Path) -> Array:
    for key in path:
        tree = tree[key]
    return tree


def _image_axis(leaf: Leaf) -> int | None:
    """The first of the two longest neighbouring axes, if they are long enough for a CNN."""
    sides = [min(leaf.shape[i : i + 2]) for i in range(len(leaf.shape) - 1)]
    least = 16 if leaf.dtype == np.uint8 or len(leaf.shape) > 2 else 32
    longest = max(sides, default=0)
    return len(sides) - 1 - sides[::-1].index(longest) if longest >= least else None
