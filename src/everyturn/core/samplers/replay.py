"""The sampler that keeps a replay buffer, and when it draws from that."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from everyturn.core import seams
from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.columns import GLOBAL_STATE, LOGP, STATE_IN
from everyturn.core.experience.log import Log
from everyturn.core.models.acting import TAKEN, Decision
from everyturn.core.models.actions import CONTINUOUS, DISCRETE
from everyturn.core.models.batches import CPU, Batch, as_tensors
from everyturn.core.models.encoders import LeafEncoder
from everyturn.core.replay.buffer import refitted
from everyturn.core.replay.shards import SHARDS, absorb
from everyturn.core.replay.spans import Span, fold
from everyturn.core.samplers.base import NewSteps, Sampler
from everyturn.core.samplers.runs import NEW_STATE, BatchRun, Pass
from everyturn.core.samplers.stored import StoredSteps, mean_errors, sequence_columns
from everyturn.core.settings import BatchSize, Count, Needs, Schedule, Share, Whole, value_at
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import kernel

_STRETCH = 1024  # ticks of an episode that one of several learners stores in a row
_ROWS_IN_A_RUN = 8192
_BYTES_TO_FIT = 2**21  # of the steps that the statistics of the inputs are fitted to at once
_NO_COLUMN = np.zeros((0, 0), np.float32)
LARGEST = 1e15  # the square of a sum of such numbers still fits in single precision
_MORE_THAN_HALF = -0.69  # as a log-probability


class Replay(Sampler):
    """Off-policy data: batches from a replay buffer. `OffPolicy` documents the shared settings.

    One pass has the batches of all updates that are due in the round.
    """

    _replays: ClassVar[bool] = True
    _needs_start: ClassVar[bool] = True

    num_envs: Count = 1
    steps: Annotated[Count, Needs(None)] = 1
    prepare_each_epoch: Annotated[bool, Needs(None)] = False
    batch_size: BatchSize = 256
    train_every: Count = 1
    updates: Count = 1
    n_step: Count = 1
    buffer_size: Count = 100_000
    learning_starts: Whole = 1000
    prioritized: bool = False
    priority_alpha: Share = 0.6
    priority_beta: Schedule = 0.4
    hindsight: Share = 0.0
    recency: Annotated[float, Field(ge=0, le=100)] = 0.0
    """A step is drawn in proportion to its place by age to this power, so 0 is uniform."""
    cut_traces: bool = False
    """If true, an n-step row ends before the first later step whose action is not the one that the
    actor would now choose without exploring. It needs discrete actions.
    """
    sequence_length: Count | None = None
    """If set, a batch holds sequences of up to this many steps. Its rows are ordered by step and
    then by sequence.
    """
    burn_in: Whole = 0
    """The number of steps before each sequence that a recurrent network runs over, with no
    gradient, to refresh its stored state.
    """

    def _for_one_of(self, learners: int) -> Self:
        sizes = {
            name: -(-getattr(self, name) // learners) for name in ("batch_size", "buffer_size")
        }
        kind = seams.with_hindsight(type(self)) if self.hindsight else type(self)
        return kind.like(self, **sizes)

    def _ticks(self, num_envs: int) -> int:
        return max(1, self.train_every // num_envs)

    @property
    def reads_env(self) -> bool:
        return bool(self.hindsight)

    @property
    def _keeps_no_log(self) -> bool:
        return type(self) is Replay and not (self.whole_episodes or self.joint)

    def start(self) -> None:
        batcher = self._batcher
        self._require_possible()
        batcher.peers.set_apart(self.rng)
        for updater in batcher.updaters:
            updater.prioritized = self.prioritized
        alpha = self.priority_alpha * (self.prioritized and not self.joint)  # a team has its own
        self._stored = StoredSteps(batcher, self.buffer_size * batcher.members, alpha, self.burn_in)
        self.buffer, self._length = self._stored.buffer, self.sequence_length or 1
        self.buffer._recency = self.recency
        self._count = max(1, self.batch_size // self._length)  # of sequences in a batch
        follows = self._is_greedy if self.cut_traces and self.n_step > 1 else None
        self._span = Span(self.n_step, batcher.discount, follows)
        self._compiled: Any = None
        self._compilations_left = 8  # a connector that keeps changing is not worth more
        self._due = 0  # updates in this round
        self._fresh = False  # whether steps came since the last update
        self._refilled_at = 0  # the step until which a lost buffer warms up again
        self._absorbed: list[Array] = []  # where the steps of another number of shards went

    def _require_possible(self) -> None:
        policy, name = self._batcher.policy, self._batcher.name
        spans = self.n_step > 1
        if policy.state_size and not self.sequence_length:
            raise UsageError(
                f"{name} replays single steps, so it takes no recurrent model. Use PPO, DQN "
                "with sequence_length= or a Replay with it, or give it history with views=."
            )
        if self.recency and (self.prioritized or self.joint):
            raise UsageError(f"{name}'s recency has no effect with priorities or joint steps.")
        if self.burn_in and not self.sequence_length:
            raise UsageError(f"In {name}.data, burn_in has no effect without sequence_length.")
        if self.cut_traces and policy.actions.continuous:
            raise UsageError(
                f"{name}.data has cut_traces, which needs discrete actions. A Box action is "
                "almost never the greedy one."
            )
        if self.cut_traces and spans and policy.initial_state:
            raise UsageError(
                f"{name}.data has cut_traces, which asks the actor again at stored steps. That is "
                "not possible for an actor with a state, so set cut_traces=False or n_step=1."
            )
        if spans and (self.sequence_length or self.joint):
            raise UsageError(
                f"{name}.data has n_step={self.n_step}, but the rows of a sequence or of a "
                "team are single steps. Add them up in the loss, with tk.n_step."
            )

    def add(self, new: NewSteps) -> None:
        fresh = self._remember(new.logs) or self._fresh
        # Agents that wait for their turn keep learning. Those that are away leave the policy be.
        present = fresh or new._unfinished or any(log.size > 1 for log in new.logs)
        self._plan_updates(new.env_steps, new.new_env_steps, fresh, present, new._unfinished)

    def _plan_updates(self, now: int, new: int, fresh: bool, present: Any, waiting: int) -> None:
        """For the round of `new` steps that ends at the step `now`."""
        start = max(now - new, self.learning_starts - 1, self._refilled_at - 1)
        due = now // self.train_every - start // self.train_every
        learns = due > 0 and present and self._has_enough(waiting)
        self._fresh, self._due = fresh and not learns, due * self.updates if learns else 0
        statistics = self._batcher.policy.statistics
        if present and statistics.due(new) and (learns or statistics.waiting >= 128):
            self._fit_statistics()

    def _fit_statistics(self) -> None:
        """To a sample as the loss would get it, with any new goals of hindsight."""
        sample, buffer = None, self.buffer
        if len(buffer):
            row_bytes = self._stored.sequences.ring.row_bytes
            size = min(4 * len(buffer), 1024, max(32, _BYTES_TO_FIT // row_bytes))
            one = Span(1, self._span.discount)
            sample = self._drawn(buffer._sample_spans(size, 0.0, one))
        self._batcher.fit_statistics(sample)

    def _has_enough(self, waiting: int) -> bool:
        """While most steps wait for their episode's end, the buffer has only short episodes."""
        held = self._batcher.peers.totals([len(self.buffer)])[0]
        behind = waiting > 2 * (held + self.train_every)
        return held > 0 and (not behind or 2 * held >= self.buffer._capacity)

    def due(self) -> bool:
        return self._due > 0

    def _remember(self, logs: Sequence[Log]) -> bool:
        """Returns whether there were any steps."""
        batcher, peers = self._batcher, self._batcher.peers
        if batcher.prepares:
            logs = self._stored.with_prepared_columns(logs)
        self._check_new(logs)
        if not peers.repeating:
            self._stored.store(logs, self._keeps if peers.size > 1 else None)
        return any(len(log.closed()) for log in logs)

    def _check_new(self, logs: Sequence[Log]) -> None:
        if any(map(_has_huge_numbers, logs)):
            self._require_learnable(logs)

    def _keeps(self, log: Log, rows: Array) -> Array:
        return self._batcher.peers.keeps(log, rows, None if self.joint else _STRETCH)

    def _require_learnable(self, logs: Sequence[Log]) -> None:
        """Such a step would wait in the buffer, and end each run that is resumed with it."""
        batcher, policy = self._batcher, self._batcher.policy
        if not (steps := batcher.connect(batcher.read(logs))):
            return
        columns = {"a reward": ("normalize_rewards", steps["rewards"])}
        for prefix in ("", "new_") if isinstance(policy.encoder, LeafEncoder) else ():
            flat = policy.encoder.inputs(steps, prefix)["flat"]
            columns[f"{'a next' if prefix else 'an'} observation"] = "normalize_obs", flat
        for what, (setting, values) in columns.items():
            sizes = np.abs(values).reshape(len(values), -1).max(axis=1, initial=0)
            for row in np.flatnonzero(sizes > LARGEST):
                raise UsageError(
                    f"Agent {steps['agent_id'][row]!r} of policy {policy.name!r} has {what} "
                    f"of size {sizes[row]:.3g} at its step {steps['t'][row]}, and above "
                    f"{LARGEST:.0e} the loss would overflow. Scale it down, or set {setting}=True."
                )

    def _preload(self, new: NewSteps) -> None:
        """Remember steps of a dataset. The buffer would fill a column that they lack with zeros."""
        batcher, (log,) = self._batcher, new.logs
        self._fresh |= self._remember(new.logs)
        self.buffer._ageless = self._stored.sequences.ring.added
        given = {*TAKEN - {GLOBAL_STATE}, *log.extras, *self._stored.prepared, DISCRETE, CONTINUOUS}
        given.update(batcher.policy.identity)
        others = [x for x in self.columns if x not in given and not x.startswith("new_")]
        if others and (steps := batcher.connect(batcher.read(new.logs))):
            for name in (name for name in others if name not in steps):
                raise UsageError(
                    f"{batcher.name}.data asks for the column {name!r}, which the dataset lacks. "
                    "Leave out dataset=, or compute that column in prepare()."
                )

    def batches(self) -> Iterable[Batch]:
        return Pass(self._due_batches)

    def _due_batches(self) -> Iterator[Batch | BatchRun]:
        left = self._due
        while left:
            piece: Batch | BatchRun
            if not (held := len(self.buffer)):
                piece = Batch.without_rows()
            elif compiled := self._compile_if_due():
                piece = self._run_of(min(left, compiled.most), held)
            else:
                piece = self._sequences() if self.sequence_length else self._steps()
            left -= len(piece.counts) if isinstance(piece, BatchRun) else 1
            yield piece

    def _compile_if_due(self) -> Any:
        """Once updates are compiled, so is the way to their batches, if only our code is on it.

        Returns the `CompiledSamples`, or None.
        """
        batcher, log = self._batcher, self._stored.sequences.ring.log
        if self._compiled and not self._compiled.fits(log):
            self._compiled = None
        if not self._compiled and (left := self._compilations_left) and batcher.updaters[0].graph:
            self._compilations_left, size, span = 0, self.batch_size, self._span
            as_stored = type(self)._drawn is Replay._drawn and not self.sequence_length
            if as_stored and batcher.is_plain():
                most = 1 if self.prioritized or span.follows else -(-_ROWS_IN_A_RUN // size)
                names = [*batcher.replayed_columns, *self._stored.prepared]
                with suppress(Exception):  # as for a column that no log holds
                    self._compiled = seams.CompiledSamples(batcher, log, names, span, size, most)
                    self._compilations_left = left - 1
        return self._compiled

    def _run_of(self, count: int, held: int) -> BatchRun:
        """Batches that do not depend on the updates between them, from the `held` steps."""
        size, buffer, compiled = self.batch_size, self.buffer, self._compiled
        log, _, rows, drawn = buffer._draw(count * size, self._beta() if self.prioritized else 0)
        compiled.read(log, rows)
        places, shares, on_errors = compiled.places[:count], compiled.shares[:count], None
        if self.prioritized:
            shares = drawn["weights"][None] / np.float32(size)
            on_errors = functools.partial(buffer.update_priorities, drawn["indexes"])
        counts = [size * held] * count
        return BatchRun(compiled.columns, places, shares, counts, size, CPU, on_errors)

    def _beta(self) -> float:
        return min(value_at(self.priority_beta, self._batcher.env_steps), 1.0)

    def _steps(self) -> Batch:
        steps = self._sample()
        batch = self._batcher.replayed(steps, self._stored.prepared, self.batch_size)
        batch._gradient_weight *= len(self.buffer)
        if steps and self.prioritized:
            indexes = steps["indexes"]
            batch._on_errors = lambda x: self.buffer.update_priorities(indexes, x[: len(indexes)])
        return batch

    def _sample(self) -> Arrays | None:
        """A batch after the connectors. Those of the learner see each step, not sums of them."""
        batcher, buffer, size, beta = self._batcher, self.buffer, self.batch_size, self._beta()
        if self.n_step == 1 or not batcher.policy.pipelines.on_batches:
            return batcher.connect(self._drawn(buffer._sample_spans(size, beta, self._span)))
        single = batcher.connect(buffer._sample_steps(size, beta, self._span))
        spans = single and fold(single, self.n_step)
        return spans if spans and len(spans["t"]) else None

    def _drawn(self, steps: Arrays) -> Arrays:
        """A sample before the connectors, for a subclass to change."""
        return steps

    def _is_greedy(self, log: Log, rows: Array) -> Array:
        decision = self._batcher.policy.greedy_decision(log, rows, self.rng)
        taken = [column[rows] for column in log.actions]
        return would_take(decision, taken, log.extras[LOGP][rows])

    def _sequences(self) -> Batch:
        stored, batcher = self._stored, self._batcher
        grid, drawn = stored.sequences.draw(self._count, self._length, self._beta())
        steps, state = stored.read_grid(grid)
        found = stored.arrays(steps, batcher.replayed_columns)
        batch = Batch(as_tensors(found | sequence_columns(grid, drawn["weights"]), batcher.device))
        if state is not None:
            later = stored.state_after(batch, slice(self._count), state)
            batch[STATE_IN], batch[NEW_STATE] = state, later
        batch._gradient_weight, indexes = len(self.buffer), drawn["indexes"]
        if self.prioritized:
            batch._on_errors = lambda x: self.buffer.update_priorities(
                indexes, mean_errors(grid, x)
            )
        return batch

    def get_state(self) -> dict[str, Any]:
        """The buffer is saved apart from this, since `save_buffer` may leave it out."""
        warming = self._refilled_at > self._batcher.env_steps
        state = {"prepared": self._stored.prepared, "refilled_at": self._refilled_at * warming}
        return state | {"preloaded": self.buffer._ageless}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._refilled_at, self._stored.prepared = state["refilled_at"], state["prepared"]
        self.buffer._ageless = state["preloaded"]

    def _held(self) -> bool:
        return self._fresh

    def _hold(self, held: bool) -> None:
        self._fresh = held

    def _restore_buffer(self, state: Mapping[str, Any] | None) -> None:
        """Take on a stored buffer of any size, or warm up again where there is none."""
        batcher, policy, peers = self._batcher, self._batcher.policy, self._batcher.peers
        if state is None:
            self.buffer._ageless = self._stored.sequences.ring.added
            if batcher.env_steps:
                self._refilled_at = batcher.env_steps + max(self.learning_starts, self.batch_size)
        elif len(shards := state.get(SHARDS, [state])) != peers.size:
            self._absorbed = [absorb(self.buffer, x, self._keeps) for x in shards if x is not None]
        elif shards[peers.rank] is not None:
            self.buffer._ring = None  # frees the reserved memory
            state = refitted(shards[peers.rank], self.buffer._capacity)
            self.buffer._set_state(state, policy.spaces.obs, policy.sampled)


def would_take(decision: Decision, taken: list[Array], action_logp: Array) -> Array:
    """[N]: whether a decision without exploration is the action `taken`, or is nearly as good."""
    code, greedy = decision._inference.actions, decision._made()[0]
    best, other = (code.matrices(code.layout.join(each))[DISCRETE] for each in (greedy, taken))
    same = ~(best != other).any(axis=1)
    if (values := decision._values) is None:
        return same
    best, other = (
        np.take_along_axis(values, each[:, :, None], 2).mean(axis=(1, 2)) for each in (best, other)
    )
    return same | is_still_greedy(other, best, action_logp)


def is_still_greedy(taken: Any, best: Any, action_logp: Any) -> Any:
    """Return whether actions that were greedy when taken are still within 5% of the best.

    The arguments are arrays or tensors [N]: the values of the taken and of the greedy actions, and
    the log-probabilities of epsilon-greedy exploration. Noise keeps swapping actions of nearly
    equal value, and a cut at each swap would leave one-step targets.
    """
    was_greedy = (action_logp > _MORE_THAN_HALF) & (action_logp < 0)  # a recording may have 0
    return was_greedy & (best - taken <= 0.05 * abs(best))


def _has_huge_numbers(log: Log) -> bool:
    steps = log.closed()
    floats = [each.reshape(len(each), -1) for each in log.obs if each.dtype.char in "fd"]
    return any(is_huge(each, log.rows, steps) for each in floats or [_NO_COLUMN])


@kernel
def is_huge(column: Array, rows: Array, steps: Array) -> bool:
    """Whether one of `steps` has a huge reward, or a huge number in `column` [rows, width]."""
    huge = False
    for step in steps:
        huge |= abs(rows[step].rewards) > LARGEST
        for i in range(column.shape[1]):
            huge |= max(abs(column[step, i]), abs(column[rows[step].next, i])) > LARGEST
    return huge
