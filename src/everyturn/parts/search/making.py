"""Find the simulator of a game, or say why it has none."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

from everyturn.core.envs.array_env import ArrayEnv
from everyturn.core.envs.game import Game
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import Envs
from everyturn.errors import UsageError
from everyturn.parts.adapters.game import GameAdapter
from everyturn.parts.adapters.openspiel import OpenSpielAdapter
from everyturn.parts.adapters.pgx import Pgx
from everyturn.parts.games.connect_four import ConnectFour
from everyturn.parts.search.connect_four import ConnectFourSimulator
from everyturn.parts.search.objects import GameSimulator, OpenSpielSimulator
from everyturn.parts.search.simulator import Positions, Simulator, refusal
from everyturn.parts.search.trials import Trials, copy_of

_TRIED: WeakSet[type] = WeakSet()  # the kinds of position that have passed whole trial games


def simulator_of(envs: Envs) -> Simulator:
    """The simulator that looks ahead from the live positions of `envs`."""
    env, adapters = (
        envs.objects[0],
        envs.group.adapters if isinstance(envs, SlottedEnvs) else [None],
    )
    if isinstance(env, ArrayEnv) and (own := env.simulator()) is not None:
        if not isinstance(own, Simulator):
            raise UsageError(f"simulator() must return a tk.Simulator, not {own!r:.60}.")
        return own
    if isinstance(env, ConnectFour):
        return ConnectFourSimulator(env)
    if isinstance(env, Pgx):
        return _pgx_simulator(env)
    if isinstance(adapters[0], OpenSpielAdapter):
        return OpenSpielSimulator(adapters)  # type: ignore[arg-type]
    if isinstance(adapters[0], GameAdapter):
        simulator = GameSimulator(adapters)  # type: ignore[arg-type]
        trials = Trials(adapters[0].env, adapters[0].shape)
        trials.require_fair_copies()
        trials.require_true_symmetries(simulator.spec)
        trials.require_an_end()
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
    if isinstance(first, Game):
        simulator = GameSimulator([adapter := GameAdapter(copy_of(first))])
        brief = {"starts": 1, "moves": 2} if type(first) in _TRIED else {}
        Trials(adapter.env, adapter.shape).require_fair_copies(**brief)
        _TRIED.add(type(first))
    elif hasattr(first, "get_game"):
        simulator = OpenSpielSimulator([OpenSpielAdapter(first.get_game())])
    elif hasattr(first, "env_id"):
        simulator = _pgx_simulator(Pgx(first.env_id))
    elif hasattr(first, "__len__") and not isinstance(first, Mapping):
        simulator = ConnectFourSimulator(ConnectFour())
    else:
        raise UsageError(
            "A position is an et.Game, a state of OpenSpiel or pgx, or for everyturn:connect_four "
            f"the list of the columns played. It is not {first!r:.60}."
        )
    return Positions(simulator, simulator.rows(given))


def _pgx_simulator(env: Pgx) -> Simulator:
    from everyturn.parts.search.pgx import PgxSimulator  # it needs the extra "pgx"

    return PgxSimulator(env)
