"""Batches of a team's joint steps, from the samplers of its members."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.columns import ELAPSED, GLOBAL_STATE, GROUP, STATE_IN
from everyturn.core.models.batches import Batch, as_tensors
from everyturn.core.replay.shards import joined_index
from everyturn.core.samplers.base import Batches, Sampler
from everyturn.core.samplers.batcher import sequences_of
from everyturn.core.samplers.replay import Replay
from everyturn.core.samplers.rollouts import Offline, Rollouts
from everyturn.core.samplers.stored import mean_errors, sequence_columns
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.teams.joint_steps import JointSample, JointSteps

_GIVEN = ("rewards", "discounts")  # the team's, which connectors may change in its members' rows
_SHOWN = (*_GIVEN, "durations", "terminateds")  # the team's in those rows: a discount follows them


class JointBatches(Batches):
    """`members` has the sampler of each agent's policy, of which `sampler` is the first.

    They store the steps, and `steps` is the index of the joint steps.
    """

    def __init__(self, members: Mapping[Hashable, Sampler]) -> None:
        self._members: dict[Hashable, Any] = dict(members)
        self._samplers = list({id(each): each for each in self._members.values()}.values())
        super().__init__(first := self._samplers[0])
        if not isinstance(first, Rollouts | Replay | Offline):
            raise UsageError(
                f"{type(first).__name__} has joint=True, so it must be a subclass of Rollouts, "
                "Replay or Offline."
            )
        for name in ("batches", "due"):
            if not getattr(type(first), name).__module__.startswith("everyturn."):
                raise UsageError(
                    f"{type(first).__name__} overrides {name}, which joint steps do not call: they "
                    "come from all samplers of a team. Choose among the batches in learn."
                )
        sources = {agent: each._stored.sequences for agent, each in self._members.items()}
        if isinstance(first, Replay):
            alpha = first.priority_alpha * first.prioritized
            self.steps = JointSteps(sources, first.buffer_size, alpha, first.rng)
        else:
            self.steps = JointSteps(sources, None, 0, first.rng)
        self._discount = first._batcher.discount
        self._shown = (*_SHOWN, *[ELAPSED] * bool(self._discount.horizon))
        for each in self._samplers:
            each._stored.teams.append(self.steps)
            each._stored.agents |= {agent for agent, x in self._members.items() if x is each}
        self._of_team = [*_GIVEN, *[GLOBAL_STATE] * (GLOBAL_STATE in first.columns)]
        # In replay, a copy of the global state for each member would only cost time.
        apart = (GROUP, GLOBAL_STATE) if isinstance(first, Replay) else (GROUP,)
        self._own = [
            MASK,
            *(x for x in first._batcher.columns if x.removeprefix("new_") not in apart),
        ]
        self._grouped = GROUP in first._batcher.policy.identity

    def due(self) -> bool:
        if isinstance(self.sampler, Replay):  # a policy whose agents are away asks for none
            self.sampler._due = max(each._due for each in self._samplers)
            return self.sampler.due()
        return len(self.steps) > 0

    def __iter__(self) -> Iterator[Batch]:
        samples = self._drawn if isinstance(self.sampler, Replay) else self._dealt
        for sample, count in samples(self.sampler):
            batch = self._batch(sample) if sample else Batch.without_rows()
            batch._gradient_weight *= count
            yield batch

    def _one_pass(self) -> Iterable[Batch]:
        return self

    def _drawn(self, replay: Any) -> Iterator[tuple[JointSample | None, int]]:
        """Each sample, and how much it counts among several learners."""
        for _ in range(replay._due):
            shape = replay._count, replay._length
            yield (
                self.steps.draw(*shape, replay._beta(), self._discount),
                len(self.steps),
            )

    def _dealt(self, sampler: Any) -> Iterator[tuple[JointSample | None, int]]:
        grid = sequences_of(self.steps.linked(), sampler._length) + 1
        count = max(1, sampler._rows_per_batch() // sampler._length)
        dealt = sampler._batcher.dealt(np.arange(len(grid))[:, None], count)
        for chosen, real in zip(*dealt, strict=True):
            entries = grid[chosen].T
            lengths = np.count_nonzero(entries, axis=0) * real
            weights = lengths * len(lengths) / max(lengths.sum(), 1)  # so all steps count alike
            yield self.steps.read(entries, weights, self._discount), int(lengths.sum())

    def _batch(self, sample: JointSample) -> Batch:
        """Each member's own steps follow each other in its policy's rows."""
        acting = sample.rows > 0  # [T + 1, S, A]
        own_steps, places = (acting.cumsum(axis=0) - 1).clip(0), np.zeros_like(sample.rows)
        shown = np.zeros((len(self._shown), *acting.shape[:2]), np.float32)
        shown[:, :-1] = [getattr(sample, name) for name in self._shown]
        given = np.repeat(shown[: len(_GIVEN), :, :, None], acting.shape[2], axis=3)
        # What belongs to the team is read from the first member that acts, after its connectors.
        speaks = acting.argmax(axis=2)[:, :, None] == np.arange(acting.shape[2])
        shared: dict[str, Array] = {}
        parts, start, in_sequences = {}, 0, sequence_columns(sample.entries, sample.weights)
        weights = in_sequences["weights"]
        for number, sampler in enumerate(self._samplers):
            if not len(sampler._stored.buffer):
                continue
            mine = self.steps.places[sampler._stored.sequences]
            acts, width = acting[:, :, mine], acting.shape[1] * len(mine)
            own = own_steps[:, :, mine] * width + np.arange(width).reshape(-1, len(mine))
            rows, paid = np.zeros(own.size, np.int64), np.zeros((len(shown), own.size), np.float32)
            rows[own[acts]] = sample.rows[:, :, mine][acts]
            times, sequences, _ = acts.nonzero()
            paid[:, own[acts]] = shown[:, times, sequences]
            steps, parts[number] = self._read(sampler, rows.reshape(-1, width), paid)
            groups = -1 - np.arange(own.size)  # each row of padding is a group of its own
            groups[own[acts]] = times * acting.shape[1] + sequences
            is_step = (groups >= 0) & (groups < len(weights))
            joint_rows = groups * is_step
            shares = weights[joint_rows] * is_step
            shares *= weights.sum() / (shares.sum() or 1)
            links = {"joint_row": joint_rows, "weights": shares}
            links |= {GROUP: groups} if self._grouped else {}
            parts[number] |= as_tensors(links, sampler._batcher.device)
            if sampler._batcher.policy.pipelines.on_batches:
                given[..., mine] = [steps[name][own] for name in _GIVEN]
            places[:, :, mine], start, speakers = start + own, start + own.size, speaks[:, :, mine]
            for name in self._of_team:
                values = np.asarray(steps[name][own[speakers]])
                if name not in shared:
                    shared[name] = np.zeros((*acting.shape[:2], *values.shape[1:]), np.float32)
                shared[name][speakers.any(axis=2)] = values
        if any(each._batcher.policy.pipelines.on_batches for each in self._samplers):
            self._require_agreement(given, shared, acting[:-1] & (sample.entries > 0)[:, :, None])
        found = {}
        for name, column in {**shared, "acting": acting, "places": places}.items():
            found[name], found[f"new_{name}"] = column[:-1], column[1:].copy()
        del found["new_rewards"], found["new_discounts"]
        found = {name: each.reshape(-1, *each.shape[2:]) for name, each in found.items()}
        found |= in_sequences
        batch = Batch(as_tensors(found, self.sampler._batcher.device), policies=parts)
        if self.sampler._batcher.updaters[0].prioritized:
            batch._on_errors = lambda errors: self.steps.update_priorities(
                sample.indexes, mean_errors(sample.entries, errors)
            )
        return batch

    def _read(self, sampler: Any, grid: Array, shown: Array) -> tuple[Arrays, Arrays]:
        """The steps of a grid with the team's `shown` columns, and the members' own as tensors.

        Both have been through the connectors.
        """
        stored = sampler._stored
        steps, state = stored.read_grid(grid, **dict(zip(self._shown, shown, strict=True)))
        own = steps
        if set(self._shown) & set(self._own):
            own, state = stored.read_grid(grid)
        tensors = as_tensors(stored.arrays(own, self._own), sampler._batcher.device)
        return steps, tensors if state is None else tensors | {STATE_IN: state}

    def _require_agreement(self, given: Array, shared: Mapping[str, Array], acting: Array) -> None:
        """`given` has what the connectors left in the row of each member."""
        for name, values in zip(_GIVEN, given[:, :-1], strict=True):
            same = np.isclose(values, shared[name][:-1, :, None], 1e-4, 1e-6, equal_nan=True)
            for *step, place in np.argwhere(acting & ~same).tolist():
                first, other = (list(self._members)[x] for x in (acting[*step].argmax(), place))
                raise UsageError(
                    f"{self.sampler._batcher.name} has one column of {name} for a team, but "
                    f"learner connectors gave {first!r} and {other!r} different {name} in one "
                    "joint step. Give all members the same connectors. To change one member's "
                    "reward, do so in the environment or in prepare()."
                )

    def joined(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The joint steps of the shards that its members' buffers have absorbed."""
        members = self._members.values()
        added = np.array([each._stored.sequences.ring.added for each in members])
        return joined_index(states, [each._absorbed for each in members], added)
