"""The episodes that an offline algorithm never trains on, and its loss on them."""

import copy
import hashlib
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch

from everyturn.core.experience.log import Log
from everyturn.core.learning.algorithm import Loss, Update, data_of
from everyturn.core.learning.learner import Learner
from everyturn.core.samplers.base import NewSteps
from everyturn.core.samplers.peers import ALONE
from everyturn.core.spaces.layout import Array
from everyturn.core.training.generators import generators_restored
from everyturn.core.training.learners import Learners
from everyturn.parts.datasets.mixing import Part, excerpt
from everyturn.parts.datasets.parquet import Dataset

FEWEST_EPISODES = 20  # a smaller dataset is trained on whole
_STEPS = 4096  # about so many are kept for the loss
_WAIT = 16  # times as many steps are trained on between two reports


def lots_of(log: Log, rows: Array) -> Array:
    """[N]: a number from 0 to 1 for each step's episode. Those below a share are held out.

    It follows from the id alone, and so is the same in any run, file and list of datasets.
    """
    codes, places = np.unique(log.rows["episode"][rows], return_inverse=True)
    ids = (re.sub(r" \(\d+\)$", "", str(each)) for each in log.ids.values[codes])
    digests = (hashlib.sha256(each.encode(errors="replace")).digest()[:6] for each in ids)
    return np.array([int.from_bytes(each) / 2**48 for each in digests])[places]


class HeldOut:
    """Takes the held-out episodes out of a dataset's steps, and keeps a sample of them."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._enough = dataset, len(dataset) >= FEWEST_EPISODES
        self._parts: dict[str, list[Part]] = defaultdict(list)
        self._seen, self._kept = Counter[str](), Counter[str]()
        self._reported_at = -np.inf

    def rest_of(self, part: Part, share: float) -> Part:
        if not (share and self._enough):
            return part
        name, lots = part.policy, lots_of(part.log, part.rows)
        self._seen[name] += len(lots)
        due = -(-self._seen[name] * _STEPS // self._dataset.agent_steps) - self._kept[name]
        if due > 0 and (held := np.sort(lots[lots < share])).size:
            rows = part.rows[lots <= held[:due][-1]]
            self._parts[name].append(excerpt(part._replace(rows=rows)))
            self._kept[name] += len(rows)
        return part._replace(rows=part.rows[lots >= share])

    def metrics(self, learners: Learners, steps: int, last: bool) -> dict[str, Any]:
        """By policy. To keep the cost low, only some rows of metrics have them, and the `last`."""
        if not last and steps < self._reported_at + _WAIT * self._kept.total():
            return {}
        self._reported_at = steps
        learners.get_state()  # with `learners=`, this brings the target networks here up to date
        return {name: _losses(learners[name], parts) for name, parts in self._parts.items()}


@generators_restored()
@torch.no_grad()
def _losses(learner: Learner, parts: list[Part]) -> dict[str, float]:
    """The metrics of the algorithm's loss. Whatever that changes in the policy is undone."""
    policy, batcher, update = learner.policy, copy.copy(learner.batcher), Update(None)
    vars(batcher).update(rng=np.random.default_rng(0), scalars={}, peers=ALONE)
    batcher.fits_statistics, state = False, policy.get_state()
    update._target, update.scheduled = learner.updater.context._target, policy.scheduled
    totals, rows = defaultdict[str, float](float), 0
    try:
        for part in parts if policy.state_size else ():
            policy.recall(part.log, part.rows)
        sampler = data_of(policy.algorithm).replace(batch_size=_STEPS)._started(batcher)
        sampler.add(NewSteps([learner._with_columns(part.log) for part in parts], batcher))
        for batch in sampler.batches():
            loss = policy.algorithm.loss(policy.network, batch, update)
            rows += (count := batch._gradient_weight)
            for name, each in (loss.metrics if isinstance(loss, Loss) else {"loss": loss}).items():
                totals[name] += count * float(batch.mean(each) if each.ndim else each)
    finally:
        policy.set_state(state)
    return {f"held_out_{name}": total / rows for name, total in totals.items()}
