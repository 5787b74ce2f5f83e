"""The head for actions that point at items, and for those that are chosen in stages."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.actions import CONTINUOUS, DISCRETE, ActionCode
from everyturn.core.models.batches import Batch, MethodError
from everyturn.core.models.layers import MLP, BatchHead
from everyturn.core.models.ragged import of_owner, pooled
from everyturn.core.spaces.masks import MASK
from everyturn.parts.sets.encoders import ITEM


class ActionHead(BatchHead):
    """Features [N, width] to `outputs`: the logits, the means of Box entries, and any others.

    Each stage has an MLP, which also reads the earlier parts of the batch's actions. For a pointer
    it gives a query, and an option's logit is the product of that with the item's features.
    """

    code: ActionCode
    encoder: Any

    def __init__(
        self, code: ActionCode, encoder: Any, outputs: int, head: Callable[[int, int], MLP]
    ) -> None:
        super().__init__()
        self.__dict__.update(code=code, encoder=encoder)  # the network owns the encoder
        counts = [*code.counts, *[1] * (outputs - code.logits)]
        stages = np.append(code.stages, np.zeros(len(counts) - len(code.stages), int))
        self._entries = [np.flatnonzero(stages == each).tolist() for each in np.unique(stages)]
        self._widths = [ITEM if i in code.pointers else n for i, n in enumerate(counts)]
        self.stages, inputs = nn.ModuleList(), 0
        for entries in self._entries:
            self.stages.append(head(inputs, width := sum(self._widths[i] for i in entries)))
            inputs += width

    def forward(self, features: Tensor, batch: Batch | None = None) -> Tensor:
        if batch is None:
            raise MethodError(
                "called net.actor(features), which is not enough for a pointer or a dependent "
                "action. Call net(batch), or net.distribution(batch, features)."
            )
        code, found, given = self.code, {}, [features]
        paths = dict.fromkeys(code.pointers.values())
        items = {path: self.encoder.items(batch["inputs"], path) for path in paths}
        for entries, stage in zip(self._entries, self.stages, strict=True):
            parts = stage(torch.cat(given, dim=1)).split([self._widths[i] for i in entries], dim=1)
            for entry, part in zip(entries, parts, strict=True):
                found[entry] = part
                if entry in code.pointers:
                    group, each = items[code.pointers[entry]]
                    found[entry] = _scores(part, group, each, code.counts[entry])
            if entries is not self._entries[-1]:
                given += self._chosen(entries, blank_actions(code, features) | batch, items)
        return torch.cat([found[entry] for entry in range(len(found))], dim=1)

    def _chosen(self, entries: list[int], batch: Any, items: Any) -> list[Tensor]:
        """What the batch's actions hold in some entries, or zeros where these do not apply."""
        code, discrete, found = self.code, batch[DISCRETE], []
        applies = code.given(batch.get(MASK), discrete)[1]
        for entry in entries:
            if entry in code.pointers:
                group, features = items[code.pointers[entry]]
                mine = of_owner(group, discrete[:, entry]) == group["places"]
                part = pooled(features * mine[:, None], group["owners"], discrete.shape[0])
            elif entry < len(code.counts):
                options = torch.arange(code.counts[entry], device=discrete.device)
                part = (discrete[:, entry, None] == options).float()
            else:
                part = batch[CONTINUOUS][:, entry - len(code.counts), None]
            found.append(part if applies is None else part * applies[:, entry, None])
        return found


def _scores(query: Tensor, group: Any, items: Tensor, options: int) -> Tensor:
    """[N, options], and 0 where a set has no such item."""
    rows, places = query.shape[0], group["places"]
    scores = (of_owner(group, query) * items).sum(1, keepdim=True) * ITEM**-0.5
    index = (group["owners"] * options + places).where(places < options, rows * options)
    return pooled(scores, index.clamp(max=rows * options), rows * options).reshape(-1, options)


def blank_actions(code: ActionCode, features: Tensor) -> dict[str, Tensor]:
    rows = features.shape[0]
    discrete = features.new_zeros(rows, len(code.counts), dtype=torch.int64)
    return {DISCRETE: discrete, CONTINUOUS: features.new_zeros(rows, code.continuous)}


@torch.no_grad()
def draw_in_stages(net: Any, batch: Batch, rng: Any) -> tuple[dict[str, Tensor], Tensor]:
    """Actions, and their joint log-probability [N]. Without `rng`, each stage takes its mode."""
    code, features = net.actions, net.features(batch)
    batch, choices = batch | blank_actions(code, features), len(code.counts)

    def noise(draw: str, like: Tensor) -> Any:
        return 0 if rng is None else like.new_tensor(getattr(rng, draw)(size=like.shape))

    for stage in range(code.stages.max() + 1):
        policy = net.distribution(batch, features)
        due = torch.tensor((code.stages == stage).tolist(), device=features.device)[None]
        due = due if policy.applies is None else due & policy.applies
        if choices:
            drawn = (policy.log_probs + noise("gumbel", policy.log_probs)).argmax(2)
            batch[DISCRETE] = drawn.where(due[:, :choices], batch[DISCRETE])
        if code.continuous:
            drawn = policy.mean + policy.log_std.exp() * noise("normal", policy.mean)
            batch[CONTINUOUS] = drawn.where(due[:, choices:], batch[CONTINUOUS])
    chosen = {name: batch[name] for name in (DISCRETE, CONTINUOUS) if batch[name].shape[1]}
    return chosen, policy.log_prob(batch)  # the last stage's outputs hold the earlier ones' too
