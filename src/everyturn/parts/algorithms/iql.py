"""Implicit Q-learning (Kostrikov et al. 2021): improve on a dataset without leaving it."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from everyturn import Algorithm
from everyturn import toolkit as tk

_LARGEST_WEIGHT = 10.0  # with the paper's 100, a few lucky steps outweigh all of good logs


class IQLNetwork(tk.StochasticNetwork):
    """A policy, twin `critics` of the batch's actions, and the value head `baseline`.

    The critics read each option as one-hot. The item that a pointer chose has no fixed place, so
    `items` adds a term for it.
    """

    def __init__(self, spec: tk.Spec, lstm: int) -> None:
        super().__init__(spec, lstm)
        code = spec.actions
        self.options = {i: n for i, n in enumerate(code.counts) if i not in code.pointers}
        size = sum(self.options.values()) + code.continuous
        self.critics = spec.head(self.width + size, 1, copies=2)
        self.baseline, self.scale = spec.head(self.width, 1), spec.return_scale()
        self.items = tk.Network(spec, code.logits + code.continuous) if code.pointers else None

    def q(self, features: Tensor, batch: tk.Batch) -> Tensor:
        """[2, N], in the rewards' units."""
        code, inputs = self.actions, [features]
        for entry, count in self.options.items():
            chosen = batch["discrete"][:, entry, None]
            zeros = features.new_zeros(len(features), count)
            inputs.append(zeros.scatter_add(1, chosen, torch.ones_like(zeros[:, :1])))
        inputs += [batch["continuous"]] if code.continuous else []
        values = self.critics(torch.cat(inputs, 1)).squeeze(2)
        if self.items:
            terms = code.by_choice(self.items(batch)[:, : code.logits])
            values = values + terms.gather(2, batch["discrete"].unsqueeze(2)).sum((1, 2))
        return self.scale(values)

    def v(self, features: Tensor) -> Tensor:
        """[N], in the rewards' units."""
        return self.scale(self.baseline(features).squeeze(1))


class IQL(Algorithm):
    """Implicit Q-learning, which learns to [do better than](offline.md) the trainer's `dataset`.

    It takes any spaces. Each row that it draws counts as one environment step. See
    [its settings](settings.md#iql).
    """

    pure_loss = True

    gamma: tk.Share = 0.998  # with a shorter horizon, it gives up later rewards that the logs earn
    batch_size: tk.Count = 256
    """The largest number of steps in one update."""
    epochs: tk.Count = 4
    """The number of passes over the steps of each round, which has those of 64 batches."""
    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """Which expectile of the logged actions' values counts as the value of an observation. At 0.5
    it is their mean, and towards 1 it is the best one's.
    """
    beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 3.0
    """A logged action is cloned with the weight exp(`beta` * advantage), up to 10, where the
    advantages have a root mean square of 1. At 0, the policy is that of BC.
    """
    tau: tk.Share = 0.05
    """The Polyak coefficient of the target critics."""
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.2
    """That of AdamW, for the critics and the value head. It keeps them from learning the noise."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of the episodes that is [held out](offline.md#held-out-episodes)."""
    lstm: Annotated[tk.Whole, Field(le=65_536), tk.Fixed] = 0
    """The hidden size of an LSTM, as in BC."""

    def defaults_for(self, budget: int) -> dict[str, Any]:
        return {"lr_decay": True}

    def network(self, spec: tk.Spec) -> IQLNetwork:
        return IQLNetwork(spec, self.lstm)

    def data(self) -> tk.Offline:
        data = tk.Offline(batch_size=self.batch_size, epochs=self.epochs, held_out=self.held_out)
        return data.with_columns("rewards", "discounts", "new_inputs")

    def optimizer(self, net: Any) -> Any:
        valuing = [*net.critics.parameters(), *net.baseline.parameters()]
        return [tk.Adam(valuing, weight_decay=self.weight_decay), tk.Adam()]

    def target(self) -> tk.Polyak | tk.PeriodicCopy | None:
        return tk.Polyak(self.tau)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        net.scale.observe(batch)
        unit, target, features = net.scale.deviation, update.target, net.features(batch)
        with torch.no_grad():
            logged = target.q(target.features(batch), batch).amin(0)
            targets = batch["rewards"] + batch["discounts"] * net.v(net.features(batch.next))
        critic_loss = ((net.q(features, batch) - targets) / unit).square().mean(0)

        values = net.v(features)
        gaps = (logged - values) / unit
        value_loss = (self.expectile - (gaps.detach() < 0).float()).abs() * gaps.square()

        advantages = gaps.detach() * batch.mean(gaps.detach().square()).clamp(min=1e-12).rsqrt()
        weights = (self.beta * advantages).clamp(max=math.log(_LARGEST_WEIGHT)).exp()
        policy = net.distribution(batch, features)
        policy_loss = -policy.log_prob(batch) * weights / batch.mean(weights).clamp(min=1e-12)

        metrics = {"critic_loss": critic_loss, "value_loss": value_loss, "policy_loss": policy_loss}
        total = batch.mean(critic_loss + value_loss + policy_loss)
        return tk.Loss(total, metrics | {"loss": total, "entropy": policy.entropy(), "v": values})

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        return net.v(net.features(batch))
