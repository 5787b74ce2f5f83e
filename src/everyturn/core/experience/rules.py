"""How a step opens, collects rewards and closes. No other file knows.

A row begins as an observation, and becomes a step when the agent answers it. An agent's `head` is
its latest row. Row 0 stands for "no row". `now` is the episode's clock: 0 at the reset, and 1 after
the first step.

The first functions are the rules for one agent. `resolve_ends` and `write_tick` apply them to all
slots of a tick, and the episode classes call them one agent at a time.
"""

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel

# The values of `status`.
SEEN = 0  # an observation that awaits its action
OPEN = 1  # a step that collects rewards
CLOSED = 2  # a step to be learned from; `next` is the observation it led to
HISTORY = 3  # a closed step that an earlier rollout or chunk delivered
TERMINATED = 4  # an agent's final observation, with no future
TRUNCATED = 5  # an agent's final observation, to bootstrap from

LATE_REWARDS = 1000  # by default, for how many ticks after its end an agent can still be paid

_WHO = [
    ("order", "i8"),  # batches are sorted by this key of the episode,
    ("rank", "i4"),  # and then by the order in which its agents appeared
    ("episode", "i4"),  # the code of the episode's id
    ("agent", "i4"),  # the code of the agent's id
]
ROW = np.dtype(
    [
        ("prev", "i8"),
        ("next", "i8"),
        ("t", "i8"),  # the agent's own step number
        ("tick", "i8"),  # the episode's clock at the observation
        ("rewards", "f8"),
        *_WHO,
        ("status", "i4"),
        ("payment", "i4"),  # its latest entry in the payments, or 0
        ("joint", "i4"),  # its entry in the table of ticks, or 0
    ]
)
# A reward that came after the first tick of its step, or at a known time. The rest of a step's
# rewards count as paid on its first tick, and by the environment's own clock when it closed.
# Entry 0 stands for "no payment", and its `earlier` is the last entry in use.
PAYMENT = np.dtype(
    [
        ("earlier", "i8"),  # the step's payment before this one
        ("delay", "i8"),  # it was paid on the step's k-th tick, from 0
        ("amount", "f8"),
        ("before", "f8"),  # what the step had collected until then
        ("time", "f8"),  # on the environment's own clock, if it has one
    ]
)
# What the collector knows of the agent in a slot, and of the episode in an environment.
SLOT = np.dtype(
    [
        ("head", "i8"),
        ("total", "f8"),  # all that it was paid
        *_WHO,
        ("writer", "i4"),  # which log has its rows, from 1; 0 for an empty slot
        ("ending", "i4"),  # TERMINATED or TRUNCATED on the tick of its end, and otherwise 0
        ("live", "i4"),
        ("closes", "i8"),  # once it has ended: the last tick whose reward reaches its last step
    ]
)
EPISODE = np.dtype(
    [
        ("now", "i8"),  # -1 between episodes
        *_WHO,  # with the rank of the next agent to join, and no agent
        ("joint", "i4"),  # the entry of its latest tick
        ("due", "i4"),  # whether any agent must act
        ("over", "i4"),
        ("terminated", "i4"),  # whether any agent has terminated
    ]
)


@kernel
def observe(rows: Array, head: int, new: int, now: int) -> None:
    """Make the row `new` follow `head`, whose step closes."""
    rows[new].prev, rows[new].tick = head, now
    if head:
        rows[new].t = rows[head].t + 1
        rows[head].next, rows[head].status = new, CLOSED


def act(status: Array, heads: Array | int) -> None:
    """Open a step at each of `heads`."""
    status[heads] = OPEN


@kernel
def pay(rows: Array, payments: Array, head: int, reward: float, now: int) -> bool:
    """Credit a reward to the step at `head`, if that is open. `payments` needs room for one."""
    step = rows[head]
    if not head or step.status != OPEN:
        return False
    if reward and now - step.tick > 1:
        _list_payment(step, payments, reward, now, 0.0)
    step.rewards += reward
    return True


@kernel
def _list_payment(step: Array, payments: Array, reward: float, now: int, time: float) -> None:
    payments[0].earlier += 1
    entry = payments[payments[0].earlier]
    entry.earlier, entry.delay = step["payment"], now - step["tick"] - 1
    entry.amount, entry.before, entry.time = reward, step["rewards"], time
    step["payment"] = payments[0].earlier


@kernel
def pay_timed(
    rows: Array,
    payments: Array,
    writer: int,
    slots: Array,
    episodes: Array,
    paid: Array,
    rewards: Array,
) -> None:
    """Credit the rewards of a resolved tick, given as the slot, amount and time [M, 3] of each.

    It clears them in `rewards` [E, A], so that `write_tick` is left with those that found no step.
    """
    for i in range(len(paid)):
        a, env = divmod(int(paid[i, 0]), len(episodes))
        slot = slots[a * len(episodes) + env]
        if slot.writer == writer and slot.head and rows[slot.head].status == OPEN:
            _list_payment(rows[slot.head], payments, paid[i, 1], episodes[env].now, paid[i, 2])
            rows[slot.head].rewards += paid[i, 1]
            rewards[env, a] = 0


@kernel
def ending(terminated: bool, truncated: bool, all_terminated: bool, all_truncated: bool) -> int:
    """How an agent ends, or 0. Its own flags outrank those for all, and termination wins."""
    if terminated or truncated:
        return TERMINATED if terminated else TRUNCATED
    return TERMINATED if all_terminated else TRUNCATED if all_truncated else 0


@kernel
def end(rows: Array, head: int, spare: int, status: int, now: int) -> int:
    """End an agent, after any final observation went to `observe`. Returns its last row.

    A step that is still open closes on the unused row `spare`. The caller then copies the step's
    own observation there.
    """
    if rows[head].status == OPEN:
        _identify(rows[spare], rows[head])
        rows[spare].joint = rows[head].joint
        observe(rows, head, spare, now)
        head = spare
    rows[head].status = status
    return head


def give_up(rows: Array, head: int, live: bool) -> None:
    """No more will be heard of an agent. Unless it has ended, its open step has no outcome.

    That step's observation becomes the final one.
    """
    rows["status"][head] = TRUNCATED if live else CLOSED
    if live:
        rows["rewards"][head] = rows["payment"][head] = 0


@kernel
def write_steps(rows: Array, head: int, rewards: Array) -> None:
    """Steps of one tick each, from `head` on. The rows right after it are their observations."""
    no_payments = np.zeros(1, PAYMENT)
    for row in range(head, head + len(rewards)):
        now, rows[row].status = rows[row].tick + 1, OPEN
        pay(rows, no_payments, row, rewards[row - head], now)
        observe(rows, row, row + 1, now)


@kernel
def close_stored(rows: Array, steps: Array) -> None:
    """Close `steps`, which have their rewards already, each on the row right after it."""
    for step in steps:
        observe(rows, step, step + 1, rows[step + 1].tick)


@kernel
def _identify(row: Array, who: Array) -> None:
    row["order"], row["rank"] = who["order"], who["rank"]
    row["episode"], row["agent"] = who["episode"], who["agent"]


@kernel
def seat(slots: Array, episodes: Array, joiners: Array) -> None:
    """Seat new agents. Each of `joiners` [N, 3] is a slot, an agent's code and a writer."""
    for place, agent, writer in joiners:
        slot, episode = slots[place], episodes[place % len(episodes)]
        _identify(slot, episode)
        slot.head, slot.total, slot.ending, slot.live = 0, 0.0, 0, 1
        slot.agent, slot.writer = agent, writer
        episode.rank += 1


@kernel
def finish(slots: Array, episodes: Array, envs: Array, ended: Array, seated: Array) -> None:
    """Move the episodes of `envs` to `ended` [N], and their slots to `seated` [N, A]."""
    for i, env in enumerate(envs):
        ended[i] = episode = episodes[env]
        episode.now, episode.rank, episode.joint, episode.terminated = -1, 0, 0, 0
        for a in range(seated.shape[1]):
            seated[i, a] = slot = slots[a * len(episodes) + env]
            slot.head = slot.writer = 0


@kernel
def resolve_ends(
    slots: Array,
    episodes: Array,
    envs: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    all_terminated: Array,
    all_truncated: Array,
    patience: int,
    touched: Array,
    over: Array,
) -> tuple[int, int]:
    """Move the clocks of `envs` on, and decide which agents and episodes end at this tick.

    The tick's arrays are [E, A], and the flags for all [E]. Slot a of environment e is
    `slots[a * E + e]`. An episode also ends once all its agents have. An agent can be paid for
    `patience` ticks after its end. It marks in `touched` the writers that have a reward or an end
    to write, and lists in `over` the environments whose episodes end. Returns the numbers of such
    slots and of such environments.
    """
    events = ended = 0
    for env in envs:
        episode, anyone, alive = episodes[env], False, False
        episode.now, episode.due = episode.now + 1, 0
        for a in range(rewards.shape[1]):
            slot = slots[a * len(episodes) + env]
            if not slot.writer:
                continue
            slot.total += rewards[env, a]
            flags = terminated[env, a], truncated[env, a], all_terminated[env], all_truncated[env]
            slot.ending = ending(*flags) * slot.live
            slot.live &= not slot.ending
            episode.terminated |= slot.ending == TERMINATED
            anyone, alive = True, alive or slot.live != 0
            if slot.ending:
                slot.closes = episode.now + patience
            if slot.ending or rewards[env, a] or (not slot.live and slot.closes == episode.now):
                touched[slot.writer] = True
                events += 1
        episode.over = all_terminated[env] or all_truncated[env] or (anyone and not alive)
        if episode.over:
            over[ended] = env
            ended += 1
            for a in range(rewards.shape[1]):
                touched[slots[a * len(episodes) + env].writer] = True  # it may hold a last step
    return events, ended


@kernel
def write_tick(
    rows: Array,
    size: int,
    payments: Array,
    writer: int,
    slots: Array,
    episodes: Array,
    envs: Array,
    rewards: Array,
    observers: Array,
    unpaid: Array,
) -> tuple[int, int, int, int]:
    """Write a resolved tick to one log: rewards, then a row for each of `observers`, then ends.

    A finished agent's last step stays open until its slot `closes` or its episode ends. It lists
    in `unpaid` the slots whose reward found no step. Returns the new size of the log, how many
    observers must act, the length of that list, and how many more episodes can go on.
    """
    count, dues, misses, ready = len(episodes), 0, 0, 0
    for env in envs:
        for a in range(rewards.shape[1]):
            slot, reward = slots[a * count + env], rewards[env, a]
            mine = reward != 0 and slot.writer == writer
            if mine and not pay(rows, payments, slot.head, reward, episodes[env].now):
                unpaid[misses] = a * count + env
                misses += 1
    for place in observers:
        slot, episode = slots[place], episodes[place % count]
        _identify(rows[size], slot)
        rows[size].joint = episode.joint
        observe(rows, slot.head, size, episode.now)
        slot.head = size
        size += 1
        if slot.live:
            dues, ready, episode.due = dues + 1, ready + 1 - episode.due, 1
    for env in envs:
        for a in range(rewards.shape[1]):
            slot = slots[a * count + env]
            if slot.writer != writer or slot.live:
                continue
            if slot.ending:
                last = end(rows, slot.head, size, slot.ending, episodes[env].now)
                size += last == size
                slot.head = rows[last].prev
            if slot.head and (episodes[env].over or episodes[env].now == slot.closes):
                rows[slot.head].status, slot.head = CLOSED, 0
            elif slot.head:
                rows[slot.head].status = OPEN
    return size, dues, misses, ready
