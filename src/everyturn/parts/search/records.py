"""The simulator of any compiled game. A position is the `state` of its record."""

import copy
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import call_at, kernel
from everyturn.parts.search.simulator import Simulator, Turns
from everyturn.parts.search.trees import borrowed
from everyturn.parts.search.trials import require_declaration, require_within_limit, spec_of
from everyturn.parts.simulators.program import Program

_WHERE = "during search"
APART = 1 << 32  # the counters of two generators that must not meet
_FIELDS = "state", "action0", "rewards", "observes", "obs1", "mask"


@kernel
def advance(
    function: int,
    constants: int,
    record: int,
    state: Array,
    action: Array,
    paid: Array,
    observes: Array,
    seen: Array,
    legal: Array,
    positions: Array,
    actions: Array,
    counters: Array,
) -> tuple[int, Array, Array, Array, Array, Array, Array]:
    """Call `function` on each position, in the `record` of which the next six are the `_FIELDS`.

    `counters` [N] start the generators. Returns the row that failed or -1, then the results of
    `Simulator.play`, and then `Turns`.
    """
    positions, state, paid, seen, legal = borrowed((positions, state, paid, seen, legal))
    rows, count, size = len(positions), 0, seen.size // len(seen)
    after, drew = np.empty_like(positions), np.empty(rows, np.bool_)
    rewards, movers = np.empty((rows, len(paid))), np.empty(rows, np.int64)
    observations = np.empty((rows, *seen.shape[1:]), seen.dtype)
    masks = np.empty((rows, legal.shape[1]), np.bool_)
    views, flat = seen.reshape(len(seen), size), observations.reshape(rows, size)
    states, pays = state.reshape(1, len(state)), paid.reshape(1, len(paid))
    for row in range(rows):
        _copy(positions, row, states, 0)
        state[0], action[0] = counters[row], actions[row]
        if call_at(function, record, constants):
            return row, after, rewards, drew, movers, observations, masks
        drew[row], state[0], movers[row] = state[0] != counters[row], 0, -1
        _copy(states, 0, after, row)
        _copy(pays, 0, rewards, row)
        for seat in range(len(observes)):
            if observes[seat]:
                _copy(views, seat, flat, count)
                _copy(legal, seat, masks, count)
                movers[row], count = seat, count + 1
    return -1, after, rewards, drew, movers, observations[:count], masks[:count]


@kernel
def _copy(source: Array, row: int, target: Array, to: int) -> None:
    for i in range(source.shape[1]):
        target[to, i] = source[row, i]


class RecordSimulator(Simulator):
    """It works in one record of its own, so each thread needs its own simulator.

    `program` gives the game's present `Program`, which `call_envs` may replace.
    """

    def __init__(self, program: Callable[[], Program], records: Array | None = None) -> None:
        self._program, self._records = program, records
        self.spec = spec_of(program().sim, program().spaces.obs.leaves[1].shape)
        self._make_record()

    def _make_record(self) -> None:
        self._record = record = np.zeros(1, self._program().record)
        record["blamed"] = -1
        self._scratch = record.ctypes.data, *(record[name][0] for name in _FIELDS)

    def twin(self) -> "RecordSimulator":
        """For another thread."""
        (other := copy.copy(self))._make_record()
        return other

    def machine_code(self, entry: str = "play") -> tuple[Any, ...] | None:
        """The first arguments of `advance`, or None if the game runs uncompiled."""
        if machine := self._program().machine:
            return machine.address(entry), machine.constants_address, *self._scratch
        return None

    @property
    def may_draw(self) -> bool:
        return self._program().sim.hidden_information is not None

    def live(self, envs: Array) -> Array:
        assert self._records is not None
        game, states = self._program().sim, self._records["state"][envs]
        # Real games reach positions that no trial game did.
        require_within_limit(game, int(self._records["clock"][envs].max(initial=0)))
        if (states[:, 0] != self._records["first_counter"][envs]).any():
            require_declaration(game)
        states[:, 0] = 0  # search must not know the draws to come
        return states

    def rows(self, positions: Sequence[Any]) -> Array:
        program = self._program()
        for each in positions:
            if type(each) is not type(program.sim) or not program.has_constants_of(each):
                raise UsageError(
                    f"All positions must be a {program.name} with the same settings, unlike "
                    f"{each!r:.60}."
                )
        return np.array([program.state_from(each) for each in positions])

    def play(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        return self.play_and_look(positions, actions, rng)[:3]

    def turns(self, positions: Array) -> Turns:
        zeros = np.zeros(len(positions), np.int64)
        return self.run("look", positions, zeros, zeros)[3]

    def play_and_look(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array, Turns]:
        return self.run("play", positions, actions, seeds(rng, len(positions)))

    def run(
        self, entry: str, positions: Array, actions: Array, counters: Array
    ) -> tuple[Array, Array, Array, Turns]:
        if code := self.machine_code(entry):
            loop = advance
        else:
            loop, code = self._uncompiled_loop(entry), (0, 0, *self._scratch)
        failed, after, rewards, drew, *turns = loop(*code, positions, actions, counters)
        if failed >= 0:
            self._explain(entry, positions[failed], counters[failed])
        if not self.may_draw and np.count_nonzero(drew):
            require_declaration(self._program().sim)
        return after, rewards, drew, Turns(*turns)

    def _explain(self, entry: str, position: Array, counter: int) -> NoReturn:
        self._record["state"] = counter, *position[1:]
        self._program().explain(entry, self._record, _WHERE)

    def _uncompiled_loop(self, entry: str) -> Any:
        """The Python of `advance`, which calls the game's own Python in place of machine code."""
        loop = getattr(advance, "py_func", advance)
        run = {"call_at": lambda *_: self._program().run(entry, self._record, _WHERE)}
        return FunctionType(loop.__code__, loop.__globals__ | run | {"borrowed": tuple})


def seeds(rng: np.random.Generator, count: int) -> Array:
    """[count]: counters for as many generators."""
    return (rng.bit_generator.random_raw(count) >> 3).astype(np.int64)
