"""Policies as a checkpoint stores them. A weight that several share stands once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core import seams
from everyturn.core.connectors.pipelines import LISTS
from everyturn.core.connectors.rewards import NormalizeRewards
from everyturn.core.connectors.trial_input import TrialInput
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.models.batches import CPU
from everyturn.core.models.networks import StochasticNetwork
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.recipe import Recipe, UserObjects
from everyturn.core.settings import fixed_settings
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space, encode_space
from everyturn.core.spaces.layout import space_of
from everyturn.core.storage.codec import UserCode
from everyturn.core.storage.json_text import json_text
from everyturn.errors import UsageError

SAME_AS = "same_as"
DISTRIBUTION = "a distribution"


def record_of(policy: Policy) -> dict[str, Any]:
    record: dict[str, Any] = {
        "recipe": config_io.plain(policy.recipe),
        "spaces": [encode_space(each.space) for each in (policy.spaces.obs, policy.spaces.actions)],
        "state_width": policy.state_width,
        "model_version": policy.trial_input.model_version,
        "state": policy.get_state(),
    }
    if policy.recipe.observe_id or "agent" in policy.identity:
        record["agents"] = list(map(config_io.storable, policy.trial_input.agents))
    if (scale := policy.reward_scale()) != 1:
        record["reward_scale"] = scale
    if not config_io.is_builtin(type(policy.algorithm)):  # its class is not there to be asked
        record["outputs"] = outputs_of(policy)
    if policy.game:
        record["game"] = dataclasses.asdict(policy.game)
    if config_io.code_in(record["recipe"]["env_to_module"]):
        agent = config_io.plain(policy.trial_input.agent)
        record["probe"] = {
            "agent": None if config_io.code_in(agent) else agent,
            "columns": [encode_space(space_of(each)) for each in policy.pipelines.stages],
        }
    return record


def restored(
    name: str, record: Mapping[str, Any], code: Mapping[str, Any], own: UserObjects | None
) -> Policy:
    """For acting, so it needs none of the learner's connectors."""
    algorithm = config_io.with_class(record["recipe"]["algorithm"], code.get("algorithm"))
    given = {**code, "algorithm": algorithm, "learner": []}
    recipe = Recipe(**config_io.with_code(record["recipe"], given))
    recipe = recipe.model_copy(update={"algorithm": recipe.algorithm._as_if_given(())})
    old, new = record["recipe"]["algorithm"], config_io.plain(recipe.algorithm)
    for key in fixed_settings(type(recipe.algorithm)):
        if key in old and json_text(old[key]) != json_text(new[key]):
            raise UsageError(
                f"The stored weights of policy {name!r} were trained with {key}={old[key]}, "
                f"and do not fit {key}={new[key]}. Pass the algorithm's class, which gets the "
                "stored settings."
            )
    policy = Policy(
        name,
        spaces_in(record),
        recipe,
        trial_input_in(record),
        state_width=record["state_width"],
        game=game_in(record),
        own=own,
    )
    policy.inference.place(CPU)
    policy.set_state(for_acting(record["state"]))
    policy.stored_scale = reward_scale_in(record)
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


def outputs_of(policy: Policy) -> str:
    """What its actor reads the network's outputs as. Only equal ones can share their weights."""
    stochastic = isinstance(policy.network, StochasticNetwork)
    return DISTRIBUTION if stochastic else outputs_for(type(policy.algorithm))


def outputs_in(record: Mapping[str, Any]) -> str | None:
    """None for an algorithm of the user's, in a checkpoint that does not say."""
    if isinstance(algorithm := record["recipe"]["algorithm"], UserCode):
        return record.get("outputs")
    return outputs_for(config_io.class_of(algorithm["algo"]))


def outputs_for(kind: type[Algorithm]) -> str:
    """The first class that replaces the default actor sets their meaning for its subclasses."""
    owners = [each for each in kind.__mro__ if "actor" in vars(each) and each is not Algorithm]
    return f"{owners[-1].__name__}'s outputs" if owners else DISTRIBUTION


def spaces_in(record: Mapping[str, Any]) -> AgentSpaces:
    return AgentSpaces.shared(*map(decode_space, record["spaces"]))


def game_in(record: Mapping[str, Any]) -> seams.GameSpec | None:
    return seams.GameSpec(**record["game"]) if "game" in record else None


def trial_input_in(record: Mapping[str, Any]) -> TrialInput:
    agents = record.get("agents") or [SINGLE_AGENT]
    version = record["model_version"]
    if not (stored := record.get("probe")):
        return TrialInput(agents[0], agents=agents, model_version=version)
    stages = [decode_space(each).spaces for each in stored["columns"]]
    return TrialInput(stored["agent"], stages, agents=agents, model_version=version)


def for_acting(state: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's state without that of the learner's connectors."""
    return {**state, "connectors": {place: state["connectors"][place] for place in LISTS[:2]}}


def sharing_in(policies: Mapping[str, Policy]) -> dict[tuple[str, str], tuple[str, str]]:
    """For each weight that has appeared before, by policy and key, where it first did."""
    firsts, found = dict[Any, tuple[str, str]](), {}
    for name, policy in policies.items():
        for key, tensor in policy.network.state_dict(keep_vars=True).items():
            if (first := firsts.setdefault(tensor, (name, key))) != (name, key):
                found[name, key] = first
    return found


def stored_once(records: dict[str, Any], policies: Mapping[str, Policy]) -> dict[str, Any]:
    for (name, key), first in sharing_in(policies).items():
        records[name]["state"]["weights"][key] = {SAME_AS: list(first)}
    return records


def read_records(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each record with all of its weights. `shared` lists those of another."""
    records = {}
    for name, record in stored.items():
        state, shared = record["state"], {}
        weights = dict(state["weights"])
        for key, each in weights.items():
            if isinstance(each, Mapping):
                shared[key] = owner, first = tuple(each[SAME_AS])
                weights[key] = stored[owner]["state"]["weights"][first]
        records[name] = {**record, "state": {**state, "weights": weights}, "shared": shared}
    return records


def require_distinct(records: Mapping[str, Any], policies: Mapping[str, Policy]) -> None:
    """One module cannot take on two sets of stored weights."""
    for (name, key), (owner, first) in sharing_in(policies).items():
        mine, theirs = records[name]["state"]["weights"], records[owner]["state"]["weights"]
        if not np.array_equal(mine[key], theirs[first]):
            raise UsageError(
                f"The weights {first!r} of policy {owner!r} and {key!r} of policy {name!r} were "
                "trained apart, but are now one module. Pass the model as it was in training."
            )


def require_shared(records: Mapping[str, Any], policies: Mapping[str, Policy]) -> None:
    """What was trained as one module must go on as one."""
    live = sharing_in(policies)
    for name, record in records.items():
        for key, first in record["shared"].items():
            if live.get((name, key)) != live.get(first, first):
                raise UsageError(
                    f"The weights {first[1]!r} of policy {first[0]!r} and {key!r} of policy "
                    f"{name!r} were trained as one module. Pass one module for both again, as in "
                    "model=trunk."
                )


def are_separate(records: Mapping[str, Any]) -> bool:
    """Whether there are several policies, of which no two share a weight."""
    owners = ((name, owner) for name, x in records.items() for owner, _ in x["shared"].values())
    return len(records) > 1 and all(name == owner for name, owner in owners)
