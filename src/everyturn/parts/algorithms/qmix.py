"""QMIX (Rashid et al. 2018) and VDN (Sunehag et al. 2018), with TD(lambda) targets."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from everyturn import DQN, UsageError
from everyturn import toolkit as tk

_MIXING = 32  # the width of the mixing layer
_HYPER = 64  # the width of the networks that give its weights


class Sum(nn.Module):
    """VDN's mixer."""

    def forward(self, values: Tensor, batch: tk.Batch) -> Tensor:
        return values.sum(1)


class Mixer(nn.Module):
    """The team's value [N], which rises with each of its members' `values` [N, A].

    Its weights come from the global state, and from which members act.
    """

    def __init__(self, members: int, state_width: int) -> None:
        super().__init__()
        self.read = nn.Linear(state_width + members, 2 * _HYPER + 2 * _MIXING)
        self.first, self.second = nn.Linear(_HYPER, members * _MIXING), nn.Linear(_HYPER, _MIXING)
        self.base = nn.Linear(_MIXING, 1)

    def forward(self, values: Tensor, batch: tk.Batch) -> Tensor:
        read = self.read(torch.cat([batch["global_state"], batch["acting"].float()], dim=1))
        first, second, base = read[:, _MIXING:].relu().split([_HYPER, _HYPER, _MIXING], dim=1)
        weights = self.first(first).abs().unflatten(1, (-1, _MIXING))
        hidden = functional.elu((values[:, :, None] * weights).sum(1) + read[:, :_MIXING])
        return (hidden * self.second(second).abs()).sum(1) + self.base(base).squeeze(1)


class QMIX(DQN):
    """QMIX and VDN, off-policy algorithms for a team whose members have discrete actions.

    See [its settings](settings.md#qmix).
    """

    pure_loss = True

    lr: tk.Schedule = 1e-3
    hidden: tk.Hidden = (64, 64)
    """The widths of the hidden layers of each member's network."""
    batch_size: Annotated[tk.Count, Field(le=10_000_000)] = 256
    """The number of the team's joint steps in each update. `buffer_size` counts joint steps too."""
    train_every: tk.Count = 16
    n_step: Annotated[tk.Count, tk.Needs(None)] = 1
    """QMIX uses `td_lambda` in place of n-step returns."""
    hindsight: Annotated[tk.Share, tk.Needs(None)] = 0.0
    """QMIX has no hindsight replay."""
    sequence_length: Annotated[tk.Count, Field(le=65_536)] = 8
    """Replay draws sequences of up to this many joint steps, whether or not the model is
    recurrent.
    """
    mixer: Annotated[Literal["qmix", "vdn"], tk.Fixed] = "qmix"
    """The mixer combines the members' Q-values into the team's. "qmix" uses a monotonic network,
    and "vdn" uses their sum.
    """
    td_lambda: tk.Share = 0.6
    """The lambda of the TD(lambda) targets within a sequence. At 0, they are one-step targets."""

    def data(self) -> tk.Replay:
        data = super().data().replace(joint=True, num_envs=8, n_step=1, columns=())
        return data.with_columns("global_state") if self.mixer == "qmix" else data

    def central_network(self, members: int, state_width: int) -> nn.Module:
        return Mixer(members, state_width) if self.mixer == "qmix" else Sum()

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        """The team has the scale of its first policy, and the mixer works in standard units."""
        taken, best, strayed, scale = [], [], [], self._scale_of(net.policies[0])
        scale.observe(batch)
        for number, steps in batch.policies.items():
            member, standard = net.policies[number], self._scale_of(net.policies[number]).normalize
            q, actions = standard(member.q(steps)), steps["discrete"]
            taken.append(self._value_of(actions, self._by_entry(member, q)))
            with torch.no_grad():
                target_q = standard(update.target.policies[number].q(steps))
                greedy = self._by_entry(member, q if self.double else target_q, steps).argmax(2)
                best.append(self._value_of(greedy, self._by_entry(member, target_q)))
                strayed.append((greedy != actions).any(1))
        values = scale(net.central(batch.by_member(taken), batch))
        with torch.no_grad():
            later, continues = batch.next, batch["continues"]
            new_values = scale(update.target.central(later.by_member(best), later))
            if self.cut_traces:
                continues = continues & ~later.by_member(strayed).any(1)
            columns = batch["rewards"], new_values, batch["discounts"], continues
            rewards, later_values, discounts, linked = (
                each.view(self.sequence_length, -1) for each in columns
            )
            targets = tk.td_lambda(rewards, later_values, discounts, linked, self.td_lambda)
        return self._squared_error(batch, values, targets.flatten(), scale.deviation)

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        raise UsageError("QMIX values a whole team, so it has no value for one member.")
