"""A network's parameters as views of a few vectors, so that one call updates many."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from everyturn.core.models.values import PopArt, ReturnScale
from everyturn.errors import UsageError

_HOMES = WeakIdKeyDictionary()  # the vector that each parameter is a view of, and where it starts


class Weights:
    """Each of `runs` names the parameters `parts` that lie side by side in one of the `blocks`.

    A parameter that another policy has placed stays where it is, so both policies update it.
    """

    def __init__(self, network: nn.Module, runs: Sequence[Sequence[str]]) -> None:
        self.network, self.runs = network, runs
        self.names = [name for run in runs for name in run]
        self._list_parts()
        self.blocks = [_block(run) for run in self._runs]
        self._addresses = [*map(Tensor.data_ptr, self.parts)]
        if any(block.is_cuda for block in self.blocks):
            # cuDNN advises flatten_parameters(), which would take the weights out of their block.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")

    def _list_parts(self) -> None:
        network = self.network
        self._runs = [[network.get_parameter(name) for name in run] for run in self.runs]
        self.parts = [part for run in self._runs for part in run]
        self._value_heads = [each for each in network.modules() if isinstance(each, PopArt)]
        # Each tensor by its owner and key, since a layer may replace it.
        modules, placed = list(network.modules()), set(self.parts)
        self.buffer_slots = [(each._buffers, key) for each in modules for key in each._buffers]
        # Whether a target has buffers to copy. It shares those of a scale.
        self.has_buffers = any(x._buffers for x in modules if not isinstance(x, ReturnScale))
        self.frozen_slots = [
            (each._parameters, key)
            for each in modules
            for key, part in each._parameters.items()
            if part not in placed
        ]

    def take_over(self) -> None:
        """After a change to the network, give each new parameter the place of its namesake."""
        trainable = {name for name, x in self.network.named_parameters() if x.requires_grad}
        if differing := sorted(trainable ^ set(self.names)):
            raise UsageError(
                f"The parameters {differing!s:.200} were added, removed, frozen or unfrozen after "
                "the optimizer was built. Make that change in the model or in the algorithm's "
                "network(). To keep the trained weights, begin a new run with start_from=."
            )
        homes = [_HOMES[part] for part in self.parts]
        self._list_parts()
        self.rebind()
        for part, home in zip(self.parts, homes, strict=True):
            _HOMES[part] = home

    def split(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Views of vectors like `blocks`, in the shapes of `parts`."""
        pairs = zip(blocks, self._runs, strict=True)
        return [view for block, run in pairs for view in views_like(block, run)]

    def rebind(self) -> None:
        """Bring back the parameters whose `data` was replaced, with their new values."""
        if [*map(Tensor.data_ptr, self.parts)] == self._addresses:
            return
        views, values = self.split(self.blocks), [part.detach().clone() for part in self.parts]
        for name, part, view, value in zip(self.names, self.parts, views, values, strict=True):
            if (value.shape, value.dtype) != (view.shape, view.dtype):
                raise UsageError(
                    f"The parameter {name!r} must keep the shape {list(view.shape)} and the dtype "
                    f"{view.dtype}."
                )
            part.data = view.copy_(value)

    def buffers(self) -> list[Tensor]:
        return [each for owner, key in self.buffer_slots if (each := owner[key]) is not None]

    def copy_units(self, source: "Weights") -> None:
        """Give each value head the units of the source's, without changing its predictions."""
        for mine, theirs in zip(self._value_heads, source._value_heads, strict=True):
            mine._rescale(*theirs.moments.tolist())

    def copy_buffers(self, source: "Weights") -> None:
        self.copy_units(source)
        for (mine, key), (theirs, _) in zip(self.buffer_slots, source.buffer_slots, strict=True):
            old, new = mine[key], theirs[key]
            if old is not None and new is not None and old.shape == new.shape:
                old.copy_(new.detach())  # a CUDA graph reads fixed addresses
            else:
                mine[key] = None if new is None else new.detach().clone()


def views_like(vector: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    pieces = vector.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def working_dtype(parts: Sequence[Tensor]) -> torch.dtype:
    """The dtype for the gradients and moments of `parts`, which is at least float32."""
    return torch.float64 if any(x.dtype is torch.float64 for x in parts) else torch.float32


def is_coarse(tensor: Tensor) -> bool:
    """Whether its dtype, such as bfloat16, would round away a typical step of training."""
    return tensor.element_size() < 4


def round_into(block: Tensor, remainder: Tensor, exact: Tensor) -> None:
    """Keep what a coarse `block` cannot hold of `exact`, so that small steps still add up."""
    block.copy_(exact)
    remainder.copy_(exact - block)


def runs_of(parts: dict[str, Any]) -> list[list[str]]:
    """The names of `parts` in order, cut wherever the next cannot share a block with the last."""
    runs: list[list[str]] = []
    expected: Any = object()
    for name, part in parts.items():
        home = _home(part)
        if (part.dtype, home and (id(home[0]), home[1])) != expected:
            runs.append([])
        runs[-1].append(name)
        expected = part.dtype, home and (id(home[0]), home[1] + part.numel())
    return runs


def _home(part: Tensor) -> tuple[Tensor, int] | None:
    """None also for a parameter that has moved out since, as to another device."""
    home = _HOMES.get(part)
    return home if home and home[0][home[1] :].data_ptr() == part.data_ptr() else None


def _block(run: list[nn.Parameter]) -> Tensor:
    if home := _home(run[0]):
        return home[0][home[1] : home[1] + sum(part.numel() for part in run)]
    vector = torch.cat([part.detach().reshape(-1) for part in run])
    for part, view in zip(run, views_like(vector, run), strict=True):
        part.data, _HOMES[part] = view, (vector, view.storage_offset())
    return vector
