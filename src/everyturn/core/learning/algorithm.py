"""The base of every algorithm, and what its methods take and return."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from inspect import get_annotations
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict
from torch import Tensor, nn

from everyturn.core.experience.columns import LOGP
from everyturn.core.experience.discounts import Discount
from everyturn.core.learning.optimizers import Adam
from everyturn.core.models.acting import Chosen, Decision, sample_policy
from everyturn.core.models.batches import Batch, Steps, WithTarget
from everyturn.core.models.networks import Spec, StochasticNetwork
from everyturn.core.samplers.base import Batches, Sampler
from everyturn.core.samplers.rollouts import Rollouts
from everyturn.core.settings import (
    Fixed,
    Hidden,
    Positive,
    Schedule,
    Settings,
    Share,
    is_schedule,
    value_at,
)
from everyturn.errors import UsageError, whole_number

if TYPE_CHECKING:
    from everyturn.core.learning.step import Step


@dataclass(slots=True)
class Loss:
    """The result of `Algorithm.loss`: the scalar `total` to minimise, and what to log.

    Each of `metrics` is a scalar, or [N] to be averaged. `priorities` [N] are TD errors, for
    prioritized replay. Adding two losses sums their totals and merges their metrics. An
    `Adam` gets the gradient of `total / unit`, so terms can be added in the units of the rewards.
    """

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    priorities: Tensor | None = None
    unit: Tensor | None = None

    def __add__(self, other: "Loss | Tensor") -> "Loss":
        if not isinstance(other, Loss):
            return Loss(self.total + other, self.metrics, self.priorities, self.unit)
        priorities = self.priorities if other.priorities is None else other.priorities
        unit = self.unit if other.unit is None else other.unit
        return Loss(self.total + other.total, self.metrics | other.metrics, priorities, unit)

    __radd__ = __add__


class Update(WithTarget):
    """The context of one gradient update, which `Algorithm.loss` receives.

    `target` is the target network. `scheduled` has the current value of each schedule, as a float,
    or as a scalar tensor when compiled. If `reporting` is false, the metrics are not logged.
    """

    def __init__(self, target: Any) -> None:
        self._target, self.reporting = target, True
        self.scheduled: Mapping[str, Any] = {}
        self._number = 0
        self._periods: dict[int, None] = {}  # that were asked for, so that graphs can tell apart

    def every(self, period: int) -> bool:
        """True in each `period`-th update. A compiled loss may branch on it."""
        self._periods[period] = None
        return not self._number % period


@dataclass(frozen=True)
class Polyak:
    """Polyak averaging: target += tau * (network - target), once in `every` updates."""

    tau: float
    every: int = 1

    def __post_init__(self) -> None:
        whole_number("Polyak's every", self.every, 1)
        if not 0 <= self.tau <= 1:
            raise UsageError(f"Polyak's tau must be a number from 0 to 1, not {self.tau!r}.")


@dataclass(frozen=True)
class PeriodicCopy:
    """A hard update: the network is copied to the target network once in `every` updates."""

    every: int

    def __post_init__(self) -> None:
        whole_number("PeriodicCopy's every", self.every, 1)


class Algorithm(Settings):
    """The base class of every algorithm. Its fields are its settings, and only `loss` is required.

    An algorithm holds no state. Keep whatever changes in the network, as parameters or buffers. See
    [Write an algorithm](algorithms.md).
    """

    model_config = ConfigDict(validate_default=True)
    # True declares that the loss reads only its arguments and settings, so that it may be compiled
    # by default. A subclass does not inherit the declaration.
    pure_loss: ClassVar[bool] = False
    # The same for the actor and the network. A subclass that overrides neither inherits it.
    pure_actor: ClassVar[bool] = True

    lr: Schedule = 1e-3
    """The learning rate."""
    lr_decay: bool | Literal["budget"] = False
    """If true, the learning rate falls linearly, and reaches 0 at the step at which the current
    call of `train` ends. With "budget", a constant `lr` falls to 0 at the trainer's `budget`, if
    there is one. Most algorithms [then have that by default](units.md#a-budget).
    """
    gamma: Share = 0.99
    """The discount factor."""
    hidden: Annotated[Hidden, Fixed] = (64, 64)
    """The widths of the hidden layers."""
    activation: Annotated[Literal["tanh", "relu", "auto"], Fixed] = "relu"
    """The activation function after each hidden layer: "tanh" or "relu". With "auto", it is ReLU in
    a network with more than 100 inputs, and otherwise tanh.
    """
    max_grad_norm: Positive | None = None
    """The gradient is clipped to this L2 norm. With `None`, it is not clipped."""
    normalize_obs: Annotated[bool | None, Fixed] = None
    """By default, the built-in model [standardises its inputs](units.md), and your own `model` and
    connectors get the observations as they are. If true, the connector `NormalizeObservations`
    standardises them for all. If false, nothing does.
    """
    normalize_rewards: bool = False
    """If true, the connector `NormalizeRewards` scales the rewards. The built-in algorithms have
    no need of it.
    """
    discount_by: Literal["own_step", "env_step", "time"] = "own_step"
    """With "own_step", `gamma` applies once for each step of the agent. With "env_step", it applies
    once for each step of the environment. With "time", [the environment's clock](time.md) and
    `horizon` take its place.
    """
    horizon: Positive | None = None
    """With `discount_by="time"`, a reward that lies this far ahead on the clock weighs 1/e."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in cls.__annotations__:
            if name == "algo" or callable(vars(Algorithm).get(name)):
                raise UsageError(f"{cls.__name__} cannot have a setting {name!r}. Rename it.")

    def defaults_for(self, budget: int) -> dict[str, Any]:
        """Return the settings that suit a run of `budget` steps, and possibly `num_envs`.

        A setting that the user gives, or that a subclass declares again, is left as it is.
        """
        return {}

    def data(self) -> Sampler:
        """Return the sampler of the batches: `Rollouts`, `Replay`, `Offline`, or your own."""
        return Rollouts(columns=("rewards", LOGP))

    def network(self, spec: Spec) -> nn.Module:
        """Return one module with all weights. Calling it on a batch gives the actor's outputs."""
        return StochasticNetwork(spec)

    def central_network(self, members: int, state_width: int) -> nn.Module:
        """With joint steps, return a team's module that only the loss uses, such as a mixer."""
        return nn.Identity()

    def prepare(self, net: Any, batch: Steps) -> Mapping[str, Any]:
        """Return columns [N, ...] to add to the new steps or to replace, such as advantages.

        Any scalar in the result is logged as a metric. By default this method runs once for each
        rollout, with no gradient.
        """
        return {}

    @abstractmethod
    def loss(self, net: Any, batch: Batch, update: Update) -> Loss | Tensor:
        """Return the loss of one batch. To compile, it must be a pure function of tensors."""

    def learn(self, net: Any, batches: Batches, step: "Step") -> None:
        """Learn from one round. Each loop over `batches` is a pass, and `step` makes updates."""
        sampler = batches.sampler
        for epoch in range(sampler.epochs):
            if epoch and sampler.prepare_each_epoch:
                sampler.prepare_again()
            last = epoch == sampler.epochs - 1
            if not step(self.loss, batches, limits=sampler.limits, report=last):
                break

    def optimizer(self, net: Any) -> Any:
        """Return an `Adam`, a torch optimizer, or a list or dict of them.

        In this method, `self.lr` is one number: the peak of its schedule. The learning rate of
        every parameter group is scaled in proportion to that schedule.
        """
        return Adam()

    def target(self) -> Polyak | PeriodicCopy | None:
        """Return how the target network `update.target` is updated, or None for no target."""
        return None

    def actor(self, net: Any) -> Callable[[Decision], Chosen]:
        """Return a function from a `Decision` to a dict of actions and other columns to store."""
        return functools.partial(sample_policy, net)

    def initial_state(self, net: Any) -> Any:
        """Return the actor's state for one agent before its first step, or None for no state.

        It is an array, or dicts and tuples of arrays. The actor reads `decision.state`, and
        returns the next one as the column `state`.
        """
        return None

    def mixes(self) -> bool:
        """Return whether the loss keeps the policy random, as an entropy bonus does.

        Among several agents, such a policy by default [samples when it is
        served](serving.md#greedy-or-stochastic).
        """
        return False

    def value(self, net: Any, batch: Batch) -> Tensor:
        """Return the expected discounted return [N] of each observation, for `policy.values`."""
        raise UsageError(f"{type(self).__name__} learns no value of an agent's own observation.")

    def schedules(self, env_steps: int) -> dict[str, float]:
        """Return the dict `scheduled`. By default it has the current value of each `Schedule`."""
        return {
            name: value_at(schedule, env_steps)
            for name in _schedules_of(type(self))
            if (schedule := getattr(self, name)) is not None
        }

    def metrics(self, net: Any, scheduled: Mapping[str, float]) -> dict[str, float]:
        """Return extra metrics to log, besides `lr` and those of `loss` and `prepare`."""
        return {}

    def _discount(self) -> Discount:
        return Discount.of(self.gamma, self.discount_by, self.horizon)

    def _require_effects(self, given: Collection[str] | None = None) -> None:
        super()._require_effects(given)
        given, fields = self.model_fields_set if given is None else given, type(self).model_fields
        if self._discount().horizon:
            if "gamma" in given and not fields.keys() <= {*given}:  # a stored run gives them all
                raise UsageError("gamma has no effect beside horizon, which takes its place.")
        elif "horizon" in given and self.horizon is not None:
            declaring = [kind for kind in type(self).__mro__ if "horizon" in get_annotations(kind)]
            if declaring == [Algorithm]:  # or else it is a subclass's own setting
                raise UsageError('horizon has no effect without discount_by="time". Set that too.')

    def _suited_to(self, budget: int | None) -> dict[str, Any]:
        """Those of `defaults_for` that neither the user nor a subclass has chosen."""
        found = self.defaults_for(budget) if budget else {}
        chosen, declared = set(self.model_fields_set), set[str]()
        for kind in type(self).__mro__ if found else ():
            own = vars(kind)["defaults_for"](self, budget) if "defaults_for" in vars(kind) else {}
            chosen |= {name for name in declared & own.keys() if own[name] == found.get(name)}
            declared |= get_annotations(kind).keys()
        found |= {"lr_decay": "budget"} if found.get("lr_decay") is True else {}
        return {name: value for name, value in found.items() if name not in chosen}

    def _with(self, settings: Mapping[str, Any]) -> Self:
        """A copy with these settings, which do not count as given by the user."""
        given = self.model_fields_set
        return type(self)(**dict(self) | dict(settings))._as_if_given(given) if settings else self

    def _has_pure_actor(self) -> bool:
        concerned = {"pure_actor", "actor", "network"}
        nearest = next(vars(each) for each in type(self).__mro__ if concerned & vars(each).keys())
        return bool(nearest.get("pure_actor"))

    def _prepares(self) -> bool:
        return type(self).prepare is not Algorithm.prepare


def data_of(algorithm: Algorithm) -> Sampler:
    if not isinstance(data := algorithm.data(), Sampler):
        raise UsageError(
            f"{type(algorithm).__name__}.data must return Rollouts, Replay, Offline or another "
            f"Sampler, not {data!r:.60}."
        )
    data._require_effects()
    return data


@functools.cache
def _schedules_of(kind: type[Algorithm]) -> list[str]:
    return [name for name, each in kind.model_fields.items() if name == "lr" or is_schedule(each)]
