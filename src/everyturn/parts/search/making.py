"""Find the simulator of a game, or say why it has none."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from everyturn.core.envs.array_env import ArrayEnv
from everyturn.core.envs.compiled import is_compiled
from everyturn.core.envs.game import Game
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import Envs
from everyturn.errors import UsageError
from everyturn.parts.adapters.game import GameAdapter
from everyturn.parts.adapters.openspiel import OpenSpielAdapter
from everyturn.parts.adapters.pgx import Pgx
from everyturn.parts.games.connect_four import ConnectFour
from everyturn.parts.search.objects import GameSimulator, OpenSpielSimulator
from everyturn.parts.search.records import RecordSimulator
from everyturn.parts.search.simulator import Positions, Simulator, refusal
from everyturn.parts.search.trials import Trials, copy_of
from everyturn.parts.simulators.compiling import recall, remember
from everyturn.parts.simulators.envs import CompiledEnvs
from everyturn.parts.simulators.program import Program

_TRIED: WeakSet[type] = WeakSet()  # the kinds of position that have passed whole trial games
_RECENT: deque[tuple[Program, RecordSimulator]] = deque(maxlen=8)  # for positions that users hold


def simulator_of(envs: Envs) -> Simulator:
    """The simulator that looks ahead from the live positions of `envs`."""
    simulator = _simulator_of(envs)
    vars(simulator)["_work"] = 0  # a user's may be a frozen dataclass
    return simulator


def _simulator_of(envs: Envs) -> Simulator:
    env, adapters = (
        envs.objects[0],
        envs.group.adapters if isinstance(envs, SlottedEnvs) else [None],
    )
    if isinstance(env, ArrayEnv) and (own := env.simulator()) is not None:
        if not isinstance(own, Simulator):
            raise UsageError(f"simulator() must return a tk.Simulator, not {own!r:.60}.")
        return own
    if isinstance(envs, CompiledEnvs) and isinstance(env, Game):
        return _tried(RecordSimulator(lambda: envs.program, envs.records), envs.program)
    if isinstance(env, Pgx):
        return _pgx_simulator(env)
    if isinstance(adapters[0], OpenSpielAdapter):
        return OpenSpielSimulator(adapters)  # type: ignore[arg-type]
    if isinstance(adapters[0], GameAdapter):
        simulator = GameSimulator(adapters)  # type: ignore[arg-type]
        Trials(adapters[0].env, adapters[0].shape).require_all(simulator.spec)
        return simulator
    leaves = [leaf for agent in envs.agents[:1] for leaf in envs.spaces(agent).actions.leaves]
    if any(leaf.counts is None for leaf in leaves):
        raise refusal("this environment", "its actions are continuous", "Use et.SAC or et.PPO")
    raise refusal(
        "this environment",
        "it cannot be copied",
        "Use everyturn:connect_four, a game after openspiel: or pgx:, a subclass of et.Game, or an "
        "et.ArrayEnv with a simulator(). et.PPO trains on any environment",
    )


def positions_of(given: Sequence[Any]) -> Positions:
    """Positions of one game that a user holds. The first tells which game it is."""
    if not (hasattr(given, "__len__") and len(given)):
        raise UsageError(f"Search needs a list of one or more positions, not {given!r:.60}.")
    first = given[0]
    simulator: Simulator
    if isinstance(first, Game) and is_compiled(first):
        simulator = _record_simulator(first)
    elif isinstance(first, Game):
        simulator = GameSimulator([adapter := GameAdapter(copy_of(first))])
        brief = {"starts": 1, "moves": 2} if type(first) in _TRIED else {}
        Trials(adapter.env, adapter.shape).require_fair_copies(**brief)
        _TRIED.add(type(first))
    elif hasattr(first, "get_game"):
        simulator = OpenSpielSimulator([OpenSpielAdapter(first.get_game())])
    elif hasattr(first, "env_id"):
        simulator = _pgx_simulator(Pgx(first.env_id))
    elif hasattr(first, "__len__") and not isinstance(first, Mapping):
        return _connect_four_after(given)
    else:
        raise UsageError(
            "A position is an et.Game, a state of OpenSpiel or pgx, or for everyturn:connect_four "
            f"the list of the columns played. It is not {first!r:.60}."
        )
    return Positions(simulator, simulator.rows(given))


def _record_simulator(position: Game) -> Simulator:
    for program, simulator in list(_RECENT):
        if program.suits(position):
            return simulator.twin()
    new = Program(copy_of(position))
    _tried(simulator := RecordSimulator(lambda: new), new)
    _RECENT.appendleft((new, simulator))
    return simulator.twin()


def _tried(simulator: Simulator, program: Program) -> Simulator:
    """Trial games run uncompiled, so a game that has passed them is remembered with its code."""
    spec, machine = simulator.spec, program.machine
    game = program.sim
    declared = repr((game.hidden_information, game.max_moves, spec.stones_in_a_row)).encode()
    orders = spec.obs_orders.tobytes() + spec.action_orders.tobytes()
    key = machine and b"tried" + machine.fingerprint() + declared + orders
    if not key or recall(key) is None:
        ordinary = program.ordinary(program.initial)
        Trials(ordinary, program.spaces.obs.leaves[1].shape).require_all(spec)
        if key:
            remember(key, b"")
    return simulator


def _connect_four_after(given: Sequence[Any]) -> Positions:
    """A position of everyturn:connect_four may be given as the list of the columns played."""
    program = _connect_four()
    simulator, rng = RecordSimulator(lambda: program), np.random.default_rng(0)
    rows = np.tile(program.initial, (len(given), 1))
    at_first = simulator.turns(rows[:1])
    for row, columns in zip(rows[:, None], given, strict=True):
        if isinstance(columns, Mapping) or np.ndim(columns) != 1:
            raise UsageError(
                f"A position of Connect Four is the list of columns played: {columns!r:.60}."
            )
        turns = at_first
        for column in columns:
            if column not in np.flatnonzero(turns.masks).tolist():
                raise UsageError(f"The move {column!r} in {columns!r:.140} is not legal.")
            row[:], _, _, turns = simulator.play_and_look(row, np.array([column], np.int64), rng)
    return Positions(simulator, rows)


@functools.cache
def _connect_four() -> Program:
    return Program(ConnectFour())  # type: ignore[abstract]


def _pgx_simulator(env: Pgx) -> Simulator:
    from everyturn.parts.search.pgx import PgxSimulator  # it needs the extra "pgx"

    return PgxSimulator(env)
