"""An optimizer's update as one graph: compiled C++ on the CPU, a CUDA graph on a GPU."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from platformdirs import user_cache_path
from torch import Tensor
from torch.nn.utils.stateless import _reparametrize_module

from everyturn.algorithms.optimizer import Knobs, Optimizer
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch

# From the leaves of a batch, followed by the knobs [K], to the loss's reports.
Graph: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


def has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


class Graphs:
    """Stands in for `Optimizer.update`, with one graph for each shape of batch.

    Unless it is `required`, an update that cannot be made a graph runs eagerly.
    """

    def __init__(self, optimizer: Optimizer, required: bool) -> None:
        self._optimizer, self._required = optimizer, required
        self._graphs: dict[Any, Graph] = {}

    def __call__(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, ...]:
        optimizer = self._optimizer
        leaves, structure = optree.tree_flatten(batch)  # type: ignore[arg-type,var-annotated]
        key = structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]
        leaves.append(torch.from_numpy(np.array(list(knobs.values()), np.float32)))
        if key not in self._graphs:
            build = _capture if leaves[0].is_cuda else _compile
            try:
                self._graphs[key] = build(optimizer, structure, list(knobs), leaves)
            except Exception as error:
                if self._required:
                    raise UsageError(
                        f"compile=True failed, so use compile=False. The cause: {error!s:.1000}"
                    ) from error
                optimizer.graph = None
                return optimizer.update(optimizer.tensors, optimizer.weights.parts, batch, knobs)
        return tuple(self._graphs[key](leaves))


def _compile(optimizer: Optimizer, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx

    if any(
        getattr(each, "track_running_stats", False) for each in optimizer.weights.network.modules()
    ):
        raise UsageError("a compiled update cannot move the running statistics of a layer")
    kept = len(optimizer.tensors)

    def update(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors, batch = list(inputs[:kept]), structure.unflatten(inputs[kept:-1])
        parts = [part.detach().requires_grad_() for part in optimizer.weights.split(tensors[0])]
        swaps = [(optimizer.weights, parts)]
        if optimizer.target:
            swaps.append((optimizer.target, optimizer.target.split(tensors[3])))
        with ExitStack() as stack:
            for weights, views in swaps:
                named = dict(zip(weights.names, views, strict=True))
                stack.enter_context(_reparametrize_module(weights.network, named, tie_weights=True))
            knobs = dict(zip(names, inputs[-1].unbind(), strict=True))
            return optimizer.update(tensors, parts, batch, knobs)

    # Tracing runs the update, so it gets copies. oneDNN's LSTM cannot be traced backward.
    examples = [each.clone() for each in optimizer.tensors + leaves]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        traced = make_fx(update)(*examples)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        node.meta.clear()  # Inductor makes its own stand-ins for the tensors
    traced.recompile()
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(_library(traced, examples)), 1)
    return lambda leaves: runner.run(optimizer.tensors + leaves)


def _library(traced: Any, examples: list[Tensor]) -> Path:
    """The shared library that computes `traced`, built on its first use on this machine."""
    constants = [each.numpy(force=True).tobytes() for each in traced.state_dict().values()]
    machine = torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    facts = traced.code, [(each.shape, each.dtype) for each in examples], constants, machine
    folder = Path(os.environ.get("EVERYTURN_CACHE") or user_cache_path("everyturn"))
    library = folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        from torch._inductor import aot_compile

        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            torch.no_grad(),
            warnings.catch_warnings(),
        ):
            options: dict[str, Any] = {"aot_inductor.output_path": str(Path(scratch, "update.so"))}
            options["cpp.use_decompose_tanh"] = True  # through exp, at half the cost
            warnings.simplefilter("ignore")  # torch's own, about torch's own code
            Path(aot_compile(traced, tuple(examples), options=options)).replace(library)  # type: ignore[arg-type]
    return library


def _capture(optimizer: Optimizer, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    places = [
        each.to(leaves[0].device, copy=True) for each in leaves
    ]  # a CUDA graph reads fixed addresses
    batch, knobs = structure.unflatten(places[:-1]), dict(zip(names, places[-1], strict=True))
    changed = [*optimizer.tensors, *optimizer.weights.network.buffers()]
    before = [each.clone() for each in changed]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):  # libraries allocate on their first calls
            for _ in range(3):
                optimizer.update(optimizer.tensors, optimizer.weights.parts, batch, knobs)
        with torch.cuda.graph(graph, stream=stream):
            reports = optimizer.update(optimizer.tensors, optimizer.weights.parts, batch, knobs)
    finally:
        torch.cuda.synchronize()
        torch._foreach_copy_(changed, before)

    def replay(leaves: list[Tensor]) -> list[Tensor]:
        for place, leaf in zip(places, leaves, strict=True):
            place.copy_(leaf)
        graph.replay()
        return [each.clone() for each in reports]

    return replay
