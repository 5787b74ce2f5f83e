"""A rollout as records of its episodes, and as episode objects."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience import rules
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, OBSERVED
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import objects
from everyturn.core.spaces.masks import MASK
from everyturn.parts.episodes.multi import episode_of
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord
from everyturn.parts.episodes.spans import Declared, Span, excerpt


def episodes_in(rollout: Rollout) -> list[Any]:
    return [episode_of(record.copy()) for record in records_of(rollout)]


def records_of(rollout: Rollout) -> Iterator[ChunkRecord]:
    """One for each episode that moved on, in the order of `batch()`."""
    found, uncredited = defaultdict(list), defaultdict(list)
    for actor, log, _, altered in rollout._parts:
        for row, span in _spans(log):
            span.altered = altered
            eps_id, rank = log.eps_id(row), log.rows["rank"].item(row)
            if rollout._single_agent:
                record = AgentRecord(span, span.declared, eps_id)
            else:
                own_id, agent = f"{eps_id}-{rank}", log.agent_id(row)
                record = AgentRecord(span, span.declared, own_id, agent, actor, eps_id)
            found[log.rows["order"].item(row), eps_id].append((rank, record))
    for eps_id, agent, tick, reward in rollout._uncredited:
        uncredited[eps_id].append((max(tick, 1), agent, reward))
    results = {each.eps_id: each for each in rollout._results}
    for (_, eps_id), ranked in sorted(found.items()):
        agents, result = [record for _, record in sorted(ranked)], results.get(eps_id)
        spans, start = [each.rows for each in agents], rollout._clocks_before.get(eps_id, 0)
        lost = not (result or eps_id in rollout._clocks_after) and all(x.done for x in spans)
        end = (result.terminated, not result.terminated) if result else (False, lost)
        if rollout._single_agent:
            if spans[0].steps:
                yield ChunkRecord(eps_id, agents, end)
            continue
        for span in spans:
            if span.steps and span.when("born", span.head) <= start:  # held for late rewards
                span.note(span.head, born=start + 1, ended=start + 1)
        latest = max(start, *(span.log.tick.item(span.head) for span in spans))  # after an error
        now = result.ticks if result else rollout._clocks_after.get(eps_id, latest + lost)
        if now > start or result or uncredited[eps_id]:
            yield ChunkRecord(eps_id, agents, end, (start, now, 0, True), uncredited[eps_id])


def _spans(source: Log) -> Iterator[tuple[int, Span]]:
    """Where each agent's first row lies in `source`, and its span in one sorted copy of that."""
    rows = source.in_order(np.arange(1, source.size))
    # With late rewards, an agent whose last step is still open has not ended yet.
    rows = rows[(source.status[source.prev[rows]] != rules.OPEN) | (source.prev[rows] == 0)]
    log = excerpt(_as_observed(source), rows)
    obs: Any = log.obs_layout.space
    actions: Any = log.action_layout.space
    spaces, declared = AgentSpaces.shared(obs, actions), Declared(obs, actions)
    keys = tuple(name for name in log.extras if name not in OBSERVED)
    starts = np.flatnonzero(source.prev[rows] == 0) + 1
    history = (log.status == rules.HISTORY).cumsum()
    for start, stop in pairwise([*starts.tolist(), log.size]):
        lookback = history.item(stop - 1) - history.item(start - 1)
        t = log.t.item(start + lookback)
        yield (
            rows.item(start - 1),
            Span(log, range(start, stop), keys, spaces, declared, lookback, t),
        )


def _as_observed(source: Log) -> Log:
    """Without the masks, which the observations or infos have. The infos take the global state."""
    log = source.sharing()
    log.extras.pop(MASK, None)
    if source.ticks:
        infos = log.extras.get(INFOS, [None] * log.size)[: log.size]
        pairs = zip(infos, log.rows["joint"][: log.size], strict=True)
        states, log.ticks = [each.copy() for each in source.ticks.state[: source.ticks.size]], None
        for state in states:  # so that the agents of a tick can share it
            state.flags.writeable = False
        log.extras[INFOS] = objects([{**(x or {}), GLOBAL_STATE: states[i]} for x, i in pairs])
    return log
