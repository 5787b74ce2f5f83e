"""The Ray actor: one collector, with its own copy of the policies."""

import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle


class Worker:
    """It imports torch only in `start`, so that `ping` shows quickly whether it found a place."""

    def ping(self) -> None:
        pass

    def start(self, paths: list[str], plan: bytes, seed: Any) -> None:
        import torch

        from everyturn.envs.registrations import unpack_registry
        from everyturn.errors import UsageError
        from everyturn.training.roster import Roster
        from everyturn.training.sources import collector_for

        sys.path += [path for path in paths if path not in sys.path]
        torch.set_num_threads(1)
        try:
            factory, registry, algorithm, settings, agents, width = cloudpickle.loads(plan)
            unpack_registry(registry)
            self._roster = roster = Roster(algorithm, settings)
            roster.agents, roster.state_width = agents, width
            self._collector = collector_for(factory, roster, seed)
        except (ImportError, UsageError) as error:
            missing = error if isinstance(error, ImportError) else error.__cause__
            if not isinstance(missing, ImportError):
                raise
            raise UsageError(
                f"A worker cannot import what the environment or the model needs ({missing}). "
                "Install that on every node, or send your own code along with "
                'ray.init(runtime_env={"working_dir": "."}).'
            ) from None

    def sample(self, ticks: int, state: Mapping[str, Any], snapshots: Mapping[int, Any]) -> Any:
        """A rollout, and the records of any policies that the learner does not know yet."""
        import ray

        roster = self._roster
        roster.adopt(state["policies"])
        if pool := roster.pool:
            new = {
                step: ray.get(ref) for step, ref in snapshots.items() if step not in pool.snapshots
            }
            pool.set_state(state["league"] | {"snapshots": new})
        rollout = self._collector.sample(ticks)
        unknown = roster.policies.keys() - state["policies"].keys()
        return rollout, {name: roster.policies[name].record() for name in sorted(unknown)}

    def close(self) -> None:
        self._collector.close()
