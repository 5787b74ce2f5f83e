"""The settings from which one policy is built."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from everyturn.core import seams
from everyturn.core.connectors.actions import ClipActions, RescaleActions
from everyturn.core.connectors.base import name_of
from everyturn.core.connectors.identity import MOST_ONE_HOT_IDS, ObserveId
from everyturn.core.connectors.observations import DropObservations, NormalizeObservations
from everyturn.core.connectors.pipelines import LISTS, Pipelines
from everyturn.core.connectors.rewards import NormalizeRewards
from everyturn.core.connectors.trial_input import MODEL_VERSION
from everyturn.core.policies import config_io
from everyturn.core.settings import OneOrMore, Settings
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.errors import UsageError, suggest

_Connectors = Annotated[Any, BeforeValidator(config_io.connectors_of)]
_DEFAULTS = ("RescaleActions", "ClipActions")


def _parts(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return list(map(str, parts)) or False


def _pointer(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(part): _pointer(name) for part, name in value.items()} or False
    return value if isinstance(value, bool) else str(value)


_Parts = Annotated[Any, BeforeValidator(_parts)]


class Recipe(Settings, title="Trainer"):
    algorithm: Annotated[Any, BeforeValidator(config_io.algorithm_of)]
    model: Any = None
    views: Annotated[Any, BeforeValidator(config_io.views_of)] = {}  # noqa: RUF012
    env_to_module: _Connectors = ()
    module_to_env: _Connectors = ()
    learner: _Connectors = ()
    drop_obs: Annotated[list[str], OneOrMore] = []  # noqa: RUF012
    observe_id: bool = False
    ordered_obs: _Parts = False
    pointer: Annotated[Any, BeforeValidator(_pointer)] = False
    action_order: _Parts = False
    without_connectors: Annotated[list[str], OneOrMore] = []  # noqa: RUF012

    def pipelines(
        self,
        spaces: AgentSpaces,
        agents: Sequence[Any],
        own: Callable[[Any], Any],
        model_version: int = MODEL_VERSION,
    ) -> Pipelines:
        """The user's connectors, then the defaults that they do not already include."""
        for name in set(self.without_connectors) - set(_DEFAULTS):
            raise UsageError(f"{name!r} is not a default connector. {suggest(name, _DEFAULTS)}")
        boxes = any(leaf.counts is None for leaf in spaces.actions.leaves)
        defaults: dict[str, list[Any]] = {
            "env_to_module": [NormalizeObservations] * bool(self.algorithm.normalize_obs),
            "module_to_env": [RescaleActions, ClipActions] * boxes,
            "learner": [NormalizeRewards] * self.algorithm.normalize_rewards,
        }
        lists = {place: [own(each) for each in getattr(self, place)] for place in LISTS}
        for place, chosen in lists.items():
            taken = {*map(name_of, chosen), *self.without_connectors}
            chosen += [kind() for kind in defaults[place] if kind.__name__ not in taken]
        if self.drop_obs:
            self._require_same_positions()
            lists["env_to_module"].insert(0, DropObservations(self.drop_obs))
        if self.observe_id:
            compact = model_version > 2 and len(agents) > MOST_ONE_HOT_IDS
            lists["env_to_module"].append(ObserveId(agents, compact))
        pointing = seams.MaskMissingItems(self.pointer, spaces.masks) if self.pointer else None
        return Pipelines(**lists, pointing=pointing)

    def _require_same_positions(self) -> None:
        """The parts of a Tuple move up when one is dropped, so a position could mean two parts."""
        names = [*self.pointer.values()] if isinstance(self.pointer, Mapping) else [self.pointer]
        names += self.ordered_obs if isinstance(self.ordered_obs, list) else []
        for key, name in itertools.product(self.drop_obs, map(str, names)):
            *above, dropped = key.split(".")
            *start, part = name.split(".")[: len(above) + 1]
            if start == above and (dropped + part).isdecimal() and int(dropped) <= int(part):
                raise UsageError(
                    f"drop_obs={key!r} moves the later parts of its Tuple, so {name!r} is unclear. "
                    "Give True for the only set, or use a Dict."
                )


class UserObjects:
    """Hands the user's objects to policies. Each gets its own connectors, and all share a model.

    With `separate`, as for a checkpoint whose policies share no weights, models are copied too.
    """

    def __init__(self, separate: bool = False) -> None:
        self.separate = separate
        self._used: dict[int, Any] = {}

    def __call__(self, thing: Any) -> Any:
        """The object itself the first time, and later a copy of it."""
        used = self._used
        return copy.deepcopy(thing) if id(thing) in used else used.setdefault(id(thing), thing)

    def model(self, model: Any) -> Any:
        return self(model) if self.separate else model
