"""The two forms that a log's values take.

A **packed** log has the numeric columns of its spaces, as a rollout's log does. An episode takes
any value, so an **unpacked** log has a column of the user's own objects for each kind of value.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import BadValueError, Layout, objects
from everyturn.errors import UsageError
from everyturn.parts.episodes.values import inferred_space, stack, unstack

OUTPUT = "output "  # before the key of an extra model output, in an unpacked log
# None, or a dict of the ticks that the row's own tick does not imply. A slice needs them.
#   born: when the step before it closed       acted: the env step that carried its action
#   ended: the agent's end                     earlier: (tick, obs, info) of unanswered observations
TIMING = "step_notes"
NO_IDS, _OBJECTS = Ids(), Layout(None)  # an episode object has the ids of its rows


def unpacked_log(capacity: int = 16) -> Log:
    log = Log(_OBJECTS, _OBJECTS, capacity, NO_IDS)
    log.extras = {INFOS: np.empty(capacity, object)}
    return log


def is_blank(info: Any) -> bool:
    return info is None or (type(info) is dict and not info)


def infos_of(log: Log) -> list[Any]:
    """Those of the rows from 1, in either form."""
    items = log.extras[INFOS][1 : log.size] if INFOS in log.extras else [None] * (log.size - 1)
    return [{} if each is None else each for each in items]


def pack(source: Log, acted: int, given: Any, keys: Iterable[str]) -> tuple[Log, AgentSpaces]:
    """A copy in the `given` pair of spaces, or inferred ones for None. `acted` rows have actions.

    A value that does not fit raises BadValueError, whose index counts from row 1.
    """
    seen, steps = slice(1, source.size), slice(1, acted + 1)
    obs, actions = source.obs[0][seen].tolist(), source.actions[0][steps].tolist()
    pairs = zip(given, (obs, actions), strict=True)
    spaces = AgentSpaces.shared(*(inferred_space(x) if own is None else own for own, x in pairs))
    log = _with_rows_of(source, Log(spaces.obs, spaces.actions, source.size + 1, NO_IDS))
    for column, values in zip(log.obs, spaces.stack(obs), strict=True):
        column[seen] = values
    try:
        for column, values in zip(log.actions, spaces.actions.stack(actions), strict=True):
            column[steps] = values
    except BadValueError as error:
        raise error.within("actions") from None
    if not all(map(is_blank, infos := source.extras[INFOS][seen])):
        log.write_extra(INFOS, seen, infos)
    for key in keys if acted else ():
        if key in (INFOS, TIMING):
            raise UsageError(f"The extra model output {key!r} has the name of a column.")
        items = source.extras[f"{OUTPUT}{key}"][steps]
        column = stack(items.tolist())
        log.extras.pop(key, None)  # so that `action_logp` too keeps its dtype
        log.write_extra(key, steps, column if isinstance(column, np.ndarray) else items)
    return log, spaces


def unpack(source: Log, given: Any, keys: Iterable[str]) -> Log:
    """The inverse of `pack`. The values are views of the columns of `source`."""
    log, rows = _with_rows_of(source, unpacked_log(source.capacity)), slice(1, source.size)
    for layout, space, leaves, (column,) in (
        (source.obs_layout, given[0], source.obs, log.obs),
        (source.action_layout, given[1], source.actions, log.actions),
    ):
        parts, count = [leaf[rows] for leaf in leaves], source.size - 1
        plain = space is None  # only a space can ask for arrays without dimensions
        items = unstack(layout.join(parts), count) if plain else layout.unstack(parts, count)
        column[rows] = objects(items)
    log.extras[INFOS][rows] = objects(infos_of(source))
    for key in source.extras.keys() & keys:
        log.write_extra(f"{OUTPUT}{key}", rows, objects(list(source.extras[key][rows])))
    return log


def _with_rows_of(source: Log, log: Log) -> Log:
    log.size = size = source.size
    log.rows[:size], log.payments = source.rows[:size], source.payments.copy()
    if TIMING in source.extras:
        log.write_extra(TIMING, slice(size), source.extras[TIMING][:size])
    return log
