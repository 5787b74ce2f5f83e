"""The three lists of connectors of one policy, and when each runs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.connectors.base import Connector, name_of
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, count_rows
from everyturn.experience.log import GLOBAL_STATE, STATE_IN
from everyturn.experience.views import box_of
from everyturn.spaces.codec import Opaque
from everyturn.spaces.layout import Array, Layout, Leaf, Space, Tree, objects
from everyturn.spaces.masks import MASK

LISTS = ("env_to_module", "module_to_env", "learner")
# Columns that connectors may read, but that are not inputs of the default encoder.
ASIDE = (MASK, GLOBAL_STATE, STATE_IN, "agent_id")


class Pipelines:
    """A connector is a callable from a batch to a batch.

    It may also have `setup(columns, action_space)`, `update(batch)`, `get_state()` and
    `set_state(state)`. `update` sees each new step once, on the learner, before it is trained on.
    """

    def __init__(
        self, env_to_module: Sequence[Any], module_to_env: Sequence[Any], learner: Sequence[Any]
    ) -> None:
        self.env_to_module, self.module_to_env = list(env_to_module), list(module_to_env)
        self.learner = list(learner)
        self.on_episodes = [each for each in learner if name_of(each) == "OnEpisodes"]
        self.on_batches = self.learner[len(self.on_episodes) :]
        for place in LISTS:
            for each in getattr(self, place):
                _check_place(each, place)
        if self.learner[: len(self.on_episodes)] != self.on_episodes:
            raise UsageError("OnEpisodes runs before a batch exists: put it first in learner=.")
        self.has_statistics = any(hasattr(each, "update") for each in [*env_to_module, *learner])

    def __repr__(self) -> str:
        lines = (f"{place}: {' -> '.join(map(_shown, getattr(self, place)))}" for place in LISTS)
        return "\n".join(line + "(none)" * line.endswith(": ") for line in lines)

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> dict[str, Space]:
        """Tell the connectors their spaces. Returns the spaces of the model's inputs."""
        columns = dict(columns)
        for each in self.env_to_module:
            _setup(each, columns, action_space)
            state = copy.deepcopy(_state_of(each))
            result = _call(each, example_of(columns) | {"agent_id": objects(["agent"] * 2)})
            if state is not None:
                each.set_state(state)  # the example is no experience
            columns = {
                name: _space_of(column, columns.get(name))
                for name, column in result.items()
                if name not in ASIDE
            }
        for each in self.module_to_env + self.learner:
            _setup(each, columns, action_space)
        return columns

    def for_model(self, seen: Batch, update: bool = False) -> Batch:
        """What the model reads of what some agents have seen."""
        if not self.env_to_module:
            return seen
        aside = {name: seen[name] for name in ASIDE if name in seen}
        result = aside | _run(self.env_to_module, seen, update)
        _require_rows(result, len(seen["agent_id"]), self.env_to_module)
        return result

    def for_env(self, seen: Batch, actions: Tree) -> Tree:
        return _run(self.module_to_env, seen | {"actions": actions})["actions"]

    def from_env(self, actions: Tree) -> Tree:
        """Undo the connectors of `for_env` that have an `inverse`."""
        batch = {"actions": actions}
        for each in reversed(self.module_to_env):
            batch = each.inverse(batch) if hasattr(each, "inverse") else batch
        return batch["actions"]

    def for_learner(self, batch: Batch, update: bool = False) -> Batch:
        """A batch of steps as the loss reads it. With `update`, statistics first take it in."""
        if self.env_to_module:
            names = [name.removeprefix("new_") for name in batch if name.startswith("new_")]
            agents = {"agent_id": batch["agent_id"]}
            for prefix in ("", "new_"):
                seen = {name: batch.pop(prefix + name) for name in names} | agents
                seen = self.for_model(seen, update and not prefix)
                batch |= {prefix + name: seen[name] for name in seen if name not in agents}
        return _run(self.on_batches, batch, update)

    def get_state(self) -> dict[str, list[Any]]:
        return {place: [_state_of(each) for each in getattr(self, place)] for place in LISTS}

    def set_state(self, state: Mapping[str, list[Any]]) -> None:
        for place, states in state.items():
            if (count := len(getattr(self, place))) != len(states):
                raise UsageError(
                    f"The run has {len(states)} connectors in {place}, defaults included, and "
                    f"there are {count} now. Pass the same ones as in training."
                )
            for each, kept in zip(getattr(self, place), states, strict=True):
                if kept is not None:
                    each.set_state(copy.deepcopy(kept))


def example_of(columns: Mapping[str, Space]) -> Batch:
    """Two rows that lie in the spaces."""
    layouts = {name: Layout(space) for name, space in columns.items()}
    return {name: each.join(list(map(_example, each.leaves))) for name, each in layouts.items()}


def _example(leaf: Leaf) -> Array:
    if not leaf.numeric:
        value = "" if isinstance(leaf.space, Opaque) else copy.deepcopy(leaf.space).sample()
        return objects([value] * 2)
    box = leaf.space
    value = np.clip(0, box.low, box.high) if leaf.starts is None else leaf.starts
    return np.stack([np.reshape(value, leaf.shape)] * 2).astype(leaf.dtype)


def _space_of(column: Tree, before: Any) -> Space:
    """A leaf that kept its shape and dtype keeps its space. Any other is a Box."""
    if isinstance(column, dict):
        parts = before.spaces if isinstance(before, spaces.Dict) else {}
        return spaces.Dict({key: _space_of(part, parts.get(key)) for key, part in column.items()})
    if isinstance(column, tuple):
        known = dict(enumerate(before.spaces if isinstance(before, spaces.Tuple) else ()))
        return spaces.Tuple([_space_of(part, known.get(i)) for i, part in enumerate(column)])
    column, leaf = np.asarray(column), Leaf.of((), before)
    if before is not None and (leaf.shape, leaf.dtype) == (column.shape[1:], column.dtype):
        return before
    numeric = column.dtype.kind in "biuf"
    return box_of(column.shape[1:], column.dtype) if numeric else Opaque("Python objects")


def _run(connectors: Sequence[Any], batch: Batch, update: bool = False) -> Batch:
    for each in connectors:
        if update and hasattr(each, "update"):
            each.update(batch)
        batch = _call(each, batch)
    return batch


def _call(connector: Any, batch: Batch) -> Batch:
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


def _require_rows(batch: Batch, rows: int, connectors: Sequence[Any]) -> None:
    own = [name_of(each) for each in connectors if not isinstance(each, Connector)]
    if own and count_rows(batch, f"The batch from {', '.join(own)}") != rows:
        raise UsageError(f"{', '.join(own)} changed the rows, which only a learner connector may.")


def _check_place(connector: Any, place: str) -> None:
    if isinstance(connector, type) or not callable(connector):
        raise UsageError(f"{place}= takes functions and callable objects, not {connector!r}.")
    allowed: tuple[str, ...] = ("learner",) if name_of(connector) == "OnEpisodes" else LISTS
    allowed = connector.lists if isinstance(connector, Connector) else allowed
    if place not in allowed:
        raise UsageError(f"{name_of(connector)} belongs in {allowed[0]}=, not in {place}=.")
    if hasattr(connector, "get_state") != hasattr(connector, "set_state"):
        raise UsageError(f"Connector {name_of(connector)} needs both get_state and set_state.")


def _setup(connector: Any, columns: Mapping[str, Space], action_space: Space) -> None:
    if hasattr(connector, "setup"):
        connector.setup(columns, action_space)


def _state_of(connector: Any) -> Any:
    return connector.get_state() if hasattr(connector, "get_state") else None


def _shown(connector: Any) -> str:
    plain = hasattr(connector, "__name__") or type(connector).__repr__ is object.__repr__
    return name_of(connector) if plain else repr(connector)
