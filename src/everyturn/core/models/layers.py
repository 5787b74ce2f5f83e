"""The building blocks of the default networks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.modules import dtype_of
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError

_ZERO = np.zeros((), np.float32)
MOST_WEIGHTS = 1_000_000_000


def require_modest(weights: int, part: str, remedy: str) -> None:
    """Refuse a part of a network before its memory is taken."""
    if weights > MOST_WEIGHTS:
        raise UsageError(
            f"{part} would have {weights:,} weights, and the limit is {MOST_WEIGHTS:,}. {remedy}"
        )


class MLP(nn.Module):
    """[N, sizes[0]] to [N, sizes[-1]]; with `copies`, that many networks, to [copies, N, ...].

    Weights start orthogonal, those of the last layer scaled by `gain`. With `layer_norm`, each row
    is standardised before each activation.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        gain: float,
        copies: int = 0,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        require_modest(
            (copies or 1) * sum(inputs * outputs for inputs, outputs in pairwise(sizes)),
            f"A network with layers of the widths {list(sizes)!s:.80}",
            "Choose a smaller hidden=, or smaller spaces.",
        )
        self.tanh, self.copies, self.layer_norm = activation == "tanh", copies, layer_norm
        for i, (inputs, outputs) in enumerate(pairwise(sizes)):
            scale = gain if i == len(sizes) - 2 else math.sqrt(2)
            weights = [
                nn.init.orthogonal_(torch.empty(inputs, outputs), scale) for _ in range(copies or 1)
            ]
            bias = torch.zeros((copies, 1, outputs) if copies else outputs)
            weight = torch.stack(weights) if copies else weights[0]
            self.register_parameter(f"weight{i}", nn.Parameter(weight))
            self.register_parameter(f"bias{i}", nn.Parameter(bias))
        self._names = list(self._parameters)
        self._live: tuple[list[int], list[tuple[Array, Array]]] = [], []

    def tensors(self) -> list[Any]:
        """Weight, bias, weight, bias, ... A parametrization makes one a computed attribute."""
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in self._names]

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach `x` but not the weights."""
        tensors = [each.detach() for each in self.tensors()] if frozen else self.tensors()
        if x.dtype is not tensors[0].dtype:
            return self._through(x.to(tensors[0].dtype), tensors).float()
        return self._through(x, tensors)

    def _through(self, x: Tensor, tensors: list[Tensor]) -> Tensor:
        affine: Any = torch.baddbmm if self.copies else torch.addmm
        x = x.expand(self.copies, -1, -1) if self.copies else x
        for i in range(0, len(tensors) - 2, 2):
            x = affine(tensors[i + 1], x, tensors[i])
            x = torch.layer_norm(x, x.shape[-1:]) if self.layer_norm else x
            x = x.tanh_() if self.tanh else x.relu_()
        return affine(tensors[-1], x, tensors[-2])

    def in_numpy(self, x: Array) -> Array | None:
        """`forward` on views of the live weights. For a few rows it is several times quicker.

        It gives None for any but a single plain network of float32 weights on the CPU.
        """
        addresses = [*map(Tensor.data_ptr, self._parameters.values())]  # type: ignore[arg-type]
        if self._live[0] != addresses:
            self._live = addresses, self._views()
        if not self._live[1]:
            return None
        *hidden, (last_weight, last_bias) = self._live[1]
        for weight, bias in hidden:
            x = x.dot(weight)
            x += bias
            x = np.tanh(x, x) if self.tanh else np.maximum(x, _ZERO, out=x)
        x = x.dot(last_weight)
        x += last_bias
        return x

    def _views(self) -> list[tuple[Array, Array]]:
        tensors = self.tensors()
        plain = not (self.copies or self.layer_norm)
        if not (plain and all(x.is_cpu and x.dtype is torch.float32 for x in tensors)):
            return []
        arrays = [each.detach().numpy() for each in tensors]
        # Broadcasting a row costs less than broadcasting a vector.
        return [(arrays[i], arrays[i + 1][None]) for i in range(0, len(arrays), 2)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_live": ([], [])}


class CNN(nn.Module):
    """Images whose height is axis `axis` of `shape`, followed by the width, to [N, 256].

    All other axes, such as colours and stacked frames, count as channels.
    """

    width = 256

    def __init__(self, shape: tuple[int, ...], axis: int, scale: float) -> None:
        super().__init__()
        self.axis, self.scale, self.sides = axis, scale, shape[axis : axis + 2]
        self.channels = channels = math.prod(shape) // math.prod(self.sides)
        layers: list[nn.Module] = []
        sides = self.sides
        while max(sides) > 8:
            kernel, stride, pad = (8, 4, 2) if min(sides) >= 64 else (3, 2, 1)
            filters = min(16 << len(layers) // 2, 64)
            layers += [nn.Conv2d(channels, filters, kernel, stride, pad), nn.ReLU()]
            channels, sides = filters, tuple((n + 2 * pad - kernel) // stride + 1 for n in sides)
        layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), self.width), nn.ReLU()]
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self.layers = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim((self.axis + 1, self.axis + 2), (-2, -1))
        images = images.reshape(-1, self.channels, *self.sides).float() * self.scale
        return self.layers(images.to(dtype_of(self)))


class Embeddings(nn.Module):
    """A vector for each value of each of K entries: [N, ...] to [N, K * 32]."""

    def __init__(self, counts: Array, starts: Array) -> None:
        super().__init__()
        values = sum(counts.tolist())
        remedy = "Drop that part with drop_obs=, or encode it with a connector or a model=."
        require_modest(32 * values, f"An embedding of {values:,} discrete observations", remedy)
        self.width = 32 * len(counts)
        self.table = nn.Embedding(values + 1, 32, padding_idx=0)
        bounds = np.stack([starts, starts + counts, np.cumsum(counts) - counts - starts + 1])
        self.bounds: Tensor
        self.register_buffer("bounds", torch.as_tensor(bounds), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        low, high, offset = self.bounds
        values = values.reshape(-1, len(low)).long()
        inside = (values >= low) & (values < high)  # a view's fill may lie outside
        return self.table((values + offset) * inside).flatten(1)


class ItemReader(nn.Module):
    """The base of the encoders of sets, graphs, cases and text."""

    kind: Any

    def inputs(self, column: Any) -> Any:
        raise NotImplementedError

    def standardizers(self) -> list[Any]:
        raise NotImplementedError

    def numbers(self, column: Any) -> list[Array]:
        raise NotImplementedError


class BatchHead(nn.Module):
    """The base of a head that reads the batch beside the features, as a pointer's does."""
