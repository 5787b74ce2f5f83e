"""The usual tick of any environment as one call, which writes it and chooses the next actions."""

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel
from everyturn.parts.compiling.memory import borrowed
from everyturn.parts.compiling.rows import apply

UNUSUAL, WRITTEN, ANSWERED = range(3)


@kernel
def take(
    plan: Array,
    rows: Array,
    size: int,
    payments: Array,
    writer: int,
    slots: Array,
    episodes: Array,
    envs: Array,
    places: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    all_terminated: Array,
    all_truncated: Array,
    answers: bool,
) -> int:
    """Write a tick whose observations lie in the rows from `size` on, and with `answers` act there.

    It does nothing with an unusual one: where anyone ends, a reward finds no open step, or an
    environment has nobody who must act. An actor that fails leaves it only written.
    """
    plan, rows, payments, slots, episodes = borrowed((plan, rows, payments, slots, episodes))
    envs, places, rewards = borrowed((envs, places, rewards))
    flags = borrowed((terminated, truncated, all_terminated, all_truncated))
    count = len(episodes)
    waits = np.ones(count, np.bool_)
    for place in places:
        waits[place % count] = False
    for env in envs:
        if waits[env] or all_terminated[env] or all_truncated[env]:
            return UNUSUAL
        for a in range(rewards.shape[1]):
            head = slots[a * count + env].head
            unpaid = rewards[env, a] != 0 and rows[head].status != rules.OPEN
            if unpaid or terminated[env, a] or truncated[env, a]:
                return UNUSUAL
    touched, unused = np.empty(writer + 1, np.bool_), np.empty(0, np.int64)
    rules.resolve_ends(slots, episodes, envs, rewards, *flags, 0, touched, unused)
    rules.write_tick(rows, size, payments, writer, slots, episodes, envs, rewards, places, unused)
    heads = np.arange(size, size + len(places))
    if not (answers and apply(plan, rows, heads, heads)):
        return WRITTEN
    for head in heads:
        rows[head].status = rules.OPEN
    return ANSWERED
