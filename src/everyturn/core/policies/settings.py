"""The trainer's settings that say how policies are built and how they sample."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool

from everyturn.core import seams
from everyturn.core.experience.rules import LATE_REWARDS
from everyturn.core.experience.teams import Teams
from everyturn.core.policies.matchmaker import Matchmaker
from everyturn.core.settings import Count, Settings, Whole


def _league(value: Any) -> Any:
    if isinstance(value, bool):
        return seams.League() if value else None
    return seams.League(**value) if isinstance(value, dict) else value


def _teams(value: Any) -> Any:
    """Plain lists, whichever collections were given."""
    listed = Teams(value).listed
    return list(listed.values()) if isinstance(value, list | tuple) else listed or value


def _constraints(value: Any) -> Any:
    return {} if value in (None, {}) else seams.checked_constraints(value)


def _hooks(value: Any) -> Any:
    return [value] if callable(value) else value or []


class PolicySettings(Settings):
    """`model` to `stochastic` may each be a dict, by the names of policies."""

    num_envs: Count | None = None
    """The number of copies of the environment, per worker. By default it is 8 with PPO, MMD and
    QMIX, 256 with AlphaZero, and otherwise 1.
    """
    seed: Whole = 0
    """The random seed. On the CPU, the same seed gives the same result, unless `max_lag` is above
    0.
    """
    late_rewards: StrictBool | Whole = LATE_REWARDS
    """For how many steps after an agent's end its [last step stays
    open](multi-agent.md#agents-that-leave) for rewards. A later reward is an error. `True` waits
    until the episode ends, and `False` trains on no reward after an agent's end.
    """
    assign: dict[Any, str] | Callable[[Any], str] | None = None
    """The mapping from agents to policies. It is a dict from shell-style patterns of agent ids to
    policy names, or a function from an agent id to a policy name.
    """
    teams: Annotated[Any, BeforeValidator(_teams)] = None
    """The [agents that win together](teams.md). Give lists of agent ids, or a function from an
    agent id to its team's name. With "all", all agents are one team. By default each agent is a
    team of its own.
    """
    league: Annotated[Matchmaker | None, BeforeValidator(_league)] = None
    """With `True` or an `et.League`, the learner plays against earlier snapshots of itself. A
    [`tk.Matchmaker`](populations.md#a-matchmaker-of-your-own) of your own picks the players itself.
    """
    constraints: Annotated[dict[str, Any], BeforeValidator(_constraints)] = {}  # noqa: RUF012
    """[Upper bounds](constraints.md) on numbers from `info`, by their keys. `{"late": 0.02}` bounds
    the mean over steps, and `{"late": {"per_episode": 3}}` the mean of an episode's sum.
    """
    model: Any = None
    """Your own encoder of the batch. It is a `torch.nn.Module`, or a class or function that makes
    one.
    """
    views: Any = None
    """A dict of named `et.View`s, which the model reads. With [Atari's
    preprocessing](environments.md#atari), the default is a stack of the last four frames.
    """
    env_to_module: Any = None
    """The connectors that transform the model's inputs."""
    module_to_env: Any = None
    """The connectors that transform the actions before the environment receives them."""
    learner: Any = None
    """The connectors that transform the training batch."""
    drop_obs: Any = None
    """The names of the parts of the observation that are hidden from the model."""
    observe_id: Any = False
    """If true, the model also reads a one-hot vector that says [which of the declared agents it
    plays](multi-agent.md#a-central-critic).
    """
    ordered_obs: Any = None
    """The names of the observation's [sequences](spaces.md#sets-graphs-cases-and-text) in which the
    order of the items matters. `True` means all of them.
    """
    pointer: Any = None
    """The observed set or graph from which a discrete action [picks an item](spaces.md#pointers). A
    dict gives one for each part of the action.
    """
    action_order: Any = None
    """The order in which the parts of the action are chosen. Each part is [conditioned on those
    before it](spaces.md#dependent-actions).
    """
    without_connectors: Any = None
    """The names of the default connectors to leave out."""
    stochastic: bool | dict[str, bool | None] | None = None
    """Whether the trained policy [samples its actions](serving.md#greedy-or-stochastic) when it is
    served, evaluated, exported or frozen. Training always explores. By default a policy samples in
    games such as poker, and where several agents learn with an entropy bonus, except in turn-based
    games that hide nothing. Otherwise it is greedy.
    """
    processes: Whole = 0
    """The number of subprocesses that step the environments. With 0, no subprocess is used."""
    hooks: Annotated[tuple[Callable[[Any], Any], ...], BeforeValidator(_hooks)] = ()
    """Functions that compute [your own numbers](monitoring.md#your-own-numbers) for
    `metrics["info"]`. Each takes a finished episode and returns a dict of numbers.
    """
    compile: bool | None = None
    """By default, updates and actors that are known to be pure are [compiled](speed.md#compiling)
    after the first few rounds. If true, every update is compiled from the start, and one that
    cannot be is an error. If false, nothing is compiled.
    """
    threads: Annotated[Count, Field(le=1024)] | None = None
    """The number of threads for training: those of torch and NumPy, and those that share the
    rollouts of a [compiled simulator](simulators.md). By default torch has 1 if every network has
    fewer than 300,000 weights and no convolution, and otherwise its own number.
    """
