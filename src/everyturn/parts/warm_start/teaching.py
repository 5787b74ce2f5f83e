"""From logs to live: a policy that was trained offline teaches a new one of any algorithm.

The lesson is one loss, the KL divergence of the new network's `distribution` from the teacher's. A
network that cannot take over the weights first learns it on a dataset. It then stays in every
update for a while, so that a critic that knows nothing yet cannot lead the actor astray.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.core.learning.algorithm import Algorithm, data_of
from everyturn.core.models.batches import Batch, rows_of
from everyturn.core.models.distributions import HALF_LOG_TAU
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.records import restored, spaces_in
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.codec import UserCode
from everyturn.errors import UsageError, noted

EXPLORATION = {"epsilon", "entropy_share", "target_entropy"}  # the settings of DQN and SAC
_LEAST_ENTROPY = -2.5  # of a Box entry, since the clone of a rule may have none left
_OBSERVATIONS, _UPDATES, _BATCH = 50_000, 1500, 256


def is_offline(form: Any) -> bool:
    """Whether a stored algorithm is a built-in one that learns from a dataset alone."""
    return not isinstance(form, UserCode) and data_of(config_io.class_of(form["algo"])())._offline


def goes_live(algorithm: Algorithm) -> bool:
    data = data_of(algorithm)
    return not (data._offline or data.joint or data.search)


def exploration_after(record: Mapping[str, Any]) -> dict[str, float]:
    """Those of `EXPLORATION` that suit the actions of a stored policy."""
    found: dict[str, float] = {}
    if any(leaf.counts is not None for leaf in spaces_in(record).actions.leaves):
        found |= {"epsilon": 0.02, "entropy_share": 0.05}
    if (log_std := record["state"]["weights"].get("log_std")) is not None:
        entropies = np.clip(log_std + 0.5 + HALF_LOG_TAU, _LEAST_ENTROPY, -1)
        found["target_entropy"] = float(entropies.sum())
    return found


class Teacher:
    """The stored policy of a `record`. It reads the inputs of its `pupil`, which are the same."""

    def __init__(self, record: Mapping[str, Any], pupil: Policy) -> None:
        keys = (key for key, each in record["recipe"].items() if config_io.code_in(each))
        code = {key: getattr(pupil.recipe, key) for key in keys}
        policy = restored(pupil.name, record, code, None).resized(pupil.spaces)
        policy.inference.place(pupil.inference.device)
        self._pupil, self._network = pupil, policy.network.requires_grad_(False)

    def distance(self, net: Any, batch: Batch) -> Tensor:
        """[N]"""
        network: Any = self._network
        with torch.no_grad():
            taught = network.distribution(Batch(batch))
        return taught.kl(net.distribution(batch))

    def distil(self, dataset: Any, seed: np.random.SeedSequence) -> None:
        """Train the pupil to choose as the teacher does, on the observations of a dataset."""
        pupil, rng = self._pupil, np.random.default_rng(seed)
        with noted("start_from needs the observations of a dataset here. Name one with dataset=."):
            batches, sizes = _observations(pupil, dataset, rng)
        weights = [each for each in pupil.network.parameters() if each.requires_grad]
        optimizer, updates = torch.optim.Adam(weights), min(_UPDATES, 500 + sum(sizes))
        for update, i in enumerate(rng.choice(len(sizes), updates, p=sizes / sum(sizes))):
            rows = torch.from_numpy(rng.integers(sizes[i], size=_BATCH)).to(pupil.inference.device)
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - update / updates)
            with torch.enable_grad():
                self.distance(pupil.network, Batch(rows_of(batches[i], rows))).mean().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()


def _observations(policy: Policy, folder: Any, rng: np.random.Generator) -> tuple[list[Batch], Any]:
    """An even sample, in some batches, and their sizes."""
    from everyturn.parts.datasets.parquet import read_dataset  # which needs an extra

    dataset, batches, sizes = read_dataset(folder), [], []
    dataset._adopt_labels([policy.spaces])
    for parts in dataset._steps_for(_OBSERVATIONS, None, rng):
        for log, rows in parts:
            spaces: Any = log.obs_layout.space, log.action_layout.space
            if policy.spaces.fits(AgentSpaces.shared(*spaces)):
                batches.append(policy.inference.batch(policy.see(policy.adopt(log), rows)))
                sizes.append(len(rows))
    if not sizes:
        raise UsageError(f"{dataset} has no steps with the {policy.spaces} of {policy.name!r}.")
    return batches, np.array(sizes)
