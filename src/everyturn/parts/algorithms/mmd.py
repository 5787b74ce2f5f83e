"""Magnetic mirror descent (Sokota et al. 2023), with learned action values and a moving magnet."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn import functional

from everyturn import Algorithm, UsageError
from everyturn import toolkit as tk

_UPDATES = 10_000  # that a budget is divided into
_LARGEST_BATCH = 65_536
_FEW_REPEATS = 4  # beyond which an observation's temperature falls as the noise of its values does
_SETTLING = 0.02  # the share of its peak below which the learning rate marks the end of a run


class MMDNetwork(tk.StochasticNetwork):
    """A policy, and a head of action values whose outputs are in the units of `scale`."""

    def __init__(self, spec: tk.Spec) -> None:
        actions = spec.require_discrete()
        super().__init__(spec)
        self.critic, self.scale = spec.head(self.width, actions), spec.return_scale()

    def log_policy_and_q(self, batch: tk.Batch) -> tuple[Tensor, Tensor]:
        """Both are [N, actions]."""
        features = self.features(batch)
        return self.distribution(batch, features).log_probs[:, 0], self.critic(features)

    def values(self, batch: tk.Batch) -> tuple[Tensor, Tensor]:
        """Q [N, actions] and its mean [N] under the policy, in the rewards' units."""
        log_policy, q = self.log_policy_and_q(batch)
        return self.scale(q), self.scale((log_policy.exp() * q).sum(1))


class MMD(Algorithm):
    """Magnetic mirror descent: self-play for games with hidden information, such as poker.

    See [its settings](settings.md#mmd).
    """

    pure_loss = pure_actor = True

    lr: tk.Schedule = 2e-3
    gamma: tk.Share = 1.0
    """The discount factor. At 1, it plays for the game's own result."""
    activation: Annotated[Literal["tanh", "relu", "auto"], tk.Fixed] = "tanh"
    rollout_steps: tk.Count = 128
    """The number of steps that each environment takes between two rounds of learning. A round is
    one update, unless it has more than 131,072 steps.
    """
    temperature: tk.Schedule = 0.06
    """The coefficient of the entropy bonus, in standard deviations of the returns. For an
    observation that a rollout has n times, it is divided by sqrt(1 + n / 4).
    """
    barrier: tk.Schedule = 0.003
    """The coefficient of a bonus on the log-probability of every legal action, which keeps bad
    moves in play so that the others learn to answer them. It is divided as `temperature` is.
    """
    magnet: tk.Positive = 0.15
    """The coefficient of the KL divergence from the magnet, a Polyak average of the network."""
    tau: tk.Share = 0.005
    """The magnet moves this fraction of the way to the network in each update. The fraction falls
    with the learning rate.
    """
    td_lambda: tk.Share = 0.8
    """The lambda of the Expected SARSA(lambda) returns. At 0, they are one-step targets."""

    def defaults_for(self, budget: int) -> dict[str, Any]:
        """A longer run has larger batches, since their noise is what limits the result."""
        batch = min(max(budget // _UPDATES, math.isqrt(budget), 512), _LARGEST_BATCH)
        envs = 8 if batch == 512 else 64 if batch < 16_384 else 1024
        return {
            "lr": 6e-3,
            "lr_decay": True,
            "num_envs": envs,
            "rollout_steps": batch // envs,
            "temperature": ((0, 0.14), (budget // 2 + 1, 0.08), (budget + 2, 0.04)),
            "barrier": ((0, 0.003), (budget // 2 + 1, 0.003), (budget + 2, 0.001)),
            "tau": min(20 * batch / budget, 0.1),
        }

    def data(self) -> tk.Rollouts:
        return tk.Rollouts(steps=self.rollout_steps, minibatch_size=2 * _LARGEST_BATCH)

    def network(self, spec: tk.Spec) -> MMDNetwork:
        if (net := MMDNetwork(spec)).state_size:
            raise UsageError("MMD takes no recurrent model. Give it the history with views=.")
        return net

    def mixes(self) -> bool:
        return True

    def optimizer(self, net: Any) -> Any:
        return tk.Adam(betas=(0.5, 0.999))  # momentum is a delay, and any delay feeds the cycles

    def target(self) -> tk.Polyak:
        return tk.Polyak(0.0)  # `learn` moves it

    def prepare(self, net: Any, batch: tk.Steps) -> dict[str, Any]:
        """`returns` in the critic's units, each row's `situation`, and how often that `repeats`."""
        rewards, discounts, continues = batch["rewards"], batch["discounts"], batch["continues"]
        rewards, discounts = rewards.float(), discounts.float()
        weights = batch.row_weights()
        net.scale.observe(tk.Batch(rewards=rewards, discounts=discounts, weights=weights))
        examples, situation = _grouped(_fingerprints(batch))
        q, values = net.values(batch.rows(examples))
        taken, later = q[situation, batch["discrete"][:, 0]], values[situation].roll(-1)
        if (cut := ~continues & (discounts != 0)).any():
            later[cut] = net.values(batch.rows(cut).next)[1]
        returns = taken + tk.gae(rewards, taken, later, discounts, continues, self.td_lambda)
        return {
            "returns": net.scale.normalize(returns),
            "situation": situation,
            "repeats": situation.bincount()[situation].float(),
            "situations": len(examples),
        }

    def learn(self, net: Any, batches: tk.Batches, step: tk.Step) -> None:
        peak = max(rate for _, rate in self.lr) if isinstance(self.lr, tuple) else self.lr
        pace = step.scheduled["lr"] / peak if peak else 1.0
        for batch in batches:
            step(self.loss, merged(batch, net.actions.logits) if batch else batch)
            with torch.no_grad():
                for slow, fast in zip(step.target.parameters(), net.parameters(), strict=True):
                    slow.lerp_(fast, self.tau * pace)
                    if pace < _SETTLING:  # the policy circles the magnet, which has less noise
                        fast.lerp_(slow, 0.1)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        """`batch` is `merged`, so it has one row for each situation."""
        log_policy, q = net.log_policy_and_q(batch)
        mask = batch.get("action_mask")
        legal = torch.ones_like(q) if mask is None else mask.to(q.dtype)
        errors = batch["returns"] - q
        with torch.no_grad():
            noise = (1 + batch["repeats"][:, None] / _FEW_REPEATS).rsqrt()
            magnet = update.target.distribution(batch).log_probs[:, 0] * legal
            strength = self.magnet + update.scheduled["temperature"] * noise
            goal = tk.masked((q + self.magnet * magnet) / strength, mask).softmax(1)
            # The critic lags behind the other players. Its errors put that right, to first order.
            pulls = strength * goal + batch["taken"] * errors + update.scheduled["barrier"] * noise
        log_policy = log_policy * legal
        value_loss = (batch["taken"] * errors.square()).sum(1)
        entropy = -(log_policy.exp() * log_policy).sum(1)
        # A rare situation weighs more than its share, since an opponent can steer the game there.
        total = batch.mean(noise[:, 0] * (0.5 * value_loss - (pulls * log_policy).sum(1)))
        return tk.Loss(total, {"value_loss": value_loss, "entropy": entropy})

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        return net.values(batch)[1]


def merged(batch: tk.Batch, actions: int) -> tk.Batch:
    """One row for each situation, with the weight of all its steps.

    `taken` [N, actions] is each action's share of those, and `returns` [N, actions] their mean.
    """
    examples, situation = _grouped(batch["situation"])
    size = min(1 << (len(examples) - 1).bit_length(), len(situation))  # few shapes to compile
    cells, weights = situation * actions + batch["discrete"][:, 0], batch["weights"]
    taken, earned = (
        weights.new_zeros(size * actions).index_add_(0, cells, each).view(size, actions)
        for each in (weights, weights * batch["returns"])
    )
    return batch.rows(functional.pad(examples, (0, size - len(examples)))) | {
        "weights": taken.sum(1),
        "taken": functional.normalize(taken, 1),
        "returns": earned / taken.clamp(min=1e-30),
    }


def _fingerprints(batch: tk.Batch) -> Tensor:
    """[N] numbers that are equal where the network reads the same. Sets are never equal."""
    rows, rng = len(batch["rewards"]), np.random.default_rng(0)
    found = np.zeros(rows)
    seen: Any = [batch["inputs"], batch.get("action_mask")]
    for leaf in optree.tree_leaves(seen):
        if not (isinstance(leaf, Tensor) and len(leaf) == rows):
            found = np.arange(rows, dtype=float)
            break
        entries = leaf.numpy(force=True).reshape(rows, -1)
        found += np.einsum("ij,j", entries, rng.random(entries.shape[1]))
    return torch.from_numpy(found.view(np.int64)).to(batch["rewards"].device)


def _grouped(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each group of equal `keys` [N], and each row's group, in that order."""
    distinct, group = keys.unique(return_inverse=True)
    rows = torch.arange(len(keys), device=keys.device)
    firsts = torch.full_like(distinct, len(keys)).scatter_reduce_(0, group, rows, "amin")
    firsts, order = firsts.sort()
    return firsts, order.argsort()[group]
