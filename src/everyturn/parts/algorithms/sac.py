"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from everyturn import UsageError
from everyturn import toolkit as tk

_LEAST_LOG_STD, _MOST_LOG_STD = -10.0, 2.0
_FIRST_SHARE, _LAST_SHARE = 0.7, 0.05
_ACTIONS = "discrete", "continuous"


class SACNetwork(tk.Network):
    """The outputs are logits, means and log deviations. It has twin critics and the temperature.

    `q` and `draw` have actions as one matrix: each option's probability, and then the Box entries.
    A critic reads the Box entries, and adds a term for each option. So its mean over the options is
    exact. An action that has both kinds of entries has a temperature for each kind.
    """

    def __init__(self, spec: tk.Spec, algorithm: "SAC") -> None:
        size, counts = spec.require_bounded(discrete=True), spec.actions.counts
        if spec.actions.pointers:
            raise UsageError("SAC's critics cannot value the items of a pointer. Use PPO or DQN.")
        super().__init__(spec, spec.actions.logits + 2 * size)
        self.options = len(counts) * max(counts, default=0)  # with the padding of `log_probs`
        inputs = self.width + size
        least = 128 * (inputs > 10) if algorithm.critic_width is None else algorithm.critic_width
        hidden, norm = [max(each, least) for each in algorithm.hidden], algorithm.layer_norm
        self.critics = spec.head(inputs, 1 + self.options, copies=2, hidden=hidden, layer_norm=norm)
        self.spread = None  # the logarithm of the usual size of a TD error
        if algorithm.weigh_errors:
            self.spread = spec.head(inputs + self.options, 1, hidden=(32, 32))
        self.scale = spec.return_scale()
        kinds = (2,) if counts and size else ()
        self.log_temperature = nn.Parameter(torch.full(kinds, algorithm.temperature).log())

    def q(self, features: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """[2, N], in the rewards' units."""
        if not self.options:
            return self.scale(self.critics(torch.cat([features, actions], 1), frozen).squeeze(2))
        if self.actions.continuous:
            features = torch.cat([features, actions[:, self.options :]], 1)
        base, terms = self.critics(features, frozen).split([1, self.options], 2)
        return self.scale(base.squeeze(2) + (terms * actions[:, : self.options]).sum(2))

    def draw(
        self, features: Tensor, noise: Tensor | None, batch: tk.Batch | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actions for standard normal `noise` [N, D], and their log-density [N].

        For options, that is its mean, and with both kinds of entries it is [2, N]. With the
        features' `batch`, the actions obey its mask, and come from calling the whole network.
        """
        outputs = self.actor(features) if batch is None else self.outputs_from(features, batch)
        found = []
        if self.options:
            policy = self.among_options(outputs, batch)
            chances = policy.exp()
            found.append((chances.flatten(1), (chances * policy).sum((1, 2))))
            outputs = outputs[:, self.actions.logits :]
        if noise is not None:
            mean, log_std = outputs.chunk(2, dim=1)
            log_std = log_std.clamp(_LEAST_LOG_STD, _MOST_LOG_STD)
            found.append(tk.squashed_normal(mean, log_std, noise))
        actions, log_probs = zip(*found, strict=True)
        return found[0] if len(found) == 1 else (torch.cat(actions, 1), torch.stack(log_probs))

    def distribution(self, batch: tk.Batch) -> tk.Distribution:
        """A normal one around the greedy action, through which another policy can teach it."""
        code = self.actions
        logits, mean, log_std = self(batch).split([code.logits, *[code.continuous] * 2], 1)
        outputs = torch.cat([logits, mean.tanh()], 1)
        return tk.Distribution(code, outputs, batch.get("action_mask"), log_std)

    def among_options(self, outputs: Tensor, batch: tk.Batch | None) -> Tensor:
        """The log-probabilities [N, K, most options]."""
        mask = None if batch is None else batch.get("action_mask")
        return tk.Distribution(self.actions, outputs, mask).log_probs

    def certain(self, discrete: Tensor | None, continuous: Tensor | None) -> Any:
        """The matrix for the options `discrete` [N, K] and the Box entries `continuous` [N, D]."""
        if discrete is None or not self.options:
            return continuous
        chosen = discrete.unsqueeze(2)
        zeros = chosen.new_zeros(*discrete.shape, max(self.actions.counts), dtype=torch.float32)
        one_hot = zeros.scatter_add(2, chosen, torch.ones_like(zeros[:, :, :1])).flatten(1)
        return one_hot if continuous is None else torch.cat([one_hot, continuous], 1)


def _weighed(errors: Tensor, log_spread: Tensor, batch: tk.Batch) -> Tensor:
    """The squares of `errors` [2, N], which weigh less where `log_spread` [N] is above its mean.

    A weight depends on no outcome, so the values stay unbiased. The spread learns the mean size of
    an error, by the gradient of a Laplace likelihood. The weights have a floor: without it, the
    large errors at the ends of episodes would stop holding the values down.
    """
    logarithms = log_spread.detach().clamp(-15, 15)
    spread, usual = logarithms.exp(), (batch.mean(logarithms) / batch["weights"].sum()).exp()
    surprise = (errors.detach().abs().mean(0) / spread).clamp(max=10)
    squares = errors.square().sum(0) / (usual + spread.minimum(10 * usual))
    return batch.mean(squares + log_spread * (1 - surprise))


def _levels(schedule: Any) -> list[Any]:
    return [level for _, level in schedule] if isinstance(schedule, tuple) else [schedule]


class SAC(tk.OffPolicy):
    """Soft actor-critic, an off-policy algorithm for discrete and bounded `Box` actions.

    See [its settings](settings.md#sac).
    """

    pure_loss = pure_actor = True

    gamma: tk.Share = 0.995
    batch_size: Annotated[tk.Count, Field(le=10_000_000)] = 128
    learning_starts: tk.Whole = 500
    recency: Annotated[float, Field(ge=0, le=100)] = 2.0
    """Replay [prefers recent steps](replay.md#recency), with this exponent. At 0, it draws
    uniformly. With `prioritized`, the priorities alone count.
    """
    tau: tk.Share = 0.05
    """The Polyak coefficient: each update moves the target critics this fraction of the way toward
    the critics.
    """
    temperature: Annotated[tk.Positive, tk.Fixed] = 0.1
    """The initial entropy coefficient, which is then learned. Its unit is the usual deviation of a
    return.
    """
    target_entropy: float | None = None
    """The temperature is tuned to bring the entropy of the `Box` entries to this value. By default
    it is -1 for each of them.
    """
    entropy_share: tk.Schedule = ((0, _FIRST_SHARE), (20_000, _LAST_SHARE))
    """The same for discrete entries, as a share of the most entropy that the masks allow. With a
    `budget`, the default falls over 80% of it.
    """
    actor_every: tk.Count = 2
    """The actor's and the temperature's losses are part of one in this many updates."""
    critic_width: Annotated[Annotated[tk.Whole, Field(le=65_536)] | None, tk.Fixed] = None
    """In the critics, each layer of `hidden` is at least this wide. By default that is 128 if they
    have more than 10 inputs, and otherwise 0.
    """
    layer_norm: Annotated[bool, tk.Fixed] = True
    """If true, the critics have layer normalisation before each activation."""
    weigh_errors: Annotated[bool, tk.Fixed] = True
    """If true, a small network predicts the size of each step's TD error, and steps where that is
    unusually large weigh less. Costly blunders then do not blur the values of good play.
    """
    weight_decay: tk.Share = 0.1
    """The weight decay of the actor and the critics, as in AdamW. The encoder has none."""

    @field_validator("entropy_share")
    @classmethod
    def _below_one(cls, share: Any) -> Any:
        if max(_levels(share)) >= 1:
            raise ValueError("it should stay below 1")
        return share

    def defaults_for(self, budget: int) -> dict[str, Any]:
        share = (0, _FIRST_SHARE), (max(budget * 4 // 5, 2), _LAST_SHARE)
        warm_up = min(max(budget // 20, 500), 10_000)
        return {"lr": 2e-3, "lr_decay": True, "entropy_share": share, "learning_starts": warm_up}

    def data(self) -> tk.Replay:
        unasked = self.prioritized and self.recency == type(self).model_fields["recency"].default
        data = super().data().replace(recency=0 if unasked else self.recency)
        return data.with_columns("noise", "new_noise")

    def network(self, spec: tk.Spec) -> SACNetwork:
        for name, kind, present in (
            ("target_entropy", "Box", spec.actions.continuous),
            ("entropy_share", "discrete", spec.actions.logits),
        ):
            usual = _levels(type(self).model_fields[name].default)
            if not present and _levels(getattr(self, name)) != usual:
                raise UsageError(f"{name} has no effect, since the action has no {kind} entry.")
        return SACNetwork(spec, self)

    def optimizer(self, net: Any) -> Any:
        if not self.weight_decay:
            return tk.Adam()
        heads = [*net.actor.parameters(), *net.critics.parameters()]
        return [tk.Adam(heads, weight_decay=self.weight_decay), tk.Adam()]

    def target(self) -> tk.Polyak | tk.PeriodicCopy | None:
        return tk.Polyak(self.tau)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        """The sum of three losses, each of which reaches only its own weights."""
        net.scale.observe(batch)
        unit, temperature = net.scale.deviation, net.log_temperature.detach().exp()

        def bonus(log_prob: Tensor) -> Tensor:
            weighted = -temperature.unsqueeze(-1) * log_prob
            return weighted.sum(0) if temperature.ndim else weighted

        with torch.no_grad():
            later, target = batch.next, update.target
            actions, log_prob = net.draw(net.features(later), later.get("noise"), later)
            values = target.q(target.features(later), actions).amin(0) + unit * bonus(log_prob)
            targets = batch["rewards"] + batch["discounts"] * values

        features, taken = net.features(batch), net.certain(*map(batch.get, _ACTIONS))
        errors = (net.q(features, taken) - targets) / unit
        critic_loss = 0.5 * batch.mean(errors.square().sum(0))
        priorities = errors.detach().abs().mean(0) if self.prioritized else None
        features = features.detach()  # the critics alone train the encoder
        total = critic_loss
        if net.spread is not None:
            total = _weighed(errors, net.spread(torch.cat([features, taken], 1)).squeeze(1), batch)
        loss = tk.Loss(total, {"critic_loss": critic_loss}, priorities)
        if not update.every(self.actor_every):
            return loss

        actions, log_prob = net.draw(features, batch.get("noise"), batch)
        values = net.scale.normalize(net.q(features, actions, frozen=True).amin(0))
        actor_loss = -batch.mean(values + bonus(log_prob))

        weights = batch["weights"] / batch["weights"].sum()
        wanted = self._wanted_entropy(net, batch, update)
        excess = (-(log_prob.detach() + wanted) * weights).sum(-1)
        metrics = {"actor_loss": actor_loss, "entropy": -(log_prob * weights).sum()}
        metrics["temperature"] = temperature.mean()
        return loss + tk.Loss(actor_loss + (net.log_temperature * excess).sum(), metrics)

    def _wanted_entropy(self, net: Any, batch: tk.Batch, update: tk.Update) -> Tensor | float:
        """In the shape of the log-density that `draw` gives."""
        code, wanted = net.actions, self.target_entropy
        wanted = -code.continuous if wanted is None else wanted
        if not code.logits:
            return wanted
        rewards = batch["rewards"]
        uniform = net.among_options(rewards.new_zeros(len(rewards), code.logits), batch)
        share = -update.scheduled["entropy_share"] * uniform.amax(2).sum(1)
        return torch.stack([share, torch.full_like(share, wanted)]) if code.continuous else share

    def actor(self, net: Any) -> Callable[[tk.Decision], dict[str, Any]]:
        size, width = net.actions.continuous, net.actions.logits + net.actions.continuous

        def act(decision: tk.Decision) -> dict[str, Any]:
            if decision.explore and decision.scheduled["warm_up"]:
                return decision.uniform()
            if not size:
                return decision.sample(decision.outputs)
            outputs, log_std = decision.outputs[:, :width], decision.outputs[:, width:]
            log_std = np.minimum(np.maximum(log_std, _LEAST_LOG_STD), _MOST_LOG_STD)
            return decision.sample(outputs, log_std, squash=True)

        return act

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        """That of the greedy action. It includes the entropy bonus of the steps that follow."""
        code, features = net.actions, net.features(batch)
        outputs = net.outputs_from(features, batch)
        discrete = net.among_options(outputs, batch).argmax(2) if code.logits else None
        continuous = outputs[:, code.logits :][:, : code.continuous].tanh()
        return net.q(features, net.certain(discrete, continuous)).amin(0)
