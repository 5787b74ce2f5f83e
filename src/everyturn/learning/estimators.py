"""Returns and advantages, as pure functions of tensors that also compile.

All tensors have one shape, [N] or [N, ...], with time along the first axis. Step i pays
`rewards[i]`. `values[i]` values its observation, and `new_values[i]` the one that it leads to.
`discounts[i]` weighs what follows, and is 0 after termination. `continues[i]` is true where step
i + 1 is the same agent's next step. Elsewhere, and in the last row, an estimate bootstraps.
"""

import torch
from torch import Tensor

from everyturn.errors import UsageError


def gae(
    rewards: Tensor,
    values: Tensor,
    new_values: Tensor,
    discounts: Tensor,
    continues: Tensor,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates: A[i] = td_error[i] + lam * discounts[i] * A[i + 1]."""
    traces = lam * discounts * _linked(continues, rewards, values, new_values, discounts)
    return _summed(rewards + discounts * new_values - values, traces).to(values.dtype)


def td_lambda(
    rewards: Tensor, new_values: Tensor, discounts: Tensor, continues: Tensor, lam: float
) -> Tensor:
    """G[i] = rewards[i] + discounts[i] * ((1 - lam) * new_values[i] + lam * G[i + 1]).

    With `lam` 1 and `new_values` 0, these are the plain discounted returns.
    """
    traces = lam * discounts * _linked(continues, rewards, new_values, discounts)
    return _summed(rewards + (discounts - traces) * new_values, traces).to(new_values.dtype)


def n_step(
    rewards: Tensor, new_values: Tensor, discounts: Tensor, continues: Tensor, n: int
) -> Tensor:
    """The discounted sum of up to `n` rewards, and of the value that follows the last."""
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
    """The targets for `values`, and the advantages for the policy (Espeholt et al. 2018).

    `log_ratios` is the learner's log-probability of each action minus the actor's. The ratio is
    cut off at `max_ratio` where it weighs a TD error, and at `max_trace` in the trace.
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
