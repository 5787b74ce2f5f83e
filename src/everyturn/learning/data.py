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
    """Extra columns that the algorithm reads, besides those that every batch has."""

    def with_columns(self, *names: str) -> Self:
        """Return a copy that also requests these columns."""
        return self.replace(columns=tuple(dict.fromkeys(self.columns + names)))

    def replace(self, **settings: Any) -> Self:
        """Return a copy with these settings changed."""
        return type(self)(**dict(self) | settings)

    def _ticks(self, num_envs: int) -> int:
        """How many steps each environment takes between two rounds of learning."""
        raise NotImplementedError

    def _updates_in(self, env_steps: int) -> float:
        """The approximate number of gradient updates in `env_steps` environment steps."""
        raise NotImplementedError


class Played(Data):
    num_envs: Count = 1
    """The default number of environments. The trainer's `num_envs` overrides it."""
    whole_episodes: bool = False
    """If true, steps are delayed until their episode ends, so `prepare` sees whole episodes."""
    search: bool = False
    """If true, the network gets `spec.game` and the actor gets `decision.games`, for tree search.
    An environment that cannot be searched raises an error.
    """
    overlap: bool = False
    """If true, the next rollout is collected during the update on the current one. It applies only
    if every algorithm of the run sets it. The trainer's `overlap` overrides it.
    """


class Rollouts(Played):
    """On-policy data: the algorithm trains for `epochs` passes over each new rollout."""

    num_envs: Count = 8
    steps: Count = 128
    """The number of steps that each environment takes in one rollout."""
    epochs: Count = 1
    """The number of passes over each rollout."""
    minibatch_size: Count = 256
    """The largest number of rows in one minibatch."""
    sequence_length: Count = 16
    """Gradients flow back through a recurrent network for at most this many steps."""
    prepare_each_epoch: bool = False
    """If true, `prepare` runs before every epoch, and not only before the first."""
    limits: dict[str, float] = {}  # noqa: RUF012
    """Early stopping: with `{"kl": 0.05}`, training on a rollout stops after the first minibatch
    whose loss metric `kl` is above 0.05.
    """

    def _ticks(self, num_envs: int) -> int:
        return self.steps

    def _updates_in(self, env_steps: int) -> float:
        return env_steps * self.epochs / self.minibatch_size


class Replay(Played):
    """Off-policy data: batches from a replay buffer. `OffPolicy` documents the shared settings."""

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
    cut_traces: bool = False
    """If true, an n-step row ends before the first later step whose action is not the one that the
    actor would now choose without exploring. It needs discrete actions.
    """
    sequence_length: Count | None = None
    """If set, a batch holds sequences of up to this many steps. Its rows are ordered by step and
    then by sequence.
    """
    burn_in: Whole = 0
    """The number of steps before each sequence that a recurrent network runs over, with no
    gradient, to refresh its stored state.
    """
    joint: bool = False
    """If true, a row is a joint step of a team, and the loss gets all its members' networks."""

    def _ticks(self, num_envs: int) -> int:
        return max(1, self.train_every // num_envs)

    def _updates_in(self, env_steps: int) -> float:
        return env_steps * self.updates / self.train_every


class Offline(Data):
    """Shuffled rows of the trainer's `dataset`. Each row that is drawn counts as a step."""

    batch_size: Count = 64
    """The largest number of rows in one update."""

    def _ticks(self, num_envs: int) -> int:
        return 64 * self.batch_size

    def _updates_in(self, env_steps: int) -> float:
        return env_steps / self.batch_size
