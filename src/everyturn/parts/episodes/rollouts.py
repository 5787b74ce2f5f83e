"""A rollout as episode objects."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience import rules
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, OBSERVED
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import objects
from everyturn.core.spaces.masks import MASK
from everyturn.parts.episodes.agent_log import AgentLog
from everyturn.parts.episodes.multi import episode_of
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord


def episodes_in(rollout: Rollout) -> list[Any]:
    return list(map(episode_of, records_of(rollout)))


def records_of(rollout: Rollout) -> Iterator[ChunkRecord]:
    """One for each episode that moved on, in the order of `batch()`."""
    found, uncredited = defaultdict(list), defaultdict(list)
    for actor, log, _, altered in rollout._parts:
        for row, rows in _agent_logs(log):
            rows.altered = altered
            eps_id, rank = log.eps_id(row), log.rows["rank"].item(row)
            names: Any = f"{eps_id}-{rank}", log.agent_id(row), actor, eps_id
            names = (eps_id, None, None, None) if rollout._single_agent else names
            record = AgentRecord(rows, *names, *rows.given)
            found[log.rows["order"][row], eps_id].append((rank, record))
    for eps_id, agent, tick, reward in rollout._uncredited:
        uncredited[eps_id].append((max(tick, 1), agent, reward))
    results = {each.eps_id: each for each in rollout._results}
    for (_, eps_id), ranked in sorted(found.items()):
        agents, result = [record for _, record in sorted(ranked)], results.get(eps_id)
        logs, start = [each.rows for each in agents], rollout._clocks_before.get(eps_id, 0)
        end = (result.terminated, not result.terminated) if result else (False, False)
        if rollout._single_agent:
            yield from [ChunkRecord(eps_id, agents, end)] * bool(logs[0].steps)
            continue
        for rows in logs:
            if rows.steps and rows.when("born", rows.head) <= start:  # held for late rewards
                rows.note(rows.head, born=start + 1, ended=start + 1)
        latest = max(start, *(rows.log.tick.item(rows.head) for rows in logs))  # after an error
        now = result.ticks if result else rollout._clocks_after.get(eps_id, latest)
        if now > start or result or uncredited[eps_id]:
            yield ChunkRecord(eps_id, agents, end, (start, now, 0, True), uncredited[eps_id])


def _agent_logs(source: Log) -> Iterator[tuple[int, AgentLog]]:
    """A copy of each agent's rows, and where the first lies. Infos take the global state."""
    log = source.sharing()
    log.extras.pop(MASK, None)
    if source.ticks:
        infos = log.extras.get(INFOS, [None] * log.size)[: log.size]
        pairs = zip(infos, log.rows["joint"][: log.size], strict=True)
        states, log.ticks = [each.copy() for each in source.ticks.state[: source.ticks.size]], None
        for state in states:  # so that the agents of a tick can share it
            state.flags.writeable = False
        log.extras[INFOS] = objects([{**(x or {}), GLOBAL_STATE: states[i]} for x, i in pairs])
    given: Any = log.obs_layout.space, log.action_layout.space
    keys = tuple(name for name in log.extras if name not in OBSERVED)
    whole = AgentLog(log, keys, AgentSpaces.shared(*given), given)
    places = np.zeros(log.size, np.int64)
    rows = log.in_order(np.arange(1, log.size))
    # With late rewards, an agent whose last step is still open has not ended yet.
    rows = rows[(log.status[log.prev[rows]] != rules.OPEN) | (log.prev[rows] == 0)]
    for own in np.split(rows, np.flatnonzero(log.prev[rows] == 0))[1:]:
        lookback = int(np.count_nonzero(log.status[own] == rules.HISTORY))
        yield own[0], whole.take(own, places).begin_at(lookback + 1, log.t.item(own[lookback]))
