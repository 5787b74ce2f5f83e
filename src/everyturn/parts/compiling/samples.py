"""Rows of a replay buffer as the columns of a loss, in one call."""

from contextlib import suppress
from typing import Any

import numpy as np
import optree
import torch

from everyturn.core.experience.batch import NO_TIME
from everyturn.core.experience.columns import LOGP, OBSERVED
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import TIME_ADDED, spans
from everyturn.core.experience.rules import CLOSED
from everyturn.core.models.actions import CONTINUOUS
from everyturn.core.models.policy import Policy
from everyturn.core.replay.spans import Span
from everyturn.core.samplers.batcher import NOISES, Batcher
from everyturn.core.samplers.replay import would_take
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.kernels import kernel
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling.attributes import Attributes
from everyturn.parts.compiling.decisions import TracedPolicy
from everyturn.parts.compiling.memory import address_of
from everyturn.parts.compiling.rows import Plan, RowProgram

_MOST_BYTES = 2**22  # of the columns, unless one batch has more


class CompiledSamples:
    """Does what `batcher` does with rows of `log`, for up to `most` batches of `size` rows.

    `names` are the columns to make. Each read overwrites `columns`, which are tensors
    [self.most * size, ...]. `places` [self.most, size] has the rows of each batch, and `shares`
    their weights. Raises an error of any kind if the batcher cannot be traced.
    """

    _nesting: Any  # of the columns that the program makes

    def __init__(
        self, batcher: Batcher, log: Log, names: list[str], span: Span, size: int, most: int
    ) -> None:
        self._batcher, self._span, self._size, self._extras = batcher, span, size, len(log.extras)
        connectors = batcher.policy.pipelines.env_to_module
        self._attributes = Attributes([], connectors) if connectors else None
        self._cuts: _Cuts | None = None
        if span.follows and batcher.policy.can_be_compiled():
            with suppress(Exception):
                self._cuts = _Cuts(batcher.policy, log)
        self._noises = [name for name in names if name in NOISES]
        self._names = [x for x in names if x not in (*NOISES, "rewards", "discounts")]
        self._masks = [MASK] * (MASK in log.extras)
        self._own = [x for x in log.extras if x in names and x not in OBSERVED]
        block = min(size, 64)
        given = [np.zeros((block, *x.shape[1:]), x.dtype) for x in self._read(log)]
        program, later = RowProgram(self._made, given, block), len(log.obs) + len(self._masks)
        program.moves = [moves.READ_SECOND] * later + [moves.READ_FIRST] * (len(given) - later)
        program.moves += [moves.WRITE_LISTED] * self._nesting.num_leaves
        self._plan, self._rows = Plan(program), log.rows[:0]
        row_bytes = sum(each.nbytes for each in self._plan.outputs) // block
        self.most = most = max(1, min(most, _MOST_BYTES // max(size * row_bytes, 1)))
        self.places = np.arange(most * size).reshape(most, size)
        self.shares = np.full((most, size), 1 / np.float32(size), np.float32)
        self._uncut = np.full(most * size, span.n_step)
        made = [x.new_zeros(most * size, *x.shape[1:]) for x in self._plan.outputs]
        self._plan.columns[len(given) :] = [each.data_ptr() for each in made]
        self.columns: dict[str, Any] = dict(self._nesting.unflatten(made))
        self._sums = np.zeros((2, most * size), np.float32)
        self.columns["rewards"], self.columns["discounts"] = torch.from_numpy(self._sums)
        width = self.columns[CONTINUOUS].shape[1] if self._noises else 0
        noise = np.zeros((len(self._noises), most, size, width), np.float32)
        self._noise = [each for batch in noise.swapaxes(0, 1) for each in batch]  # as it is drawn
        self.columns |= zip(self._noises, torch.from_numpy(noise).flatten(1, 2), strict=True)

    def _read(self, log: Log) -> list[Array]:
        seen = [*log.obs, *(log.extras[name] for name in self._masks)]
        return [*seen, *seen, *log.actions, *(log.extras[name] for name in self._own)]

    def _made(self, *stand_ins: Any) -> list[Any]:
        policy, given = self._batcher.policy, iter(stand_ins)
        steps: dict[str, Any] = {"agent_id": np.empty(len(stand_ins[0]), object)}
        for prefix in ("new_", ""):
            obs = [next(given) for _ in policy.spaces.obs.leaves]
            steps[f"{prefix}obs"] = policy.spaces.obs.join(obs)
            steps |= {prefix + name: next(given) for name in self._masks}
        steps["actions"] = policy.sampled.join([next(given) for _ in policy.sampled.leaves])
        steps = policy.pipelines.for_both_ends(steps | dict(zip(self._own, given, strict=True)))
        found: Any = self._batcher.in_single_precision(steps, self._names)
        leaves, self._nesting = optree.tree_flatten(found)
        return leaves

    def fits(self, log: Log) -> bool:
        changed = self._attributes and (self._attributes.added() or self._attributes.changed())
        return len(log.extras) == self._extras and not changed

    def read(self, log: Log, rows: Array) -> None:
        """Fill the columns with the spans that begin at `rows` [M * size]."""
        if log.rows is not self._rows:
            self._rows, addresses = log.rows, [*map(address_of, self._read(log))]
            self._plan.columns[: len(addresses)] = addresses
        span = self._span
        if self._cuts and not self._cuts.traced.refreshed(self._batcher.updaters[0].checking):
            self._cuts = None
        if self._cuts:
            most = self._cuts.most(log, rows, span.n_step)
        else:
            most = span.most(log, rows) if span.follows else self._uncut[: len(rows)]
        added, times = log.extras.get(TIME_ADDED, NO_TIME), span.discount.times_in(log)
        stored = log.rows, log.payments, added, times
        _read(self._plan.table, self._sums, *stored, rows, most, *span.discount)
        for each in self._noise[: len(self._noises) * len(rows) // self._size]:
            self._batcher.rng.standard_normal(dtype=np.float32, out=each)


class _Cuts:
    """`Span.most`, for a span that goes on while the policy `would_take` its actions."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self.traced = traced = TracedPolicy(policy, log, 48)
        taken = [np.zeros((traced.block, *x.shape[1:]), x.dtype) for x in self._taken(log)]

        def follows(*stand_ins: Any) -> list[Any]:
            decision = traced.decision(given := iter(stand_ins), False)
            *actions, action_logp = given
            return [would_take(decision, actions, action_logp)]

        program = RowProgram(follows, given := [*traced.examples(log), *taken], traced.block)
        program.moves = [moves.UNMOVED, *[moves.READ_FIRST] * (len(given) - 1), moves.WRITE_LISTED]
        self._plan, self._rows = Plan(program), log.rows[:0]
        traced.numbers.append(self._plan.inputs[0].numpy())

    @staticmethod
    def _taken(log: Log) -> list[Array]:
        return [*log.actions, log.extras[LOGP]]

    def most(self, log: Log, rows: Array, n_step: int) -> Array:
        if log.rows is not self._rows:
            self._rows, columns = log.rows, [*self.traced.columns(log), *self._taken(log)]
            self._plan.columns[1:-1] = [*map(address_of, columns)]
        _follow(self._plan.table, log.rows, rows, n_step, most := np.ones(len(rows), np.int64))
        return most


@kernel
def _follow(plan: Array, rows: Array, firsts: Array, n_step: int, most: Array) -> None:
    """Add to `most` the later steps that the plan lets through. It asks only about those."""
    going, steps, answers = np.arange(len(firsts)), firsts.copy(), np.ones(len(firsts), np.bool_)
    plan[-1, moves.COLUMN], count = answers.ctypes.data, len(firsts)
    for _ in range(n_step - 1):
        asked = 0
        for i in range(count):
            if answers[i] and rows[rows[steps[i]].next].status == CLOSED:
                going[asked], steps[asked], asked = going[i], rows[steps[i]].next, asked + 1
        moves.apply(plan, rows, steps[:asked], steps)
        count = asked
        for i in range(count):
            most[going[i]] += answers[i]


@kernel
def _read(
    plan: Array,
    sums: Array,
    rows: Array,
    payments: Array,
    time_added: Array,
    times: Array,
    firsts: Array,
    most: Array,
    gamma: float,
    by_tick: bool,
    horizon: float,
) -> None:
    integers, floats, _, _ = spans(
        rows, payments, time_added, times, firsts, most, gamma, by_tick, horizon
    )
    for i in range(len(firsts)):
        sums[0, i], sums[1, i] = floats[0, i], floats[1, i]
    moves.apply(plan, rows, firsts, integers[0])
