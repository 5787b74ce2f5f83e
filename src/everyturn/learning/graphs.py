"""An update as one graph: compiled C++ on the CPU, a CUDA graph on a GPU."""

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
from torch.overrides import TorchFunctionMode

from everyturn.errors import UsageError
from everyturn.learning import products
from everyturn.learning.updater import Result, Updater

# From the leaves of a batch, followed by the numbers [K] that change between updates.
Graph: TypeAlias = Callable[[list[Tensor]], Result]


def has_compiler() -> bool:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return any(map(shutil.which, names))


class Graphs:
    """Stands in for `Updater.update`, with a graph for each shape of batch and answer of `every`.

    Unless it is `required`, an update that cannot be made a graph runs eagerly.
    """

    def __init__(self, updater: Updater, required: bool) -> None:
        self._updater, self._required = updater, required
        self._graphs: dict[Any, Graph] = {}

    def __call__(self, batch: dict[str, Any], numbers: dict[str, float]) -> Result:
        updater, facts = self._updater, self._updater.facts
        leaves, structure = optree.tree_flatten(batch)  # type: ignore[arg-type,var-annotated]
        shapes = structure, *numbers, *[(leaf.shape, leaf.dtype) for leaf in leaves]
        leaves.append(torch.from_numpy(np.array(list(numbers.values()), np.float32)))
        graph = self._graphs.get((shapes, *map(facts.every, facts._periods)))
        if not graph:
            build = _capture if updater.tensors[0].is_cuda else _compile
            try:
                graph = build(updater, structure, list(numbers), leaves)
            except UsageError:
                raise
            except Exception as error:
                problem = f"The update with {updater.name}.loss could not be compiled"
                if self._required:
                    raise UsageError(
                        f"compile=True failed, so use compile=False. {problem}: {error!s:.1000}"
                    ) from error
                warnings.warn(
                    f"{problem}, so it runs eagerly, which is slower. compile=False skips the "
                    f"attempt. The cause: {error!s:.1000}",
                    stacklevel=2,
                )
                updater.graph = None
                return updater.update(updater.tensors, updater.weights.parts, batch, numbers)
            self._graphs[shapes, *map(facts.every, facts._periods)] = graph  # they may have grown
        return graph(leaves)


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


class _KeptInTorch(TorchFunctionMode):
    """Values that leave torch while tracing would be frozen into the graph."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise TypeError(f"it reads the values of a tensor, with {function.__name__}")
        return function(*args, **kwargs or {})


def _compile(updater: Updater, structure: Any, names: list[str], leaves: list[Tensor]) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx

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
        return tuple(results[0].tensors)

    # Tracing runs the update, so it gets copies. oneDNN's LSTM cannot be traced backward.
    examples = [each.detach().clone() for each in updater.tensors + _others(updater) + leaves]
    rewrites: Any = products.DECOMPOSITIONS | {
        torch.ops.aten.native_batch_norm.default: _batch_norm
    }
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        traced = make_fx(update, rewrites)(*examples)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        node.meta.clear()  # Inductor makes its own stand-ins for the tensors
    traced.recompile()
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(_library(traced, examples)), 1)
    _, metrics, reached = results[0]
    slots = updater.other_slots()
    return lambda leaves: Result(
        runner.run(updater.tensors + [owner[key] for owner, key in slots] + leaves),
        metrics,
        reached,
    )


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

    def replay(leaves: list[Tensor]) -> Result:
        with torch.cuda.device(device):
            for place, leaf in zip(places, leaves, strict=True):
                place.copy_(leaf, non_blocking=True)
            graph.replay()
            return result._replace(tensors=[each.clone() for each in result.tensors])

    return replay
