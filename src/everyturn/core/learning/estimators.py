"""Returns and advantages, as pure functions of tensors that also compile.

All tensors have one shape, [N] or [N, ...], with time along the first axis. For step i,
`rewards[i]` is its reward, `values[i]` is V(s), and `new_values[i]` is V(s') of the next
observation. `discounts[i]` is gamma, or 0 after termination. `continues[i]` is true if row i + 1 is
the same agent's next step. Where it is false, and in the last row, an estimate bootstraps from
`new_values`.
"""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import kernel

_PLAIN = (torch.float32, torch.float64, torch.bool)


def gae(
    rewards: Tensor,
    values: Tensor,
    new_values: Tensor,
    discounts: Tensor,
    continues: Tensor,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates: A[i] = td_error[i] + lam * discounts[i] * A[i + 1]."""
    columns = rewards, values, new_values, discounts, continues
    if _are_plain(columns) and not isinstance(lam, Tensor):
        return torch.from_numpy(_advantages(*map(Tensor.numpy, columns), float(lam)))
    traces = lam * discounts * _linked(continues, rewards, values, new_values, discounts)
    return _summed(rewards + discounts * new_values - values, traces).to(values.dtype)


def td_lambda(
    rewards: Tensor, new_values: Tensor, discounts: Tensor, continues: Tensor, lam: float
) -> Tensor:
    """Return the TD(lambda) returns G.

    G[i] = rewards[i] + discounts[i] * ((1 - lam) * new_values[i] + lam * G[i + 1]). With `lam` 1
    and `new_values` 0, these are the Monte Carlo returns.
    """
    traces = lam * discounts * _linked(continues, rewards, new_values, discounts)
    return _summed(rewards + (discounts - traces) * new_values, traces).to(new_values.dtype)


def n_step(
    rewards: Tensor, new_values: Tensor, discounts: Tensor, continues: Tensor, n: int
) -> Tensor:
    """Return n-step returns: the discounted sum of up to `n` rewards and a bootstrap value."""
    linked = _linked(continues, rewards, new_values, discounts)
    returns = rewards + discounts * new_values
    for _ in range(n - 1):
        returns = rewards + discounts * returns.roll(-1, 0).where(linked, new_values)
    return returns.to(new_values.dtype)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    new_values: Tensor,
    discounts: Tensor,
    continues: Tensor,
    log_ratios: Tensor,
    lam: float = 1.0,
    max_ratio: float = 1.0,
    max_trace: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return V-trace's value targets and policy-gradient advantages (Espeholt et al. 2018).

    `log_ratios` is each action's log-probability under the current policy minus that under the
    behaviour policy. The importance ratio is clipped at `max_ratio` (the paper's rho-bar) in the TD
    errors and advantages, and at `max_trace` (c-bar) in the trace.
    """
    linked = _linked(continues, rewards, values, new_values, discounts, log_ratios)
    ratios = log_ratios.exp()
    weights, traces = ratios.clamp_max(max_ratio), lam * ratios.clamp_max(max_trace)
    errors = weights * (rewards + discounts * new_values - values)
    targets = values + _summed(errors, traces * discounts * linked)
    advantages = weights * (
        rewards + discounts * targets.roll(-1, 0).where(linked, new_values) - values
    )
    return targets.to(values.dtype), advantages.to(values.dtype)


def _linked(continues: Tensor, *others: Tensor) -> Tensor:
    """`continues`, but false in the last row."""
    shapes = [getattr(each, "shape", None) for each in (continues, *others)]
    if not all(isinstance(x, Tensor) and x.shape == shapes[0] for x in (continues, *others)):
        raise UsageError(f"An estimator takes tensors of one shape, not {shapes}.")
    return torch.cat([continues[:-1], torch.zeros_like(continues[-1:])]).bool()


def _summed(values: Tensor, factors: Tensor) -> Tensor:
    """Solve sums[i] = values[i] + factors[i] * sums[i + 1] in log2(N) passes. factors[-1] is 0."""
    sums, factors, reach = values.double(), factors.double(), 1
    while reach < len(sums):
        sums = torch.addcmul(sums, factors, sums.roll(-reach, 0))
        factors, reach = factors * factors.roll(-reach, 0), 2 * reach
    return sums


def _are_plain(columns: tuple[Tensor, ...]) -> bool:
    """Whether they are vectors of one length on the CPU, and no gradient or graph is wanted."""
    if has_torch_function(columns) or {*map(type, columns)} != {Tensor}:
        return False
    kinds = {(x.shape, x.is_cpu and not x.requires_grad and x.dtype in _PLAIN) for x in columns}
    return kinds == {((columns[0].numel(),), True)}


@kernel
def _advantages(
    rewards: Array, values: Array, new_values: Array, discounts: Array, linked: Array, lam: float
) -> Array:
    """`gae`, in one pass."""
    advantages, later = np.empty_like(values), 0.0
    for i in range(len(values) - 1, -1, -1):
        later = lam * later if linked[i] else 0.0
        later = rewards[i] + discounts[i] * (new_values[i] + later) - values[i]
        advantages[i] = later
    return advantages
