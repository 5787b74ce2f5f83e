"""A function of tensors as one function of machine code."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from everyturn.parts.compiling import stages as kinds
from everyturn.parts.compiling.fusing import fused, offsets_of
from everyturn.parts.compiling.loops import write_loop, write_reduction
from everyturn.parts.compiling.lowering import lowered
from everyturn.parts.compiling.machine import compiled
from everyturn.parts.compiling.products import write_product
from everyturn.parts.compiling.tracing import Call, Function, Ref, Trace, traced, with_refs
from everyturn.parts.compiling.writer import Writer

_IN_TORCH = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_BAD_INDEX = 2


class Program:
    """`function`, for contiguous tensors with the shapes and dtypes of `inputs`.

    `address` is that of a C function `int32 f(void **table)`, which returns 0 unless it failed.
    `written` lists the inputs that it changes.
    """

    def __init__(self, function: Function, inputs: Sequence[Tensor]) -> None:
        # torch's LSTM then consists of operators that fuse.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            self.trace = trace = traced(function, inputs)
            if not trace.same_as(traced(function, inputs)):
                raise TypeError("it is not pure: two runs differed, as with a draw from NumPy")
        stages = fused(lowered(trace), trace)
        self.in_torch = [each.call for each in stages if isinstance(each, kinds.InTorch)]
        written = {ref.buffer for each in stages for ref in kinds.writes(each)}
        self.written = [place for place in range(trace.inputs) if place in written]
        writers = [_written(each) for each in stages]
        used = [
            {buffer for buffer, _ in writer.pointers}
            if writer
            else {ref.buffer for ref in kinds.reads(stage) + kinds.writes(stage)}
            for stage, writer in zip(stages, writers, strict=True)
        ]
        self.offsets, self.bytes = offsets_of(used, trace)
        self._code = compiled(_module(stages, writers, trace, self.offsets))
        self.address = self._code.address


class Workspace:
    """The memory in which one thread runs a program. The next run overwrites its `outputs`.

    `table` has the address of each input, and then what the program needs besides.
    """

    def __init__(self, program: Program) -> None:
        self.program, trace = program, program.trace
        self._memory = torch.zeros(program.bytes, dtype=torch.uint8)
        self.inputs: Sequence[Tensor] = ()
        self._failure: BaseException | None = None
        self._callback = _IN_TORCH(self._run_in_torch) if program.in_torch else None
        callback = ctypes.cast(self._callback, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        outside = map(Tensor.data_ptr, [*trace.outside.values(), self._memory])
        self.table = np.array([*[0] * trace.inputs, *outside, callback], np.int64)
        self._entry, self._table_address = _ENTRY(program.address), self.table.ctypes.data
        self._views: dict[Ref, Tensor] = {}

    @property
    def outputs(self) -> list[Tensor]:
        return [*map(self._tensor, self.program.trace.outputs)]

    def bind(self, inputs: Sequence[Tensor]) -> None:
        """Read and write these contiguous tensors from now on."""
        self.inputs = inputs
        self.table[: len(inputs)] = [*map(Tensor.data_ptr, inputs)]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run it on tensors with any strides, and return copies of the outputs."""
        self.bind(dense := [*map(Tensor.contiguous, inputs)])
        self.run()
        for place in self.program.written:
            if dense[place] is not inputs[place]:
                inputs[place].detach().copy_(dense[place])
        return [*map(Tensor.clone, self.outputs)]

    def run(self) -> None:
        if status := self._entry(self._table_address):
            raise self.failure(status)

    def failure(self, status: int) -> BaseException:
        failure, self._failure = self._failure, None
        if failure is None:
            assert status == _BAD_INDEX
            return IndexError("An index of gather or index_select is out of range.")
        return failure

    def _tensor(self, ref: Ref) -> Tensor:
        if ref in self._views:
            return self._views[ref]
        trace, offset = self.program.trace, ref.offset
        if ref.buffer < trace.inputs:
            home = self.inputs[ref.buffer]
            offset += int(home.storage_offset()) * home.itemsize // ref.dtype.itemsize
        elif (home := trace.outside.get(ref.buffer)) is None:  # type: ignore[assignment]
            home = self._memory
            offset += self.program.offsets[ref.buffer] // ref.dtype.itemsize
        view = torch.empty(0, dtype=ref.dtype)
        view.set_(home.untyped_storage(), offset, ref.shape, ref.strides)
        if ref.buffer >= trace.inputs:
            self._views[ref] = view
        return view

    def _run_in_torch(self, number: int) -> int:
        try:
            self._call(self.program.in_torch[number])
        except BaseException as error:  # it cannot pass through machine code
            self._failure = error
            return 1
        return 0

    def _call(self, call: Call) -> None:
        args, kwargs = with_refs(self._tensor, [call.args, call.kwargs])
        result = call.operator(*args, **kwargs)
        results = (
            [result] if type(result) is Tensor else optree.tree_leaves(result, none_is_leaf=True)
        )
        for ref, tensor in zip(call.results, results, strict=True):
            if ref and (home := self._tensor(ref)).data_ptr() != tensor.data_ptr():
                home.copy_(tensor)


def _written(stage: kinds.Stage) -> Writer | None:
    writer = Writer()
    if isinstance(stage, kinds.Reduction):
        write_reduction(writer, stage)
    elif not isinstance(stage, kinds.Loop):
        return None
    elif stage.product:
        write_product(writer, stage, stage.product)
    else:
        write_loop(writer, stage)
    return writer


def _module(
    stages: list[kinds.Stage], writers: list[Any], trace: Trace, offsets: dict[int, int]
) -> str:
    """A function for each different stage, and `run`, which calls them in order."""
    entries = {x: place for place, x in enumerate([*range(trace.inputs), *trace.outside])}
    run, functions, declarations, in_torch = Writer(), dict[str, str](), set[str](), 0

    def entry(place: int) -> str:
        return run.new(f"load ptr, ptr {run.new(f'getelementptr ptr, ptr %table, i64 {place}')}")

    def pointer(buffer: int, offset: int) -> str:
        start = entry(entries.get(buffer, len(entries)))
        return run.new(f"getelementptr i8, ptr {start}, i64 {offset + offsets.get(buffer, 0)}")

    for number, (stage, writer) in enumerate(zip(stages, writers, strict=True)):
        if writer:
            name = functions.setdefault(writer.text(), f"@stage{number}")
            declarations |= writer.declarations
            arguments = [f"ptr {pointer(*each)}" for each in writer.pointers]
            run.lines.append(f"call void {name}({', '.join(arguments)})")
            continue
        if isinstance(stage, kinds.IndexCheck):
            flag = run.new(f"load i8, ptr {pointer(stage.flag.buffer, 0)}")
            failed, label = run.new(f"icmp ne i8 {flag}, 0"), "bad_index"
        else:
            status = run.new(f"call i32 {entry(len(entries) + 1)}(i32 {in_torch})")
            failed, label, in_torch = run.new(f"icmp ne i32 {status}, 0"), "failed", in_torch + 1
        run.lines += f"br i1 {failed}, label %{label}, label %after{number}", f"after{number}:"
    ends = ["ret i32 0", "failed:", "ret i32 1", "bad_index:", f"ret i32 {_BAD_INDEX}", "}"]
    definitions = (f"define internal void {name}{text}" for text, name in functions.items())
    head = "define i32 @run(ptr %table) {"
    return "\n".join([*sorted(declarations), *definitions, head, *run.lines, *ends])
