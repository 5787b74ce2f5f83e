"""Behaviour cloning: make the actions of a dataset likely."""

from typing import Annotated, Any, Literal

from pydantic import Field

from everyturn import Algorithm
from everyturn import toolkit as tk


class BC(Algorithm):
    """Behaviour cloning, which learns to predict the actions in the trainer's `dataset`.

    Each row that it draws counts as one environment step. See [its settings](settings.md#bc).
    """

    pure_loss = True

    activation: Literal["tanh", "relu", "auto"] = "tanh"  # as in PPO, which can go on from it
    gamma: Annotated[tk.Share, tk.Needs(None)] = 0.99
    """BC reads no rewards, so it has nothing to discount."""
    normalize_rewards: Annotated[bool, tk.Needs(None)] = False
    """BC reads no rewards, so it has nothing to scale."""
    discount_by: Annotated[Literal["own_step", "env_step"], tk.Needs(None)] = "own_step"
    """BC reads no rewards, so it has nothing to discount."""
    batch_size: tk.Count = 64
    """The largest number of steps in one update."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the episodes that is [held out](offline.md#held-out-episodes)."""
    lstm: Annotated[tk.Whole, Field(le=65_536), tk.Fixed] = 0
    """The hidden size of an LSTM. With 0, there is no LSTM. Gradients flow back through up to 16
    steps, and a round has at least 32 whole episodes.
    """

    def defaults_for(self, budget: int) -> dict[str, Any]:
        return {"lr_decay": True}

    def network(self, spec: tk.Spec) -> tk.StochasticNetwork:
        return tk.StochasticNetwork(spec, self.lstm)

    def data(self) -> tk.Offline:
        return tk.Offline(batch_size=self.batch_size, held_out=self.held_out)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        policy = net.distribution(batch)
        loss = -batch.mean(policy.log_prob(batch))
        return tk.Loss(loss, {"loss": loss, "entropy": policy.entropy()})
