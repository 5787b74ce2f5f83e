"""Proximal policy optimisation (Schulman et al. 2017), with generalised advantage estimates."""

import warnings
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from everyturn import Algorithm, UsageError
from everyturn import toolkit as tk


class ActorCritic(tk.StochasticNetwork):
    """The critic reads the actor's features, and the global state if the batch has one."""

    def __init__(self, spec: tk.Spec, lstm: int, log_std: float) -> None:
        super().__init__(spec, lstm, log_std)
        self.critic = spec.value_head(self.width + spec.state_width)

    def value(self, batch: tk.Batch, features: Tensor | None = None) -> Tensor:
        """[N], in the critic's own units."""
        inputs = self.features(batch) if features is None else features
        if "global_state" in batch:
            inputs = torch.cat([inputs, batch["global_state"]], dim=1)
        return self.critic(inputs)

    def expected_return(self, batch: tk.Batch) -> Tensor:
        """[N], in the rewards' units."""
        return self.critic.denormalize(self.value(batch))


class PPO(Algorithm):
    """Proximal policy optimisation, an on-policy algorithm for any spaces.

    See [its settings](settings.md#ppo).
    """

    pure_loss = pure_actor = True

    activation: Literal["tanh", "relu", "auto"] = "tanh"
    max_grad_norm: tk.Positive | None = 0.5
    rollout_steps: tk.Count = 128
    """The number of steps that each environment takes between two rounds of learning."""
    epochs: tk.Count = 10
    """The number of passes over each rollout."""
    minibatch_size: tk.Count = 256
    """The largest number of steps in one minibatch."""
    entropy: tk.Schedule = 0.0
    """The coefficient of the entropy bonus."""
    clip: tk.Schedule = 0.2
    """PPO's clip range: the probability ratio is clipped to 1 ± `clip`."""
    value_clip: tk.Positive | None = None
    """The critic's clip range around its old values, in standard deviations of the returns. The
    value loss is the larger of the clipped and the unclipped loss.
    """
    target_kl: tk.Positive | None = None
    """The updates on a rollout stop after the first minibatch whose KL divergence exceeds 1.5 times
    this value.
    """
    recompute_advantages: bool = False
    """If true, the advantages are computed again with the current critic before each epoch. It
    cannot be combined with `value_clip`.
    """
    gae_lambda: tk.Share = 0.92
    """The lambda of generalised advantage estimation (GAE). At 0, an advantage is the one-step TD
    error.
    """
    value_weight: tk.Positive = 0.5
    """The coefficient of the value loss."""
    log_std: Annotated[float, tk.Fixed] = -1.0
    """The initial log standard deviation of `Box` actions, on a scale where their bounds are -1 and
    1.
    """
    lstm: Annotated[tk.Whole, Field(le=65_536), tk.Fixed] = 0
    """The hidden size of an LSTM. With 0, there is no LSTM."""
    sequence_length: Annotated[tk.Count, Field(le=65_536)] = 16
    """Gradients flow back through a recurrent model for at most this many steps."""
    central_critic: Annotated[bool, tk.Fixed] = False
    """If true, the critic also reads `env.state()`. If the environment has no state, it reads every
    agent's latest observation.
    """
    magnet: tk.Schedule = 0.0
    """The coefficient of a penalty on the KL divergence from the magnet, a copy of the policy that
    is refreshed every `magnet_every` updates. See [poker](games.md#hidden-information).
    """
    magnet_every: Annotated[tk.Count, tk.Needs("magnet")] = 1000
    """The number of updates between two refreshes of the magnet."""

    def defaults_for(self, budget: int) -> dict[str, Any]:
        """A longer run can afford a wider network, and then larger batches and a longer horizon."""
        found: dict[str, Any] = {"lr_decay": True}
        if budget >= 3_000_000:
            found |= {"num_envs": 32, "epochs": 3, "minibatch_size": 512}
            found |= {"hidden": (128, 128), "activation": "auto", "lr": 1.5e-3}
            found |= {} if self.horizon else {"gamma": 0.995}
            return found | {"entropy": ((0, 0.03), (budget, 0.0))}
        if budget >= 500_000:
            found |= {"num_envs": 16, "minibatch_size": 128, "hidden": (128, 128), "lr": 5e-4}
        # A subclass may count the steps that `prepare` sees, or add to their rewards.
        return found | {"recompute_advantages": type(self) is PPO and not self.value_clip}

    def data(self) -> tk.Rollouts:
        return tk.Rollouts(
            columns=("action_logp", "global_state") if self.central_critic else ("action_logp",),
            steps=self.rollout_steps,
            epochs=self.epochs,
            minibatch_size=self.minibatch_size,
            sequence_length=self.sequence_length,
            prepare_each_epoch=self.recompute_advantages,
            limits={"kl": 1.5 * self.target_kl} if self.target_kl else {},
        )

    def network(self, spec: tk.Spec) -> ActorCritic:
        net, given = ActorCritic(spec, self.lstm, self.log_std), self.model_fields_set
        if "sequence_length" in given and not ("lstm" in given or net.state_size):
            raise UsageError("sequence_length has no effect without lstm or a recurrent model.")
        if self.value_clip and self.recompute_advantages:
            raise UsageError(
                "recompute_advantages renews the old values in each epoch, so value_clip would "
                "hold nothing back. Use one of the two."
            )
        usual = type(self).model_fields["log_std"].default
        if "log_std" in given and self.log_std != usual and net.log_std is None:
            # Not an error, since another policy of the same settings may have such actions.
            message = f"{type(self).__name__}'s log_std has no effect without Box actions."
            warnings.warn(message, stacklevel=2)
        return net

    def mixes(self) -> bool:
        """A bonus that fades to 0 only explores."""
        lasting = self.entropy[-1][1] if isinstance(self.entropy, tuple) else self.entropy
        return bool(lasting or self.magnet)

    def optimizer(self, net: Any) -> Any:
        return tk.Adam(eps=1e-5)

    def target(self) -> tk.Polyak | tk.PeriodicCopy | None:
        return tk.PeriodicCopy(self.magnet_every) if self.magnet else None

    def prepare(self, net: Any, batch: tk.Steps) -> dict[str, Any]:
        """Standardised `advantages`, and `returns` in the critic's units."""
        if not net.critic.begin(batch):  # any advantage would be the critic's own noise
            return dict.fromkeys(("returns", "old_values", "advantages"), 0 * batch["rewards"])
        if isinstance(net, ActorCritic):  # a method of the network is compiled with the loss
            values, new_values = batch.now_and_next(net.expected_return)
        else:
            values, new_values = batch.now_and_next(lambda x: net.critic.denormalize(net.value(x)))
        advantages = self.estimate_advantages(batch, values, new_values)
        returns = advantages + values
        net.critic.adapt(returns)
        found: dict[str, Any] = {"returns": net.critic.normalize(returns)}
        if self.value_clip:
            found["old_values"] = net.critic.normalize(values)
        if len(spread := advantages.numpy(force=True)) == 1:
            advantages = advantages.sign()
        else:
            scatter, deviation = float(spread.std()), float(returns.numpy(force=True).std())
            standardised = self.centre(batch, spread) / (scatter or 1.0)
            advantages = torch.from_numpy(standardised).to(advantages.device)
            if deviation <= 1e-3 * scatter:
                advantages *= 0  # all did equally well, so these are only the critic's errors
            else:
                found["explained_variance"] = 1 - (scatter / deviation) ** 2
        return found | {"advantages": advantages}

    def estimate_advantages(self, batch: tk.Steps, values: Tensor, new_values: Tensor) -> Tensor:
        """[N], in the rewards' units, as are the values before and after each step."""
        rewards, discounts, continues = batch["rewards"], batch["discounts"], batch["continues"]
        return tk.gae(rewards, values, new_values, discounts, continues, self.gae_lambda)

    def centre(self, batch: tk.Steps, advantages: np.ndarray) -> np.ndarray:
        """`advantages` [N] without the offset that all of them share."""
        return np.asarray(advantages - advantages.mean())

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        features = net.features(batch)
        policy, clip = net.distribution(batch, features), update.scheduled["clip"]
        log_ratio, advantages = policy.log_prob(batch) - batch["action_logp"], batch["advantages"]
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip, 1 + clip)
        gain = torch.minimum(ratio * advantages, clipped * advantages)
        values = net.value(batch, features)
        errors = (values - batch["returns"]).square()
        if self.value_clip:
            old = batch["old_values"]
            near = old + (values - old).clamp(-self.value_clip, self.value_clip)
            errors = torch.maximum(errors, (near - batch["returns"]).square())
        objective = gain.sub(errors, alpha=self.value_weight)
        entropy = policy.entropy() if self.entropy or update.reporting else None
        if self.entropy:
            objective = objective + update.scheduled["entropy"] * entropy
        if self.magnet:
            with torch.no_grad():
                magnet = update.target.distribution(batch)
            objective = objective - update.scheduled["magnet"] * policy.kl(magnet)
        loss = tk.Loss(-batch.mean(objective))
        if entropy is not None and update.reporting:
            loss.metrics = {"policy_loss": -gain, "value_loss": errors, "entropy": entropy}
            loss.metrics["kl"] = ratio - 1 - log_ratio
        return loss

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        if self.central_critic:
            raise UsageError("A central critic needs the global state, so it has no such value.")
        return net.critic.denormalize(net.value(batch))
