"""The replay buffer: uniform or prioritized n-step samples of the newest steps."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from everyturn.core.experience.batch import Arrays, read_batch, steps_of, take_rows, unshared
from everyturn.core.experience.columns import ELAPSED, INFOS
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import View, Views, history_of, spaces_of_extras
from everyturn.core.replay.ring import Ring, check_memory, check_room
from everyturn.core.replay.spans import Span, span_grid
from everyturn.core.replay.sum_tree import SumTree
from everyturn.core.spaces.codec import decode_space, encode_space, signature
from everyturn.core.spaces.layout import Array, Layout
from everyturn.errors import UsageError, whole_number


class ReplayBuffer:
    """A replay buffer for the last `capacity` closed steps of agents that have the same spaces.

    With `alpha` > 0, replay is prioritized: a step is drawn in proportion to
    `(|td_error| + 1e-6) ** alpha`, and a new step gets the highest priority so far. Each
    observation is stored once, since `new_obs`, `views` and n-step targets follow links between
    steps. See [replay](replay.md).
    """

    _counts_steps = False  # see `Views.counts_steps`
    _recency, _ageless = 0.0, 0  # see `Ring.drawn`

    def __init__(
        self,
        capacity: int = 100_000,
        alpha: float = 0.0,
        seed: int | None = 0,
        views: Mapping[str, View] | None = None,
    ) -> None:
        self._capacity = whole_number("capacity", capacity, 1)
        check_room(self._capacity)
        self._alpha = _number("alpha", alpha, 10)
        self._rng = np.random.default_rng(None if seed is None else whole_number("seed", seed))
        self._history = history_of(views)
        self._named_views = dict(views or {})
        self._ring: Ring | None = None  # the first steps bring the spaces
        self._views: Views | None = None
        self._priorities = SumTree(self._capacity, self._alpha) if alpha else None

    def __len__(self) -> int:
        return 0 if self._ring is None else min(self._ring.added, self._ring.capacity)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self._capacity:,} steps, alpha={self._alpha})"

    def add(self, data: Any, agent_ids: Collection[Any] | str | None = None) -> None:
        """Add the closed steps of a rollout, an episode, a list of episodes or a dataset.

        Chunks that arrive in order are joined. `agent_ids` keeps only those agents' steps.
        A dataset with more steps than the capacity gives an even sample of all its files.
        """
        if hasattr(data, "_steps_for"):
            files = data._steps_for(self._capacity, agent_ids, self._rng)
        else:
            files = [[(log, steps_of(log, agent_ids)) for log in _logs_of(data)]]
        for parts in files:
            self._add([(log, steps) for log, steps in parts if len(steps)])

    def sample(
        self,
        n: int,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        discount_by: Literal["own_step", "env_step", "time"] = "own_step",
        horizon: float | None = None,
    ) -> Arrays:
        """A batch of `n` steps, drawn with replacement.

        A row spans up to `n_step` of its agent's own steps: fewer at the agent's end or its newest
        step. `rewards` is their discounted sum and `durations` their total. The `new_` columns and
        the end flags are those of the last one, so the target is
        `rewards + discounts * value(new_obs)`. `weights` undo prioritization to the degree `beta`.
        `discount_by="time"` takes a `horizon` in place of `gamma`.
        """
        if type(n) is not int or type(n_step) is not int or n < 0 or n_step < 1:
            n, n_step = whole_number("n", n), whole_number("n_step", n_step, 1)
        if horizon is not None and (gamma != 0.99 or discount_by != "time"):
            raise UsageError('horizon goes with discount_by="time", in place of gamma.')
        gamma = _number("gamma", gamma, 1)
        discount = Discount.of(gamma, discount_by, horizon and _number("horizon", horizon, 1e300))
        batch = self._sample_spans(n, _number("beta", beta, 1), Span(n_step, discount))
        if discount.horizon and not (batch[ELAPSED] >= 0).all():  # only some steps have times
            discount.require_clock(*self._place_of(batch["indexes"]))
        return unshared(batch)

    def _sample_spans(self, n: int, beta: float, span: Span) -> Arrays:
        log, views, rows, drawn = self._draw(n, beta)
        most = span.most(log, rows) if span.follows else span.n_step
        return read_batch(log, rows, views, span.discount, most) | drawn

    def _sample_steps(self, n: int, beta: float, span: Span) -> Arrays:
        """The steps of `n` spans, one per row, with the `places` that `spans.fold` reads."""
        log, views, rows, drawn = self._draw(n, beta)
        grid = span_grid(log, rows, span.n_step, span.follows)
        rows, places = grid[grid > 0], np.flatnonzero(grid)
        steps = read_batch(log, rows, views, span.discount, 1)
        return steps | take_rows(drawn, places // (span.n_step + 1)) | {"places": places}

    def _draw(self, n: int, beta: float) -> tuple[Log, Views, Array, Arrays]:
        """The rows [n] of some steps, and their `indexes` and `weights`."""
        ring = self._ring
        if ring is None or self._views is None or not ring.added:
            raise UsageError("The replay buffer is empty. Add closed steps before sampling.")
        if n > 10_000:
            check_memory(f"A sample of {n:,} steps", 2 * n * ring.row_bytes)

        fractions = self._rng.random(n)
        if self._priorities is None:
            indexes, rows = ring.drawn(fractions, self._recency, self._ageless)
            weights = np.empty(n, np.float32)
            weights.fill(1)
        else:
            slots = self._priorities.find(fractions)
            indexes, rows = ring.numbers(slots), ring.rows.take(slots)
            weights = self._priorities.weights(slots, beta)
        return ring.log, self._views, rows, {"indexes": indexes, "weights": weights}

    def update_priorities(self, indexes: ArrayLike, td_errors: ArrayLike) -> None:
        """Set the priorities of sampled steps. Steps that were replaced since are skipped."""
        try:
            steps, errors = np.asarray(indexes).ravel(), np.asarray(td_errors).astype(float).ravel()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"indexes and td_errors must be arrays of numbers: {error}") from None
        if len(steps) != len(errors):
            raise UsageError(
                f"Got {len(steps)} indexes but {len(errors)} td_errors: give one each."
            )
        if not len(steps):
            return
        if 0 in np.isfinite(errors).tobytes():
            raise UsageError("td_errors holds NaN or infinity. No priority was changed.")
        ring = self._ring
        slots = ring.slots(steps) if ring is not None and steps.dtype.kind in "iu" else None
        if slots is None:
            raise UsageError('indexes must come from the "indexes" of a sample of this buffer.')
        if self._priorities is not None:
            self._priorities.update(slots, errors)

    def get_state(self) -> dict[str, Any]:
        """Return a copy of all that it holds, which [a sampler](loops.md) can save with a run."""
        log = None if self._ring is None else self._ring.log
        spaces = log and [encode_space(x.space) for x in (log.obs_layout, log.action_layout)]
        return {"spaces": spaces, "buffer": copy.deepcopy(self._get_state())}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take on what `get_state` returned. With a smaller capacity, it keeps the newest steps."""
        if state["spaces"]:
            obs, actions = (Layout(decode_space(each)) for each in state["spaces"])
            self._set_state(refitted(state["buffer"], self._capacity), obs, actions)
        else:
            self._ring = self._views = None
            self._priorities = SumTree(self._capacity, self._alpha) if self._alpha else None

    def _place_of(self, indexes: Array) -> tuple[Log, Array]:
        """The log and the rows [N] of steps that were just drawn."""
        assert self._ring is not None
        return self._ring.log, self._ring.rows[indexes % self._capacity]

    def _reserve(self, obs: Layout, actions: Layout) -> None:
        """Fix the spaces of an empty buffer now, or raise if its capacity cannot fit in memory."""
        if self._ring is None:
            self._ring = Ring(self._capacity, self._history, obs, actions)

    def _add(self, parts: Sequence[tuple[Log, Array]]) -> None:
        """Add the given steps of each log, or raise and add none."""
        if not parts:
            return
        ring, views, first = self._ring, self._views, parts[0][0]
        if ring is None:
            ring = Ring(self._capacity, self._history, first.obs_layout, first.action_layout)
        extras = dict(ring.log.extras)
        for log, steps in parts:
            if not ring.follows(log):
                _check_fit(log, steps, ring.log, extras)
        views = views or self._views_of(ring.log, extras)
        if self._history:
            ring.check_history(parts, views)
        self._ring, self._views = ring, views
        for log, steps in parts:
            if INFOS in log.extras:  # no sample shows them, and they can outweigh the steps
                log = log.sharing()
                del log.extras[INFOS]
            ring.add(log, steps)
            if self._priorities is not None:
                slots = ring.newest(len(steps))
                self._priorities.assign(slots, np.full(len(slots), self._priorities.highest))

    def _views_of(self, log: Log, extras: Mapping[str, Array]) -> Views:
        spaces = spaces_of_extras(extras)
        views = Views(self._named_views, log.obs_layout, log.action_layout, spaces)
        views.counts_steps = self._counts_steps
        return views

    def _get_state(self) -> dict[str, Any]:
        """Nested dicts of numeric arrays and JSON values. Write them out before the next `add`."""
        state: dict[str, Any] = {"capacity": self._capacity, "rng": self._rng.bit_generator.state}
        if self._ring is not None and self._ring.added:
            state["ring"] = self._ring.get_state()
        if self._priorities is not None:
            state["priorities"] = self._priorities.values[: len(self)]
            state["highest"] = self._priorities.highest
        return state

    def _set_state(self, state: Mapping[str, Any], obs: Layout, actions: Layout) -> None:
        """Take on the state of a buffer with the same settings, or raise and stay as before."""
        ring, views = Ring(self._capacity, self._history, obs, actions), None
        priorities = SumTree(self._capacity, self._alpha) if self._alpha else None
        rng = np.random.default_rng()
        try:
            if state["capacity"] != self._capacity:
                raise ValueError(f"its capacity is {state['capacity']}, not {self._capacity}")
            rng.bit_generator.state = state["rng"]
            if "ring" in state:
                ring.set_state(state["ring"])
                views = self._views_of(ring.log, ring.log.extras)
            if priorities is not None:
                values = np.append(state["priorities"], state["highest"])
                if not (np.isfinite(values) & (values > 0)).all():
                    raise ValueError("its priorities are not all positive numbers")
                priorities.assign(np.arange(len(ring)), values[:-1])
                priorities.highest = float(values[-1])
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(
                f"The stored replay buffer is damaged, or was saved with other settings: {error}"
            ) from error
        self._ring, self._views, self._priorities, self._rng = ring, views, priorities, rng


def refitted(state: Mapping[str, Any], capacity: int) -> dict[str, Any]:
    """A buffer's state for another capacity, with the newest steps, and with priorities."""
    ring = state.get("ring", {"added": 0, "rows": ()})
    size = len(ring["rows"])
    fitted = {"priorities": np.ones(size), "highest": 1.0, **state, "capacity": capacity}
    if size and capacity != state["capacity"]:
        slots = np.arange(ring["added"] - min(size, capacity), ring["added"]) % size
        fitted["ring"] = {**ring, "added": len(slots), "rows": ring["rows"][slots]}
        fitted["priorities"] = fitted["priorities"][slots]
    return fitted


def _logs_of(data: Any) -> list[Log]:
    if isinstance(data, list | tuple):
        return [log for each in data for log in _logs_of(each)]
    if hasattr(data, "logs"):
        return list(data.logs)
    if hasattr(data, "_logs"):
        return data._logs()
    if isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        return _logs_of(list(data))
    raise UsageError(f"Expected episodes, a rollout or a dataset, not {data!r:.60}.")


def _check_fit(log: Log, steps: Array, store: Log, extras: dict[str, Array]) -> None:
    """Raise unless the columns of `log` are like the store's. Its new extras join `extras`."""
    if log.obs_layout is not store.obs_layout or log.action_layout is not store.action_layout:
        theirs = log.obs_layout.space, log.action_layout.space
        mine = store.obs_layout.space, store.action_layout.space
        if signature(*theirs) != signature(*mine):
            raise UsageError(
                f"A replay buffer holds agents with equal spaces. This one is for observations "
                f"{mine[0]} and actions {mine[1]}, but agent {log.agent_id(steps[0])!r} has "
                f"{theirs[0]} and {theirs[1]}. Use a buffer for each kind of agent, and fill it "
                "with add(..., agent_ids=[...]). Nothing was added."
            )
        store.obs_layout, store.action_layout = log.obs_layout, log.action_layout  # quick next time
    for name, column in log.extras.items():
        known = extras.setdefault(name, column)
        if column.shape[1:] != known.shape[1:] or (
            column.dtype != known.dtype and not np.can_cast(column.dtype, known.dtype, "same_kind")
        ):
            raise UsageError(
                f"Column {name!r} of agent {log.agent_id(steps[0])!r} is {column.dtype} of shape "
                f"{column.shape[1:]}, but the replay buffer's is {known.dtype} of shape "
                f"{known.shape[1:]}. Nothing was added."
            )


def _number(name: str, value: Any, most: float) -> float:
    if not (type(value) is float or isinstance(value, Real)) or not 0 <= float(value) <= most:
        raise UsageError(f"{name} must be a number from 0 to {most}, not {value!r}.")
    return float(value)
