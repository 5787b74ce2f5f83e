"""How a policy's settings differ from stored ones, and what that does to its network."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.models import trials
from everyturn.core.models.modules import load_weights, weights_of
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.storage.json_text import json_text
from everyturn.errors import UsageError

# Settings of the trainer that change what the weights compute, even where their shapes stay.
INPUTS = (
    "views",
    "env_to_module",
    "drop_obs",
    "observe_id",
    "ordered_obs",
    "pointer",
    "action_order",
)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any


def trainer_changes(record: Mapping[str, Any], policy: Policy, keys: Iterable[str]) -> list[Change]:
    return _changes(record["recipe"], config_io.plain(policy.recipe), keys)


def algorithm_changes(
    record: Mapping[str, Any], policy: Policy, keys: Iterable[str]
) -> list[Change]:
    return _changes(record["recipe"]["algorithm"], config_io.plain(policy.algorithm), keys)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], keys: Iterable[str]) -> list[Change]:
    return [
        Change(key, old[key], new[key])
        for key in keys
        if key in old and key in new and json_text(old[key]) != json_text(new[key])
    ]


class Effect(NamedTuple):
    """What a setting was seen to change, when the network was built with either value."""

    shapes: bool = False
    initial: frozenset[str] = frozenset()  # if the shapes stay, the tensors that start otherwise
    choices: bool = False  # with the same weights, as is `values`
    values: bool = False


def effect_of(policy: Policy, key: str, other: Any, weights: Mapping[str, Any]) -> Effect:
    """Compare the policy's network with the one that its algorithm builds for `key=other`."""
    if config_io.code_in(other):
        return Effect()
    try:
        theirs = policy.untrained_copy(**{key: other}).network
    except UsageError:  # it does not go with the present settings
        return Effect()
    same = {key: getattr(policy.algorithm, key)}
    mine, again = policy.untrained_copy(**same).network, policy.untrained_copy(**same).network
    ours, others, weights_again = map(weights_of, (mine, theirs, again))
    shapes = {x: y.shape for x, y in ours.items()} != {x: y.shape for x, y in others.items()}
    # A model may draw its first weights from a generator that is not seeded.
    seeded = [] if shapes else [x for x in ours if _same([ours[x]], [weights_again[x]])]
    initial = frozenset(x for x in seeded if not _same([ours[x]], [others[x]]))
    for network, own in ((mine, ours), (theirs, others)):
        fitting = {x: y for x, y in weights.items() if x in own and y.shape == own[x].shape}
        common = {x: y for x, y in ours.items() if x in own and y.shape == own[x].shape}
        load_weights(network, own | common | fitting)
    if any(others.get(x, ours[x]).shape != ours[x].shape for x in trials.read_by_actor(policy)):
        return Effect(True, initial, True, True)
    choices = not _same(trials.choices(policy, mine), trials.choices(policy, theirs))
    values = shapes or not _same(trials.values(policy, mine), trials.values(policy, theirs))
    return Effect(shapes, initial, choices, values)


def _same(first: list[Any], second: list[Any]) -> bool:
    marks = [[(np.shape(x), np.asarray(x).tobytes()) for x in each] for each in (first, second)]
    return marks[0] == marks[1]
