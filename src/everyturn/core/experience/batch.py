"""Batches: plain dicts of arrays with one row per step, read from a log."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree

from everyturn.core.experience.columns import ELAPSED, GLOBAL_STATE, LATER_T, OBSERVED, TIME
from everyturn.core.experience.discounts import UNDISCOUNTED, Discount
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import TIME_ADDED, spans
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.experience.views import Views
from everyturn.core.spaces.codec import signature
from everyturn.core.spaces.layout import Array, Tree, copied, objects, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

Arrays: TypeAlias = dict[str, Any]
NO_TIME = np.zeros(0)
_IDS = ("eps_id", "agent_id")


def observed(log: Log, rows: Array, views: Views) -> Arrays:
    """What an agent knows at `rows` before it acts: observation, mask, state and views."""
    batch = views.read(log, rows)
    batch["obs"] = log.read("obs", rows)
    if MASK in log.extras:
        batch[MASK] = log.extras[MASK].take(rows, axis=0)
    if log.ticks:
        batch[GLOBAL_STATE] = log.read(GLOBAL_STATE, rows)
    return batch


def read_batch(
    log: Log,
    rows: Array,
    views: Views,
    discount: Discount = UNDISCOUNTED,
    n_step: int | Array | None = None,
) -> Arrays:
    """The closed steps `rows`. Each column of `observed` comes with a `new_` twin.

    Each reward is weighed by the `discount` since its row began. With `n_step`, one number or one
    for each row, a row spans up to so many steps, and has the `discounts` of what follows them.
    """
    most = np.empty(len(rows), np.int64)
    most[:] = 1 if n_step is None else n_step
    added, times = log.extras.get(TIME_ADDED, NO_TIME), discount.times_in(log)
    integers, floats, flags, durations = spans(
        log.rows, log.payments, added, times, rows, most, *discount
    )
    batch = observed(log, rows, views)
    for name, column in observed(log, integers[0], views).items():
        batch["new_" + name] = column
    batch["actions"], batch["rewards"] = log.read("actions", rows), floats[0]
    batch["terminateds"], batch["truncateds"] = flags[0], flags[1]
    batch["durations"], batch["t"] = durations if len(added) else integers[1], integers[2]
    ids = log.ids.values.take(integers[3:])
    batch["eps_id"], batch["agent_id"] = ids[0], ids[1]
    for name, column in log.extras.items():
        if name not in OBSERVED and name != TIME_ADDED:
            batch[name] = column.take(rows, axis=0)
    if views.counts_steps:
        batch[LATER_T] = log.t[integers[0]]
    if TIME in log.extras:
        batch[ELAPSED] = log.extras[TIME][integers[0]] - log.extras[TIME][rows]
    if n_step is not None:
        batch["discounts"] = floats[1]
    return batch


def rows_of_agents(log: Log, rows: Array, agent_ids: Any) -> Array:
    """Those of `rows` that belong to one agent, to a collection of them, or with None to any."""
    if agent_ids is None:
        return rows
    several = isinstance(agent_ids, Collection) and not isinstance(agent_ids, str)
    wanted = set(agent_ids) if several else {agent_ids}
    chosen = np.array([each in wanted for each in log.ids.listed()])
    return rows[chosen[log.rows["agent"][rows]]]


def steps_of(log: Log, agent_ids: Any) -> Array:
    return rows_of_agents(log, log.closed(), agent_ids)


def gather(sources: Sequence[tuple[Log, Views]], agent_ids: Any = None) -> Arrays:
    """The closed steps of some logs, by episode, then agent, then step."""
    chosen = [(log, rows, views) for log, views in sources if len(rows := steps_of(log, agent_ids))]
    if not chosen:  # no rows, in the shapes of those agents if they are known
        known = (
            each
            for each in sources
            if len(rows_of_agents(each[0], np.arange(1, each[0].size), agent_ids))
        )
        log, views = next(known, sources[0])
        return read_batch(log, np.zeros(0, np.int64), views)
    groups = {
        signature(log.obs_layout.space, log.action_layout.space)
        if chosen[1:]
        else "": log.agent_id(rows[0])
        for log, rows, _ in chosen
    }
    if len(groups) > 1:
        first, second, *_ = groups.values()
        raise UsageError(
            f"Agents {first!r} and {second!r} have different spaces, so their steps do not fit one "
            f"batch. Take them apart, as in batch(agent_ids=[{first!r}])."
        )
    if len(chosen) == 1:
        log, rows, views = chosen[0]
        return unshared(read_batch(log, log.in_order(rows), views))
    keys = np.hstack([log.sort_keys(rows) for log, rows, _ in chosen])
    joined = concat_batches([read_batch(*each) for each in chosen])
    return unshared(take_rows(joined, np.lexsort(keys)))


def count_rows(batch: Arrays, source: str = "The batch") -> int:
    """The number of rows, which all columns must agree on."""
    lengths = {
        name: {len(leaf) if np.ndim(leaf) else -1 for leaf in optree.tree_leaves(column)}
        for name, column in batch.items()
    }
    found = set().union(*lengths.values())
    if len(found) > 1 or -1 in found:
        listed = ", ".join(
            f"{name}: {'/'.join(map(str, sorted(sizes)))}" for name, sizes in lengths.items()
        )
        raise UsageError(
            f"{source} has columns of unequal length ({listed.replace('-1', 'not an array')})."
        )
    return found.pop() if found else 0


def take_rows(batch: Arrays, rows: Array | slice) -> Arrays:
    return {name: tree_map(lambda leaf: leaf[rows], column) for name, column in batch.items()}


def unshared(columns: Tree) -> Tree:
    """`columns` with copies of their sets, graphs and other objects, for code that may change them.

    Reading a log copies its numbers, but shares those objects.
    """
    if isinstance(columns, dict):
        return {name: x if name in _IDS else unshared(x) for name, x in columns.items()}
    if type(columns) is tuple:
        return tuple(map(unshared, columns))
    if type(columns) is np.ndarray and columns.dtype.hasobject:
        return objects([copied(each) for each in columns.flat]).reshape(columns.shape)
    return columns


def concat_batches(batches: Sequence[Arrays]) -> Arrays:
    """Join batches. Where only some have a mask, the others allow every action."""
    if len(batches) == 1:
        return batches[0]
    joined = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        like = next(batch[name] for batch in batches if name in batch)
        if all(name in batch for batch in batches) or name.endswith("action_mask"):
            parts = [
                batch[name] if name in batch else np.ones((len(batch["t"]), like.shape[1]), bool)
                for batch in batches
            ]
            joined[name] = tree_map(_concatenated, *parts)
    return joined


def _concatenated(*leaves: Any) -> Any:
    return (SharedRows.joined if isinstance(leaves[0], SharedRows) else np.concatenate)(leaves)


def continues(batch: Arrays) -> Array:
    """[N]: whether the row below holds the same agent's next step."""
    linked = np.zeros(len(batch["t"]), bool)
    linked[:-1] = batch["t"][1:] == batch["t"][:-1] + 1
    for name in ("eps_id", "agent_id"):
        linked[:-1] &= batch[name][1:] == batch[name][:-1]
    return linked & ~(batch["terminateds"] | batch["truncateds"])
