"""From a gradient to new weights: our Adam, which is part of a compiled update, or torch's own."""

import copy
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.learning.weights import is_coarse, round_into, views_like, working_dtype
from everyturn.core.models.batches import MethodError
from everyturn.core.models.modules import array_of
from everyturn.core.spaces.layout import tree_map


@dataclass(frozen=True)
class Adam:
    """Adam in a few calls for all `parameters`: by default, all that no other optimizer has.

    `lr` is the algorithm's by default. `weight_decay` is decoupled, as in AdamW.
    """

    parameters: Iterable[nn.Parameter] | None = None
    lr: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        numbers = (self.lr or 0, self.eps, self.weight_decay, *self.betas)
        if not all(isinstance(x, int | float) and x >= 0 for x in numbers) or max(self.betas) >= 1:
            raise MethodError("gave Adam a number below 0, or a beta that is not below 1.")


class Stepper:
    """Carries out one optimizer for the parameters `parts`. `state` is what an update changes."""

    kind: str
    state: list[Tensor]

    def numbers(self, lr: float, scale: float, ahead: int) -> dict[str, float]:
        """What the step after `ahead` more needs to know. `scale` is `lr` over its peak."""
        return {}

    def step(
        self,
        gradient: Tensor,
        blocks: list[Tensor],
        state: list[Tensor],
        numbers: Mapping[str, Any],
    ) -> None:
        """The part of a step that a graph can hold. It may overwrite `gradient`."""
        raise NotImplementedError

    def finish(self, reached: Sequence[bool], scale: float) -> None:
        """The rest of a step, in which the loss reached those of the parameters."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def set_state(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError


class AdamStepper(Stepper):
    kind = "Adam"

    def __init__(self, adam: Adam, parts: list[nn.Parameter], place: int) -> None:
        self._adam, self._steps = adam, 0
        self._rate, self._eps, self._decay = (f"{x} {place}" for x in ("rate", "eps", "decay"))
        size = sum(part.numel() for part in parts)
        vectors = 2 + any(map(is_coarse, parts))  # the two moments, and any remainders
        self.state = [parts[0].new_zeros(size, dtype=working_dtype(parts)) for _ in range(vectors)]

    def numbers(self, lr: float, scale: float, ahead: int) -> dict[str, float]:
        adam, steps = self._adam, self._steps + ahead + 1
        lr, bias = lr if adam.lr is None else adam.lr * scale, math.sqrt(1 - adam.betas[1] ** steps)
        return {
            self._rate: lr * bias / (1 - adam.betas[0] ** steps),
            self._eps: adam.eps * bias,
            self._decay: 1 - lr * adam.weight_decay,
        }

    def step(
        self,
        gradient: Tensor,
        blocks: list[Tensor],
        state: list[Tensor],
        numbers: Mapping[str, Any],
    ) -> None:
        (mean, square, *rest), (first, second) = state, self._adam.betas
        gradient += 1e-15  # or the moments of dead units decay to subnormal floats, which are slow
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square_(), 1 - second)
        change = (mean / square.sqrt().add_(numbers[self._eps])).mul_(numbers[self._rate])
        changes = views_like(change, blocks) if len(blocks) > 1 else [change]
        remainders = views_like(rest[0], blocks) if rest else []
        for place, block in enumerate(blocks):
            exact = block + remainders[place] if rest else block
            if self._adam.weight_decay:
                exact *= numbers[self._decay]
            exact -= changes[place]
            if rest:
                round_into(block, remainders[place], exact)

    def finish(self, reached: Sequence[bool], scale: float) -> None:
        self._steps += 1

    def get_state(self) -> dict[str, Any]:
        moments = torch.stack(self.state).cpu().numpy()
        return {"kind": self.kind, "steps": self._steps, "moments": moments}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        for tensor, values in zip(self.state, np.array(state["moments"]), strict=False):
            tensor.copy_(torch.from_numpy(values))


class TorchStepper(Stepper):
    """A graph hands it the gradient, and its step runs eagerly."""

    def __init__(self, optimizer: torch.optim.Optimizer, parts: list[nn.Parameter]) -> None:
        self._optimizer, self._parts = optimizer, parts
        self.kind = f"torch {type(optimizer).__name__}"
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise MethodError(f"gave {type(optimizer).__name__}, whose step needs a closure.")
        self._peaks = [group.get("lr") for group in optimizer.param_groups]
        size = sum(part.numel() for part in parts)
        self.state = [parts[0].new_zeros(size, dtype=working_dtype(parts))]
        self._gradients = views_like(self.state[0], parts)

    def step(
        self,
        gradient: Tensor,
        blocks: list[Tensor],
        state: list[Tensor],
        numbers: Mapping[str, Any],
    ) -> None:
        state[0].copy_(gradient)

    def finish(self, reached: Sequence[bool], scale: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            if peak is not None:
                group["lr"] = peak * scale
        for part, gradient, used in zip(self._parts, self._gradients, reached, strict=True):
            part.grad = gradient.to(part.dtype) if used else None
        self._optimizer.step()
        self._optimizer.zero_grad()

    def get_state(self) -> dict[str, Any]:
        """Without the optimizer's own settings, which the algorithm gives anew on each start."""
        state = copy.deepcopy(self._optimizer.state_dict()["state"])
        # Loading gives each tensor the dtype of its parameter again.
        state = tree_map(lambda x: torch.tensor(array_of(x)) if isinstance(x, Tensor) else x, state)
        return {"kind": self.kind, "state": state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        mine = self._optimizer.state_dict()
        self._optimizer.load_state_dict(mine | {"state": copy.deepcopy(state["state"])})


class OptimizerShare(NamedTuple):
    """An optimizer, its key or index in what `Algorithm.optimizer` returned, and what it trains."""

    key: Any
    optimizer: Any
    parameters: dict[str, nn.Parameter]


def _flattened(optimizers: Any) -> list[Any]:
    """A subclass may list what `super().optimizer` gives without knowing how many those are."""
    if not isinstance(optimizers, list | tuple):
        return [optimizers]
    return [each for part in optimizers for each in _flattened(part)]


def shares_of(optimizers: Any, network: nn.Module) -> list[OptimizerShare]:
    if not isinstance(optimizers, Mapping):
        optimizers = dict(enumerate(_flattened(optimizers)))
    listed = list(optimizers.values())
    names: dict[Any, str] = {part: name for name, part in network.named_parameters()}
    owners: dict[Tensor, int] = {}
    rest = None
    for place, each in enumerate(listed):
        if isinstance(each, torch.optim.Optimizer):
            parts: Any = [part for group in each.param_groups for part in group["params"]]
        elif not isinstance(each, Adam):
            raise MethodError(f"must return Adam or torch optimizers, not {each!r:.60}.")
        elif (parts := each.parameters) is None:
            if rest is not None:
                raise MethodError("gave two Adams without parameters. Only one can have the rest.")
            parts, rest = (), place
        for part in parts:
            if not isinstance(part, Tensor) or part not in names:
                raise MethodError(
                    "gave a parameter that is no part of the network, so no checkpoint would hold "
                    "it. Make its module an attribute of the network."
                )
            if owners.setdefault(part, place) != place:
                raise MethodError(f"gave the parameter {names[part]!r} to two optimizers.")
    shares: list[dict[str, nn.Parameter]] = [{} for _ in listed]
    for part, name in names.items():
        if part.requires_grad:
            if part.is_complex():
                raise MethodError(
                    f"cannot train the complex parameter {name!r}. Store it as real pairs, and "
                    "read those with torch.view_as_complex."
                )
            if (owner := owners.get(part, rest)) is None:
                raise MethodError(
                    f"gave the parameter {name!r} to no optimizer. Add Adam(), which takes the "
                    "rest, or freeze it with requires_grad_(False)."
                )
            shares[owner][name] = part
    if not any(shares):
        raise MethodError("found no parameter to train in the network.")
    return [
        OptimizerShare(*each) for each in zip(optimizers, listed, shares, strict=True) if each[2]
    ]
