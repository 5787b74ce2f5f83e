"""This processor, and machine code for it from LLVM, which Numba brings along."""

import functools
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
    features, capability = llvm.get_host_cpu_features(), torch.backends.cpu.get_cpu_capability()
    if capability != "AVX512":
        features.update({x: False for x in features if x.startswith(("avx512", "avx10", "amx"))})
    lanes = 16 if capability == "AVX512" else 8 if features.get("avx") else 4
    registers = 16 if features.get("sse2") and lanes < 16 else 32
    return Processor(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


@functools.lru_cache(maxsize=64)
def engine_for(source: str) -> Any:
    """Compile a module of LLVM's language. Its functions last as long as the result does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features, *_ = processor()
    machine = llvm.Target.from_default_triple().create_target_machine(name, features, jit=True)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
