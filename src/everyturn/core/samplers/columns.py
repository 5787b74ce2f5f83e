"""Columns that a sampler may ask for, and that the log has only in another form."""

from collections.abc import Sequence

import numpy as np

from everyturn.core.envs.infos import numbers_in
from everyturn.core.experience.columns import GROUP, INFOS
from everyturn.core.experience.log import Log
from everyturn.core.models.policy import Policy
from everyturn.errors import UsageError, suggest

_INFO = "info/"


def info_columns(columns: Sequence[str]) -> list[str]:
    return [name for name in columns if name.startswith(_INFO)]


def with_infos(log: Log, names: Sequence[str], user: str = "The column") -> Log:
    """A copy with these numbers of the info that came with each step's result, and no infos."""
    log, steps = log.sharing(), log.closed()
    infos = log.extras.pop(INFOS, np.full(log.size, None))[log.next[steps]]
    names = [name for name in names if name not in log.extras]
    keys = infos.dtype.names or ()  # those of a compiled simulator's records
    if {*names} <= {_INFO + key for key in keys}:
        for name in names:
            log.write_extra(name, steps, infos[name.removeprefix(_INFO)].astype(np.float32))
        return log
    found = [dict.fromkeys(keys, 0.0) | numbers_in(each) for each in infos]
    for name in names:
        key = name.removeprefix(_INFO)
        for step, numbers in zip(steps, found, strict=True):
            if key not in numbers:
                raise UsageError(
                    f"{user} {name!r} needs a finite number {key!r} in the info of every step, "
                    f"but step {log.t[step]} of agent {log.agent_id(step)!r} has none. "
                    f"Report 0 where nothing happened. {suggest(key, numbers, bool(numbers))}"
                )
        log.write_extra(name, steps, np.array([each[key] for each in found], np.float32))
    return log


def with_identity(log: Log, policy: Policy) -> Log:
    """A copy whose steps have the columns that say whose they are."""
    log, steps = log.sharing(), log.closed()
    names = {"tick" if name == GROUP else name for name in policy.identity} - {"t"}
    for name, column in policy.identify(log, steps, sorted(names)).items():
        if name not in log.extras:  # an actor's own column of that name goes first
            log.write_extra(name, steps, column)
    return log
