"""The trainer's settings that say how policies are built and how they sample."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

from everyturn.experience.teams import Teams
from everyturn.learning.settings import Count, Settings, Whole
from everyturn.policies.league import League


def _league(value: Any) -> Any:
    if isinstance(value, bool):
        return League() if value else None
    return League(**value) if isinstance(value, dict) else value


def _teams(value: Any) -> Any:
    """Plain lists, whichever collections were given."""
    listed = Teams(value).listed
    return list(listed.values()) if isinstance(value, list | tuple) else listed or value


def _hooks(value: Any) -> Any:
    return [value] if callable(value) else value or []


class PolicySettings(Settings):
    """`model` to `without_connectors` may each be a dict, by the names of policies."""

    num_envs: Count | None = None
    """Copies of the environment, per worker. By default 8 with PPO and QMIX, and otherwise 1."""
    seed: Whole = 0
    """One seed gives one result on the CPU."""
    late_rewards: bool = False
    """Keep a finished agent's last step open until the episode ends."""
    assign: dict[Any, str] | Callable[[Any], str] | None = None
    """Patterns of agent ids, each with a policy's name; or a function from an id to a name."""
    teams: Annotated[Any, BeforeValidator(_teams)] = None
    """The agents that win together: lists of ids, or a function from an id to its team's name."""
    league: Annotated[League | None, BeforeValidator(_league)] = None
    """`True` or an `et.League`: play against snapshots of the learner."""
    model: Any = None
    """A `torch.nn.Module` that encodes the batch, or a class or function that makes one."""
    views: Any = None
    """Named `et.View`s for the model to read."""
    env_to_module: Any = None
    """Connectors on what the model reads."""
    module_to_env: Any = None
    """Connectors on the actions."""
    learner: Any = None
    """Connectors on the training batch."""
    drop_obs: Any = None
    """Parts of the observation to hide from the model."""
    observe_id: Any = False
    """Show the model which of the declared agents it plays, as a one-hot vector."""
    ordered_obs: Any = None
    """The `Sequence` parts of the observation whose order counts, or `True` for all."""
    pointer: Any = None
    """The set or graph from which the action picks an item, or a dict of such by action part."""
    action_order: Any = None
    """Parts of the action, each of which is chosen given those before it."""
    without_connectors: Any = None
    """Names of default connectors to leave out."""
    processes: Whole = 0
    """Subprocesses that step the environments."""
    hooks: Annotated[tuple[Callable[[Any], Any], ...], BeforeValidator(_hooks)] = ()
    """Functions from a finished episode to a dict of numbers for `metrics["info"]`."""
