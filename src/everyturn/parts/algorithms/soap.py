"""SOAP (Vyas et al. 2024): Adam in the eigenbases of a weight matrix's gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_LONGEST = 512  # side that is rotated. A longer one would cost more than the gradient.
_SAMPLE_EVERY, _REFRESH_EVERY = 4, 128  # steps, after the first few
_BETAS, _MEMORY, _EPS = (0.9, 0.99), 0.97, 1e-8


class Soap(torch.optim.Optimizer):
    """For float32 `matrices` [outputs, ...]. `weight_decay` is decoupled, as in AdamW.

    Correlated inputs, such as the cells of a board, slow it down less than Adam. That costs four
    products for each matrix and step.
    """

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    change = _direction(matrix.grad.flatten(1), self.state[matrix])
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    matrix.sub_(change.view_as(matrix), alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """`state` has Adam's moments in the bases, and for each short side a covariance and a basis."""
    sides = [side for side in (0, 1) if gradient.shape[side] <= _LONGEST]
    if not state:
        state.update(steps=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        for side in sides:
            state[f"basis {side}"] = torch.eye(gradient.shape[side]).to(gradient)
            state[f"covariance {side}"] = torch.zeros_like(state[f"basis {side}"])
    steps = state["steps"] = state["steps"] + 1
    for side in sides:
        if steps < _REFRESH_EVERY or not steps % _SAMPLE_EVERY:
            rows = gradient.T if side else gradient
            # The small term keeps the entries of dead units from subnormal floats, which are slow.
            state[f"covariance {side}"].addmm_(rows, rows.T, beta=_MEMORY).add_(1e-30)
        if not steps % _REFRESH_EVERY or steps in (4, 16, 48):
            _refresh(state, side)
    for side in sides:
        gradient = _turned(gradient, state[f"basis {side}"], side)
    gradient = gradient + 1e-15
    mean = state["mean"].lerp_(gradient, 1 - _BETAS[0])
    square = state["square"].lerp_(gradient.square_(), 1 - _BETAS[1])
    first, second = 1 - _BETAS[0] ** steps, (1 - _BETAS[1] ** steps) ** 0.5
    change = mean / square.sqrt().add_(_EPS * second).mul_(first / second)
    for side in sides:
        change = _turned(change, state[f"basis {side}"].T, side)
    return change


def _turned(matrix: Tensor, basis: Tensor, side: int) -> Tensor:
    return matrix @ basis if side else basis.T @ matrix


def _refresh(state: dict[str, Any], side: int) -> None:
    """Take the present eigenvectors as the basis, and carry the moments over to them."""
    covariance = state[f"covariance {side}"]
    if not covariance.isfinite().all():  # the trainer reports that, and better than `eigh` would
        return
    basis = torch.linalg.eigh(covariance.cpu().double()).eigenvectors.to(covariance).contiguous()
    basis[basis.abs() < 1e-9] = 0  # or their products would be subnormal
    turn = state[f"basis {side}"].T @ basis
    state["mean"] = _turned(state["mean"], turn, side)
    state["square"] = _turned(state["square"], turn.square(), side)
    state[f"basis {side}"] = basis
