"""A policy's own acting, from its connectors to the draw, as one call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from everyturn.core.collecting.shortcuts import Seats
from everyturn.core.connectors.identity import AGENT_ONE_HOT, ObserveId
from everyturn.core.envs.tick import Tick
from everyturn.core.experience.log import Log
from everyturn.core.models.acting import Decision, Inference
from everyturn.core.models.modules import Structure
from everyturn.core.models.noise import Noise
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array, Tree, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling import ticks
from everyturn.parts.compiling.attributes import Attributes
from everyturn.parts.compiling.memory import address_of
from everyturn.parts.compiling.rows import Plan, RowProgram
from everyturn.parts.compiling.stand_ins import Live

_LARGEST_BLOCK = 64


class CompiledActor:
    """Acts as `policy` does on `log` and its successors, for about `count` rows at a time.

    Raises an error of any kind if the policy's code cannot be traced.
    """

    def __init__(self, policy: Policy, log: Log, count: int) -> None:
        self._policy, self._masked, self._seed = policy, MASK in log.extras, log.noise_seed
        self.name, self.spaces = policy.name, policy.spaces
        self._names = list(policy.scheduled)
        self._truths: dict[str, bool] = {}  # of the scheduled numbers that the actor branched on
        self._draws: list[tuple[bool, int]] = []  # whether each is normal, and its width
        self.identity = next(
            (x for x in policy.pipelines.env_to_module if isinstance(x, ObserveId)), None
        )
        block = self._block = min(_LARGEST_BLOCK, 1 << (count - 1).bit_length())
        read = [np.zeros((block, *x.shape[1:]), x.dtype) for x in self._read(log)]
        given = [*read, np.zeros(block, np.int64), np.zeros(len(self._names), np.float32)]
        self._chosen(*(Live.of(each) for each in given))  # to learn which numbers it draws
        given += [np.zeros((block, width), np.float32) for _, width in self._draws]
        self.program = RowProgram(self._chosen, given, block)
        written = len(log.actions) + len(self._extras)
        self.program.moves = [
            *[moves.READ_FIRST] * len(read),
            moves.READ_SECOND if self.identity else moves.UNMOVED,
            moves.UNMOVED,
            *(moves.NORMAL if normal else moves.UNIFORM for normal, _ in self._draws),
            moves.REQUIRE,
            *[moves.WRITE_FIRST] * written,
            *[moves.WRITE_LISTED] * len(log.actions),
        ]
        self._agents_move, self._numbers_move = len(read), len(read) + 1
        self._log_moves = [*range(len(read)), *range(len(given) + 1, len(given) + 1 + written)]
        self.plans: list[Plan] = []
        self._numbers: list[Array] = []
        self._rows: Array | None = None  # of the log that the plans point into
        self._leaves = [(x.shape, x.dtype) for x in policy.spaces.actions.leaves]
        self._modules = [*map(vars, policy.network.modules())]
        self._tensors = [*policy.network.parameters(), *policy.network.buffers()]
        self._structure, self._attributes = Structure(policy.network), Attributes([policy.network])
        self._marks = self._marks_now()
        self.add_plan()
        self.refreshed()

    def _read(self, log: Log) -> list[Array]:
        return [*log.obs, log.extras[MASK]] if self._masked else log.obs

    def _chosen(self, *given: Any) -> list[Any]:
        """The policy's `act`, on stand-ins."""
        policy, spaces = self._policy, self._policy.spaces
        count = len(spaces.obs.leaves)
        seen = {"obs": spaces.obs.join(given[:count]), "agent_id": np.empty(self._block, object)}
        if self._masked:
            seen[MASK] = given[count]
        places, numbers, *noises = given[count + self._masked :]
        if self.identity:
            one_hot = places[:, None] == np.arange(len(policy.trial_input.agents))
            seen[AGENT_ONE_HOT] = one_hot.astype(np.float32)
        seen = policy.pipelines.for_model(seen)
        scheduled: Any = {
            name: _Scheduled(numbers.tensor[i], name, policy.scheduled, self._truths)
            for i, name in enumerate(self._names)
        }
        inference = copy.copy(policy.inference)
        inference.__class__ = _StandInInference
        decision = Decision(inference, seen, self._block, None, policy.explore, scheduled)
        decision._noise = noise = _StandInNoise(self._block, noises)
        sampled, extras = decision._made()
        layout = spaces.actions
        sent = layout.split(policy.pipelines.for_env(seen, layout.join(sampled)))
        self._draws, self._extras = noise.draws, list(extras)
        # Where a number is not finite, the policy itself acts, and says what is wrong.
        boxes = (x for x, leaf in zip(sampled, layout.leaves, strict=True) if leaf.counts is None)
        sums = (abs(each.reshape(self._block, -1)).sum(1) for each in boxes)
        finite = functools.reduce(np.add, sums, np.zeros(self._block, np.float32)) < np.inf
        return [
            finite,
            *(x.astype(leaf.dtype) for x, leaf in zip(sampled, policy.sampled.leaves, strict=True)),
            *(x.astype(policy.inference.dtypes[name]) for name, x in extras.items()),
            *(x.astype(leaf.dtype) for x, leaf in zip(sent, layout.leaves, strict=True)),
        ]

    def add_plan(self) -> Plan:
        """For one more thread."""
        self.plans.append(plan := Plan(self.program, self._seed))
        self._numbers.append(plan.inputs[self._numbers_move].numpy())
        self._numbers[-1][:], self._rows = self._numbers[0], None
        return plan

    def _marks_now(self) -> list[int]:
        return [*map(len, self._modules), *map(Tensor.data_ptr, self._tensors)]

    def refreshed(self) -> bool:
        """Take on the scheduled numbers. Returns False if the policy has changed otherwise."""
        scheduled = self._policy.scheduled
        if self._structure.changed() or self._attributes.changed():
            return False
        for name, truth in self._truths.items():
            if bool(scheduled[name]) != truth:
                return False
        values = [*scheduled.values()]
        if len(values) != len(self._names) or self._marks_now() != self._marks:
            return False
        for numbers in self._numbers:
            numbers[:] = values
        return True

    def aim_at(self, log: Log) -> bool:
        """Point the plans into `log`. Returns False if that has got masks since."""
        if log.rows is not self._rows:
            if not log.extras.keys() >= {*self._extras}:
                return False
            columns = [*self._read(log), *log.actions, *[log.extras[x] for x in self._extras]]
            for plan in self.plans:
                plan.columns[self._log_moves] = [*map(address_of, columns)]
            self._rows = log.rows
        return self._masked or MASK not in log.extras

    def aim_lists(self, plan: Plan, places: Array | None, count: int) -> list[Array]:
        """New arrays [count, ...] for the actions to send. `places` has those of the agents."""
        sent = [np.empty((count, *shape), dtype) for shape, dtype in self._leaves]
        for move, column in enumerate(sent, -len(sent)):
            plan.columns[move] = address_of(column)
        if places is not None:
            plan.columns[self._agents_move] = address_of(places)
        return sent

    def act(self, log: Log, rows: Array) -> list[Array] | None:
        """Write the actions at `rows`, and return those to send. With None, the policy must act."""
        if not self.aim_at(log):
            return None
        places = self.identity.places_of(log.agent_id(rows)) if self.identity else None
        sent = self.aim_lists(plan := self.plans[0], places, len(rows))
        listed = rows if places is None else np.arange(len(rows))
        return sent if moves.apply(plan.table, log.rows, rows, listed) else None

    def take(self, log: Log, tick: Tick, seats: Seats, answers: bool) -> list[Array] | bool:
        """Write a usual tick, whose observations the log has just beyond its size.

        Returns whether it did. With `answers`, it also acts if it can, and returns what to send.
        """
        plan, places = self.plans[0], tick.observations[0].places
        answers = answers and not self.identity and self.aim_at(log)
        sent = self.aim_lists(plan, None, len(places)) if answers else True
        arrays = tick.envs, places, tick.rewards, tick.terminated, tick.truncated
        outcome = ticks.take(
            plan.table,
            log.rows,
            log.size,
            log.payments,
            seats.writer,
            seats.slots,
            seats.clocks,
            (*arrays, tick.all_terminated, tick.all_truncated),
            answers,
        )
        if outcome == ticks.UNUSUAL:
            return False
        log.size += len(places)
        return sent if outcome == ticks.ANSWERED else True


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


class _StandInNoise(Noise):
    """Gives the inputs `noises` in turn, and then constants."""

    def __init__(self, rows: int, noises: list[Any]) -> None:
        self._chosen, self._noises = np.arange(rows), iter(noises)
        self.draws: list[tuple[bool, int]] = []

    def _draw(self, normal: bool, width: int) -> Any:
        self.draws.append((normal, width))
        return next(self._noises, Live.of(np.full((len(self._chosen), width), 0.5, np.float32)))
