"""Proximal policy optimisation (Schulman et al. 2017), with generalised advantage estimates."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, continues, take_rows
from everyturn.experience.columns import GLOBAL_STATE, LOGP, STATE_IN
from everyturn.experience.log import Log
from everyturn.experience.returns import advantages
from everyturn.learning.learner import Learner, Round, chain_starts, rows_of
from everyturn.learning.optimizer import Knobs
from everyturn.learning.settings import (
    Algorithm,
    Count,
    Positive,
    Schedule,
    Share,
    Size,
    Whole,
    value_at,
)
from everyturn.models.encoders import as_tensors
from everyturn.models.networks import ActorCritic, Body
from everyturn.spaces.layout import Array


class PPO(Algorithm):
    """On-policy learning for any spaces."""

    activation: Literal["tanh", "relu"] = "tanh"
    max_grad_norm: Positive | None = 0.5
    rollout_steps: Count = 128
    """Steps of each environment between two rounds of learning."""
    epochs: Count = 10
    """Passes over each rollout."""
    minibatch_size: Count = 256
    """The most rows in one update."""
    entropy: Schedule = 0.0
    """The weight of the entropy bonus."""
    clip: Schedule = 0.2
    """How far from 1 the ratio of probabilities may pay."""
    gae_lambda: Share = 0.95
    """How far advantages look ahead."""
    value_weight: Positive = 0.5
    """The weight of the critic's loss."""
    log_std: float = -0.5
    """The first log deviation of Box actions, whose bounds lie at -1 and 1."""
    lstm: Annotated[Whole, Field(le=65_536)] = 0
    """The width of an LSTM, or 0 for none."""
    sequence_length: Size = 16
    """How many steps gradients reach back through a recurrent model."""
    central_critic: bool = False
    """The critic also reads `env.state()`, or else every agent's latest observation."""

    def _network(self, body: Body, state_width: int) -> ActorCritic:
        given, name = self.model_fields_set, type(self).__name__
        if "sequence_length" in given and not ("lstm" in given or body.encoder.state_size):
            raise UsageError("sequence_length has no effect without lstm or a recurrent model.")
        if self.log_std != type(self).model_fields["log_std"].default and not body.actions.reals:
            # Not an error, since another policy of the same settings may have such actions.
            warnings.warn(f"{name}'s log_std has no effect without Box actions.", stacklevel=2)
        return ActorCritic(body, self.lstm, self.log_std, state_width * self.central_critic)

    def _learner(self) -> "type[PPOLearner]":
        return PPOLearner

    def _num_envs(self) -> int:
        return 8

    def _round(self, num_envs: int) -> int:
        return self.rollout_steps


class PPOLearner(Learner):
    settings: PPO
    reports = ("policy_loss", "value_loss", "entropy", "kl")
    adam_eps = 1e-5

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: list[Log] = []  # rounds are shorter where another policy learns more often
        self._ticks = 0

    def loss(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, tuple[Tensor, ...]]:
        features = self.network.features(batch["inputs"], batch.get(STATE_IN))
        logp, entropies = self.network.judge(features, batch)
        change, gains, weights = logp - batch[LOGP], batch["advantages"], batch["weights"]
        ratio = change.exp()
        clipped = ratio.clamp(1 - knobs["clip"], 1 + knobs["clip"])
        gain = torch.minimum(ratio * gains, clipped * gains)
        errors = (self.network.value(features, batch.get(GLOBAL_STATE)) - batch["returns"]).square()
        objective = gain.sub(errors, alpha=self.settings.value_weight)
        entropy = entropies() if self.settings.entropy else None
        loss = -(objective if entropy is None else objective + knobs["entropy"] * entropy).dot(
            weights
        )
        if not (self.reporting or self.optimizer.graph):
            return loss, ()
        with torch.no_grad():
            rows = [-gain, errors, entropies() if entropy is None else entropy, ratio - 1 - change]
            return loss, (torch.stack(rows) @ weights,)

    def knobs(self) -> dict[str, float]:
        schedules = {"clip": self.settings.clip, "entropy": self.settings.entropy}
        return {name: value_at(each, self.env_steps) for name, each in schedules.items()}

    def extra_columns(self) -> list[str]:
        return [LOGP, GLOBAL_STATE] if self.settings.central_critic else [LOGP]

    def updates_in(self, env_steps: int) -> float:
        return env_steps * self.settings.epochs / self.settings.minibatch_size

    def take(self, logs: Sequence[Log], now: Round) -> None:
        self._waiting += logs
        self._ticks += now.ticks
        if self._ticks >= self.settings.rollout_steps or now.last:
            logs, self._waiting, self._ticks = self._waiting, [], 0
            if batch := self.new_batch(logs):
                self.improve(batch)

    def improve(self, batch: Batch) -> None:
        arrays = self.arrays(batch) | self._context(batch)
        tensors = as_tensors(arrays | {LOGP: batch[LOGP]}, self.network.device)
        linked = continues(batch)
        gains, returns = self.targets(batch, tensors, linked)
        self.network.adapt_units(returns)
        mean, deviation = self.network.units()
        if len(gains) > 1:
            gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        goals = {"advantages": gains, "returns": (returns - mean) / deviation}
        tensors |= as_tensors(goals, self.network.device)
        grid = sequences(linked, self.settings.sequence_length if STATE_IN in tensors else 1)
        for left in reversed(range(self.settings.epochs)):
            self.reporting = not left
            self.run_epoch(tensors, grid, self.settings.minibatch_size)

    def targets(self, batch: Batch, tensors: Batch, linked: Array) -> tuple[Array, Array]:
        """The advantages [N] and returns [N]."""
        settings, values = self.settings, self.values(tensors, len(linked))
        new_values = np.roll(values, -1) * linked
        if len(ends := np.flatnonzero(~linked & ~batch["terminateds"])):
            last = take_rows({key: batch[key] for key in batch if key.startswith("new_")}, ends)
            arrays = self._context(last, "new_")
            arrays["inputs"] = self.network.encoder.prepare(last, "new_")
            new_values[ends] = self.values(as_tensors(arrays, self.network.device), len(ends))
        powers = batch["durations"] if settings.discount_by == "env_step" else 1
        discounts = ~batch["terminateds"] * settings.gamma**powers
        gains = advantages(
            batch["rewards"], values, new_values, discounts, linked, settings.gae_lambda
        )
        return gains, gains + values

    @torch.no_grad()
    def values(self, tensors: Batch, rows: int) -> Array:
        """[N], in the units of rewards. In pieces, to need no more memory than an update."""
        network, found = self.network, []
        light = network.encoder.weightless and GLOBAL_STATE not in tensors
        for index in torch.arange(rows, device=network.device).split(
            max(self.settings.minibatch_size, 8192 * light)
        ):
            part = rows_of(tensors, index)
            features = network.features(part["inputs"], part.get(STATE_IN))
            found.append(network.value(features, part.get(GLOBAL_STATE)))
        mean, deviation = network.units()
        return torch.cat(found).cpu().numpy() * deviation + mean

    def _context(self, batch: Batch, prefix: str = "") -> Batch:
        used = {STATE_IN: self.network.state_size, GLOBAL_STATE: self.settings.central_critic}
        return {name: batch[prefix + name] for name in used if used[name]}


def sequences(linked: Array, length: int) -> Array:
    """[S, length]: each agent's rows in runs of at most `length`, padded with -1."""
    rows, starts = np.arange(len(linked)), chain_starts(linked)
    places = (rows - np.repeat(starts, np.diff(starts, append=len(rows)))) % length
    runs = np.cumsum(places == 0) - 1
    grid = np.full((runs[-1] + 1, length), -1)
    grid[runs, places] = rows
    return grid
