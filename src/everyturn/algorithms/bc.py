"""Behaviour cloning: make the actions of a dataset likely."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch
from everyturn.experience.log import Log
from everyturn.learning.learner import Learner, Round
from everyturn.learning.optimizer import Knobs
from everyturn.learning.settings import Algorithm, Count, Needs, Share
from everyturn.models.encoders import as_tensors
from everyturn.models.networks import Body, StochasticNetwork


class BC(Algorithm):
    """Learns from the trainer's `dataset`. Each row that it draws counts as a step."""

    activation: Literal["tanh", "relu"] = "tanh"  # as in PPO, which can go on from its weights
    gamma: Annotated[Share, Needs(None)] = 0.99
    normalize_rewards: Annotated[bool, Needs(None)] = False
    discount_by: Annotated[Literal["own_step", "env_step"], Needs(None)] = "own_step"
    batch_size: Count = 64
    """The most rows in one update."""

    def _network(self, body: Body, state_width: int) -> StochasticNetwork:
        if body.encoder.state_size:
            raise UsageError("BC takes no recurrent model. Give it history with views=.")
        return StochasticNetwork(body, 0, -0.5)

    def _learner(self) -> "type[BCLearner]":
        return BCLearner

    def _round(self, num_envs: int) -> int:
        return 64 * self.batch_size


class BCLearner(Learner):
    settings: BC
    reports = ("loss", "entropy")

    def loss(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, tuple[Tensor, ...]]:
        logp, entropy = self.network.judge(self.network.features(batch["inputs"]), batch)
        loss = -logp.dot(batch["weights"])
        return loss, (torch.stack([loss, entropy().dot(batch["weights"])]),)

    def updates_in(self, env_steps: int) -> float:
        return env_steps / self.settings.batch_size

    def take(self, logs: Sequence[Log], now: Round) -> None:
        if batch := self.new_batch(logs):
            tensors = as_tensors(self.arrays(batch), self.network.device)
            self.run_epoch(tensors, np.arange(len(batch["t"]))[:, None], self.settings.batch_size)
