"""What DQN and SAC share: a replay buffer, and when to draw from it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, take_rows
from everyturn.experience.log import Log
from everyturn.learning.learner import Learner, Round
from everyturn.learning.settings import (
    Algorithm,
    BatchSize,
    Count,
    Needs,
    Schedule,
    Share,
    Whole,
    value_at,
)
from everyturn.models.encoders import as_tensors
from everyturn.replay.buffer import ReplayBuffer, refitted
from everyturn.replay.spans import fold


class OffPolicy(Algorithm):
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

    def _round(self, num_envs: int) -> int:
        return max(1, self.train_every // num_envs)


class ReplayLearner(Learner):
    """Its loss also reads `new_inputs`, `rewards` and `discounts`, and also gives errors [N]."""

    has_target = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings, policy = self.settings, self.policy
        if self.network.state_size:
            raise UsageError(
                f"{type(settings).__name__} takes no recurrent model. Use PPO, or give it history "
                "with views=."
            )
        alpha = settings.priority_alpha * settings.prioritized
        seed = int(self.rng.integers(2**63))
        self.buffer = ReplayBuffer(settings.buffer_size, alpha, seed, policy.views)
        self.buffer._reserve(policy.spaces.obs, policy.sampled)
        self._fresh = False  # whether steps came since the last update
        self._refilled_at = 0  # the step until which a lost buffer warms up again
        self.adding = False  # stays set if an interrupt leaves the buffer half written
        self.network.epsilon = self.epsilon()

    @abstractmethod
    def epsilon(self) -> float:
        """How often to act at random now."""

    def updates_in(self, env_steps: int) -> float:
        return env_steps * self.settings.updates / self.settings.train_every

    def remember(self, logs: Sequence[Log]) -> None:
        if self.policy.pipelines.has_statistics:
            self.new_batch(logs)
        self.adding = True
        for log in logs:
            self._fresh |= self.buffer._add_log(log)
        self.adding = False

    def restore_buffer(self, state: Mapping[str, Any] | None) -> None:
        """Take on a stored buffer of any size, or warm up again where there is none."""
        settings, policy = self.settings, self.policy
        if state is not None:
            self.buffer._ring = None  # frees the reserved memory
            state = refitted(state, settings.buffer_size)
            self.buffer._set_state(state, policy.spaces.obs, policy.sampled)
        elif self.env_steps:
            self._refilled_at = self.env_steps + max(settings.learning_starts, settings.batch_size)

    def get_state(self) -> dict[str, Any]:
        warming = {"refilled_at": self._refilled_at} if self._refilled_at > self.env_steps else {}
        return super().get_state() | warming

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._refilled_at = state.get("refilled_at", 0)

    def take(self, logs: Sequence[Log], now: Round) -> None:
        settings = self.settings
        self.remember(logs)
        start = max(
            now.env_steps - now.new_steps, settings.learning_starts - 1, self._refilled_at - 1
        )
        due = now.env_steps // settings.train_every - start // settings.train_every
        # Agents that wait for their turn keep learning. Those that are away leave the policy be.
        if due > 0 and len(self.buffer) and (self._fresh or any(log.size > 1 for log in logs)):
            self._fresh = False
            for _ in range(due * settings.updates):
                self.replay()
        self.network.epsilon = self.epsilon()

    def sample(self) -> Batch | None:
        """A batch after the connectors. Those of the learner see each step, not sums of them."""
        settings = self.settings
        beta = min(value_at(settings.priority_beta, self.env_steps), 1.0)
        wanted = settings.batch_size, settings.n_step, settings.gamma, beta, settings.discount_by
        if settings.n_step == 1 or not self.policy.pipelines.on_batches:
            return self.connect(self.buffer.sample(*wanted))
        steps = self.connect(self.buffer._sample_steps(*wanted))
        spans = steps and fold(steps, settings.n_step)
        return spans if spans and len(spans["t"]) else None

    def replay(self) -> None:
        settings, size = self.settings, self.settings.batch_size
        if not (batch := self.sample()):
            return
        rows = len(batch["t"])
        arrays = self.arrays(batch)
        if self.optimizer.graph and rows < size:
            arrays = take_rows(arrays, np.arange(size) % rows)
            arrays["weights"][rows:] = 0
        errors = self.step(as_tensors(arrays, self.network.device))[1]
        if settings.prioritized:
            errors_now = np.nan_to_num(errors[:rows].cpu().numpy())  # `learn` reports divergence
            self.buffer.update_priorities(batch["indexes"], errors_now)

    def arrays(self, batch: Batch) -> Batch:
        arrays = super().arrays(batch)
        arrays["new_inputs"] = self.network.encoder.prepare(batch, "new_")
        arrays["weights"] = batch["weights"] / np.float32(len(batch["t"]))
        for name in ("rewards", "discounts"):
            arrays[name] = batch[name].astype(np.float32, copy=False)
        return arrays

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {"buffer_steps": len(self.buffer)}
