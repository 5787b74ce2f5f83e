"""The two forms that a log's values take.

A **packed** log has the numeric columns of its spaces, as a rollout's log does. An episode takes
any value, so an **unpacked** log has a column of the user's own objects for each kind of value.
"""

import numpy as np

from everyturn.core.experience.columns import INFOS, TIME
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import BadValueError, Layout, objects
from everyturn.errors import UsageError
from everyturn.parts.episodes.spans import NO_IDS, OUTPUT, TIMING, Declared, Span, is_blank
from everyturn.parts.episodes.values import inferred_space, stack

_OBJECTS = Layout(None)


def unpacked_log(capacity: int = 16) -> Log:
    log = Log(_OBJECTS, _OBJECTS, capacity, NO_IDS)
    log.extras = {INFOS: np.empty(capacity, object)}
    return log


def pack(source: Span, declared: Declared) -> tuple[Log, AgentSpaces]:
    """A packed copy of the log that has just `source`, and its spaces.

    A value that does not fit raises BadValueError, whose index counts from row 1.
    """
    seen, steps = slice(1, source.head + 1), slice(1, source.acted + 1)
    obs, actions = source.items("obs", seen), source.items("actions", steps)
    spaces = AgentSpaces.shared(
        inferred_space(obs) if declared.obs is None else declared.obs,
        inferred_space(actions) if declared.actions is None else declared.actions,
    )
    log = _with_rows_of(source.log, Log(spaces.obs, spaces.actions, source.head + 2, NO_IDS))
    for column, values in zip(log.obs, spaces.stack(obs), strict=True):
        column[seen] = values
    try:
        for column, values in zip(log.actions, spaces.actions.stack(actions), strict=True):
            column[steps] = values
    except BadValueError as error:
        raise error.within("actions") from None
    if not all(map(is_blank, infos := source.items(INFOS, seen))):
        log.write_extra(INFOS, seen, objects(infos))
    for key in (source.keys or ()) if source.acted else ():
        if key in (INFOS, TIMING, TIME):
            raise UsageError(f"The extra model output {key!r} has the name of a column.")
        items = source.items(f"{OUTPUT}{key}", steps)
        column = stack(items)
        log.extras.pop(key, None)  # so that `action_logp` too keeps its dtype
        log.write_extra(key, steps, column if isinstance(column, np.ndarray) else objects(items))
    return log, spaces


def unpack(source: Span) -> Log:
    """The inverse of `pack`. The values are views of the columns of `source`."""
    log = _with_rows_of(source.log, unpacked_log(source.log.capacity))
    rows = slice(1, log.size)
    log.obs[0][rows] = objects(source.items("obs", rows))
    log.actions[0][rows] = objects(source.items("actions", rows))
    for name in (INFOS, *(f"{OUTPUT}{key}" for key in source.outputs())):
        log.write_extra(name, rows, objects(source.items(name, rows)))
    return log


def _with_rows_of(source: Log, log: Log) -> Log:
    log.size = size = source.size
    log.rows[:size], log.payments = source.rows[:size], source.payments.copy()
    for name in filter(source.extras.__contains__, (TIMING, TIME)):
        log.write_extra(name, slice(size), source.extras[name][:size])
    return log
