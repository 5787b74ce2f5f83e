"""An update as one graph: machine code on the CPU, a CUDA graph on a GPU."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn.utils.stateless import _reparametrize_module

from everyturn.core.learning.updater import Result, Updater
from everyturn.core.models.batches import Batch
from everyturn.core.models.ragged import Ragged, laid_out
from everyturn.core.samplers.runs import BatchRun
from everyturn.errors import UsageError
from everyturn.parts.compiling.attributes import Attributes
from everyturn.parts.compiling.maps import CompiledMap
from everyturn.parts.compiling.program import Program, Workspace
from everyturn.parts.compiling.runs import Feed, can_feed
from everyturn.parts.compiling.tracing import KeptInTorch

# From the leaves of a batch, followed by the numbers [K] that change between updates.
Graph: TypeAlias = Callable[[list[Tensor]], Result]
_MOST_GRAPHS = 256
# By default, each graph of machine code beyond the first few waits until it has been missed often.
_GRAPHS_AT_ONCE, _MISSES = 8, 128
# Machine code has each step of a recurrent layer apart. Beyond these, torch's own layer is as quick
# or quicker, and compiling takes many seconds.
_WIDEST_RECURRENT, _LONGEST_SEQUENCE = 128, 64


class Graphs:
    """Stands in for `Updater.update`, with a graph for each shape of batch and answer of `every`.

    Unless it is `required`, an update runs eagerly if it is not known to be pure, or if it cannot
    be made a graph.
    """

    def __init__(self, updater: Updater, required: bool) -> None:
        self._updater, self._required = updater, required
        self._on_cuda = updater.tensors[0].is_cuda
        self._rooms: dict[int, int] = {}
        self._shapes: dict[Any, int] = {}
        self._start_over()

    def _start_over(self) -> None:
        """With no graphs, for the network as it is now."""
        updater = self._updater
        self._graphs: dict[Any, Graph] = {}
        self._maps: dict[Any, CompiledMap | None] = {}
        self._feed: Feed | None = None  # for the latest run
        self._misses = Counter[Any]()
        self._structure, self._attributes = updater.structure, Attributes([])
        self._slots = [] if self._on_cuda else updater.other_slots(empty_too=True)

    def _has_new_parts(self) -> bool:
        return self._structure is not self._updater.structure or self._attributes.added()

    def for_run(
        self, run: BatchRun, numbers: dict[str, float], limits: Mapping[str, float]
    ) -> "OnCpu | None":
        """The graph for the run's next update, if there is one yet and it takes whole runs."""
        feed = self._feed
        if self._updater.checking and (self._has_new_parts() or self._attributes.changed()):
            return None
        if not (feed and feed.reads(run)):
            if not can_feed(run):
                return None
            leaves, structure = optree.tree_flatten(dict(run.batch(0)))  # type: ignore[arg-type,var-annotated]
            key = self._number_of(structure, leaves)
            self._feed = feed = Feed(run, [*leaves, torch.zeros(len(numbers)).float()], key)
            if not feed.reads(run):
                return None
        graph = self._graphs.get(self._variant(feed.key, numbers))
        fits = isinstance(graph, OnCpu) and graph.takes_runs and len(numbers) == feed.numbers
        return graph if fits and limits.keys() <= {*graph.metrics} else None  # type: ignore[return-value,union-attr]

    def run(
        self,
        graph: "OnCpu",
        run: BatchRun,
        first: int,
        numbers: list[dict[str, float]],
        limits: Mapping[str, float],
    ) -> list[Result]:
        """An update for each of `numbers`, or fewer if one is over `limits`."""
        assert self._feed
        batches, workspace = slice(first, first + len(numbers)), graph.bound_to(self._feed.leaves)
        most = graph.unlimited
        if limits:
            most = np.array([np.inf, *(limits.get(name, np.inf) for name in graph.metrics)])
        table = np.array([[*each.values()] for each in numbers], np.float32)
        reports = self._feed.run(workspace, run.rows[batches], run.weights[batches], table, most)
        errors = workspace.outputs[1:] if run.on_errors else ()
        return [Result([each, *errors], graph.metrics, graph.reached) for each in reports]

    def mapped(self, method: Any, batch: Batch, rows: Tensor) -> Tensor | None:
        """`method(batch.rows(rows))` for a method of the network, or None if torch must run it."""
        updater = self._updater
        changed = self._has_new_parts() or updater.structure.changed()
        if changed or not self._graphs or self._attributes.changed() or not rows.is_cpu:
            return None
        if method not in self._maps:
            self._maps[method] = None
            with suppress(Exception):
                self._maps[method] = CompiledMap(method, updater.weights.network, batch)
        return compiled(batch, rows) if (compiled := self._maps[method]) else None

    def _number_of(self, structure: Any, leaves: list[Tensor]) -> int:
        """It stands for the shapes of a batch, and is quicker to look up."""
        shapes = structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]
        return self._shapes.setdefault(shapes, len(self._shapes))

    def _variant(self, shapes: int, numbers: dict[str, float]) -> Any:
        context = self._updater.context
        key = self._updater.task.key, shapes, *numbers, *map(context.every, context._periods)
        return (*key, *map(_kind_in, self._slots)) if self._slots else key

    def __call__(self, batch: dict[str, Any], numbers: dict[str, float]) -> Result:
        updater = self._updater
        if self._has_new_parts():
            self._start_over()
        if not (self._required or self._graphs or self._suits_by_default()):
            updater.graph = None
            return self._eagerly(batch, numbers)
        if not updater.task.key:
            if self._required:
                raise UsageError(
                    f"compile=True needs each loss in {updater.name}.learn to be a method of the "
                    "algorithm, or a functools.partial of one with whole numbers and text. Put any "
                    "other value into the batch."
                )
            return self._eagerly(batch, numbers)
        batch = dict(batch)  # a subclass would count as one leaf
        if changed := self._attributes.changed():
            self._give_up(
                TypeError(
                    f"the attribute {changed[0]} has changed, and a graph would keep its old "
                    "value. Make it a buffer, with register_buffer"
                )
            )
            return self._eagerly(batch, numbers)
        leaves, structure = optree.tree_flatten(batch)  # type: ignore[arg-type,var-annotated]
        if (kinds := {*map(type, leaves)}) != {Tensor}:
            dense = self._padded(batch) if Ragged in kinds else batch
            leaves, structure = optree.tree_flatten(dense)  # type: ignore[arg-type]
            leaves = [torch.tensor(x) if isinstance(x, int | float) else x for x in leaves]
            for leaf in (each for each in leaves if not isinstance(each, Tensor)):
                self._give_up(TypeError(f"its batch holds {leaf!r:.60}, which is no tensor"))
                return self._eagerly(batch, numbers)
        shapes = self._number_of(structure, leaves)
        leaves.append(torch.from_numpy(np.array(list(numbers.values()), np.float32)))
        graph = self._graphs.get(variant := self._variant(shapes, numbers))
        if not graph:
            if not self._is_worth_a_graph(variant):
                return self._eagerly(batch, numbers)
            build = _capture if self._on_cuda else OnCpu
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
                return self._eagerly(batch, numbers)
            finally:
                self._attributes.ignore_changed()  # what the update itself sets is no constant
            self._graphs[self._variant(shapes, numbers)] = graph  # the periods may have grown
        return graph(leaves)

    def _eagerly(self, batch: dict[str, Any], numbers: dict[str, float]) -> Result:
        updater = self._updater
        return updater.update(updater.tensors, updater.weights.parts, batch, numbers)

    def _suits_by_default(self) -> bool:
        updater = self._updater
        modules = () if self._on_cuda else updater.weights.network.modules()
        if widths := [each.hidden_size for each in modules if isinstance(each, torch.nn.RNNBase)]:
            length = getattr(updater.algorithm.data(), "sequence_length", None) or 1
            if max(widths) > _WIDEST_RECURRENT or length > _LONGEST_SEQUENCE:
                return False
        return updater.is_still_pure()

    def _is_worth_a_graph(self, variant: Any) -> bool:
        if self._required or self._on_cuda or len(self._graphs) < _GRAPHS_AT_ONCE:
            return True
        self._misses[variant] += 1
        return self._misses[variant] > _MISSES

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


def _kind_in(slot: tuple[Any, str]) -> Any:
    """Machine code reads a buffer by its address, so another kind needs another graph."""
    return None if (tensor := slot[0].get(slot[1])) is None else (tensor.shape, tensor.dtype)


def _others(updater: Updater) -> list[Tensor]:
    return [owner[key] for owner, key in updater.other_slots()]


@contextmanager
def _with_others(updater: Updater, tensors: list[Tensor]) -> Iterator[None]:
    """Layers use these buffers in the block. What they assign to a buffer is written into it."""
    slots, before = updater.other_slots(), _others(updater)
    try:
        for (owner, key), tensor in zip(slots, tensors, strict=True):
            # With a second handle on a buffer, an assignment to its `data` shows too.
            owner[key] = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        yield
        for (owner, key), tensor in zip(slots, tensors, strict=True):
            if _kind_in((owner, key)) != (tensor.shape, tensor.dtype):
                raise TypeError(f"it changes the shape or the dtype of the buffer {key!r}")
            if (owner[key].data_ptr(), owner[key].stride()) != (tensor.data_ptr(), tensor.stride()):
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


class OnCpu:
    """A `Graph` of machine code."""

    def __init__(
        self, updater: Updater, structure: Any, names: list[str], leaves: list[Tensor]
    ) -> None:
        own, count = len(updater.tensors), len(updater.weights.blocks)
        kept, results = own + len(_others(updater)), []

        def update(*inputs: Tensor) -> tuple[Tensor, ...]:
            tensors, batch = list(inputs[:own]), structure.unflatten(inputs[kept:-1])
            parts = [
                part.detach().requires_grad_() for part in updater.weights.split(tensors[:count])
            ]
            swaps = [(updater.weights, parts)]
            if updater.target:
                swaps.append((updater.target, updater.target.split(tensors[count : 2 * count])))
            with ExitStack() as stack:
                stack.enter_context(_with_others(updater, list(inputs[own:kept])))
                for weights, views in swaps:
                    named = dict(zip(weights.names, views, strict=True))
                    stack.enter_context(
                        _reparametrize_module(weights.network, named, tie_weights=True)
                    )
                numbers = dict(zip(names, inputs[-1].unbind(), strict=True))
                results.append(updater.update(tensors, parts, batch, numbers))
            return tuple(results[-1].tensors)

        self._workspace = Workspace(Program(update, updater.tensors + _others(updater) + leaves))
        self._own, self._slots = updater.tensors, updater.other_slots()
        (report, *_), self.metrics, self.reached = results[0]
        self.takes_runs = report.dtype is torch.float32
        self.unlimited = np.full(1 + len(self.metrics), np.inf)
        self._bound: list[int] = []  # where the buffers lay, and which leaves it read

    def _inputs(self, leaves: list[Tensor]) -> list[Tensor]:
        return self._own + [owner[key] for owner, key in self._slots] + leaves

    def __call__(self, leaves: list[Tensor]) -> Result:
        self._bound = []
        return Result(self._workspace(self._inputs(leaves)), self.metrics, self.reached)

    def bound_to(self, leaves: list[Tensor]) -> Workspace:
        """Its workspace, which then reads the batch from `leaves`."""
        others = [owner[key] for owner, key in self._slots]
        for each in itertools.filterfalse(Tensor.is_contiguous, others):
            each.data = each.contiguous()
        if self._bound != (addresses := [*map(Tensor.data_ptr, others), id(leaves[-1])]):
            self._workspace.bind(self._inputs(leaves))
            self._bound = addresses
        return self._workspace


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
            with torch.cuda.stream(stream), _with_others(updater, others), KeptInTorch():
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
