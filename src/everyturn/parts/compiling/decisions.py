"""A policy's own code, from its connectors to its actor, on stand-ins for arrays."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from everyturn.core.connectors.identity import AGENT_ONE_HOT, ObserveId
from everyturn.core.experience.log import Log
from everyturn.core.models.acting import Decision, Inference
from everyturn.core.models.modules import Structure
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array, Tree, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.parts.compiling.attributes import Addresses, Attributes
from everyturn.parts.compiling.stand_ins import Live


class TracedPolicy:
    """For the rows of logs like `log`. It knows what a program that is traced from it rests on."""

    def __init__(self, policy: Policy, log: Log, block: int) -> None:
        self.policy, self.block, self.masked = policy, block, MASK in log.extras
        connectors = policy.pipelines.env_to_module
        self.identity = next((x for x in connectors if isinstance(x, ObserveId)), None)
        self._names = list(policy.scheduled)
        self._truths: dict[str, bool] = {}  # of the scheduled numbers that the actor branched on
        self.numbers: list[Array] = []  # where the programs read the scheduled numbers
        self._structure, self._addresses = Structure(policy.network), Addresses(policy.network)
        self._attributes = Attributes([policy.network], connectors + policy.pipelines.module_to_env)

    def columns(self, log: Log) -> list[Array]:
        """Those that the policy reads."""
        return [*log.obs, log.extras[MASK]] if self.masked else log.obs

    def examples(self, log: Log) -> list[Array]:
        """Like the first arguments of `decision`: the scheduled numbers, and then the columns."""
        read = [np.zeros((self.block, *x.shape[1:]), x.dtype) for x in self.columns(log)]
        return [np.zeros(len(self._names), np.float32), *read]

    def decision(self, given: Iterator[Any], explore: bool, places: Any = None) -> Decision:
        """It takes what it needs from `given`. `places` are those of the agents, for `identity`."""
        policy, numbers, obs = self.policy, next(given), self.policy.spaces.obs
        seen = {"obs": obs.join([next(given) for _ in obs.leaves])}
        seen["agent_id"] = np.empty(self.block, object)
        if self.masked:
            seen[MASK] = next(given)
        if self.identity:
            one_hot = places[:, None] == np.arange(len(policy.trial_input.agents))
            seen[AGENT_ONE_HOT] = one_hot.astype(np.float32)
        scheduled: Any = {
            name: _Scheduled(numbers.tensor[i], name, policy.scheduled, self._truths)
            for i, name in enumerate(self._names)
        }
        inference = copy.copy(policy.inference)
        inference.__class__ = _StandInInference
        seen = policy.pipelines.for_model(seen)
        return Decision(inference, seen, self.block, None, explore, scheduled)

    def _changed(self) -> bool:
        attributes = self._attributes.added() or bool(self._attributes.changed())
        return attributes or self._structure.changed() or self._addresses.changed()

    def refreshed(self, checking: bool) -> bool:
        """Pass on the scheduled numbers. Returns False if the programs no longer hold.

        Without `checking`, the network and connectors are taken to be unchanged but for values.
        """
        scheduled = self.policy.scheduled
        if len(scheduled) != len(self._names) or (checking and self._changed()):
            return False
        for name, truth in self._truths.items():
            if bool(scheduled[name]) != truth:
                return False
        for numbers in self.numbers:
            numbers[:] = [*scheduled.values()]
        return True


class _Scheduled(Live):
    """A scheduled number, which is an input of the program. A branch on it is noted in `truths`."""

    def __init__(
        self, tensor: Tensor, name: str, now: Mapping[str, float], truths: dict[str, bool]
    ) -> None:
        super().__init__(tensor)
        self._name, self._truth, self._truths = name, bool(now[name]), truths

    def __bool__(self) -> bool:
        return self._truths.setdefault(self._name, self._truth)


class _StandInInference(Inference):
    in_numpy = False

    def tensors(self, arrays: Tree) -> Tree:
        return tree_map(Live.bare, arrays)

    def array(self, values: Any) -> Any:
        return Live(values.detach()) if isinstance(values, Tensor) else values
