"""The learner that keeps a replay buffer, and when it draws from that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, take_rows
from everyturn.experience.columns import GLOBAL_STATE, STATE_OUT
from everyturn.experience.log import Log
from everyturn.experience.ticks import SharedRows
from everyturn.learning.data import Replay
from everyturn.learning.learner import NEW_MASK, Learner, Round, single_precision
from everyturn.learning.peers import ALONE, Peers
from everyturn.learning.settings import value_at
from everyturn.learning.updater import Result, Updater
from everyturn.models.acting import TAKEN, Decision
from everyturn.models.actions import CONTINUOUS, DISCRETE
from everyturn.models.batches import as_tensors
from everyturn.models.encoders import LeafEncoder
from everyturn.models.policy import Policy
from everyturn.replay.buffer import ReplayBuffer, refitted
from everyturn.replay.hindsight import Hindsight
from everyturn.replay.shards import SHARDS, absorb
from everyturn.replay.spans import fold
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK

_STRETCH = 1024  # ticks of an episode that one of several learners stores in a row
_DOUBLE = np.dtype(np.float64)
_LARGEST = 1e15  # the square of a sum of such numbers still fits in single precision


class ReplayLearner(Learner):
    data: Replay
    _HELD = (*Learner._HELD, "_fresh")

    def __init__(
        self,
        policy: Policy,
        data: Replay,
        seed: np.random.SeedSequence,
        peers: Peers = ALONE,
        updater: Updater | None = None,
    ) -> None:
        super().__init__(policy, data, seed, peers, updater)
        peers.set_apart(self.rng)
        if policy.state_size and not data.sequence_length:
            raise UsageError(
                f"{self.name} replays single steps, so it takes no recurrent model. Use PPO, DQN "
                "with sequence_length= or a Replay with it, or give it history with views=."
            )
        if data.burn_in and not data.sequence_length:
            raise UsageError(f"In {self.name}.data, burn_in has no effect without sequence_length.")
        if data.cut_traces and policy.actions.continuous:
            raise UsageError(
                f"{self.name}.data has cut_traces, which needs discrete actions. A Box action is "
                "almost never the greedy one."
            )
        if data.hindsight and (
            data.n_step > 1 or data.sequence_length or data.joint or policy.views
        ):
            raise UsageError(
                "hindsight replays single steps with a new goal, so it takes no n_step, no "
                "sequences or memory, and no views."
            )
        self.hindsight: Hindsight | None = None  # the trainer gives it, from the environment
        alpha = data.priority_alpha * (data.prioritized and not data.joint)  # a team has its own
        self.updater.prioritized = data.prioritized
        self.buffer = ReplayBuffer(
            data.buffer_size, alpha, int(self.rng.integers(2**63)), policy.views
        )
        self.buffer._reserve(policy.spaces.obs, policy.sampled)
        central = [f"new_{GLOBAL_STATE}"] if GLOBAL_STATE in data.columns else []
        self._numbers = ("rewards", "discounts", *data.columns, *central)  # wanted as float32
        self._names = dict.fromkeys((MASK, NEW_MASK, "new_inputs", *self._numbers))
        self._prepared: list[str] = []  # the columns that `prepare` has added to the buffer
        self._fresh = False  # whether steps came since the last update
        self._refilled_at = 0  # the step until which a lost buffer warms up again
        self.absorbed: list[Array] = []  # where the steps of another number of shards went
        self.adding = False  # stays set if an interrupt leaves the buffer half written

    def take(self, logs: Sequence[Log], now: Round) -> None:
        self.remember(logs)
        self.peers.reseed(alike=False)
        for _ in range(self.updates_due(logs, now)):
            if not (len(self.buffer) and self.replay()):
                self.updater.step({}, self.policy.scheduled, True, rows=0)

    def updates_due(self, logs: Sequence[Log], now: Round) -> int:
        data = self.data
        start = max(now.env_steps - now.new_steps, data.learning_starts - 1, self._refilled_at - 1)
        due = now.env_steps // data.train_every - start // data.train_every
        # Agents that wait for their turn keep learning. Those that are away leave the policy be.
        present = self._fresh or self._unfinished or any(log.size > 1 for log in logs)
        if due > 0 and present and self._has_enough():
            self._fresh = False
            return due * data.updates
        return 0

    def _has_enough(self) -> bool:
        """While most steps wait for their episode's end, the buffer has only short episodes."""
        held, data = self.peers.totals([len(self.buffer)])[0], self.data
        behind = self._unfinished.steps > 2 * (held + data.train_every)
        return held > 0 and (not behind or 2 * held >= data.buffer_size)

    def remember(self, logs: Sequence[Log]) -> None:
        if self.policy.pipelines.has_statistics:
            self.connect(self.read(logs), update=True)
        if self.prepares:
            logs = self._prepared_logs(logs)
        if any(map(_has_huge_numbers, logs)):
            self._require_learnable(logs)
        if self.hindsight and (new := self.read(logs)):
            self.hindsight.check(new)
        self.adding = True
        for log in logs:
            if len(steps := log.closed()):
                self._fresh = True
                if self.peers.size > 1:
                    steps = steps[self._keeps(log, steps)]
                if not self.peers.repeating:
                    self.add(log, steps)
        self.adding = False

    def _require_learnable(self, logs: Sequence[Log]) -> None:
        """Such a step would wait in the buffer, and end each run that is resumed with it."""
        if not (steps := self.connect(self.read(logs))):
            return
        columns = {"a reward": ("normalize_rewards", steps["rewards"])}
        for prefix in ("", "new_") if isinstance(self.policy.encoder, LeafEncoder) else ():
            flat = self.policy.encoder.inputs(steps, prefix)["flat"]
            columns[f"{'a next' if prefix else 'an'} observation"] = "normalize_obs", flat
        for what, (setting, values) in columns.items():
            sizes = np.abs(values).reshape(len(values), -1).max(axis=1, initial=0)
            for row in np.flatnonzero(sizes > _LARGEST):
                raise UsageError(
                    f"Agent {steps['agent_id'][row]!r} of policy {self.policy.name!r} has {what} "
                    f"of size {sizes[row]:.3g} at its step {steps['t'][row]}, and above "
                    f"{_LARGEST:.0e} the loss would overflow. Scale it down, or set {setting}=True."
                )

    def _keeps(self, log: Log, rows: Array) -> Array:
        return self.peers.keeps(log, rows, None if self.data.joint else _STRETCH)

    def add(self, log: Log, steps: Array) -> None:
        if len(steps):
            self.buffer._add([(log, steps)])

    def preload(self, log: Log) -> None:
        """Remember steps of a dataset. The buffer would fill a column that they lack with zeros."""
        self.remember([log])
        given = {*TAKEN - {GLOBAL_STATE}, *log.extras, *self._prepared, DISCRETE, CONTINUOUS}
        others = [x for x in self.data.columns if x not in given and not x.startswith("new_")]
        if others and (steps := self.connect(self.read([log]))):
            for name in (name for name in others if name not in steps):
                raise UsageError(
                    f"{self.name}.data asks for the column {name!r}, which the dataset lacks. "
                    "Leave out dataset=, or compute that column in prepare()."
                )

    def _prepared_logs(self, logs: Sequence[Log]) -> Sequence[Log]:
        """Copies with the columns of `prepare`. Learner connectors come later, on each sample."""
        if not (steps := self.read(logs, sources=True)):
            return logs
        sources, paid = steps["sources"], steps["rewards"].copy()
        batch, changed = self.prepare(
            self.policy.pipelines.for_both_ends(steps), self.data.batch_size
        )
        changed.pop("rewards", None)
        changed.pop(STATE_OUT, None)  # a recurrent network leaves it in the batch that it reads
        for name in changed:
            if name in TAKEN or name.startswith("new_"):
                raise UsageError(
                    f"{self.name}.prepare gave {name!r}. With replay, it can change the rewards "
                    "and add columns, but not replace others."
                )
        self._prepared = list(dict.fromkeys([*self._prepared, *changed]))
        columns = {name: single_precision(x).numpy(force=True) for name, x in changed.items()}
        gains, copies = batch["rewards"].numpy(force=True) - paid, []
        for number, log in enumerate(logs):
            mine = sources[:, 0] == number
            copies.append(log := log.delivering(rows := sources[mine, 1]))
            log.rewards[rows] += gains[mine]
            for name, column in columns.items():
                log.extras.pop(name, None)  # the rollout's own array stays as it is
                log.write_extra(name, rows, column[mine])
        return copies

    def beta(self) -> float:
        return min(value_at(self.data.priority_beta, self.env_steps), 1.0)

    def sample(self) -> Batch | None:
        """A batch after the connectors. Those of the learner see each step, not sums of them."""
        data, algorithm = self.data, self.algorithm
        wanted = data.batch_size, data.n_step, algorithm.gamma, self.beta(), algorithm.discount_by
        if self.hindsight:
            steps = self.buffer.sample(*wanted)
            place = self.buffer._place_of(steps["indexes"])
            steps = self.hindsight.relabel(*place, steps, data.hindsight, self.rng)
            steps["discounts"] = np.float32(self.discounts(steps))
            return self.connect(steps)
        follows = self._greedy if data.cut_traces and data.n_step > 1 else None
        if data.n_step == 1 or not self.policy.pipelines.on_batches:
            return self.connect(self.buffer._sample_spans(*wanted, follows))
        single = self.connect(self.buffer._sample_steps(*wanted, follows))
        spans = single and fold(single, data.n_step)
        return spans if spans and len(spans["t"]) else None

    def _greedy(self, log: Log, rows: Array) -> Array:
        """[N]: whether the policy would now take the action of each step, without exploring."""
        policy, same = self.policy, np.ones(len(rows), bool)
        seen = policy.see(log, rows)
        decision = Decision(policy.inference, seen, len(rows), self.rng, False, policy.scheduled)
        for chosen, taken in zip(decision._made()[0], log.actions, strict=True):
            same &= (chosen == taken[rows]).reshape(len(rows), -1).all(axis=1)
        return same

    def replay(self) -> bool:
        """Returns whether there were rows to update on."""
        if not (steps := self.sample()):
            return False
        rows, size = len(steps["t"]), self.data.batch_size
        arrays = self.for_loss(steps, self._names)
        arrays["weights"] = steps["weights"] / np.float32(rows)
        if self.updater.graph and rows < size:
            arrays = take_rows(arrays, np.arange(size) % rows)
            arrays["weights"][rows:] = 0
        tensors = as_tensors(arrays, self.device)
        result = self.updater.step(tensors, self.policy.scheduled, True, len(self.buffer) * rows)
        if self.data.prioritized:
            self.buffer.update_priorities(steps["indexes"], self.errors(result)[:rows])
        return True

    def for_loss(self, steps: Batch, names: Iterable[str]) -> Batch:
        """`arrays`, with the columns of `prepare` too, and in single precision."""
        arrays = self.arrays(steps, (*names, *self._prepared))
        for name in self._numbers:
            if (
                type(column := arrays.get(name)) is SharedRows
                or getattr(column, "dtype", 0) is _DOUBLE
            ):
                arrays[name] = np.asarray(column, np.float32)
        return arrays

    def errors(self, result: Result) -> Array:
        """The `priorities` [N] that the loss gave."""
        if len(result.tensors) < 2:
            raise UsageError(f"{self.name}.loss gives no priorities, which prioritized needs.")
        return np.nan_to_num(result.tensors[1].cpu().numpy())  # `learn` reports divergence

    def buffer_state(self) -> dict[str, Any]:
        return self.buffer._get_state()

    def restore_buffer(self, state: Mapping[str, Any] | None) -> None:
        """Take on a stored buffer of any size, or warm up again where there is none."""
        data, policy, peers = self.data, self.policy, self.peers
        if state is None:
            if self.env_steps:
                self._refilled_at = self.env_steps + max(data.learning_starts, data.batch_size)
        elif len(shards := state.get(SHARDS, [state])) != peers.size:
            self.absorbed = [absorb(self.buffer, x, self._keeps) for x in shards if x is not None]
        elif shards[peers.rank] is not None:
            self.buffer._ring = None  # frees the reserved memory
            state = refitted(shards[peers.rank], data.buffer_size)
            self.buffer._set_state(state, policy.spaces.obs, policy.sampled)

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {"buffer_steps": len(self.buffer)}

    def get_state(self) -> dict[str, Any]:
        warming = {"refilled_at": self._refilled_at} if self._refilled_at > self.env_steps else {}
        return super().get_state() | warming | {"prepared": self._prepared}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self.peers.set_apart(self.rng)
        self._refilled_at, self._prepared = state.get("refilled_at", 0), state.get("prepared", [])


def _has_huge_numbers(log: Log) -> bool:
    floats = (each[: log.size] for each in (log.rewards, *log.obs) if each.dtype.kind == "f")
    return any(float(np.abs(each).max(initial=0)) > _LARGEST for each in floats)
