"""Frozen, validated settings, and the types of their fields."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Self, TypeAlias, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from everyturn.errors import UsageError, suggest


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
    fractions = any(0 < float(each) <= 1 for each in steps if type(each) is not int)
    if len(steps) > 1 and (fractions or steps == [0, 1]):
        raise ValueError(
            "a schedule's points lie at environment steps, not at fractions of the run, as in "
            "[[0, 1e-3], [100_000, 0]]"
        )


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Whole: TypeAlias = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count: TypeAlias = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
_Width: TypeAlias = Annotated[Count, Field(le=65_536)]
BatchSize: TypeAlias = Annotated[Count, Field(le=10_000_000)]
Positive: TypeAlias = Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)]
Share: TypeAlias = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, le=1)]
_SCHEDULE = BeforeValidator(_schedule)
Schedule: TypeAlias = Annotated[float | tuple[tuple[int, float], ...], _SCHEDULE]
OneOrMore = BeforeValidator(_as_list)
Hidden: TypeAlias = Annotated[tuple[_Width, ...], Field(max_length=1000), OneOrMore]


def value_at(schedule: Schedule, env_steps: int) -> float:
    """A schedule runs straight between its points, and is level before and after them."""
    if isinstance(schedule, float):
        return schedule
    before, earlier = schedule[0]
    for step, value in schedule:
        if env_steps < step:
            slope = (value - earlier) / (step - before) if step > before else 0
            return float(earlier + slope * (env_steps - before))
        before, earlier = step, value
    return float(earlier)


def is_schedule(field: Any) -> bool:
    """Whether a field has the type `Schedule`, or `Schedule | None`."""
    inner = (mark for each in get_args(field.annotation) for mark in get_args(each))
    return _SCHEDULE in [*field.metadata, *inner]


@dataclass(frozen=True)
class Needs:
    """Marks a setting that acts only while the setting `switch` is on, or with None never.

    "a or b" names two settings, of which one must be on.
    """

    switch: str | None


class Fixed:
    """Marks a setting that the stored weights depend on, as in `Annotated[int, Fixed]`.

    A resumed run refuses another value. A subclass that declares the setting again keeps the mark.
    """


def fixed_settings(kind: type[BaseModel]) -> list[str]:
    """The names of the settings that `kind` or one of its bases marks as `Fixed`."""
    fields = (x for base in kind.__mro__ for x in getattr(base, "model_fields", {}).items())
    marked = {name for name, x in fields if any(map(_is_fixed, [*x.metadata, x.annotation]))}
    return [name for name in kind.model_fields if name in marked]


def _is_fixed(mark: Any) -> bool:
    return mark is Fixed or isinstance(mark, Fixed) or any(map(_is_fixed, get_args(mark)))


_OF_THE_TRAINER = ("seed", "device", "workers", "learners")
# The names of Stable-Baselines3 and RLlib that do not look like ours.
_OTHER_NAMES = {"learning_rate": "lr", "clip_range": "clip", "clip_param": "clip"}
_OTHER_NAMES |= {"ent_coef": "entropy", "vf_coef": "value_weight", "vf_loss_coeff": "value_weight"}
_OTHER_NAMES |= {"net_arch": "hidden", "policy_kwargs": "hidden", "fcnet_hiddens": "hidden"}
_OTHER_NAMES |= {"clip_range_vf": "value_clip", "gradient_steps": "updates"}


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )

    def __init__(self, /, *unnamed: Any, **settings: Any) -> None:
        if unnamed:
            raise UsageError(
                f"{type(self).__name__} takes only named settings. An environment goes to the "
                "trainer, as in et.Trainer(env, et.PPO())."
            )
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(" ".join(dict.fromkeys(map(self._explain, error.errors())))) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            return super().__setattr__(name, value)
        raise UsageError(
            f"{type(self).__name__} cannot set {name!r}, since settings are frozen. An algorithm "
            "keeps numbers in buffers of its network, and steps in its sampler."
        )

    @classmethod
    def _as_keywords_of(cls, function: Callable[..., Any]) -> inspect.Signature:
        """The signature of `function`, with these settings in place of its `**settings`.

        `help` and the completion in notebooks then show them.
        """
        *named, _ = inspect.signature(function).parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in cls()
        ]
        return inspect.Signature([*named, *keywords])

    def _as_if_given(self, names: Collection[str]) -> Self:
        """The same values, of which only `names` count as passed by the user."""
        return self.model_construct({*names} & {*type(self).model_fields}, **dict(self))

    def _require_effects(self, given: Collection[str] | None = None) -> None:
        """Refuse a setting that would be ignored. Whoever turned its switch off knows that.

        `given` names the settings to check, by default all that were passed.
        """
        owner = self.model_config.get("title") or type(self).__name__
        given = self.model_fields_set if given is None else given
        for name, field in type(self).model_fields.items():
            default = field.get_default(call_default_factory=True)
            changed = name in given and getattr(self, name) != default
            for switch in (each.switch for each in field.metadata if isinstance(each, Needs)):
                if changed and switch is None:
                    raise UsageError(f"{name} has no effect on {owner}. Leave it out.")
                either = switch.split(" or ") if changed and switch else []
                if either and not any(x in given or getattr(self, x) for x in either):
                    raise UsageError(
                        f"{name} has no effect without {switch}. Set {switch} too, or leave {name} "
                        "out."
                    )

    @classmethod
    def _explain(cls, error: Any) -> str:
        owner, name = cls.model_config.get("title") or cls.__name__, str(error["loc"][0])
        cause = error.get("ctx", {}).get("error")
        if error["type"] == "extra_forbidden":
            if name in _OF_THE_TRAINER:
                return f"{name} is a setting of the trainer, as in et.Trainer(..., {name}=...)."
            ours = _OTHER_NAMES.get(name, "")
            hint = suggest(ours, [ours]) if ours in cls.model_fields else ""
            return f"{owner} has no setting {name!r}. {hint or suggest(name, cls.model_fields)}"
        if isinstance(cause, UsageError):
            return str(cause)
        problem = cause or error["msg"].replace("Input", "it")
        return f"{owner} cannot take {name}={error['input']!r:.80}: {problem}."


class Stateful(Settings):
    """Settings whose copy, once it is started, also keeps state in other attributes."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Settings are frozen, and state is not."""
        if name in self.__pydantic_fields__:
            super().__setattr__(name, value)
        self.__dict__[name] = value

    @classmethod
    def like(cls, other: Settings, **settings: Any) -> Self:
        """Return one of this class with `settings`, and else with the settings of `other`."""
        shared = cls.model_fields.keys() & type(other).model_fields.keys()
        return cls(**{name: getattr(other, name) for name in shared} | settings)

    def _require_saved_state(self) -> None:
        """State that the user's class creates must not be lost at a resume without a word."""
        kind, names = type(self), ("start", "get_state", "set_state")
        own = {x for x in names if not getattr(kind, x).__module__.startswith("everyturn.")}
        if own and not own >= {"get_state", "set_state"}:
            raise UsageError(
                f"{kind.__name__} defines {' and '.join(sorted(own))}, so it needs both get_state "
                "and set_state for checkpoints. If it has nothing to save, let them do nothing."
            )

    def replace(self, **settings: Any) -> Self:
        """Return a copy with these settings changed."""
        return type(self)(**{x: getattr(self, x) for x in type(self).model_fields} | settings)
