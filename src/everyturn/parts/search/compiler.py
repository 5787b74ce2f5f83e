"""Decides when the network of a search is compiled, and notices when that code is out of date."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numba
from torch import nn

from everyturn.core.models.acting import Inference
from everyturn.core.models.batches import CPU
from everyturn.core.models.modules import hooked
from everyturn.parts.search.simulator import Positions, Simulator

if TYPE_CHECKING:
    from everyturn.parts.search.lanes import CompiledSearch

_CALL = 48  # a plain call of the network costs about as much as this many positions
_WORTH_COMPILING = 1 << 16  # positions, which take about as long as compiling does
_COMPILERS: WeakKeyDictionary[Inference, dict[type, "Compiler"]] = WeakKeyDictionary()


class Compiler:
    """For one network and one kind of simulator.

    The default rests on a count of work, so that a seed gives one result. Each set of running
    games has a count of its own, so an evaluation does not move the switch.
    """

    def __init__(self) -> None:
        self.compiled: CompiledSearch | None = None
        self._work = 0  # on the positions that a user gave
        self._attempts, self._lock = 0, threading.Lock()

    @contextmanager
    def compiled_for(
        self, inference: Inference, positions: Positions, simulations: int
    ) -> Iterator["CompiledSearch | None"]:
        simulator, work = positions.simulator, (len(positions.rows) + _CALL) * simulations
        if simulator._work is None:
            done = self._work = self._work + work
        else:
            done = vars(simulator)["_work"] = simulator._work + work
        wanted = inference.compile
        if not (done >= _WORTH_COMPILING if wanted is None else wanted) or not len(positions.rows):
            yield None
            return
        with self._lock:  # its memory serves one search at a time
            if self.compiled and self.compiled.network.changed():
                self.compiled = None
            if not self.compiled and _is_plain(inference) and self._may_try():
                with suppress(Exception):  # it searches as before, at the same speed
                    from everyturn.parts.search.lanes import CompiledSearch

                    self.compiled = CompiledSearch(inference, positions)
            yield self.compiled

    def _may_try(self) -> bool:
        """A network that keeps changing, or cannot be compiled, is tried ever more seldom."""
        self._attempts += 1
        return self._attempts.bit_count() == 1


def compiler_of(inference: Inference, simulator: Simulator) -> Compiler:
    return _COMPILERS.setdefault(inference, {}).setdefault(type(simulator), Compiler())


def _is_plain(inference: Inference) -> bool:
    """Only a network that is declared pure, and is made of known layers, is ever frozen."""
    _, *parts = modules = list(inference.network.modules())
    known = all(type(x).__module__.startswith(("torch.nn.", "everyturn.")) for x in parts)
    dense = not any(isinstance(each, nn.Conv2d) for each in parts)  # which only torch can run
    pure = inference.algorithm._has_pure_actor() and not any(map(hooked, modules))
    possible = inference.device == CPU and not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
    return known and dense and pure and possible
