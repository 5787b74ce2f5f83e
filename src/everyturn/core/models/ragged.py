"""The items of N rows with no padding, and the form in which a network reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from everyturn.core.spaces.layout import Tree, tree_map


class Ragged:
    """Row i has the `counts[i]` entries of `items` from `starts[i]` on. Entry 0 is blank.

    Taking rows copies no items. A view of several steps has `counts` [N, steps].
    """

    def __init__(self, starts: Any, counts: Any, items: Tree) -> None:
        self.starts, self.counts, self.items = starts, counts, items

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Any) -> "Ragged":
        return Ragged(self.starts[rows], self.counts[rows], self.items)


def laid_out(tree: Tree, room: Callable[[int], int] | None = None) -> Tree:
    """Each `Ragged` of tensors as a *group*: a dict with the M `items` of its R sets.

    `counts` [R] and `firsts` [R] say where each set lies. `owners` [M] has each item's set, and
    `places` [M] its place there. `room` gives a larger M, and the padding has the owner R.
    """

    def group(ragged: Any) -> Any:
        if not isinstance(ragged, Ragged):
            return ragged
        counts = ragged.counts.flatten()
        firsts, owners = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
        places = torch.arange(len(owners), device=owners.device) - firsts[owners]
        index = ragged.starts.flatten()[owners] + places
        if room:
            padding = 0, room(len(owners)) - len(owners)
            owners = functional.pad(owners, padding, value=len(counts))
            places, index = functional.pad(places, padding), functional.pad(index, padding)
        items = laid_out(tree_map(lambda leaf: leaf[index], ragged.items), room)
        return {
            "counts": counts, "firsts": firsts, "owners": owners, "places": places, "items": items,
        }  # fmt: skip

    return tree_map(group, tree)


def pooled(values: Tensor, index: Tensor, rows: Any, how: str = "sum") -> Tensor:
    """[rows, W]: the "sum" of `values` [M, W] by `index` [M], or their "amax" with 0.

    The index `rows` is dropped.
    """
    found, index = values.new_zeros(rows + 1, values.shape[1]), index[:, None].expand_as(values)
    if how == "sum":
        return found.scatter_add(0, index, values)[:-1]
    return found.scatter_reduce(0, index, values, how)[:-1]


def of_owner(group: Tree, values: Tensor) -> Tensor:
    """[M, ...]: for each item, its set's entry of `values` [R, ...], and 0 for padding."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[group["owners"]]
