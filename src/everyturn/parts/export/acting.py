"""An algorithm's actor as it runs while a graph is traced: it draws in torch, and stays legal."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.acting import Chosen, Decision, Inference
from everyturn.core.models.actions import CONTINUOUS, DISCRETE, ActionCode
from everyturn.core.models.encoders import Encoder
from everyturn.core.spaces.layout import Array, Tree, tree_map
from everyturn.parts.compiling.stand_ins import ROWS, Traced


class GraphInference(Inference):
    """Runs the policy's own actor on stand-ins for arrays."""

    tracing, in_numpy = True, False

    def __init__(
        self, algorithm: Any, network: nn.Module, encoder: Encoder, actions: ActionCode
    ) -> None:
        super().__init__(algorithm, network, encoder, actions)
        self._own_actor, self.actor = self.actor, self._act_legally

    def tensors(self, arrays: Tree) -> Tree:
        return tree_map(lambda leaf: getattr(leaf, "tensor", leaf), arrays)

    def array(self, values: Any) -> Any:
        return Traced(values) if isinstance(values, Tensor) else values

    def _act_legally(self, decision: Decision) -> Chosen:
        """A graph cannot refuse a NaN observation, or an actor's bad choice, as `act` does."""
        chosen, code = dict(self._own_actor(decision)), self.actions
        if DISCRETE in chosen:
            wanted = self.tensors(chosen[DISCRETE]).reshape(-1, len(code.counts))
            chosen[DISCRETE] = _legal(code, wanted, self.tensors(decision.mask))
        if CONTINUOUS in chosen:
            chosen[CONTINUOUS] = self.tensors(chosen[CONTINUOUS]).nan_to_num()
        return chosen


def _legal(code: ActionCode, discrete: Tensor, mask: Tensor | None) -> Tensor:
    """`discrete` [N, K], with the first legal option in place of each that is not legal."""
    every = torch.ones_like(discrete[:, :1], dtype=torch.float32).expand(-1, code.logits)
    # With tables, a change in one stage changes the masks of the next.
    for _ in range(code.stages.max() + 1 if code.masks.tables else 1):
        allowed = (code.by_choice(every, code.given(mask, discrete)[0]) > 0).float()
        wanted = discrete[:, :, None] == torch.arange(allowed.shape[2])
        discrete = (allowed * (1 + wanted.float())).argmax(2)
    return discrete


def _gumbel(size: Any) -> Tensor:
    return -(-torch.rand(size).clamp(min=1e-20).log()).log()


class _Draws:
    """Stands in for NumPy's generator. Only `draw_in_stages` asks for the shape of a tensor."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        def draw(*_: Any, size: Any = None, **__: Any) -> Tensor:
            if isinstance(size, torch.Size) and name in ("gumbel", "normal"):
                return _gumbel(size) if name == "gumbel" else torch.randn(size)
            raise TypeError(
                f"its actor calls decision.rng.{name}, but a graph draws only through sample, "
                "epsilon_greedy and uniform. Load it with stochastic=False for its greedy action"
            )

        return draw


class GraphDecision(Decision):
    """`rows` is the graph's own number of rows, which is free."""

    def __init__(
        self,
        inference: GraphInference,
        seen: Mapping[str, Any],
        rows: Any,
        explore: bool,
        scheduled: Mapping[str, float],
    ) -> None:
        super().__init__(inference, seen, ROWS, _Draws(), explore, scheduled)
        self._free_rows = rows

    def sample(self, outputs: Array, log_std: Any = None, squash: bool = False) -> Chosen:
        """The mode of noisy outputs is a draw: Gumbel noise for logits, and normal for means."""
        code, rows = self._inference.actions, self._free_rows
        if self.explore and not code.staged:
            noise: list[Any] = [Traced(_gumbel((rows, code.logits)))] if code.logits else []
            if code.continuous:
                std = np.exp(self._inference.array(log_std))
                noise.append(Traced(torch.randn(rows, code.continuous)) * std)
            outputs = outputs + np.concatenate(noise, axis=1)
        return super().sample(outputs, log_std, squash)

    def epsilon_greedy(self, values: Array, epsilon: float) -> Chosen:
        code = self._inference.actions
        best = code.by_choice(values, self.mask).argmax(axis=2)
        if not self.explore:
            return {DISCRETE: best}
        strays: Any = Traced(torch.rand(self._free_rows, len(code.counts)) < epsilon)
        return {DISCRETE: np.where(strays, self.uniform()[DISCRETE], best)}

    def uniform(self) -> Chosen:
        code, rows, chosen = self._inference.actions, self._free_rows, {}
        if code.logits:
            ranks = Traced(torch.rand(rows, code.logits))
            chosen[DISCRETE] = code.by_choice(ranks, self.mask).argmax(axis=2)
        if code.continuous:
            chosen[CONTINUOUS] = Traced(2 * torch.rand(rows, code.continuous) - 1)
        return chosen
