"""Whether a game, or its library, says that good play in it must be random."""

from typing import Any

from everyturn.core.envs.game import Game
from everyturn.core.envs.tick import Envs

# PettingZoo does not say which of its games hide something. Hanabi's players cooperate.
_ZOO = dict.fromkeys(("chess", "connect_four", "go", "tictactoe"), False) | dict.fromkeys(
    ("gin_rummy", "leduc_holdem", "rps", "texas_holdem", "texas_holdem_no_limit"), True
)


def must_mix(env: Any, envs: Envs) -> bool | None:
    """`env` is one of `envs`, as the user's function made it.

    True where rivals hide something from each other, or move at once, so that a predictable player
    is exploited. False for one agent, and for turns with nothing hidden. None if nothing says.
    """
    if envs.single_agent or len(envs.agents) == 1:
        return False
    bare = getattr(env, "unwrapped", env)
    if (hidden := getattr(bare, "hidden_information", None)) is not None:
        return bool(hidden)
    if isinstance(env, Game):  # sampling costs little in an open game, and greed much in any other
        return True
    if hasattr(env, "new_initial_state"):
        kind = env.get_type()
        if (kind.information.name, kind.dynamics.name) == ("PERFECT_INFORMATION", "SEQUENTIAL"):
            return False
        return None if kind.utility.name == "IDENTICAL" else True
    package, *path = type(bare).__module__.split(".")
    return _ZOO.get(path[-1]) if [package, *path[:1]] == ["pettingzoo", "classic"] else None
