"""The settings that DQN, SAC and their kin share."""

from typing import Annotated

from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.samplers.replay import Replay
from everyturn.core.settings import BatchSize, Count, Needs, Schedule, Share, Whole


class OffPolicy(Algorithm):
    """An algorithm that learns from `Replay`, and has that one's settings as its own."""

    batch_size: BatchSize = 256
    """The number of transitions in each update."""
    train_every: Count = 1
    """The number of environment steps, summed over environments, between two rounds of learning."""
    updates: Count = 1
    """The number of gradient updates in each round of learning."""
    n_step: Count = 1
    """The n of n-step returns: a target sums the rewards of this many of the agent's steps before
    it bootstraps.
    """
    buffer_size: Count = 100_000
    """The capacity of the replay buffer, in agent steps."""
    learning_starts: Whole = 1000
    """The number of environment steps before the first update."""
    prioritized: bool = False
    """If true, replay is prioritized: steps with large TD errors are drawn more often."""
    priority_alpha: Annotated[Share, Needs("prioritized")] = 0.6
    """The exponent of the priorities, from 0 to 1. At 0, steps are drawn uniformly."""
    priority_beta: Annotated[Schedule, Needs("prioritized")] = 0.4
    """The exponent of the importance weights, from 0 to 1. At 1, they fully correct the bias of
    prioritized replay.
    """
    hindsight: Share = 0.0
    """The fraction of replayed steps that get [a goal that was reached later](replay.md#hindsight),
    as in hindsight experience replay (HER). It needs `n_step=1`, which then becomes DQN's default.
    """

    def data(self) -> Replay:
        shared = Replay.model_fields.keys() & OffPolicy.model_fields.keys()
        return Replay(**{name: getattr(self, name) for name in shared})

    def schedules(self, env_steps: int) -> dict[str, float]:
        """`warm_up` is 1 before `learning_starts`, and then 0."""
        return super().schedules(env_steps) | {"warm_up": float(env_steps < self.learning_starts)}
