"""Value heads that take the units out of the rewards."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from everyturn.core.models.batches import Batch
from everyturn.core.models.layers import MLP
from everyturn.core.models.modules import array_of

_TINY = 1e-20
_FINEST = 1e-4  # of their mean, which is the least that values in single precision can tell apart
# The least that a discount is taken to lose. With gamma = 1 and no end in sight, it loses nothing.
_LEAST_LOSS = 1e-3


class PopArt(MLP):
    """A value head, [N, sizes[0]] to [N], that predicts standardised returns (PopArt).

    The same settings therefore work for any scale of rewards (van Hasselt et al. 2016).
    """

    def __init__(self, sizes: Sequence[int], activation: str, gain: float) -> None:
        super().__init__([*sizes, 1], activation, gain)
        self.moments: Tensor  # the mean and deviation; 0 until the first returns
        self.register_buffer("moments", torch.zeros(2))

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        return super().forward(x, frozen).squeeze(1)

    def normalize(self, returns: Tensor) -> Tensor:
        """Convert from reward units to the head's standardised units."""
        return (returns - self.moments[0]) / self.moments[1].clamp(min=_TINY)

    def denormalize(self, values: Tensor) -> Tensor:
        return values * self.moments[1] + self.moments[0]

    @torch.no_grad()
    def begin(self, batch: Batch) -> bool:
        """Until `adapt` has seen a return, predict the one value that fits these steps best.

        Bootstrapping from 0 would take many rounds to reach rewards that are far from it. The
        result is false while there is nothing else to learn, since all steps are alike.
        """
        if self.moments[1]:
            return True
        rewards, discounts = batch["rewards"], batch["discounts"]
        self.moments[0] = rewards.mean() / max(1 - discounts.mean().item(), _LEAST_LOSS)
        return len(rewards) == 1 or any((x != x[:1]).any() for x in (rewards, discounts))

    @torch.no_grad()
    def adapt(self, returns: Tensor) -> None:
        """Update the running mean and scale from `returns` [N], and preserve the predictions."""
        (mean, deviation), seen = self.moments.tolist(), array_of(returns).astype(float)
        share, gap = 0.1 if deviation else 1.0, float(seen.mean()) - mean
        variance = (1 - share) * (deviation**2 + share * gap**2) + share * float(seen.var())
        mean += share * gap
        self._rescale(mean, max(variance**0.5, _FINEST * abs(mean), _TINY * bool(deviation)))

    @torch.no_grad()
    def _rescale(self, new_mean: float, new_deviation: float) -> None:
        mean, deviation = self.moments.tolist()
        # A last layer that a parametrization computes cannot be rescaled, and has to learn anew.
        weight, bias = map(self._parameters.get, self._names[-2:])
        moved = deviation and (mean, deviation) != (new_mean, new_deviation)
        if moved and weight is not None and bias is not None:
            weight.mul_(deviation / new_deviation)
            bias.mul_(deviation).add_(mean - new_mean).div_(new_deviation)
        self.moments.copy_(torch.tensor([new_mean, new_deviation]))


class ReturnScale(nn.Module):
    """Turns a critic's outputs of about unit size into values in the units of the rewards.

    A loss calls `observe` first, and divides its errors by `deviation`. The centre is the one value
    that fits all steps best, so rewards that are far from 0 cost nothing, and none is shifted. A
    target network shares the scale. With `active=False`, it changes nothing.
    """

    def __init__(self, active: bool = True) -> None:
        super().__init__()
        self.active = active
        self.units: Tensor  # the centre and the deviation
        self.moments: Tensor  # the count, and the means of the TD error's square and of the loss
        self.register_buffer("units", torch.tensor([0.0, 1.0]), persistent=active)
        self.register_buffer("moments", torch.zeros(3), persistent=active)

    @property
    def deviation(self) -> Tensor:
        """The usual distance of a value from the centre."""
        return self.units[1].clone()

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self.units[0], outputs, self.deviation) if self.active else outputs

    def normalize(self, values: Tensor) -> Tensor:
        """The inverse of calling it."""
        return (values - self.units[0]) / self.deviation if self.active else values

    def convert(self, factor: float) -> None:
        """For rewards that are `factor` times as large from now on."""
        self.units *= factor
        self.moments[1] *= factor**2

    @torch.no_grad()
    def observe(self, batch: Batch) -> None:
        """Take in a batch's `rewards` and `discounts`. Later batches weigh more."""
        if not self.active:
            return
        (count, square, lost), centre = self.moments, self.units[0]
        rewards, losses, weights = batch["rewards"], 1 - batch["discounts"], batch["weights"]
        share, weights = 3 / (count + 3), weights / weights.sum().clamp(min=_TINY)
        lost = lost.lerp((weights * losses).sum(), share)
        ahead = 1 / lost.clamp(min=_LEAST_LOSS)  # how many steps a value sums
        centre = centre + share * ahead * (weights * (rewards - losses * centre)).sum()
        square = square.lerp((weights * (rewards - losses * centre).square()).sum(), share)
        deviation = torch.maximum((square * ahead / (2 - lost)).sqrt(), _FINEST * centre.abs())
        self.units.copy_(torch.stack([centre, deviation.where(deviation > 0, 1.0)]))
        self.moments.copy_(torch.stack([count + 1, square, lost]))
