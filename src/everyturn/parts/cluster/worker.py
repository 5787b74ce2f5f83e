"""A worker: one collector, with its own copy of the policies."""

from collections.abc import Mapping
from typing import Any

import torch

from everyturn.core.envs.ids import indexed
from everyturn.core.policies.records import record_of
from everyturn.core.storage.codec import decode, encode
from everyturn.parts.cluster.plans import built_from, imports_reported
from everyturn.parts.cluster.session import ray
from everyturn.parts.cluster.summaries import RolloutSummary


def packed(value: Any) -> tuple[Any, dict[str, Any]]:
    """A message: JSON data, and the arrays that it names, which Ray shares without a copy."""
    arrays: dict[str, Any] = {}
    return encode(value, arrays), arrays


def unpacked(message: tuple[Any, dict[str, Any]]) -> Any:
    return decode(*message)


class Worker:
    def __init__(self, plan: bytes, seed: Any, number: int, calls: Any) -> None:
        torch.set_num_threads(1)
        factory, self._policy_set = built_from(plan, "worker")
        with imports_reported("worker"):
            factory = indexed(factory, worker_index=number + 1)
            self._collector = self._policy_set.collector(factory, seed)
        for method in calls:
            self.call(method)

    def call(self, method: Any) -> list[Any]:
        return self._collector.call(method)

    def sample(self, ticks: int, message: Any, snapshots: Mapping[int, Any], apart: bool) -> Any:
        """A rollout, and the records of any policies that the trainer does not know yet.

        With `apart`, those come with a summary, and the rollout is a second result.
        """
        policy_set, state = self._policy_set, unpacked(message)
        policy_set.adopt(state["policies"])
        if matches := policy_set.matches:
            states = {
                step: None if step in matches.snapshots else unpacked(ray.get(ref))
                for step, ref in snapshots.items()
            }
            matches.set_state(state["league"] | {"snapshots": states})
        rollout = self._collector.sample(ticks)
        unknown = policy_set.policies.keys() - state["policies"].keys()
        records = packed({name: record_of(policy_set.policies[name]) for name in sorted(unknown)})
        return ((RolloutSummary(rollout), records), rollout) if apart else (rollout, records)

    def close(self) -> None:
        self._collector.close()
