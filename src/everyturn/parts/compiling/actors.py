"""A policy's own acting, from its connectors to the draw, as one call."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from everyturn.core.collecting.shortcuts import Seats
from everyturn.core.envs.tick import Tick
from everyturn.core.experience.log import Log
from everyturn.core.models.noise import Noise
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling import ticks
from everyturn.parts.compiling.decisions import TracedPolicy
from everyturn.parts.compiling.memory import address_of
from everyturn.parts.compiling.rows import Plan, RowProgram
from everyturn.parts.compiling.stand_ins import Live

_LARGEST_BLOCK = 64


class CompiledActor:
    """Acts as `policy` does on `log` and its successors, for about `count` rows at a time.

    Raises an error of any kind if the policy's code cannot be traced.
    """

    def __init__(self, policy: Policy, log: Log, count: int) -> None:
        block = min(_LARGEST_BLOCK, 1 << (count - 1).bit_length())
        self._traced = traced = TracedPolicy(policy, log, block)
        self.name, self.spaces, self.identity = policy.name, policy.spaces, traced.identity
        self.refreshed, self._seed = traced.refreshed, log.noise_seed
        self._draws: list[tuple[bool, int]] = []  # whether each is normal, and its width
        given = [np.zeros(block, np.int64), *traced.examples(log)]
        read = range(2, len(given))
        self._chosen(*map(Live.of, given))  # to learn which numbers it draws
        given += [np.zeros((block, width), np.float32) for _, width in self._draws]
        self.program = RowProgram(self._chosen, given, block)
        written = len(log.actions) + len(self._extras)
        self.program.moves = [
            moves.READ_SECOND if self.identity else moves.UNMOVED,
            moves.UNMOVED,
            *[moves.READ_FIRST] * len(read),
            *(moves.NORMAL if normal else moves.UNIFORM for normal, _ in self._draws),
            moves.REQUIRE,
            *[moves.WRITE_FIRST] * written,
            *[moves.WRITE_LISTED] * len(log.actions),
        ]
        self._log_moves = [*read, *range(len(given) + 1, len(given) + 1 + written)]
        self.plans: list[Plan] = []
        self._rows: Array | None = None  # of the log that the plans point into
        self._leaves = [(x.shape, x.dtype) for x in policy.spaces.actions.leaves]
        self._sent: list[Array] = []  # where the first plan writes the actions to send
        self._count = -1  # of their rows
        self.add_plan()

    def _chosen(self, places: Any, *others: Any) -> list[Any]:
        """The policy's `act`, on stand-ins."""
        policy, block, given = self._traced.policy, self._traced.block, iter(others)
        decision = self._traced.decision(given, policy.explore, places)
        decision._noise = noise = _StandInNoise(block, given)
        sampled, extras = decision._made()
        layout = policy.spaces.actions
        sent = layout.split(policy.pipelines.for_env(dict(decision._seen), layout.join(sampled)))
        self._draws, self._extras = noise.draws, list(extras)
        # Where a number is not finite, the policy itself acts, and says what is wrong.
        boxes = (x for x, leaf in zip(sampled, layout.leaves, strict=True) if leaf.counts is None)
        sums = (abs(each.reshape(block, -1)).sum(1) for each in boxes)
        finite = functools.reduce(np.add, sums, np.zeros(block, np.float32)) < np.inf
        return [
            finite,
            *(x.astype(leaf.dtype) for x, leaf in zip(sampled, policy.sampled.leaves, strict=True)),
            *(x.astype(policy.inference.dtypes[name]) for name, x in extras.items()),
            *(x.astype(leaf.dtype) for x, leaf in zip(sent, layout.leaves, strict=True)),
        ]

    def add_plan(self) -> Plan:
        """For one more thread."""
        self.plans.append(plan := Plan(self.program, self._seed))
        self._traced.numbers.append(plan.inputs[1].numpy())
        self._rows = None
        self.refreshed(False)
        return plan

    def aim_at(self, log: Log) -> bool:
        """Point the plans into `log`. Returns False if that has got masks since."""
        if log.rows is not self._rows:
            if not log.extras.keys() >= {*self._extras}:
                return False
            columns = [
                *self._traced.columns(log),
                *log.actions,
                *[log.extras[x] for x in self._extras],
            ]
            for plan in self.plans:
                plan.columns[self._log_moves] = [*map(address_of, columns)]
            self._rows = log.rows
        return self._traced.masked or MASK not in log.extras

    def aim_lists(self, plan: Plan, places: Array | None, count: int) -> list[Array]:
        """New arrays [count, ...] for the actions to send. `places` has those of the agents."""
        sent = [np.empty((count, *shape), dtype) for shape, dtype in self._leaves]
        for move, column in enumerate(sent, -len(sent)):
            plan.columns[move] = address_of(column)
        if places is not None:
            plan.columns[0] = address_of(places)
        return sent

    def _own_plan(self, count: int) -> Plan:
        if count != self._count:
            self._sent, self._count = self.aim_lists(self.plans[0], None, count), count
        return self.plans[0]

    def act(self, log: Log, rows: Array) -> list[Array] | None:
        """Write the actions at `rows`, and return those to send. With None, the policy must act."""
        if not self.aim_at(log):
            return None
        plan, listed = self._own_plan(len(rows)), rows
        if self.identity:
            places, listed = self.identity.places_of(log.agent_id(rows)), np.arange(len(rows))
            plan.columns[0] = address_of(places)
        finite = moves.apply(plan.table, log.rows, rows, listed)
        return [*map(np.ndarray.copy, self._sent)] if finite else None

    def take(self, log: Log, tick: Tick, seats: Seats, answers: bool) -> list[Array] | bool:
        """Write a usual tick, whose observations the log has just beyond its size.

        Returns whether it did. With `answers`, it also acts if it can, and returns what to send.
        """
        places = tick.observations[0].places
        outcome = ticks.take(
            self._own_plan(len(places)).table,
            log.rows,
            log.size,
            log.payments,
            seats.writer,
            seats.slots,
            seats.clocks,
            tick.envs,
            places,
            tick.rewards,
            tick.terminated,
            tick.truncated,
            tick.all_terminated,
            tick.all_truncated,
            answers and not self.identity and self.aim_at(log),
        )
        if outcome == ticks.UNUSUAL:
            return False
        log.size += len(places)
        return [*map(np.ndarray.copy, self._sent)] if outcome == ticks.ANSWERED else True


class _StandInNoise(Noise):
    """Gives the inputs `noises` in turn, and then constants."""

    def __init__(self, rows: int, noises: Iterator[Any]) -> None:
        self._chosen, self._noises = np.arange(rows), noises
        self.draws: list[tuple[bool, int]] = []

    def _draw(self, normal: bool, width: int) -> Any:
        self.draws.append((normal, width))
        return next(self._noises, Live.of(np.full((len(self._chosen), width), 0.5, np.float32)))
