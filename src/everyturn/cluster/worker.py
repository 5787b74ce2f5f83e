"""The Ray actor: one collector, with its own copy of the policies."""

import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from everyturn.storage.codec import decode, encode


def packed(value: Any) -> tuple[Any, dict[str, Any]]:
    """A message: JSON data, and the arrays that it names, which Ray shares without a copy."""
    arrays: dict[str, Any] = {}
    return encode(value, arrays), arrays


def unpacked(message: tuple[Any, dict[str, Any]]) -> Any:
    return decode(*message)


class Worker:
    """It imports torch only in `start`, so that `ping` shows quickly whether it found a place."""

    def ping(self) -> None:
        pass

    def start(self, paths: list[str], plan: bytes, seed: Any, number: int, calls: Any) -> None:
        import torch

        from everyturn.envs.ids import indexed
        from everyturn.envs.registrations import unpack_registry
        from everyturn.errors import UsageError
        from everyturn.policies.training_set import TrainingSet

        sys.path += [path for path in paths if path not in sys.path]
        torch.set_num_threads(1)
        try:
            factory, registry, algorithm, settings, version, *facts = cloudpickle.loads(plan)
            unpack_registry(registry)
            self._policy_set = policy_set = TrainingSet(algorithm, settings)
            policy_set.model_version = version
            policy_set.agents, policy_set.state_width, policy_set.owners.separate = facts
            self._collector = policy_set.collector(indexed(factory, worker_index=number + 1), seed)
        except (ImportError, UsageError) as error:
            missing = error if isinstance(error, ImportError) else error.__cause__
            if not isinstance(missing, ImportError):
                raise
            raise UsageError(
                f"A worker cannot import what the environment or the model needs ({missing}). "
                "Install that on every node, or send your own code along with "
                'ray.init(runtime_env={"working_dir": "."}).'
            ) from None
        for method in calls:
            self.call(method)

    def call(self, method: Any) -> list[Any]:
        return self._collector.call(method)

    def sample(self, ticks: int, message: Any, snapshots: Mapping[int, Any]) -> Any:
        """A rollout, and the records of any policies that the learner does not know yet."""
        import ray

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
        return rollout, packed(
            {name: policy_set.policies[name].record() for name in sorted(unknown)}
        )

    def close(self) -> None:
        self._collector.close()
