"""What an algorithm learns from: its own rollouts, a replay buffer, or a dataset."""

from typing import Annotated, Any, Self

from everyturn.learning.settings import (
    BatchSize,
    Count,
    OneOrMore,
    Schedule,
    Settings,
    Share,
    Whole,
)


class Data(Settings):
    columns: Annotated[tuple[str, ...], OneOrMore] = ()
    """What the algorithm reads besides the columns that every batch has."""

    def with_columns(self, *names: str) -> Self:
        """The same data, with more columns."""
        return self.replace(columns=tuple(dict.fromkeys(self.columns + names)))

    def replace(self, **settings: Any) -> Self:
        """The same data, with other settings."""
        return type(self)(**dict(self) | settings)

    def _ticks(self, num_envs: int) -> int:
        """How many steps each environment takes between two rounds of learning."""
        raise NotImplementedError

    def _updates_in(self, env_steps: int) -> float:
        """About how many updates so many steps lead to."""
        raise NotImplementedError


class Played(Data):
    num_envs: Count = 1
    """The number of environments, unless the trainer is given one."""
    whole_episodes: bool = False
    """Hold steps back until their episode has ended, so that `prepare` sees how it went."""
    search: bool = False
    """Give the network `spec.game`, and the actor `decision.games`. Other games are refused."""
    overlap: bool = False
    """Collect each rollout during the update on the last, unless the trainer is told otherwise."""


class Rollouts(Played):
    """On-policy: some passes over each new rollout."""

    num_envs: Count = 8
    steps: Count = 128
    """Steps of each environment in one rollout."""
    epochs: Count = 1
    """Passes over each rollout."""
    minibatch_size: Count = 256
    """The most rows in one update."""
    sequence_length: Count = 16
    """How many steps gradients reach back through a recurrent network."""
    prepare_each_epoch: bool = False
    """Call `prepare` before every pass, and not only before the first."""
    limits: dict[str, float] = {}  # noqa: RUF012
    """For some metrics of the loss, a value above which the passes over a rollout end early."""

    def _ticks(self, num_envs: int) -> int:
        return self.steps

    def _updates_in(self, env_steps: int) -> float:
        return env_steps * self.epochs / self.minibatch_size


class Replay(Played):
    """Off-policy: batches from a replay buffer. `OffPolicy` explains its own settings."""

    batch_size: BatchSize = 256
    train_every: Count = 1
    updates: Count = 1
    n_step: Count = 1
    buffer_size: Count = 100_000
    learning_starts: Whole = 1000
    prioritized: bool = False
    priority_alpha: Share = 0.6
    priority_beta: Schedule = 0.4
    hindsight: Share = 0.0
    sequence_length: Count | None = None
    """Draw sequences of up to so many steps, by step and then by sequence."""
    burn_in: Whole = 0
    """Steps before each sequence over which a recurrent network renews its stored state."""
    joint: bool = False
    """A row is a joint step of a team, and the loss gets the networks of all its members."""

    def _ticks(self, num_envs: int) -> int:
        return max(1, self.train_every // num_envs)

    def _updates_in(self, env_steps: int) -> float:
        return env_steps * self.updates / self.train_every


class Offline(Data):
    """Shuffled rows of the trainer's `dataset`. Each row that is drawn counts as a step."""

    batch_size: Count = 64
    """The most rows in one update."""

    def _ticks(self, num_envs: int) -> int:
        return 64 * self.batch_size

    def _updates_in(self, env_steps: int) -> float:
        return env_steps / self.batch_size
