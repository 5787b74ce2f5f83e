"""Whether a game's own library says that good play in it must be random."""

from typing import Any

from everyturn.envs.adapters.envpool import EnvPool
from everyturn.envs.adapters.pgx import Pgx
from everyturn.envs.game import Game
from everyturn.envs.games.connect_four import ConnectFour
from everyturn.envs.tick import Envs

# These libraries do not say which of their games hide something. Hanabi's players cooperate.
_PGX_HIDING = {"bridge_bidding", "kuhn_poker", "leduc_holdem", "sparrow_mahjong"}
_ENVPOOL_HIDING = {"KuhnPoker", "LeducHoldem", "SparrowMahjong"}
_ZOO = dict.fromkeys(("chess", "connect_four", "go", "tictactoe"), False) | dict.fromkeys(
    ("gin_rummy", "leduc_holdem", "rps", "texas_holdem", "texas_holdem_no_limit"), True
)


def must_mix(env: Any, envs: Envs) -> bool | None:
    """`env` is one of `envs`, as the user's function made it.

    True where rivals hide something from each other, or move at once, so that a predictable player
    is exploited. False for one agent, and for turns with nothing hidden. None if nothing says.
    """
    if envs.single_agent or len(envs.agents) == 1 or isinstance(env, ConnectFour):
        return False
    if isinstance(env, Game):
        return env.hidden_information
    if isinstance(env, Pgx):
        return env.name in _PGX_HIDING
    if isinstance(env, EnvPool):
        return env.name.partition("-")[0] in _ENVPOOL_HIDING
    if hasattr(env, "new_initial_state"):
        kind = env.get_type()
        if (kind.information.name, kind.dynamics.name) == ("PERFECT_INFORMATION", "SEQUENTIAL"):
            return False
        return None if kind.utility.name == "IDENTICAL" else True
    package, *path = type(getattr(env, "unwrapped", env)).__module__.split(".")
    return _ZOO.get(path[-1]) if [package, *path[:1]] == ["pettingzoo", "classic"] else None
