"""The runner: plays environments with a policy, and cuts what happened into rollouts."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from everyturn.core import seams
from everyturn.core.collecting.actors import PerSpaces, PolicyMapping, RandomActor
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.sent import noting, separated
from everyturn.core.envs.ids import EnvSource, factory_of
from everyturn.core.envs.making import require_size
from everyturn.core.envs.tick import Terms
from everyturn.core.experience.rules import LATE_REWARDS
from everyturn.core.experience.views import View, history_of
from everyturn.errors import UsageError, whole_number

LONGEST_EPISODE = 100_000  # in evaluation and recording


class Runner:
    """Plays `num_envs` copies of `env` with a policy, and collects rollouts without learning.

    `policy` is a loaded policy or a function `(agent_id, obs) -> action`. With `None`, each action
    is drawn uniformly from the legal ones. `views` add columns to each batch. As in the trainer, a
    reward reaches an agent's last step for up to `late_rewards` steps after the agent's end.
    `processes` is the number of subprocesses that step the environments. A vector environment has
    its own `num_envs`.
    """

    def __init__(
        self,
        env: EnvSource,
        policy: Any = None,
        num_envs: int = 1,
        seed: int | None = 0,
        views: Mapping[str, View] | None = None,
        *,
        late_rewards: bool | int = LATE_REWARDS,
        env_args: Mapping[str, Any] | None = None,
        processes: int = 0,
    ) -> None:
        history_of(views)
        matchmaker = noting(mapping_of(policy))
        self._collector = collector = Collector(
            factory_of(env, env_args),
            matchmaker,
            num_envs,
            np.random.SeedSequence(None if seed is None else whole_number("seed", seed)),
            views=views,
            late_rewards=late_rewards,
            processes=processes,
        )
        require_size(collector.per_tick, num_envs)
        mapping = matchmaker(0, collector.rng)
        for agent in collector.agents[:1000]:  # a view that fits no space fails now
            collector.writer_of(mapping(agent, collector.spaces(agent)))
        collector.envs.listen(Terms(mapping, False, late_rewards is False))

    @property
    def num_envs(self) -> int:
        return self._collector.per_tick

    def sample(self, steps: int) -> Rollout:
        """Take `steps` more steps in each environment, and return them as a rollout."""
        rollout = self._collector.sample(whole_number("steps", steps))
        self._collector.lost.clear()
        return separated(rollout, self._collector.writers.values())

    def close(self) -> None:
        """Shut down the environments."""
        self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_an_end(rollout: Rollout) -> None:
    """For callers that wait for whole episodes."""
    if max(rollout._clocks_after.values(), default=0) > LONGEST_EPISODE:
        raise UsageError(
            f"An episode has not ended after {LONGEST_EPISODE:,} steps. Give the environment a "
            "time limit, such as env_args={'max_episode_steps': 1000} for a Gymnasium id."
        )


def mapping_of(policy: Any, name: str = "policy", explore: bool | None = True) -> PolicyMapping:
    """The mapping in which `policy` plays every agent."""
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return PerSpaces(lambda spaces: RandomActor(name, spaces))
    if hasattr(policy, "_mapping"):
        return policy._mapping(name, explore)
    if callable(policy):
        return PerSpaces(lambda spaces: seams.RuleActor(name, spaces, policy))
    raise UsageError(
        "A policy is None, the result of et.load_policy(), or a function (agent_id, obs) -> "
        f"action, not {policy!r:.100}."
    )
