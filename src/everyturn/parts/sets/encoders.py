"""The default encoders of sets, graphs, cases and text. No weight depends on a number of items."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.encoders import Encoder
from everyturn.core.models.layers import MLP, ItemReader
from everyturn.core.models.modules import dtype_of
from everyturn.core.models.ragged import Ragged, laid_out, of_owner, pooled
from everyturn.core.models.standardizers import Standardizer
from everyturn.core.spaces import changing
from everyturn.core.spaces.layout import Array, Layout, Tree

ITEM = 64  # the width of an item's features
_HOPS = 3
_TRIPLES, _LETTER = 2039, 32  # the rows and the width of the table for three characters in a row
_WAVES = 8


class ItemEncoder(ItemReader):
    """A column of `kind`, or `depth` steps of it, to [N, width].

    `inner` makes the encoder of a group's items from their layout and the paths to leave out.
    """

    def __init__(
        self, kind: changing.Changing, inner: Callable[..., Any], depth: int, width: int
    ) -> None:
        super().__init__()
        self.kind, self.width = kind, depth * width
        self.inner: Any = nn.ModuleList(
            inner(layout, [("links",)] * (name == "edges")) for name, layout in kind.groups.items()
        )

    def inputs(self, column: Any) -> tuple[Tree, ...]:
        if not isinstance(column, np.ndarray):  # the stand-in of an export, which is laid out
            return tuple(
                group | {"items": self._read(i, group["items"])} for i, group in enumerate(column())
            )
        found = []
        for i, (counts, columns) in enumerate(changing.split_present(self.kind, column)):
            blanks = self._layout(i).zeros(1)
            items = self._read(i, [np.concatenate(x) for x in zip(blanks, columns, strict=True)])
            found.append(Ragged(1 + counts.cumsum().reshape(counts.shape) - counts, counts, items))
        return tuple(found)

    def standardizers(self) -> list[Standardizer]:
        encoders = (each for each in self.inner if isinstance(each, Encoder))
        return [x for each in encoders for x in each.standardizers()]

    def numbers(self, column: Any) -> list[Array]:
        groups = enumerate(changing.split_present(self.kind, column))
        items = ((i, {"obs": self._layout(i).join(columns)}) for i, (_, columns) in groups)
        return [x for i, each in items for x in self.inner[i].numbers(each)]

    def _layout(self, group: int) -> Layout:
        return list(self.kind.groups.values())[group]

    def _read(self, group: int, columns: Sequence[Array]) -> Tree:
        return self.inner[group].inputs({"obs": self._layout(group).join(columns)})

    def _features(self, number: int, group: Tree) -> Tensor:
        """[M, max(1, inner width)]: an item with nothing to read still counts."""
        if self.inner[number].width:
            return self.inner[number](group["items"])
        return torch.ones_like(group["owners"][:, None], dtype=torch.float32)

    def _first_layers(self, group: int, more: int = 0) -> MLP:
        return MLP([max(1, self.inner[group].width) + more, ITEM, ITEM], "relu", math.sqrt(2))

    def forward(self, inputs: tuple[Tree, ...]) -> Tensor:
        return self.summary(laid_out(inputs)).reshape(-1, self.width)

    def items(self, groups: tuple[Tree, ...]) -> Tensor:
        """[M, ITEM], none below 0: the features of the items of the first group."""
        raise NotImplementedError

    def summary(self, groups: tuple[Tree, ...]) -> Tensor:
        """[R, 2 * ITEM + 1]: the items' mean, their maximum and their number."""
        items, owners, counts = self.items(groups), groups[0]["owners"], groups[0]["counts"]
        rows, counts = counts.shape[0], counts[:, None].float()
        mean = pooled(items, owners, rows) / counts.clamp(min=1)
        return torch.cat([mean, pooled(items, owners, rows, "amax"), counts.log1p() / 4], dim=1)


class SetEncoder(ItemEncoder):
    """An MLP reads each item. If `ordered`, it also reads how far that is from either end."""

    def __init__(self, kind: Any, inner: Callable[..., Any], depth: int, ordered: bool) -> None:
        super().__init__(kind, inner, depth, 2 * ITEM + 1)
        self.ordered, self.layers = ordered, self._first_layers(0, 2 * _WAVES * ordered)

    def items(self, groups: tuple[Tree, ...]) -> Tensor:
        features, places = self._features(0, groups[0]), groups[0]["places"]
        if self.ordered:
            left = of_owner(groups[0], groups[0]["counts"] - 1) - places
            features = torch.cat([features, _waves(places), _waves(left)], dim=1)
        return self.layers(features).relu()


class GraphEncoder(ItemEncoder):
    """Messages pass along each edge and against it, with weights for either direction."""

    def __init__(self, kind: Any, inner: Callable[..., Any], depth: int) -> None:
        super().__init__(kind, inner, depth, 2 * ITEM + 1)
        self.layers, hops = self._first_layers(0), range(_HOPS)
        self.of_edges = nn.Linear(max(1, self.inner[1].width), ITEM)
        self.messages = nn.ModuleList(nn.Linear(ITEM, ITEM) for _ in hops)
        self.updates = nn.ModuleList(nn.Linear(2 * ITEM, ITEM) for _ in hops)
        self.norm = nn.LayerNorm(ITEM, elementwise_affine=False)

    def _read(self, group: int, columns: Sequence[Array]) -> Tree:
        return super()._read(group, columns) | ({"links": columns[0]} if group else {})

    def items(self, groups: tuple[Tree, ...]) -> Tensor:
        nodes, edges = groups
        dtype = dtype_of(self.of_edges)
        state = self.layers(self._features(0, nodes)).to(dtype)
        real = (edges["owners"] < edges["counts"].shape[0])[:, None]
        links = edges["items"]["links"] + of_owner(edges, nodes["firsts"])[:, None]
        size, half = state.shape[0], ITEM // 2
        # Each edge twice: half of a message's width goes along it, and half against it.
        senders = (links * real * 2 + torch.arange(2, device=links.device)).flatten()
        receivers = (links.flip(1).where(real, size) * 2).flatten() + senders % 2
        by_edge = self.of_edges(self._features(1, edges).to(dtype)).reshape(-1, half)
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = (message(state).reshape(-1, half).index_select(0, senders) + by_edge).relu()
            heard = pooled(sent, receivers.clamp(max=2 * size), 2 * size).reshape(-1, ITEM)
            state = self.norm(state + update(torch.cat([state, heard], dim=1)).relu())
        return state.relu().float()


class CaseEncoder(ItemEncoder):
    """An MLP for each case, and which case it is."""

    def __init__(self, kind: Any, inner: Callable[..., Any], depth: int) -> None:
        super().__init__(kind, inner, depth, ITEM + len(kind.groups))
        self.layers = nn.ModuleList(self._first_layers(i) for i in range(len(kind.groups)))

    def summary(self, groups: tuple[Tree, ...]) -> Tensor:
        cases = torch.stack([group["counts"] for group in groups], dim=1).float()
        values = [
            pooled(layers(self._features(i, group)).relu(), group["owners"], cases.shape[0])
            for i, (layers, group) in enumerate(zip(self.layers, groups, strict=True))
        ]
        return torch.cat([sum(values[1:], values[0]), cases], dim=1)


class TextEncoder(ItemEncoder):
    """Adds up a vector for every three characters in a row. Half of it changes with their place.

    The triples are hashed, so it needs no vocabulary.
    """

    def __init__(self, kind: Any, inner: Callable[..., Any], depth: int) -> None:
        super().__init__(kind, lambda *_: nn.Identity(), depth, _LETTER)
        self.table = nn.Embedding(_TRIPLES, _LETTER)

    def _read(self, group: int, columns: Sequence[Array]) -> Tree:
        return columns[0]

    def summary(self, groups: tuple[Tree, ...]) -> Tensor:
        codes, places, counts = (groups[0][name] for name in ("items", "places", "counts"))
        earlier = torch.cat([codes.new_zeros(2), codes])
        hashed = codes + 257 * earlier[1:-1] * (places > 0) + 66_049 * earlier[:-2] * (places > 1)
        waves = _waves(places).repeat(1, _LETTER // 2 // _WAVES)
        vectors = self.table(hashed % _TRIPLES) * torch.cat([waves, torch.ones_like(waves)], dim=1)
        total = pooled(vectors, groups[0]["owners"], counts.shape[0])
        return total * counts[:, None].clamp(min=1).float().rsqrt()


def encoder_of(
    kind: changing.Changing, inner: Callable[..., Any], depth: int, ordered: bool
) -> ItemEncoder:
    if isinstance(kind, changing.Set):
        return SetEncoder(kind, inner, depth, ordered)
    if isinstance(kind, changing.Graph):
        return GraphEncoder(kind, inner, depth)
    return (CaseEncoder if isinstance(kind, changing.Cases) else TextEncoder)(kind, inner, depth)


def _waves(places: Tensor) -> Tensor:
    """[M, _WAVES]: cosines whose periods are 2, 4, 8 and so on."""
    halvings = torch.arange(_WAVES, device=places.device, dtype=torch.float32)
    return (places[:, None] * (math.pi * 0.5**halvings)).cos()
