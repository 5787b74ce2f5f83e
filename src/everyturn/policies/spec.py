"""All that is needed to build a policy, and a policy that remembers it."""

import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator

from everyturn.connectors.actions import ClipActions, RescaleActions
from everyturn.connectors.base import name_of
from everyturn.connectors.observations import DropObservations, NormalizeObservations
from everyturn.connectors.pipelines import LISTS, Pipelines
from everyturn.connectors.probing import Probe
from everyturn.connectors.rewards import NormalizeRewards
from everyturn.errors import UsageError, suggest
from everyturn.experience.columns import SINGLE_AGENT
from everyturn.learning.settings import OneOrMore, Settings
from everyturn.models.networks import Body
from everyturn.models.policy import Policy
from everyturn.policies import config_io
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.codec import decode_space, encode_space
from everyturn.spaces.layout import space_of

_Connectors = Annotated[Any, BeforeValidator(config_io.connectors_of)]
_DEFAULTS = ("RescaleActions", "ClipActions")


class PolicySpec(Settings, title="Trainer"):
    algorithm: Annotated[Any, BeforeValidator(config_io.algorithm_of)]
    model: Any = None
    views: Annotated[Any, BeforeValidator(config_io.views_of)] = {}  # noqa: RUF012
    env_to_module: _Connectors = ()
    module_to_env: _Connectors = ()
    learner: _Connectors = ()
    drop_obs: Annotated[list[str], OneOrMore] = []  # noqa: RUF012
    without_connectors: Annotated[list[str], OneOrMore] = []  # noqa: RUF012

    def pipelines(self, spaces: AgentSpaces, own: Callable[[Any], Any]) -> Pipelines:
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
            lists["env_to_module"].insert(0, DropObservations(self.drop_obs))
        return Pipelines(**lists)


def seed_for(seed: int, purpose: str) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), 0))


class TrainedPolicy(Policy):
    """Its first weights depend on `seed` and `name` alone, so every process builds the same.

    `own` gives each object of the user's, or a copy where another policy already holds it.
    """

    def __init__(
        self,
        name: str,
        spaces: AgentSpaces,
        spec: PolicySpec,
        state_width: int,
        own: Callable[[Any], Any],
        probe: Probe,
        seed: int = 0,
    ) -> None:
        self.spec, self.state_width = spec, state_width
        algorithm = spec.algorithm

        def network(encoder: Any, actions: Any) -> Any:
            body = Body(encoder, actions, algorithm.hidden, algorithm.activation)
            return algorithm._network(body, state_width)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed_for(seed, name).generate_state(1)[0]))
            pipelines = spec.pipelines(spaces, own)
            super().__init__(name, spaces, network, spec.views, pipelines, probe, own(spec.model))

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "recipe": config_io.plain(self.spec),
            "spaces": [encode_space(each.space) for each in (self.spaces.obs, self.spaces.actions)],
            "state_width": self.state_width,
            "state": self.get_state(),
        }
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
        own: Callable[[Any], Any],
    ) -> "TrainedPolicy":
        """For acting, so it needs none of the learner's connectors."""
        spec = PolicySpec(**config_io.with_code({**record["recipe"], "learner": []}, code))
        policy = cls(name, spaces_in(record), spec, record["state_width"], own, probe_in(record))
        policy.set_state(for_acting(record["state"]))
        return policy


def spaces_in(record: Mapping[str, Any]) -> AgentSpaces:
    return AgentSpaces.shared(*map(decode_space, record["spaces"]))


def probe_in(record: Mapping[str, Any]) -> Probe:
    if not (stored := record.get("probe")):
        return Probe(SINGLE_AGENT)
    return Probe(stored["agent"], [decode_space(each).spaces for each in stored["columns"]])


def for_acting(state: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's state without that of the learner's connectors."""
    return {**state, "connectors": {place: state["connectors"][place] for place in LISTS[:2]}}
