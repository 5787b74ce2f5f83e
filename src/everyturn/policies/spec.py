"""All that is needed to build a policy, and a policy that remembers it."""

import copy
import dataclasses
import functools
import itertools
import math
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from pydantic import BeforeValidator

from everyturn.connectors.actions import ClipActions, RescaleActions
from everyturn.connectors.base import name_of
from everyturn.connectors.identity import MOST_ONE_HOT_IDS, ObserveId
from everyturn.connectors.observations import DropObservations, NormalizeObservations
from everyturn.connectors.pipelines import LISTS, Pipelines
from everyturn.connectors.pointers import MaskMissingItems
from everyturn.connectors.probing import MODEL_VERSION, Probe
from everyturn.connectors.rewards import NormalizeRewards
from everyturn.errors import UsageError, suggest
from everyturn.experience.columns import GLOBAL_STATE, SINGLE_AGENT
from everyturn.learning.algorithm import data_of
from everyturn.learning.settings import OneOrMore, Settings, fixed_settings
from everyturn.models.batches import CPU
from everyturn.models.policy import Policy
from everyturn.policies import config_io
from everyturn.search.simulator import GameSpec
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.codec import decode_space, encode_space, signature
from everyturn.spaces.layout import Path, space_of
from everyturn.spaces.masks import MASK
from everyturn.storage.json_text import json_text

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


class PolicySpec(Settings, title="Trainer"):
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
            "env_to_module": [NormalizeObservations] * self.algorithm.normalize_obs,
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
        if self.pointer:
            lists["env_to_module"].append(MaskMissingItems(self.pointer, spaces.masks))
        return Pipelines(**lists)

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


def seed_for(seed: int, purpose: str) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), 0))


class Owners:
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


class TrainedPolicy(Policy):
    """Its first weights depend on `seed` and `name` alone, so every process builds the same.

    `own` hands out the user's objects. Without it, the policy is a copy that shares nothing.
    """

    def __init__(
        self,
        name: str,
        spaces: AgentSpaces,
        spec: PolicySpec,
        state_width: int,
        own: Owners | None,
        probe: Probe,
        seed: int = 0,
        game: GameSpec | None = None,
    ) -> None:
        self.spec, self.state_width = spec, state_width
        self._stored_scale: float | None = None  # a loaded policy has no learner's connectors
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed_for(seed, name).generate_state(1)[0]))
            pipelines = spec.pipelines(
                spaces, probe.agents, own or copy.deepcopy, probe.model_version
            )
            model = own.model(spec.model) if own else spec.model
            parts = spec.algorithm, spec.views, pipelines, probe, model
            data = data_of(spec.algorithm)
            state_width *= GLOBAL_STATE in data.columns
            game = game if getattr(data, "search", False) else None
            orders = spec.ordered_obs, spec.action_order
            super().__init__(name, spaces, *parts, state_width, not own, game, *orders)

    def reward_scale(self) -> float:
        """What `NormalizeRewards` has divided the rewards by."""
        normalizers = [x for x in self.pipelines.learner if isinstance(x, NormalizeRewards)]
        return self._stored_scale or math.prod(each.scale for each in normalizers)

    def takes(self, spaces: AgentSpaces) -> bool:
        """Whether its weights suit `spaces`. A pointer and its masks may have any size."""
        if self.spaces.fits(spaces) or not self.pointing:
            return self.spaces.fits(spaces)
        mine, theirs = (
            [(x.path, encode_space(x.space)) for x in each.obs.leaves if x.path[:1] != (MASK,)]
            for each in (self.spaces, spaces)
        )
        counts = spaces.masks.entries.counts
        if mine != theirs or len(counts) != len(self.actions.counts):
            return False
        return signature(self.reaching(counts)) == signature(spaces.actions.space)

    def reaching(self, counts: Any) -> Any:
        """Its action space, in which each pointer has its entry of `counts` [K] as its size."""
        layout, leaves = self.spaces.actions, []
        for leaf, entries in zip(layout.leaves, self.spaces.masks.entries.of_leaf, strict=True):
            leaves.append(space := copy.deepcopy(leaf.space))
            for entry in self.actions.pointers.keys() & set(entries):
                if isinstance(space, Discrete):
                    space.n = space.dtype.type(counts[entry])
                elif isinstance(space, MultiDiscrete):
                    space.nvec.flat[entry - entries.start] = counts[entry]
        return layout.with_leaves(leaves)

    def spaces_for_masks(self, obs: Any, info: Any, batched: bool) -> AgentSpaces:
        """Its spaces, with each pointer as large as the masks of an observation or info say."""
        masks, counts = self.spaces.masks, self.spaces.masks.entries.counts.copy()
        leaves, of_leaf = self.spaces.obs.leaves, masks.entries.of_leaf
        source = obs if masks.in_obs else info
        for leaf, entries in zip(self.spaces.actions.leaves, of_leaf, strict=True):
            if (
                len(shape := _shape_at(source, (MASK, *leaf.path))[batched:]) == 1
                and len(entries) == 1
            ):
                counts[[x for x in entries if x in self.actions.pointers]] = shape[0]
        for table in masks.tables:
            shape, part = _shape_at(obs, leaves[table.source].path)[batched:], of_leaf[table.part]
            for entry, size in zip([*table.parents, *part[: len(part) == 1]], shape, strict=False):
                if entry in self.actions.pointers:
                    counts[entry] = size
        if not counts.all() or np.array_equal(counts, masks.entries.counts):
            return self.spaces
        parts = [leaf.space for leaf in leaves]
        for i in masks.in_obs:
            parts[i] = MultiBinary(_shape_at(obs, leaves[i].path)[batched:] or leaves[i].shape)
        return AgentSpaces.shared(self.spaces.obs.with_leaves(parts), self.reaching(counts))

    def resized(self, spaces: AgentSpaces) -> "TrainedPolicy":
        """Itself, or a copy for other `spaces` that it `takes`."""
        if self.spaces.fits(spaces):
            return self
        probe = self.probe._replace(new_run=False, stages=())
        other = TrainedPolicy(self.name, spaces, self.spec, self.state_width, None, probe)
        other.set_state(self.get_state())
        return other

    def rebuilt(self, **settings: Any) -> "TrainedPolicy":
        """An untrained copy for trials, whose algorithm has these other settings."""
        algorithm = type(self.algorithm)(**dict(self.algorithm) | settings)._as_if_given(())
        changes = {"algorithm": algorithm, "learner": []}
        spec, probe = self.spec.model_copy(update=changes), self.probe._replace(new_run=False)
        other = TrainedPolicy(
            self.name, self.spaces, spec, self.state_width, None, probe, game=self.game
        )
        other.inference.place(CPU)
        return other

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "recipe": config_io.plain(self.spec),
            "spaces": [encode_space(each.space) for each in (self.spaces.obs, self.spaces.actions)],
            "state_width": self.state_width,
            "model_version": self.probe.model_version,
            "state": self.get_state(),
        }
        if self.spec.observe_id:
            record["agents"] = list(map(config_io.storable, self.probe.agents))
        if (scale := self.reward_scale()) != 1:
            record["reward_scale"] = scale
        if self.game:
            record["game"] = dataclasses.asdict(self.game)
        if config_io.code_in(record["recipe"]["env_to_module"]):
            agent = config_io.plain(self.probe.agent)
            record["probe"] = {
                "agent": None if config_io.code_in(agent) else agent,
                "columns": [encode_space(space_of(each)) for each in self.pipelines.stages],
            }
        return record

    @classmethod
    def restored(
        cls,
        name: str,
        record: Mapping[str, Any],
        code: Mapping[str, Any],
        own: Owners,
    ) -> "TrainedPolicy":
        """For acting, so it needs none of the learner's connectors."""
        algorithm = config_io.with_class(record["recipe"]["algorithm"], code.get("algorithm"))
        given = {**code, "algorithm": algorithm, "learner": []}
        spec = PolicySpec(**config_io.with_code(record["recipe"], given))
        old, new = record["recipe"]["algorithm"], config_io.plain(spec.algorithm)
        for key in fixed_settings(type(spec.algorithm)):
            if key in old and json_text(old[key]) != json_text(new[key]):
                raise UsageError(
                    f"The stored weights of policy {name!r} were trained with {key}={old[key]}, "
                    f"and do not fit {key}={new[key]}. Pass the algorithm's class, which gets the "
                    "stored settings."
                )
        parts = spaces_in(record), spec, record["state_width"], own, probe_in(record)
        policy = cls(name, *parts, game=game_in(record))
        policy.inference.place(CPU)
        policy.set_state(for_acting(record["state"]))
        policy._stored_scale = reward_scale_in(record)
        return policy


def learner_connectors_in(record: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The stored form and the state of each. The default normalizer follows those of the user."""
    forms = [*record["recipe"]["learner"], config_io.plain(NormalizeRewards())]
    return list(zip(forms, record["state"]["connectors"].get("learner", ()), strict=False))


def reward_scale_in(record: Mapping[str, Any]) -> float:
    """The first release stored only the connectors' states."""
    if "reward_scale" in record:
        return record["reward_scale"]
    scale, normalizer = 1.0, NormalizeRewards()
    for form, state in learner_connectors_in(record):
        if form == config_io.plain(normalizer):
            normalizer.set_state(state)
            scale *= normalizer.scale
    return scale


def _shape_at(tree: Any, path: Path) -> tuple[int, ...]:
    """Empty where there is no array, which the checks of an observation then report."""
    try:
        return np.shape(functools.reduce(operator.getitem, path, tree))
    except (LookupError, TypeError, ValueError):
        return ()


def spaces_in(record: Mapping[str, Any]) -> AgentSpaces:
    return AgentSpaces.shared(*map(decode_space, record["spaces"]))


def game_in(record: Mapping[str, Any]) -> GameSpec | None:
    return GameSpec(**record["game"]) if "game" in record else None


def probe_in(record: Mapping[str, Any]) -> Probe:
    agents = record.get("agents", [SINGLE_AGENT])
    version = record.get("model_version", 1)
    if not (stored := record.get("probe")):
        return Probe(agents[0], agents=agents, model_version=version)
    stages = [decode_space(each).spaces for each in stored["columns"]]
    return Probe(stored["agent"], stages, agents=agents, model_version=version)


def for_acting(state: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's state without that of the learner's connectors."""
    return {**state, "connectors": {place: state["connectors"][place] for place in LISTS[:2]}}
