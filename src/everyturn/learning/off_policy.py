"""The settings that DQN, SAC and their kin share."""

from typing import Annotated

from everyturn.learning.algorithm import Algorithm
from everyturn.learning.data import Replay
from everyturn.learning.settings import BatchSize, Count, Needs, Schedule, Share, Whole


class OffPolicy(Algorithm):
    """An algorithm that learns from `Replay`, and has that one's settings as its own."""

    batch_size: BatchSize = 256
    """Rows in one update."""
    train_every: Count = 1
    """Environment steps, summed over environments, between two rounds of learning."""
    updates: Count = 1
    """Updates in each such round."""
    n_step: Count = 1
    """How many of an agent's steps a target adds up before it bootstraps."""
    buffer_size: Count = 100_000
    """Steps in the replay buffer."""
    learning_starts: Whole = 1000
    """Environment steps before the first update."""
    prioritized: bool = False
    """Draw steps with large errors more often."""
    priority_alpha: Annotated[Share, Needs("prioritized")] = 0.6
    """How strongly, if `prioritized`."""
    priority_beta: Annotated[Schedule, Needs("prioritized")] = 0.4
    """How far importance weights undo that, from 0 to 1."""
    hindsight: Share = 0.0
    """The share of replayed steps whose goal is replaced by one that the agent reached later."""

    def data(self) -> Replay:
        shared = Replay.model_fields.keys() & OffPolicy.model_fields.keys()
        return Replay(**{name: getattr(self, name) for name in shared})

    def schedules(self, env_steps: int) -> dict[str, float]:
        """`warm_up` is 1 before `learning_starts`, and then 0."""
        return super().schedules(env_steps) | {"warm_up": float(env_steps < self.learning_starts)}
