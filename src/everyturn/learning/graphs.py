"""An optimizer's update as one graph: compiled C++ on the CPU, a CUDA graph on a GPU."""

import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from numpy._core._multiarray_umath import __cpu_features__
from platformdirs import user_cache_path
from torch import Tensor
from torch.nn.utils.stateless import _reparametrize_module

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch
from everyturn.learning import products
from everyturn.learning.optimizer import Knobs, Optimizer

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
                warnings.warn(
                    "The update could not be compiled, so it runs eagerly, which is slower. "
                    f"compile=False skips the attempt. The cause: {error!s:.1000}",
                    stacklevel=2,
                )
                optimizer.graph = None
                return optimizer.update(optimizer.tensors, optimizer.weights.parts, batch, knobs)
        return tuple(self._graphs[key](leaves))


@contextmanager
def _with_buffers(optimizer: Optimizer, buffers: list[Tensor]) -> Iterator[None]:
    """Layers use `buffers` in the block. What they assign to a buffer is written into it."""
    slots, before = optimizer.buffer_slots(), optimizer.buffers()
    try:
        for (owner, key), buffer in zip(slots, buffers, strict=True):
            owner[key] = buffer
        yield
        for (owner, key), buffer in zip(slots, buffers, strict=True):
            if owner[key] is not buffer:
                buffer.copy_(owner[key].detach())
    finally:
        for (owner, key), buffer in zip(slots, before, strict=True):
            owner[key] = buffer


def _compile(optimizer: Optimizer, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx

    own = len(optimizer.tensors)
    kept = own + len(optimizer.buffers())

    def update(*inputs: Tensor) -> tuple[Tensor, ...]:
        tensors, batch = list(inputs[:own]), structure.unflatten(inputs[kept:-1])
        parts = [part.detach().requires_grad_() for part in optimizer.weights.split(tensors[0])]
        swaps = [(optimizer.weights, parts)]
        if optimizer.target:
            swaps.append((optimizer.target, optimizer.target.split(tensors[3])))
        with ExitStack() as stack:
            stack.enter_context(_with_buffers(optimizer, list(inputs[own:kept])))
            for weights, views in swaps:
                named = dict(zip(weights.names, views, strict=True))
                stack.enter_context(_reparametrize_module(weights.network, named, tie_weights=True))
            knobs = dict(zip(names, inputs[-1].unbind(), strict=True))
            return optimizer.update(tensors, parts, batch, knobs)

    # Tracing runs the update, so it gets copies. oneDNN's LSTM cannot be traced backward.
    examples = [each.clone() for each in optimizer.tensors + optimizer.buffers() + leaves]
    rewrites = products.DECOMPOSITIONS | {torch.ops.aten.native_batch_norm.default: _batch_norm}
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        traced = make_fx(update, rewrites)(*examples)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        node.meta.clear()  # Inductor makes its own stand-ins for the tensors
    traced.recompile()
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(_library(traced, examples)), 1)
    return lambda leaves: runner.run(optimizer.tensors + optimizer.buffers() + leaves)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """Batch norm through the operator which declares that it writes to the statistics."""
    statistics = () if mean is None else (mean, variance)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, *options)


def _library(traced: Any, examples: list[Tensor]) -> Path:
    """The shared library that computes `traced`, built on its first use on this kind of machine.

    Loading a damaged library kills the process, so a file's name ends with its checksum.
    """
    constants = [each.numpy(force=True).tobytes() for each in traced.state_dict().values()]
    cpu = platform.machine(), __cpu_features__, torch.backends.cpu.get_cpu_capability()
    machine = torch.__version__, cpu, platform.libc_ver(), torch.get_num_threads()
    facts = traced.code, [(each.shape, each.dtype) for each in examples], constants, machine
    folder = Path(os.environ.get("EVERYTURN_CACHE") or user_cache_path("everyturn"))
    key = _digest(repr((facts, products.C_SHIMS[products.small_bmm])).encode())

    def place_for(library: Path) -> Path:
        return folder / f"{key}-{_digest(library.read_bytes())}.so"

    for library in folder.glob(f"{key}-*.so"):
        if library == place_for(library):
            return library
        library.unlink(missing_ok=True)
    from torch._inductor import aot_compile

    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        options: dict[str, Any] = {"aot_inductor.output_path": str(Path(scratch, "update.so"))}
        options["cpp.use_decompose_tanh"] = True  # through exp, at half the cost
        options["aot_inductor.custom_ops_to_c_shims"] = products.C_SHIMS
        warnings.simplefilter("ignore")  # torch's own, about torch's own code
        built = Path(aot_compile(traced, tuple(examples), options=options))  # type: ignore[arg-type]
        return built.replace(place_for(built))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _capture(optimizer: Optimizer, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    places = [
        each.to(leaves[0].device, copy=True) for each in leaves
    ]  # a CUDA graph reads fixed addresses
    batch, knobs = structure.unflatten(places[:-1]), dict(zip(names, places[-1], strict=True))
    buffers = optimizer.buffers()
    changed = [*optimizer.tensors, *buffers]
    before = [each.clone() for each in changed]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), _with_buffers(optimizer, buffers):
            for _ in range(3):  # libraries allocate on their first calls
                optimizer.update(optimizer.tensors, optimizer.weights.parts, batch, knobs)
        with torch.cuda.graph(graph, stream=stream), _with_buffers(optimizer, buffers):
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
