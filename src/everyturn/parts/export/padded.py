"""Values of changing size as an exported graph takes them: padded arrays, and their counts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.core.spaces.changing import Changing, changing
from everyturn.core.spaces.layout import Leaf, Path
from everyturn.parts.compiling.stand_ins import Traced

ANY = -1  # the length of an axis along which items lie


def padded_leaves(leaf: Leaf, path: Path, axes: tuple[int, ...]) -> Iterator[Leaf]:
    """The arrays for `leaf`, with `axes` between the rows and their own shape."""
    if not (kind := changing(leaf.space)):
        yield Leaf(path, leaf.space, (*axes, *leaf.shape), leaf.dtype)
    for name, layout in kind.groups.items() if kind else ():
        yield Leaf((*path, name, "count"), None, axes, np.dtype(np.int64))
        for each in layout.leaves:
            yield from padded_leaves(each, (*path, name, *each.path), (*axes, ANY))


class Padded:
    """Stands in for a column. It takes its arrays from `tensors`, in the order of `padded_leaves`.

    Calling it gives its groups as `laid_out` would, with one array per leaf as their `items`.
    """

    def __init__(
        self, kind: Changing, tensors: Iterator[Tensor], outer: Tensor | None = None
    ) -> None:
        self._groups: list[dict[str, Any]] = []
        for layout in kind.groups.values():
            counts, items, length = next(tensors), list[Any](), 1
            if outer is not None:  # the sets within padding are empty
                counts = counts * (torch.arange(counts.shape[-1]) < outer[..., None])
            for leaf in layout.leaves:
                if inner := changing(leaf.space):
                    items.append(nested := Padded(inner, tensors, counts))
                    length = nested.shape[counts.ndim]
                else:
                    length = (values := next(tensors)).shape[counts.ndim]
                    items.append(Traced(values.flatten(0, counts.ndim)))
            self.shape: Any = counts.shape
            self._groups.append(_group(counts.flatten(), length) | {"items": items})
        self.counts = Traced(self._groups[0]["counts"])

    def __call__(self) -> list[dict[str, Any]]:
        return self._groups


def _group(counts: Tensor, length: Any) -> dict[str, Any]:
    sets, places = torch.arange(counts.shape[0]), torch.arange(length)
    owners = torch.where(places < counts[:, None], sets[:, None], counts.shape[0])
    places = places.expand(counts.shape[0], -1).flatten()
    return {"counts": counts, "firsts": sets * length, "owners": owners.flatten(), "places": places}
