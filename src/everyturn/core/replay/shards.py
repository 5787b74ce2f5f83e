"""Dealing stored replay buffers out to another number of learners."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience.log import Log
from everyturn.core.replay.buffer import ReplayBuffer, refitted
from everyturn.core.spaces.layout import Array

SHARDS = "shards"  # a stored buffer of several learners is a list of states, None for a lost one


def absorb(
    buffer: ReplayBuffer, state: Mapping[str, Any], keeps: Callable[[Log, Array], Array]
) -> Array:
    """Add the steps of a stored buffer that it `keeps`, with their priorities.

    Returns each step's number in `buffer` by its age in the stored one. Both count from 1, and
    the number is 0 for a step that is not kept. The last entry stands for all older steps.
    """
    assert buffer._ring is not None
    ring, capacity = buffer._ring, state["capacity"]
    stored = ReplayBuffer(capacity, buffer._alpha, 0, buffer._named_views)
    stored._set_state(refitted(state, capacity), ring.log.obs_layout, ring.log.action_layout)
    assert stored._ring is not None
    source, numbers = stored._ring, np.zeros(len(stored) + 2, np.int64)
    slots = source.newest(len(source))
    kept = np.flatnonzero(keeps(source.log, source.rows[slots]))[-ring.capacity :]
    if len(kept):
        numbers[len(slots) - kept] = ring.added + 1 + np.arange(len(kept))
        buffer._add([(source.log, source.rows[slots[kept]])])
        if buffer._priorities is not None and (old := stored._priorities) is not None:
            buffer._priorities.assign(ring.newest(len(kept)), old.values[slots[kept]])
            buffer._priorities.highest = max(buffer._priorities.highest, old.highest)
    return numbers


def joined_index(
    states: Sequence[Mapping[str, Any]], numbers: Sequence[Sequence[Array]], added: Array
) -> dict[str, Any]:
    """One state of `JointSteps`, with those joint steps of `states` whose steps were all kept.

    `numbers[member][shard]` is what `absorb` gave, and `added` [A] counts each member's steps now.
    """
    parts, count = [], 0
    for shard, state in enumerate(states):
        ages = np.asarray(state["ages"])
        new = [each[shard].take(ages[..., i], mode="clip") for i, each in enumerate(numbers)]
        found = np.stack(new, axis=2)
        kept = ((found > 0) == (ages > 0)).all(axis=(1, 2))
        places = np.append(0, (count + kept.cumsum()) * kept)
        columns = {"priorities": np.ones(len(kept)), **state, "next": places[state["next"]]}
        columns["ages"] = (added + 1 - found) * (found > 0)
        parts.append({name: x[kept] for name, x in columns.items() if name != "highest"})
        count += int(kept.sum())
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return joined | {"highest": max(state.get("highest", 1.0) for state in states)}
