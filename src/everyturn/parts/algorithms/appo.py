"""Asynchronous PPO: the clipped loss on V-trace (Espeholt et al. 2018), with a lag of one."""

from typing import Annotated, Any

import numpy as np
from torch import Tensor

from everyturn import PPO
from everyturn import toolkit as tk


class APPO(PPO):
    """PPO that learns from one rollout while the next is collected, for any spaces.

    Each rollout comes from the policy of one update earlier, and V-trace corrects for that.
    See [overlap](clusters.md#overlap) and [its settings](settings.md#appo).
    """

    pure_loss = True

    rollout_steps: tk.Count = 64
    """The number of steps that each environment takes between two rounds of learning."""
    epochs: tk.Count = 6
    """The number of passes over each rollout."""
    gae_lambda: tk.Share = 0.98
    """The lambda of V-trace, which equals GAE on on-policy steps. It is higher than PPO's, since
    the clipped ratios shorten the trace too.
    """
    max_ratio: tk.Positive = 1.0
    """V-trace's rho bar: the importance ratio of each TD error is clipped to at most this."""
    max_trace: tk.Positive = 1.0
    """V-trace's c bar: the importance ratios in the trace are clipped to at most this."""
    recompute_advantages: Annotated[bool, tk.Needs(None)] = False
    """APPO computes its advantages once for each rollout."""

    def defaults_for(self, budget: int) -> dict[str, Any]:
        return {"lr_decay": True}

    def data(self) -> tk.Rollouts:
        return super().data().replace(overlap=True)

    def prepare(self, net: Any, batch: tk.Steps) -> dict[str, Any]:
        """V-trace accounts for the weights that acted, so the loss clips around the present."""
        present = batch.map(lambda rows: net.distribution(rows).log_prob(rows))
        found = super().prepare(net, batch | {"log_ratios": present - batch["action_logp"]})
        return found | {"action_logp": present}

    def estimate_advantages(self, batch: tk.Steps, values: Tensor, new_values: Tensor) -> Tensor:
        steps = batch["rewards"], values, new_values, batch["discounts"], batch["continues"]
        limits = self.gae_lambda, self.max_ratio, self.max_trace
        return tk.vtrace(*steps, batch["log_ratios"], *limits)[0] - values

    def centre(self, batch: tk.Steps, advantages: np.ndarray) -> np.ndarray:
        """V-trace has weighted the critic's offset too, so each row gives up its own share of it.

        What is left of it otherwise favours the actions that the last update made more likely.
        """
        weights = batch["log_ratios"].exp().clamp(1e-30, self.max_ratio).numpy(force=True)
        return np.asarray(advantages - weights * (advantages.sum() / weights.sum()))
