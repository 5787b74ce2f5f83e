"""This processor, and machine code for it from LLVM, which Numba brings along."""

import functools
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numba  # noqa: F401 (it sets LLVM up)
import torch
from llvmlite import binding as llvm


class Processor(NamedTuple):
    name: str
    features: str
    lanes: int  # float32 numbers in a vector register
    registers: int


@functools.cache
def processor() -> Processor:
    """It uses the vectors that torch does, so ATEN_CPU_CAPABILITY holds for both."""
    features, capability = llvm.FeatureMap(), torch.backends.cpu.get_cpu_capability()
    with suppress(RuntimeError):  # on some ARM systems, LLVM knows only the processor's name
        features = llvm.get_host_cpu_features()
    if capability != "AVX512":
        features.update({x: False for x in features if x.startswith(("avx512", "avx10", "amx"))})
    lanes = 16 if capability == "AVX512" else 8 if features.get("avx") else 4
    registers = 16 if features.get("sse2") and lanes < 16 else 32
    return Processor(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


class MachineCode:
    """A compiled module of LLVM's language. `address`, of its function `run`, lasts as it does."""

    def __init__(self, source: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        name, features, *_ = processor()
        machine = llvm.Target.from_default_triple().create_target_machine(name, features, jit=True)
        module = llvm.parse_assembly(source, context := llvm.create_context())
        engine = llvm.create_mcjit_compiler(module, machine)
        weakref.finalize(self, _close_in_order, engine, context).atexit = False
        module.verify()
        engine.finalize_object()
        self.address: int = engine.get_function_address("run")


def _close_in_order(engine: Any, context: Any) -> None:
    """The garbage collector may close the context first, and the process would then crash."""
    engine.close()
    context.close()


compiled = functools.lru_cache(maxsize=64)(MachineCode)
