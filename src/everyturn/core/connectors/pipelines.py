"""The three lists of connectors of one policy, and when each runs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.connectors.base import Connector, EpisodeConnector, name_of
from everyturn.core.connectors.observations import DropObservations
from everyturn.core.connectors.trial_input import (
    TrialInput,
    example_of,
    space_of_column,
    spaces_of_objects,
)
from everyturn.core.connectors.view_check import ViewCheck
from everyturn.core.experience.batch import Arrays, count_rows, unshared
from everyturn.core.experience.columns import GLOBAL_STATE, STATE_IN
from everyturn.core.experience.views import View
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Space, Tree
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

LISTS = ("env_to_module", "module_to_env", "learner")
# Columns that connectors may read, but that are not inputs of the default encoder.
ASIDE = (MASK, GLOBAL_STATE, STATE_IN, "agent_id")


class Pipelines:
    """A connector is a callable from a batch to a batch.

    It may also have `setup(columns, action_space)`, `update(batch)`, `get_state()` and
    `set_state(state)`. `update` sees each new step once, on the learner, before it is trained on.
    """

    def __init__(
        self,
        env_to_module: Sequence[Any],
        module_to_env: Sequence[Any],
        learner: Sequence[Any],
        pointing: Any = None,
    ) -> None:
        self.pointing = (
            pointing  # the connector that masks a pointer's missing items, which is last
        )
        self.env_to_module = [*env_to_module, pointing] if pointing else list(env_to_module)
        self.module_to_env = list(module_to_env)
        self.learner = list(learner)
        self.on_episodes = [each for each in learner if isinstance(each, EpisodeConnector)]
        self.on_batches = self.learner[len(self.on_episodes) :]
        for place in LISTS:
            for each in getattr(self, place):
                _check_place(each, place)
        if self.learner[: len(self.on_episodes)] != self.on_episodes:
            raise UsageError("OnEpisodes runs before a batch exists: put it first in learner=.")
        self.has_statistics = any(hasattr(each, "update") for each in [*env_to_module, *learner])
        self.stages: list[dict[str, Space]] = []  # the columns after each of `env_to_module`
        self._view_check: ViewCheck | None = None  # watches the first training batch

    def __repr__(self) -> str:
        lines = (f"{place}: {' -> '.join(map(_shown, getattr(self, place)))}" for place in LISTS)
        return "\n".join(line + "(none)" * line.endswith(": ") for line in lines)

    def setup(
        self,
        columns: Mapping[str, Space],
        spaces: AgentSpaces,
        views: Mapping[str, View],
        trial_input: TrialInput,
        default_model: bool,
    ) -> tuple[dict[str, Space], Arrays]:
        """Tell the connectors their spaces. Returns the model's inputs: spaces, and two rows."""
        columns, actions = dict(columns), spaces.actions.space
        batch = trial_input.batch(columns, spaces, views)
        if len(trial_input.stages) != len(self.env_to_module) and batch is None:
            raise _other_connectors(
                "env_to_module", len(trial_input.stages), len(self.env_to_module)
            )
        # A stored run goes on as it was trained.
        view_check, self._view_check = (
            ViewCheck(views, trial_input.new_run and default_model) for _ in range(2)
        )
        for i, each in enumerate(self.env_to_module):
            _setup(each, columns, actions)
            if isinstance(each, DropObservations) and trial_input.new_run:
                each.require_one_part_each(columns["obs"])
            if batch is None:
                columns = dict(trial_input.stages[i])
            else:
                before, moved = batch, spaces_of_objects(columns, batch)
                batch = _tried(each, before, spaces.masks.width, view_check)
                if isinstance(each, DropObservations) and trial_input.model_version > 1:
                    columns = {name: each.remaining(space) for name, space in columns.items()}
                columns = {
                    name: space_of_column(column, columns.get(name), moved)
                    for name, column in batch.items()
                    if name not in ASIDE
                }
            self.stages.append(columns)
        if trial_input.new_run:
            view_check.report()
        for each in self.module_to_env + self.learner:
            _setup(each, columns, actions)
        return columns, {name: batch[name] for name in columns} if batch else example_of(columns)

    def for_model(self, seen: Arrays, update: bool = False) -> Arrays:
        """What the model reads of what some agents have seen."""
        if not self.env_to_module:
            return seen
        result = seen
        for each in self.env_to_module:
            result = _aside(result) | _run([each], result, update)
        _require_rows(result, len(seen["agent_id"]), self.env_to_module)
        return result

    def for_env(self, seen: Arrays, actions: Tree) -> Tree:
        return _run(self.module_to_env, seen | {"actions": actions})["actions"]

    def from_env(self, actions: Tree) -> Tree:
        """Undo the connectors of `for_env` that have an `inverse`."""
        batch = {"actions": actions}
        for each in reversed(self.module_to_env):
            batch = each.inverse(batch) if hasattr(each, "inverse") else batch
        return batch["actions"]

    def for_both_ends(self, batch: Arrays, update: bool = False) -> Arrays:
        """`for_model` on the observations of a batch of steps, and on their `new_` twins."""
        if self.env_to_module:
            names = [name.removeprefix("new_") for name in batch if name.startswith("new_")]
            agents = {"agent_id": batch["agent_id"]}
            for prefix in ("", "new_"):
                seen = {name: batch.pop(prefix + name) for name in names} | agents
                seen = self.for_model(seen, update and not prefix)
                batch |= {prefix + name: seen[name] for name in seen if name not in agents}
        return batch

    def for_learner(self, batch: Arrays, update: bool = False) -> Arrays:
        """A batch of steps as the loss reads it. With `update`, statistics first take it in."""
        batch = self.for_both_ends(batch, update)
        view_check, self._view_check = self._view_check, None
        batch = _run(self.on_batches, batch, update, view_check)
        if view_check:
            view_check.report()
        return batch

    def get_state(self) -> dict[str, list[Any]]:
        return {place: [_state_of(each) for each in getattr(self, place)] for place in LISTS}

    def set_state(self, state: Mapping[str, list[Any]]) -> None:
        for place, states in state.items():
            if (count := len(getattr(self, place))) != len(states):
                raise _other_connectors(place, len(states), count)
            for each, kept in zip(getattr(self, place), states, strict=True):
                if kept is not None and not hasattr(each, "set_state"):
                    raise UsageError(
                        f"The run has a connector with a state where {place} now has "
                        f"{name_of(each)}. Pass the same ones as in training."
                    )
                if kept is not None:
                    each.set_state(copy.deepcopy(kept))


def _other_connectors(place: str, stored: int, given: int) -> UsageError:
    return UsageError(
        f"The run has {stored} connectors in {place}, defaults included, and there are {given} "
        "now. Pass the same ones as in training."
    )


def _run(
    connectors: Sequence[Any],
    batch: Arrays,
    update: bool = False,
    view_check: ViewCheck | None = None,
    stored: bool = True,
) -> Arrays:
    for each in connectors:
        if stored and not is_shipped(each):  # it may write to the sets of the stored steps
            batch = unshared(batch)
        if update and hasattr(each, "update"):
            each.update(batch)
        # The other shipped connectors hide nothing, or treat the views as they treat `obs`.
        if view_check and (isinstance(each, DropObservations) or not is_shipped(each)):
            batch = view_check.watch(each, _call, batch)
        else:
            batch = _call(each, batch)
    return batch


def is_shipped(connector: Any) -> bool:
    return type(connector).__module__.startswith("everyturn.")


def _tried(connector: Any, batch: Arrays, mask_width: int, view_check: ViewCheck) -> Arrays:
    """The connector's result for a trial batch, which leaves its state as it was."""
    state = copy.deepcopy(_state_of(connector))
    try:
        result = _run([connector], batch, view_check=view_check, stored=False)
    except KeyError as error:
        if error.args != (MASK,) or MASK in batch or not mask_width:
            raise
        # Spaces do not tell whether the infos will bring masks. This connector expects them.
        batch[MASK] = np.ones((2, mask_width), bool)
        result = _run([connector], batch, view_check=view_check, stored=False)
    if state is not None:
        connector.set_state(state)
    return _aside(batch) | result


def _aside(batch: Arrays) -> Arrays:
    return {name: batch[name] for name in ASIDE if name in batch}


def _call(connector: Any, batch: Arrays) -> Arrays:
    if isinstance(connector, Connector):
        return connector(batch)
    try:
        result = connector(dict(batch))
    except Exception as error:
        error.add_note(f"This was in the connector {name_of(connector)}.")
        raise
    if not isinstance(result, dict):
        raise UsageError(
            f"Connector {name_of(connector)} must return the batch, a dict, not {result!r:.60}."
        )
    count_rows(result, f"The batch from connector {name_of(connector)}")
    return result


def _require_rows(batch: Arrays, rows: int, connectors: Sequence[Any]) -> None:
    own = [name_of(each) for each in connectors if not isinstance(each, Connector)]
    if own and count_rows(batch, f"The batch from {', '.join(own)}") != rows:
        raise UsageError(f"{', '.join(own)} changed the rows, which only a learner connector may.")


def _check_place(connector: Any, place: str) -> None:
    if isinstance(connector, type) or not callable(connector):
        raise UsageError(f"{place}= takes functions and callable objects, not {connector!r}.")
    allowed: tuple[str, ...] = ("learner",) if isinstance(connector, EpisodeConnector) else LISTS
    allowed = connector.lists if isinstance(connector, Connector) else allowed
    if place not in allowed:
        raise UsageError(f"{name_of(connector)} belongs in {allowed[0]}=, not in {place}=.")
    if hasattr(connector, "get_state") != hasattr(connector, "set_state"):
        raise UsageError(f"Connector {name_of(connector)} needs both get_state and set_state.")


def _setup(connector: Any, columns: Mapping[str, Space], action_space: Any) -> None:
    if hasattr(connector, "setup"):
        connector.setup(columns, action_space)


def _state_of(connector: Any) -> Any:
    return connector.get_state() if hasattr(connector, "get_state") else None


def _shown(connector: Any) -> str:
    plain = hasattr(connector, "__name__") or type(connector).__repr__ is object.__repr__
    return name_of(connector) if plain else repr(connector)
