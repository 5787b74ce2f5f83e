"""A worker: one collector, with its own copy of the policies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from everyturn.core.envs.ids import indexed
from everyturn.core.policies.records import record_of
from everyturn.core.storage.codec import decode, encode
from everyturn.parts.cluster.plans import built_from, imports_reported
from everyturn.parts.cluster.session import ray
from everyturn.parts.cluster.summaries import RolloutSummary


class Message(NamedTuple):
    """JSON data, and the arrays that it names, which Ray shares without a copy."""

    data: Any
    arrays: dict[str, Any]


class Sampled(NamedTuple):
    rollout: Any  # or its summary
    new_policies: Message  # the records of those that the trainer does not know yet


def packed(value: Any) -> Message:
    arrays: dict[str, Any] = {}
    return Message(encode(value, arrays), arrays)


def unpacked(message: Message) -> Any:
    return decode(message.data, message.arrays)


class Worker:
    def __init__(self, plan: bytes, seed: Any, number: int, calls: Any) -> None:
        torch.set_num_threads(1)
        factory, self._builder = built_from(plan, "worker")
        with imports_reported("worker"):
            factory = indexed(factory, worker_index=number + 1)
            self._collector = self._builder.collector(factory, seed)
        for method in calls:
            self.call(method)

    def call(self, method: Any) -> list[Any]:
        return self._collector.call(method)

    def sample(self, ticks: int, message: Any, snapshots: Mapping[int, Any], apart: bool) -> Any:
        """A `Sampled`. With `apart`, that has a summary, and the rollout is a second result."""
        builder, state = self._builder, unpacked(message)
        builder.adopt(state["policies"])
        if matches := builder.matches:
            states = {
                step: None if step in matches.snapshots else unpacked(ray.get(ref))
                for step, ref in snapshots.items()
            }
            matches.set_state(state["league"] | {"snapshots": states})
        rollout = self._collector.sample(ticks)
        unknown = builder.policies.keys() - state["policies"].keys()
        records = packed({name: record_of(builder.policies[name]) for name in sorted(unknown)})
        if apart:
            return Sampled(RolloutSummary(rollout), records), rollout
        return Sampled(rollout, records)

    def close(self) -> None:
        self._collector.close()
