"""One update: loss, gradient, clipping and Adam, as a pure function of tensors."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.experience.batch import Batch

# The numbers that change from one update to the next: floats, or tensors inside a graph.
Knobs: TypeAlias = Mapping[str, Any]
# From a batch with `weights` [N] to the loss, and the tensors to report. Weights sum to about 1.
Loss: TypeAlias = Callable[[Batch, Knobs], tuple[Tensor, tuple[Tensor, ...]]]


class Weights:
    """A network's trainable parameters, as views of one vector."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        self.network, self.names = network, names
        self.parts = [network.get_parameter(name) for name in names]
        self.flat = torch.cat([part.detach().reshape(-1) for part in self.parts])
        for part, view in zip(self.parts, self.split(self.flat), strict=True):
            part.data = view
        # Each buffer by its owner and key, since a layer may replace the tensor.
        self.slots = [(each._buffers, key) for each in network.modules() for key in each._buffers]

    def copy_buffers(self, source: "Weights") -> None:
        for (mine, key), (theirs, _) in zip(self.slots, source.slots, strict=True):
            old, new = mine[key], theirs[key]
            if old is not None and new is not None and old.shape == new.shape:
                old.copy_(new.detach())  # a CUDA graph reads fixed addresses
            else:
                mine[key] = None if new is None else new.detach().clone()

    def split(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([part.numel() for part in self.parts])
        return [piece.view(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]


class Optimizer:
    """With `target`, it also keeps a copy of the network that trails it by the knob `tau`.

    Buffers, such as running statistics, are averages already, so the target takes them whole.
    """

    def __init__(
        self, network: nn.Module, loss: Loss, max_norm: float | None, eps: float, target: bool
    ) -> None:
        self.loss, self._max_norm, self._eps = loss, max_norm, eps
        names = [name for name, each in network.named_parameters() if each.requires_grad]
        self.target = Weights(copy.deepcopy(network), names) if target else None
        self.weights = Weights(network, names)
        flat = self.weights.flat
        # All that an update changes: the weights, Adam's two moments, and the target's weights.
        self.tensors = [flat, torch.zeros_like(flat), torch.zeros_like(flat)]
        if self.target:
            self.target.network.requires_grad_(False)
            self.tensors.append(self.target.flat)
        self.updates = 0
        self.graph: Callable[[Batch, Knobs], tuple[Tensor, ...]] | None = None

    def step(self, batch: Batch, lr: float, knobs: Knobs) -> tuple[Tensor, ...]:
        self.updates += 1
        bias = math.sqrt(1 - 0.999**self.updates)
        knobs = {**knobs, "rate": lr * bias / (1 - 0.9**self.updates), "eps": self._eps * bias}
        if self.graph:
            report = self.graph(batch, knobs)
        else:
            report = self.update(self.tensors, self.weights.parts, batch, knobs)
        if self.target and knobs.get("tau"):
            self.target.copy_buffers(self.weights)
        return report

    def copy_to_target(self) -> None:
        if self.target:
            self.target.network.load_state_dict(self.weights.network.state_dict())
            self.target.copy_buffers(self.weights)  # a state dict lacks those not persistent

    def buffers(self) -> list[Tensor]:
        return [owner[key] for owner, key in self.buffer_slots()]

    def buffer_slots(self) -> list[tuple[Any, str]]:
        """Where the buffers of the network and of its target lie."""
        slots = self.weights.slots + (self.target.slots if self.target else [])
        return [(owner, key) for owner, key in slots if owner[key] is not None]

    def update(
        self, tensors: list[Tensor], parts: list[Any], batch: Batch, knobs: Knobs
    ) -> tuple[Tensor, ...]:
        """Change `tensors` in place. `parts` are the views of `tensors[0]` that the loss reads."""
        weights, mean, square = tensors[:3]
        loss, report = self.loss(batch, knobs)
        slopes = torch.autograd.grad(loss, parts, materialize_grads=True)
        slope = torch._utils._flatten_dense_tensors(slopes)
        if self._max_norm:
            slope *= slope.dot(slope).rsqrt_().mul_(self._max_norm).clamp_max_(1)
        slope += 1e-15  # or the moments of dead units decay to subnormal floats, which are slow
        mean.lerp_(slope, 0.1)
        square.lerp_(slope.square_(), 0.001)
        weights -= (mean / square.sqrt().add_(knobs["eps"])).mul_(knobs["rate"])
        if "tau" in knobs:
            tensors[3].lerp_(weights, knobs["tau"])
        return tuple(each.detach() for each in report)

    def get_state(self) -> dict[str, Any]:
        """All but the weights, which belong to the policy."""
        state = {"updates": self.updates, "moments": torch.stack(self.tensors[1:3]).cpu().numpy()}
        if self.target:
            weights = self.target.network.state_dict()
            state["target"] = {name: each.cpu().numpy().copy() for name, each in weights.items()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for tensor, values in zip(self.tensors[1:3], np.array(state["moments"]), strict=True):
            tensor.copy_(torch.from_numpy(values))
        if self.target:
            weights = {name: torch.tensor(each) for name, each in state["target"].items()}
            self.target.network.load_state_dict(weights)
