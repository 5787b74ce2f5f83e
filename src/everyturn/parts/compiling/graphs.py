"""An update as one graph: compiled C++ on the CPU, a CUDA graph on a GPU."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from everyturn.core.learning.updater import Result, Updater
from everyturn.core.models.ragged import Ragged, laid_out
from everyturn.errors import UsageError
from everyturn.parts.compiling.attributes import Attributes
from everyturn.parts.compiling.cpp import compiled

# From the leaves of a batch, followed by the numbers [K] that change between updates.
Graph: TypeAlias = Callable[[list[Tensor]], Result]
_MOST_GRAPHS = 256


class Graphs:
    """Stands in for `Updater.update`, with a graph for each shape of batch and answer of `every`.

    Unless it is `required`, an update runs eagerly if it is not known to be pure, or if it cannot
    be made a graph.
    """

    def __init__(self, updater: Updater, required: bool) -> None:
        self._updater, self._required = updater, required
        self._graphs: dict[Any, Graph] = {}
        self._attributes, self._rooms = Attributes([]), dict[int, int]()
        self._structure = updater.structure

    def __call__(self, batch: dict[str, Any], numbers: dict[str, float]) -> Result:
        updater, context = self._updater, self._updater.context
        if not (self._required or updater.pure):
            updater.graph = None
            return updater.update(updater.tensors, updater.weights.parts, batch, numbers)
        if not updater.task.key:
            if self._required:
                raise UsageError(
                    f"compile=True needs each loss in {updater.name}.learn to be a method of the "
                    "algorithm, or a functools.partial of one with whole numbers and text. Put any "
                    "other value into the batch."
                )
            return updater.update(updater.tensors, updater.weights.parts, batch, numbers)
        batch = dict(batch)  # a subclass would count as one leaf
        if self._structure is not updater.structure:
            self._structure, self._graphs, self._attributes = updater.structure, {}, Attributes([])
        if changed := self._attributes.changed():
            self._give_up(
                TypeError(
                    f"the attribute {changed[0]} has changed, and a graph would keep its old "
                    "value. Make it a buffer, with register_buffer"
                )
            )
            return updater.update(updater.tensors, updater.weights.parts, batch, numbers)
        leaves, structure = optree.tree_flatten(batch)  # type: ignore[arg-type,var-annotated]
        if (kinds := {*map(type, leaves)}) != {Tensor}:
            dense = self._padded(batch) if Ragged in kinds else batch
            leaves, structure = optree.tree_flatten(dense)  # type: ignore[arg-type]
            leaves = [torch.tensor(x) if isinstance(x, int | float) else x for x in leaves]
        shapes = (
            updater.task.key,
            structure,
            *numbers,
            *[(leaf.shape, leaf.dtype) for leaf in leaves],
        )
        leaves.append(torch.from_numpy(np.array(list(numbers.values()), np.float32)))
        graph = self._graphs.get((shapes, *map(context.every, context._periods)))
        if not graph:
            build = _capture if updater.tensors[0].is_cuda else _compile
            if not self._graphs:
                both = filter(None, (updater.weights, updater.target))
                self._attributes = Attributes([each.network for each in both])
            try:
                if len(self._graphs) >= _MOST_GRAPHS:
                    raise TypeError(f"it came in over {_MOST_GRAPHS} shapes or variants")
                graph = build(updater, structure, list(numbers), leaves)
            except UsageError:
                raise
            except Exception as error:
                self._give_up(error)
                return updater.update(updater.tensors, updater.weights.parts, batch, numbers)
            finally:
                self._attributes.ignore_changed()  # what the update itself sets is no constant
            self._graphs[shapes, *map(context.every, context._periods)] = (
                graph  # they may have grown
            )
        return graph(leaves)

    def _padded(self, batch: dict[str, Any]) -> Any:
        """With room for each set's items that only ever doubles, so that few graphs are needed."""
        numbers = itertools.count()

        def room(items: int) -> int:
            if items > self._rooms.setdefault(number := next(numbers), 16):
                self._rooms[number] = 1 << (items * 5 // 4).bit_length()
            return self._rooms[number]

        return laid_out(batch, room)

    def _give_up(self, cause: Exception) -> None:
        loss = self._updater.name_of_loss()
        problem = f"The update with {self._updater.name}.{loss} could not be compiled"
        if self._required:
            raise UsageError(
                f"compile=True failed, so use compile=False. {problem}: {cause!s:.1000}"
            ) from cause
        warnings.warn(
            f"{problem}, so it runs eagerly, which is slower. compile=False skips the attempt. "
            f"The cause: {cause!s:.1000}",
            stacklevel=3,
        )
        self._updater.graph = None


def _others(updater: Updater) -> list[Tensor]:
    return [owner[key] for owner, key in updater.other_slots()]


@contextmanager
def _with_others(updater: Updater, tensors: list[Tensor]) -> Iterator[None]:
    """Layers use these buffers in the block. What they assign to a buffer is written into it."""
    slots, before = updater.other_slots(), _others(updater)
    try:
        for (owner, key), tensor in zip(slots, tensors, strict=True):
            owner[key] = tensor
        yield
        for (owner, key), tensor in zip(slots, tensors, strict=True):
            if owner[key] is not tensor:
                tensor.copy_(owner[key].detach())
    finally:
        for (owner, key), tensor in zip(slots, before, strict=True):
            owner[key] = tensor


def _bring_back(slots: list[tuple[Any, str]], homes: list[Tensor]) -> None:
    """Move each tensor that was replaced since into its home, whose address a CUDA graph reads."""
    for (owner, key), home in zip(slots, homes, strict=True):
        if (now := owner[key]).data_ptr() != home.data_ptr():
            if (now.shape, now.dtype) != (home.shape, home.dtype):
                raise UsageError(
                    f"In a CUDA graph, {key!r} must keep the shape {list(home.shape)} and the "
                    f"dtype {home.dtype}. Use compile=False."
                )
            home.copy_(now.detach())
            if isinstance(now, torch.nn.Parameter):
                now.data = home
            else:  # it may be another's tensor too, which the graph must not write to
                owner[key] = home.detach()


class _KeptInTorch(TorchFunctionMode):
    """Values that leave torch while tracing would be frozen into the graph."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise TypeError(f"it reads the values of a tensor, with {function.__name__}")
        return function(*args, **kwargs or {})


def _compile(updater: Updater, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    own, count = len(updater.tensors), len(updater.weights.blocks)
    kept, results = own + len(_others(updater)), []

    def update(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors, batch = list(inputs[:own]), structure.unflatten(inputs[kept:-1])
        parts = [part.detach().requires_grad_() for part in updater.weights.split(tensors[:count])]
        swaps = [(updater.weights, parts)]
        if updater.target:
            swaps.append((updater.target, updater.target.split(tensors[count : 2 * count])))
        with ExitStack() as stack:
            stack.enter_context(_with_others(updater, list(inputs[own:kept])))
            for weights, views in swaps:
                named = dict(zip(weights.names, views, strict=True))
                stack.enter_context(_reparametrize_module(weights.network, named, tie_weights=True))
            stack.enter_context(_KeptInTorch())
            numbers = dict(zip(names, inputs[-1].unbind(), strict=True))
            results.append(updater.update(tensors, parts, batch, numbers))
        return tuple(results[-1].tensors)

    run = compiled(update, updater.tensors + _others(updater) + leaves)
    _, metrics, reached = results[0]
    slots = updater.other_slots()
    return lambda leaves: Result(
        run(updater.tensors + [owner[key] for owner, key in slots] + leaves),
        metrics,
        reached,
    )


def _capture(updater: Updater, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    device, others = updater.tensors[0].device, _others(updater)
    places = [each.to(device, copy=True) for each in leaves]  # a CUDA graph reads fixed addresses
    batch, numbers = structure.unflatten(places[:-1]), dict(zip(names, places[-1], strict=True))
    changed = [each.detach() for each in updater.tensors + others]
    before = [each.clone() for each in changed]
    with torch.cuda.device(device):  # streams and graphs belong to the current device
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream), _with_others(updater, others), _KeptInTorch():
                for _ in range(3):  # libraries allocate on their first calls
                    updater.update(updater.tensors, updater.weights.parts, batch, numbers)
            with torch.cuda.graph(graph, stream=stream), _with_others(updater, others):
                result = updater.update(updater.tensors, updater.weights.parts, batch, numbers)
        finally:
            torch.cuda.synchronize()
            torch._foreach_copy_(changed, before)

    slots, homes = updater.other_slots(), changed[len(updater.tensors) :]

    def replay(leaves: list[Tensor]) -> Result:
        with torch.cuda.device(device):
            _bring_back(slots, homes)
            for place, leaf in zip(places, leaves, strict=True):
                place.copy_(leaf, non_blocking=True)
            graph.replay()
            return result._replace(tensors=[each.clone() for each in result.tensors])

    return replay
