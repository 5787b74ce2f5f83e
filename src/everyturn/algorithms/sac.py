"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.experience.batch import Batch
from everyturn.learning.off_policy import OffPolicy, ReplayLearner
from everyturn.learning.optimizer import Knobs
from everyturn.learning.settings import Positive, Share, Whole
from everyturn.models.networks import Body, SquashedNetwork


class SAC(OffPolicy):
    """Off-policy learning for bounded Box actions, in any nesting."""

    learning_starts: Whole = 500
    tau: Share = 0.005
    """How far each update moves the target critics toward the critics."""
    temperature: Positive = 1.0
    """The first weight of the entropy."""
    target_entropy: float | None = None
    """What the temperature steers the entropy to. By default -1 per entry of the action."""

    def _network(self, body: Body, state_width: int) -> SquashedNetwork:
        return SquashedNetwork(body, self.temperature)

    def _learner(self) -> "type[SACLearner]":
        return SACLearner


class SACLearner(ReplayLearner):
    settings: SAC
    reports = ("critic_loss", "actor_loss", "entropy", "temperature")

    def loss(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The sum of three losses, each of which reaches only its own weights."""
        network, weights = self.network, batch["weights"]
        target: Any = self.optimizer.target
        with torch.no_grad():
            temperature = network.log_temperature.exp()
            actions, logp = network.draw(network.encoder(batch["new_inputs"]), batch["new_noise"])
            values = target.network.q(target.network.encoder(batch["new_inputs"]), actions).amin(0)
            targets = batch["rewards"] + batch["discounts"] * (values - temperature * logp)

        features = network.encoder(batch["inputs"])
        errors = network.q(features, batch["reals"]) - targets
        critic_loss = 0.5 * errors.square().sum(0).dot(weights)

        features = features.detach()  # the critics alone train the encoder
        actions, logp = network.draw(features, batch["noise"])
        values = network.q(features, actions, frozen=True).amin(0)
        actor_loss = (temperature * logp - values).dot(weights)

        entropy = -logp.detach().dot(weights) / weights.sum()
        wanted = self.settings.target_entropy
        excess = entropy - (-network.actions.reals if wanted is None else wanted)
        loss = critic_loss + actor_loss + network.log_temperature * excess
        with torch.no_grad():
            report = torch.stack([critic_loss, actor_loss, entropy, temperature])
            return loss, (report, errors.abs().mean(0))

    def arrays(self, batch: Batch) -> Batch:
        arrays = super().arrays(batch)
        noise = self.rng.standard_normal((2, *arrays["reals"].shape), np.float32)
        return arrays | {"noise": noise[0], "new_noise": noise[1]}

    def knobs(self) -> dict[str, float]:
        return {"tau": self.settings.tau}

    def epsilon(self) -> float:
        return float(self.env_steps < self.settings.learning_starts)
