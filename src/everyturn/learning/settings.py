"""Frozen, validated settings, and those that every algorithm has."""

import warnings
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from everyturn.errors import UsageError, suggest

if TYPE_CHECKING:
    from everyturn.learning.learner import Learner
    from everyturn.models.networks import Body, Network


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _schedule(value: Any) -> Any:
    try:
        points = np.array(_not_a_flag(value), float)
    except (TypeError, ValueError):
        points = np.array(np.nan)
    if np.isfinite(points).all() and (points >= 0).all():
        if not points.ndim:
            return float(points)
        if points.shape[1:] == (2,) and all(a < b for a, b in pairwise(points[:, 0])):
            _require_steps([step for step, _ in value])
            return tuple((int(step), each) for step, each in points.tolist())
    raise ValueError("it should be a number from 0 up, or [env_step, number] pairs in rising order")


def _require_steps(steps: list[Any]) -> None:
    """Other libraries place a schedule's points at fractions of the run."""
    problem = (
        "a schedule's points lie at environment steps, not at fractions of the run, as in "
        "[[0, 1e-3], [100_000, 0]]"
    )
    if len(steps) > 1 and any(0 < float(each) <= 1 for each in steps if type(each) is not int):
        raise ValueError(problem)
    if steps == [0, 1]:  # it may be meant, and a stored run may have it
        warnings.warn(f"This schedule ends after one step: {problem}.", stacklevel=2)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Whole: TypeAlias = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count: TypeAlias = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Size: TypeAlias = Annotated[Count, Field(le=65_536)]
BatchSize: TypeAlias = Annotated[Count, Field(le=10_000_000)]
Positive: TypeAlias = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
Share: TypeAlias = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=1)]
Schedule: TypeAlias = Annotated[float | tuple[tuple[int, float], ...], BeforeValidator(_schedule)]
OneOrMore = BeforeValidator(_as_list)
Hidden: TypeAlias = Annotated[tuple[Size, ...], Field(max_length=1000), OneOrMore]


def value_at(schedule: Schedule, env_steps: int) -> float:
    """A schedule runs straight between its points, and is level before and after them."""
    if isinstance(schedule, float):
        return schedule
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, values))


@dataclass(frozen=True)
class Needs:
    """Marks a setting that acts only while the setting `switch` is on, or with None never."""

    switch: str | None


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(" ".join(dict.fromkeys(map(self._explain, error.errors())))) from None

    def _require_effects(self) -> None:
        """Refuse a setting that would be ignored. Whoever turned its switch off knows that."""
        owner, given = self.model_config.get("title") or type(self).__name__, self.model_fields_set
        for name, field in type(self).model_fields.items():
            changed = getattr(self, name) != field.get_default(call_default_factory=True)
            for switch in (each.switch for each in field.metadata if isinstance(each, Needs)):
                if changed and switch is None:
                    raise UsageError(f"{name} has no effect on {owner}. Leave it out.")
                if changed and switch not in given and not getattr(self, switch):
                    raise UsageError(
                        f"{name} has no effect without {switch}. Set {switch} too, or leave {name} "
                        "out."
                    )

    @classmethod
    def _explain(cls, error: Any) -> str:
        owner, name = cls.model_config.get("title") or cls.__name__, str(error["loc"][0])
        cause = error.get("ctx", {}).get("error")
        if error["type"] == "extra_forbidden":
            return f"{owner} has no setting {name!r}. {suggest(name, list(cls.model_fields))}"
        if isinstance(cause, UsageError):
            return str(cause)
        problem = cause or error["msg"].replace("Input", "it")
        return f"{owner} cannot take {name}={error['input']!r:.80}: {problem}."


class Algorithm(Settings):
    """A subclass adds its own settings, and says which network and learner carry them out."""

    lr: Schedule = 1e-3
    """Adam's learning rate."""
    gamma: Share = 0.99
    """The discount."""
    hidden: Hidden = (64, 64)
    """The widths of the hidden layers."""
    activation: Literal["tanh", "relu"] = "relu"
    """What follows each hidden layer."""
    max_grad_norm: Positive | None = None
    """Longer gradients are shortened to this."""
    normalize_obs: bool = False
    """Adds the connector `NormalizeObservations`."""
    normalize_rewards: bool = False
    """Adds the connector `NormalizeRewards`."""
    discount_by: Literal["own_step", "env_step"] = "own_step"
    """Whether `gamma` applies per step of the agent, or per step of the environment."""

    def _network(self, body: "Body", state_width: int) -> "Network":
        raise NotImplementedError

    def _learner(self) -> "type[Learner]":
        raise NotImplementedError

    def _num_envs(self) -> int:
        """The default number of environments."""
        return 1

    def _round(self, num_envs: int) -> int:
        """How many steps each environment takes between two rounds of learning."""
        raise NotImplementedError
