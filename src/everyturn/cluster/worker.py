"""The Ray actor: one collector, with its own copy of the policies."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from everyturn.cluster.plans import built_from, imports_reported
from everyturn.cluster.receipts import Receipt
from everyturn.cluster.session import ray
from everyturn.envs.ids import indexed
from everyturn.storage.codec import decode, encode


def packed(value: Any) -> tuple[Any, dict[str, Any]]:
    """A message: JSON data, and the arrays that it names, which Ray shares without a copy."""
    arrays: dict[str, Any] = {}
    return encode(value, arrays), arrays


def unpacked(message: tuple[Any, dict[str, Any]]) -> Any:
    return decode(*message)


class Worker:
    def start(self, paths: list[str], plan: bytes, seed: Any, number: int, calls: Any) -> None:
        sys.path += [path for path in paths if path not in sys.path]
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

        With `apart`, those come with a receipt, and the rollout is a second result.
        """
        policy_set, state = self._policy_set, unpacked(message)
        policy_set.adopt(state["policies"])
        if pool := policy_set.pool:
            new = {
                step: unpacked(ray.get(ref))
                for step, ref in snapshots.items()
                if step not in pool.snapshots
            }
            pool.set_state(state["league"] | {"snapshots": new})
        rollout = self._collector.sample(ticks)
        unknown = policy_set.policies.keys() - state["policies"].keys()
        records = packed({name: policy_set.policies[name].record() for name in sorted(unknown)})
        return ((Receipt(rollout), records), rollout) if apart else (rollout, records)

    def close(self) -> None:
        self._collector.close()
