"""The libraries that report a time limit as a termination, although their agents see no clock."""

from collections.abc import Callable
from typing import Any

from everyturn.errors import require

# By the environment's class: whether one that says "terminated" has only run out of time.
_OUT_OF_TIME: dict[str, Callable[[Any], bool]] = {
    "lbforaging.ForagingEnv": lambda env: (
        env.current_step >= env._max_episode_steps and env.field.any()
    ),
    # Of MinAtar's games, only Freeway has a limit.
    "minatar.BaseEnv": lambda env: getattr(env.game.env, "terminate_timer", 0) < 0,
    "rware.Warehouse": lambda env: (
        0 < (env.max_steps or 0) <= env._cur_steps
        or 0 < (env.max_inactivity_steps or 0) <= env._cur_inactive_steps
    ),
}
ENVPOOL_LIMITS = {"PacMan-v1": 1000, "JobShop-v0": 1000}  # most of Jumanji's tasks show a clock
_GRID_WORLDS = {
    "capture_the_flag",
    "coop_box_pushing",
    "laser_tag",
    "markov_soccer",
    "pathfinding",
    "snake",
}


def out_of_time(env: Any) -> bool:
    """Whether the termination that a Gymnasium environment has just reported is a time limit."""
    inner = getattr(env, "unwrapped", env)
    for kind in type(inner).__mro__:
        if test := _OUT_OF_TIME.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}"):
            return bool(test(inner))
    return False


def at_horizon(position: Any) -> bool:
    """Whether a terminal state of one of OpenSpiel's grid worlds would go on with more time.

    In its other games, a limit on the moves is one of the rules, or the players see the history.
    """
    game = position.get_game()
    name = game.get_type().short_name
    if (parameters := _lengthened(game.get_parameters() | {"name": name})) is None:
        return False
    return not _loaded(parameters).deserialize_state(position.serialize()).is_terminal()


def _lengthened(parameters: dict[str, Any]) -> dict[str, Any] | None:
    """Those of the same game with one more step; None unless it is a grid world with a horizon."""
    if isinstance(parameters.get("game"), dict):  # a transformation of another game
        inner = _lengthened(parameters["game"])
        return inner and parameters | {"game": inner}
    if parameters.get("name") not in _GRID_WORLDS:
        return None
    if "horizon" not in parameters:  # a transformation does not list its game's defaults
        parameters = parameters | _loaded(parameters).get_parameters()
    return (
        parameters | {"horizon": parameters["horizon"] + 1} if parameters["horizon"] > 0 else None
    )


def _loaded(parameters: dict[str, Any]) -> Any:
    rest = dict(parameters)
    return require("pyspiel", "openspiel").load_game(rest.pop("name"), rest)
