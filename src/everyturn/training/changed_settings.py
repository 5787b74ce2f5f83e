"""How a policy's settings differ from stored ones, and what that does to its network."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from everyturn.errors import UsageError
from everyturn.models import trials
from everyturn.models.modules import load_weights, weights_of
from everyturn.policies import config_io
from everyturn.policies.spec import TrainedPolicy
from everyturn.storage.json_text import json_text

# Settings of the trainer that change what the weights compute, even where their shapes stay.
_NEWER = ("observe_id", "ordered_obs", "pointer", "action_order")  # than the first release
INPUTS = ("views", "env_to_module", "drop_obs", *_NEWER)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any


def trainer_changes(
    record: Mapping[str, Any], policy: TrainedPolicy, keys: Iterable[str]
) -> list[Change]:
    stored = dict.fromkeys(_NEWER, False) | record["recipe"]
    return _changes(stored, config_io.plain(policy.spec), keys)


def algorithm_changes(
    record: Mapping[str, Any], policy: TrainedPolicy, keys: Iterable[str]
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


def effect_of(policy: TrainedPolicy, key: str, other: Any, weights: Mapping[str, Any]) -> Effect:
    """Compare the policy's network with the one that its algorithm builds for `key=other`."""
    if config_io.code_in(other):
        return Effect()
    try:
        theirs = policy.rebuilt(**{key: other}).network
    except UsageError:  # it does not go with the present settings
        return Effect()
    mine, again = policy.rebuilt().network, weights_of(policy.rebuilt().network)
    ours, others = weights_of(mine), weights_of(theirs)
    shapes = {x: y.shape for x, y in ours.items()} != {x: y.shape for x, y in others.items()}
    # A model may draw its first weights from a generator that is not seeded.
    seeded = [] if shapes else [x for x in ours if _same([ours[x]], [again[x]])]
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
