"""Deep Q-learning (Mnih et al. 2015), with double targets and a dueling head."""

from typing import Any

import torch
from torch import Tensor

from everyturn.experience.batch import Batch
from everyturn.learning.off_policy import OffPolicy, ReplayLearner
from everyturn.learning.optimizer import Knobs
from everyturn.learning.settings import BatchSize, Count, Hidden, Positive, Schedule, value_at
from everyturn.models.distributions import ILLEGAL
from everyturn.models.networks import Body, QNetwork
from everyturn.spaces.masks import MASK


class DQN(OffPolicy):
    """Off-policy learning for one Discrete action."""

    max_grad_norm: Positive | None = 10.0
    batch_size: BatchSize = 128
    train_every: Count = 4
    n_step: Count = 5
    lr: Schedule = 5e-4
    hidden: Hidden = (128, 128)
    epsilon: Schedule = ((0, 1.0), (10_000, 0.05))
    """How often to take a random legal action."""
    double: bool = True
    """The network picks the next action, and the target network values it."""
    dueling: bool = True
    """Learn the value of an observation apart from the gains of its actions."""
    target_every: Count = 100
    """Updates between two copies to the target network."""

    def _network(self, body: Body, state_width: int) -> QNetwork:
        return QNetwork(body, self.dueling)

    def _learner(self) -> "type[DQNLearner]":
        return DQNLearner


class DQNLearner(ReplayLearner):
    settings: DQN
    reports = ("loss", "q")

    def loss(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The squared error. Huber's loss underrates rare ends, which lets the values diverge."""
        values = self.network.q(batch["inputs"]).gather(1, batch["picks"]).squeeze(1)
        errors = values - self.targets(batch)
        loss = errors.square().dot(batch["weights"])
        with torch.no_grad():
            return loss, (torch.stack([loss, values.dot(batch["weights"])]), errors)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Tensor:
        target: Any = self.optimizer.target
        values = target.network.q(batch["new_inputs"])
        ranks = self.network.q(batch["new_inputs"]) if self.settings.double else values
        if "new_legal" in batch:
            ranks = ranks.where(batch["new_legal"], ILLEGAL)
        best = values.gather(1, ranks.argmax(1, keepdim=True)).squeeze(1)
        return torch.addcmul(batch["rewards"], batch["discounts"], best)

    def arrays(self, batch: Batch) -> Batch:
        arrays = super().arrays(batch)
        if arrays.pop("legal", None) is not None:
            legal = batch["new_" + MASK]  # a final observation may allow nothing
            arrays["new_legal"] = legal | ~legal.any(axis=1, keepdims=True)
        return arrays

    def step(self, tensors: Batch) -> tuple[Tensor, ...]:
        if not self.optimizer.updates % self.settings.target_every:
            self.optimizer.copy_to_target()
        return super().step(tensors)

    def epsilon(self) -> float:
        return min(value_at(self.settings.epsilon, self.env_steps), 1.0)

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {"epsilon": self.epsilon()}
