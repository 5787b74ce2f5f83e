"""A function of tensors as a library of C++, which is built once and kept in a cache folder."""

import hashlib
import os
import platform
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import optree
import torch
from numpy._core._multiarray_umath import __cpu_features__
from platformdirs import user_cache_path
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from everyturn.core.models.modules import array_of
from everyturn.parts.compiling import products

Function: TypeAlias = Callable[..., Sequence[Tensor]]


def compiled(function: Function, inputs: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    """`function` for tensors like `inputs`. It runs on copies of them first, a few times."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # its LSTM cannot be traced
        torch.random.fork_rng([]),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        library = _library(function, inputs, Path(scratch))
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run


def _library(function: Function, inputs: list[Tensor], scratch: Path) -> Path:
    """Loading a damaged library kills the process, so a file's name ends with its checksum."""
    cpu = platform.machine(), __cpu_features__, torch.backends.cpu.get_cpu_capability()
    machine = torch.__version__, cpu, platform.libc_ver(), torch.get_num_threads()
    sources = [Path(each).read_bytes() for each in (__file__, products.__file__)]
    key = _digest(repr((_transcript(function, inputs), machine, sources)).encode())
    folder = Path(os.environ.get("EVERYTURN_CACHE") or user_cache_path("everyturn"))

    def place_for(library: Path) -> Path:
        return folder / f"{key}-{_digest(library.read_bytes())}.so"

    with suppress(OSError):  # a cache that cannot be used costs only time
        for library in folder.glob(f"{key}-*.so"):
            if library == place_for(library):
                return library
            library.unlink(missing_ok=True)
    if _transcript(function, inputs) != _transcript(function, inputs):
        raise TypeError("it is not pure: two runs differed, as they do with a draw from NumPy")
    built = _build(function, _copies(inputs), scratch / "update.so")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as beside:
            return Path(shutil.copy(built, beside)).replace(place_for(built))
    return built


def _transcript(function: Function, inputs: list[Tensor]) -> str:
    with _Transcript(copies := _copies(inputs)) as transcript:
        outputs = [transcript.name_of(each) for each in function(*copies)]
    return repr((transcript.lines, outputs))


class _Transcript(TorchDispatchMode):
    """Notes each operator and its arguments. Equal transcripts give equal libraries.

    A traced graph would tell as much, but importing torch's tracer takes a second and 80 MB.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._seen = {id(each): (number, each) for number, each in enumerate(inputs)}
        self.lines: list[Any] = [(each.shape, each.stride(), each.dtype) for each in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def name_of(self, value: Any) -> Any:
        """A tensor that came from no input and no operator is a constant of the graph."""
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._seen:
            return "tensor", self._seen[id(value)][0]
        with torch._C.DisableTorchFunction():  # only the function may not read values
            return value.shape, value.dtype, _digest(array_of(value).tobytes())

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs
        self.lines.append((str(operator), optree.tree_map(self.name_of, arguments)))
        result = operator(*args, **kwargs or {})
        for each in optree.tree_leaves(result):
            if isinstance(each, Tensor):
                self._seen.setdefault(id(each), (len(self._seen), each))  # and keeps the id taken
        return result


def _build(function: Function, inputs: list[Tensor], path: Path) -> Path:
    from torch._inductor import aot_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    rewrites: Any = {torch.ops.aten.native_batch_norm.default: _batch_norm}
    traced = make_fx(function, rewrites | products.DECOMPOSITIONS)(*inputs)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        node.meta.clear()  # Inductor makes its own stand-ins for the tensors
    traced.recompile()
    options: dict[str, Any] = {"aot_inductor.output_path": str(path)}
    options["cpp.use_decompose_tanh"] = True  # through exp, at half the cost
    options["emulate_precision_casts"] = True  # or it skips the rounding that `round_into` measures
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, about torch's own code
        return Path(aot_compile(traced, tuple(inputs), options=options))  # type: ignore[arg-type]


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """Batch norm through the operator which declares that it writes to the statistics."""
    statistics = () if mean is None else (mean, variance)
    return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, *options)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [each.detach().clone() for each in tensors]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
