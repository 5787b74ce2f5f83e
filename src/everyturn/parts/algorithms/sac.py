"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from everyturn import toolkit as tk

_LEAST_LOG_STD, _MOST_LOG_STD = -10.0, 2.0


class SACNetwork(tk.Network):
    """The outputs are means and log deviations. It also has twin critics and the temperature."""

    def __init__(self, spec: tk.Spec, temperature: float) -> None:
        size = spec.require_bounded()
        super().__init__(spec, 2 * size)
        self.critics = spec.head(self.width + size, 1, copies=2)
        self.scale = spec.return_scale()
        self.log_temperature = nn.Parameter(torch.tensor(temperature).log())

    def q(self, features: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """[2, N], in the rewards' units."""
        return self.scale(self.critics(torch.cat([features, actions], dim=1), frozen).squeeze(2))

    def draw(
        self, features: Tensor, noise: Tensor, batch: tk.Batch | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actions [N, D] for standard normal `noise`, and their log-density [N].

        With the features' `batch`, they come from calling the whole network, as in acting.
        """
        outputs = self.actor(features) if batch is None else self.outputs_from(features, batch)
        mean, log_std = outputs.chunk(2, dim=1)
        return tk.squashed_normal(mean, log_std.clamp(_LEAST_LOG_STD, _MOST_LOG_STD), noise)


class SAC(tk.OffPolicy):
    """Soft actor-critic, an off-policy algorithm for bounded `Box` actions, in any nesting.

    See [its settings](settings.md#sac).
    """

    pure_loss = pure_actor = True

    learning_starts: tk.Whole = 500
    tau: tk.Share = 0.005
    """The Polyak coefficient: each update moves the target critics this fraction of the way toward
    the critics.
    """
    temperature: Annotated[tk.Positive, tk.Fixed] = 0.1
    """The initial entropy coefficient, which is then learned."""
    target_entropy: float | None = None
    """The temperature is tuned to bring the policy's entropy to this value. By default it is -1 for
    each dimension of the action.
    """

    def data(self) -> tk.Replay:
        return super().data().with_columns("noise", "new_noise")

    def network(self, spec: tk.Spec) -> SACNetwork:
        return SACNetwork(spec, self.temperature)

    def target(self) -> tk.Polyak | tk.PeriodicCopy | None:
        return tk.Polyak(self.tau)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        """The sum of three losses, each of which reaches only its own weights."""
        net.scale.observe(batch)
        unit = net.scale.deviation
        with torch.no_grad():
            temperature, later, target = net.log_temperature.exp(), batch.next, update.target
            actions, log_prob = net.draw(net.features(later), later["noise"], later)
            values = target.q(target.features(later), actions).amin(0)
            targets = batch["rewards"] + batch["discounts"] * (
                values - unit * temperature * log_prob
            )

        features = net.features(batch)
        errors = (net.q(features, batch["continuous"]) - targets) / unit
        critic_loss = 0.5 * batch.mean(errors.square().sum(0))

        features = features.detach()  # the critics alone train the encoder
        actions, log_prob = net.draw(features, batch["noise"], batch)
        values = net.scale.normalize(net.q(features, actions, frozen=True).amin(0))
        actor_loss = batch.mean(temperature * log_prob - values)

        entropy = -batch.mean(log_prob.detach()) / batch["weights"].sum()
        wanted = -net.actions.continuous if self.target_entropy is None else self.target_entropy
        total = critic_loss + actor_loss + net.log_temperature * (entropy - wanted)
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        metrics |= {"entropy": entropy, "temperature": temperature}
        return tk.Loss(total, metrics, errors.detach().abs().mean(0) if self.prioritized else None)

    def actor(self, net: Any) -> Callable[[tk.Decision], dict[str, Any]]:
        size = net.actions.continuous

        def act(decision: tk.Decision) -> dict[str, Any]:
            if decision.explore and decision.scheduled["warm_up"]:
                return decision.uniform()
            mean, log_std = decision.outputs[:, :size], decision.outputs[:, size:]
            log_std = np.minimum(np.maximum(log_std, _LEAST_LOG_STD), _MOST_LOG_STD)
            return decision.sample(mean, log_std, squash=True)

        return act

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        """That of the greedy action. It includes the entropy bonus of the steps that follow."""
        features = net.features(batch)
        return net.q(features, net.outputs_from(features, batch).chunk(2, dim=1)[0].tanh()).amin(0)
