"""Features of a step and an action, in which the values of many players are nearly linear."""

import numpy as np
import torch
from torch import Tensor

from everyturn.core.models.layers import MLP
from everyturn.core.spaces.flat import FlatCode
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.estimating.logs import MOST_INPUTS, Logs

NETWORKS = 3
_HIDDEN, _UPDATES, _BATCH = (64, 64), 1000, 256
_MOST_SQUARED = 16
_LOOKS = (0.0, 0.5, 0.8, 0.95)  # the discounts of the sums of rewards that the networks predict


class Features:
    """The inputs, the products of their main components, and the last hidden layer of a network.

    The networks predict what followed each logged step, so they serve all players and favour none.
    """

    def __init__(self, logs: Logs, memory: list[Array], seed: int) -> None:
        self._logs, self._memory = logs, memory
        self._codes = FlatCode([*logs.spaces.obs.leaves, *logs.spaces.actions.leaves])
        if (width := self._codes.width + sum(x[0].size for x in memory)) > MOST_INPUTS:
            raise UsageError(
                f"A step has {width:,} numbers, with the player's memory and with each category as "
                f"one-hot. An estimate takes up to {MOST_INPUTS}."
            )
        numbers = self._numbers(logs.sample(16_384), logs.actions)
        self._centre, scale = numbers.mean(0), numbers.std(0)
        # A player may vary what the logs never did, and that must stand out.
        scale = np.where(scale > 1e-9 * abs(self._centre), scale, 1e-6 * abs(self._centre))
        scale = np.where(scale, scale, 1e-6)
        standard = (numbers - self._centre) / scale
        sizes, axes = np.linalg.eigh(standard.T @ standard / len(standard))
        axes *= np.sign(np.arange(1, len(axes) + 1) ** 0.5 @ axes)  # which rounding may flip
        self._whitening = (axes / scale[:, None] / np.sqrt(sizes + 1e-3))[:, ::-1].copy()
        self._pairs = np.triu_indices(min(len(sizes), _MOST_SQUARED))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            self._train(np.random.default_rng(seed))

    def _numbers(self, rows: Array, actions: list[Array]) -> Array:
        """Options count as numbers too, in case their order means something."""
        columns = [x[rows] for x in (*self._logs.obs, *actions, *self._memory)]
        return np.hstack([x.reshape(len(rows), x[:1].size) for x in columns], dtype=float)

    def _inputs(self, rows: Array, actions: list[Array]) -> Tensor:
        found = [((self._numbers(rows, actions) - self._centre) @ self._whitening).clip(-100, 100)]
        for code, column in zip(self._codes.codes, [*self._logs.obs, *actions], strict=True):
            found += [2 * code.encode(column[rows])] if code.one_hot else []
        return torch.from_numpy(np.hstack(found, dtype=np.float32))

    def _train(self, rng: np.random.Generator) -> None:
        logs, count = self._logs, len(self._logs.t)
        sums = np.repeat(logs.rewards[:, None] - logs.rewards.mean(), len(_LOOKS), 1)
        rows = np.flatnonzero(~logs.follows)
        while len(rows := rows[logs.t[rows] > 0] - 1):
            sums[rows] += sums[rows + 1] * _LOOKS
        sums = np.column_stack([sums, logs.discounts.astype(np.float32)])
        targets = torch.from_numpy((sums - sums.mean(0)) / sums.std(0).clip(1e-30)).float()
        sizes = [targets.shape[1], self._inputs(logs.starts[:1], logs.actions).shape[1]]
        self._net = MLP([sizes[1], *_HIDDEN, sum(sizes)], "tanh", 0.1, NETWORKS)
        optimizer = torch.optim.Adam(self._net.parameters(), fused=True)
        for update in range(updates := min(_UPDATES, 10 * count // _BATCH)):
            rows = rng.integers(count, size=_BATCH)
            inputs = self._inputs(np.append(rows, rows + logs.follows[rows]), logs.actions)
            guesses = self._net(inputs[:_BATCH]).split(sizes, 2)
            pairs = zip(guesses, (targets[rows], inputs[_BATCH:]), strict=True)
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / updates)
            optimizer.zero_grad()
            torch.stack([(x - y).square().mean() for x, y in pairs]).sum().backward()
            optimizer.step()

    @torch.no_grad()
    def __call__(self, network: int, rows: Array, actions: list[Array]) -> Array:
        """[M, F], of which the first is 1."""
        hidden = inputs = self._inputs(rows, actions)
        tensors, (first, second) = self._net.tensors(), self._pairs
        for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
            hidden = torch.addmm(bias[network], hidden, weight[network]).tanh()
        found = [torch.ones(len(rows), 1), inputs, inputs[:, first] * inputs[:, second], hidden]
        return torch.cat(found, 1).double().numpy()
