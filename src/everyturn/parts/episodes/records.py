"""Chunks as spans of logs with their names and ends, and the logs and batches to learn from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience.batch import Arrays, gather
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, LOGP, SINGLE_AGENT
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import state_durations
from everyturn.core.experience.ticks import TickTable
from everyturn.core.experience.views import RESERVED, View, Views, box_of, spaces_of_extras
from everyturn.core.spaces.layout import BadValueError, Layout
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.episodes.spans import TIMING, Declared, Span, append_rows


class AgentRecord(NamedTuple):
    """One agent's rows, and the attributes of its `SingleAgentEpisode`."""

    rows: Span
    declared: Declared
    id_: str
    agent_id: Any = None
    module_id: Any = None
    multi_agent_episode_id: str | None = None

    @property
    def agent(self) -> Any:
        return SINGLE_AGENT if self.agent_id is None else self.agent_id

    def packed(self, spaces: Declared | None = None) -> Span:
        try:
            return self.rows.packed(spaces or self.declared)
        except BadValueError as error:
            t = self.rows.log.t[self.rows.start + error.index]
            raise _misfit(self.agent, t, self.id_, error) from None


class Member(NamedTuple):
    """An agent, and its place in a batch."""

    order: int  # of its chunk
    rank: int  # among the agents of that
    agent: AgentRecord


@dataclass
class ChunkRecord:
    id_: str
    agents: list[AgentRecord]
    end: tuple[bool, bool]  # terminated, truncated
    # Of a multi-agent chunk: its first and last tick, its lookback in ticks, and `is_reset`.
    clock: tuple[int, int, int, bool] | None = None
    uncredited: list[tuple[int, Any, float]] = field(default_factory=list)  # tick, agent, reward
    custom_data: dict[Any, Any] = field(default_factory=dict)

    def copy(self) -> "ChunkRecord":
        """The same chunk, with a log of its own for each agent."""
        return replace(self, agents=[each._replace(rows=each.rows.copy()) for each in self.agents])


def records_in(source: Any) -> Iterator[ChunkRecord]:
    """The chunks of an episode, a rollout, a dataset, or a list of any of them."""
    return (chunk for holder in _holders(source) for chunk in holder._records())


def records_as_sent(source: Any) -> Iterator[ChunkRecord]:
    """`records_in`, with the actions that the environment received."""
    for holder in _holders(source):
        for chunk in (getattr(holder, "_as_sent", None) or holder)._records():
            if any(agent.rows.altered for agent in chunk.agents):
                raise UsageError(
                    f"Episode {chunk.id_!r} holds the actions that its policy sampled, which were "
                    "rescaled or changed before the environment got them. Write the rollout of a "
                    "Runner itself, not its episodes(), or use et.record. Both store what the "
                    "environment got."
                )
            yield chunk


def _holders(source: Any) -> Iterator[Any]:
    if hasattr(source, "_records"):
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
        for each in source:
            yield from _holders(each)
    else:
        raise UsageError(f"Expected episodes, a rollout or a dataset, not {source!r:.60}.")


def to_batch(chunks: Any, views: Mapping[str, View] | None = None, agent_ids: Any = None) -> Arrays:
    """Return the rows of `rollout.batch()` for some episodes or chunks.

    There is one row for each closed step, ordered by chunk, agent and step. Views can read the
    chunks' lookback. `agent_ids` selects some of the agents.
    """
    sources = [
        (log, Views(views, log.obs_layout, log.action_layout, spaces_of_extras(log.extras)))
        for log in to_logs(records_in(chunks))
    ]
    nothing = Layout(box_of((), np.dtype(np.float32)))
    return gather(sources or [(Log(nothing, nothing), Views(None, nothing, nothing))], agent_ids)


def to_logs(
    chunks: Iterable[ChunkRecord], spaces: Declared | None = None, keep_infos: bool = False
) -> list[Log]:
    """One log to learn from for each pair of spaces. `spaces` replaces those of the agents."""
    everyone = [
        Member(i, j, x) for i, chunk in enumerate(chunks) for j, x in enumerate(chunk.agents)
    ]
    groups: dict[Any, list[Member]] = {}
    for order, rank, agent in [each for each in everyone if each.agent.rows.steps] or everyone[:1]:
        span = agent.packed(spaces)
        groups.setdefault(span.spaces, []).append(Member(order, rank, agent._replace(rows=span)))
    logs = []
    for pair, members in groups.items():
        spans = [member.agent.rows for member in members]
        log = Log(pair.obs, pair.actions, 1 + sum(x.head + 1 - x.start for x in spans))
        for span in spans:
            append_rows(log, state_durations(span.log), span.rows)  # only some may state them
        logs.append(for_learning(log, members, keep_infos))
    return logs


def for_learning(log: Log, members: Sequence[Member], keep_infos: bool = False) -> Log:
    """Complete a full `log` that has the rows of `members`, one after another.

    It gets their ids, and the masks and global states of its infos in place of those infos.
    """
    log.ids = Ids()
    code, spaces = log.ids.code, members[0].agent.rows.spaces
    assert spaces is not None
    who = [
        (order, rank, code(agent.multi_agent_episode_id or agent.id_), code(agent.agent))
        for order, rank, agent in members
    ]
    counts = [agent.rows.head + 1 - agent.rows.start for *_, agent in members]
    for name, values in zip(("order", "rank", "episode", "agent"), np.transpose(who), strict=True):
        log.rows[name][1:] = np.repeat(values, counts)
    log.extras.pop(TIMING, None)
    log.extras[LOGP] = log.extras[LOGP].astype(np.float32, copy=False)
    column = (log.extras.get if keep_infos else log.extras.pop)(INFOS, [None])
    infos = [x if isinstance(x, Mapping) else {} for x in column[1:]]
    try:
        masks = spaces.legal([column[1:] for column in log.obs], infos, False)
    except BadValueError as error:
        row = 1 + error.index
        raise _misfit(log.agent_id(row), log.t[row], log.eps_id(row), error) from None
    for key in log.extras:
        if key in RESERVED and key not in (LOGP, INFOS) and (key != MASK or masks is None):
            raise UsageError(f"The extra model output {key!r} has the name of a batch column.")
    if masks is not None:
        log.write_extra(MASK, slice(1, None), masks)
    if infos and all(GLOBAL_STATE in info for info in infos):
        # The agents of one tick share one array, which is stored once.
        given = [info[GLOBAL_STATE] for info in infos]
        _, firsts, places = np.unique([*map(id, given)], return_index=True, return_inverse=True)
        order = firsts.argsort()  # which must not depend on addresses
        states = np.array([given[each] for each in firsts[order]])
        if states.dtype == np.float32 and states.ndim == 2:
            log.ticks = TickTable(states.shape[1])
            entries = log.ticks.append(states, np.zeros((len(states), 0), bool))
            log.rows["joint"][1:] = entries[order.argsort()[places]]
    return log


def _misfit(agent: Any, t: int, eps_id: str, error: BadValueError) -> UsageError:
    return UsageError(
        f"Agent {agent!r} at timestep {t} of episode {eps_id!r} does not fit: {error}."
    )
