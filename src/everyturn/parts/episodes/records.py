"""Chunks as plain data, which rollouts, datasets and episodes exchange, and their batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience.batch import Arrays, gather
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, LOGP, SINGLE_AGENT
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import state_durations
from everyturn.core.experience.ticks import TickTable
from everyturn.core.experience.views import RESERVED, View, Views, box_of, spaces_of_extras
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import BadValueError, Layout
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.episodes.agent_log import AgentLog
from everyturn.parts.episodes.packing import TIMING


class AgentRecord(NamedTuple):
    """One agent's rows, and the attributes of its `SingleAgentEpisode`."""

    rows: AgentLog
    id_: str
    agent_id: Any = None
    module_id: Any = None
    multi_agent_episode_id: str | None = None
    observation_space: Any = None
    action_space: Any = None

    @property
    def agent(self) -> Any:
        return SINGLE_AGENT if self.agent_id is None else self.agent_id

    def packed(self, spaces: tuple[Any, Any] | None = None) -> AgentLog:
        try:
            return self.rows.packed(spaces or (self.observation_space, self.action_space))
        except BadValueError as error:
            t = self.rows.log.t[1 + error.index]
            raise _misfit(self.agent, t, self.id_, error) from None


@dataclass
class ChunkRecord:
    id_: str
    agents: list[AgentRecord]
    end: tuple[bool, bool]  # terminated, truncated
    # Of a multi-agent chunk: its first and last tick, its lookback in ticks, and `is_reset`.
    clock: tuple[int, int, int, bool] | None = None
    uncredited: list[tuple[int, Any, float]] = field(default_factory=list)  # tick, agent, reward
    custom_data: dict[Any, Any] = field(default_factory=dict)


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
    chunks: Iterable[ChunkRecord], spaces: tuple[Any, Any] | None = None, keep_infos: bool = False
) -> list[Log]:
    """One log to learn from for each pair of spaces. `spaces` replaces those of the agents."""
    agents = [(i, j, each) for i, chunk in enumerate(chunks) for j, each in enumerate(chunk.agents)]
    groups: dict[Any, list[tuple[int, int, AgentRecord, Log]]] = {}
    for order, rank, agent in [each for each in agents if each[2].rows.steps] or agents[:1]:
        packed = agent.packed(spaces)
        part = state_durations(packed.log)  # before pasting, since only some may state them
        groups.setdefault(packed.spaces, []).append((order, rank, agent, part))
    logs = []
    for pair, parts in groups.items():
        log = Log(pair.obs, pair.actions, 1 + sum(part.size - 1 for *_, part in parts))
        for order, rank, agent, part in parts:
            places = np.arange(log.size - 1, log.size - 1 + part.size)
            rows, places[0] = slice(log.size, log.size + part.size - 1), 0
            log.size = rows.stop
            log.paste(part, np.arange(1, part.size), places)
            identify(log, rows, order, rank, agent)
        logs.append(for_learning(log, pair, keep_infos))
    return logs


def identify(log: Log, rows: slice, order: int, rank: int, agent: AgentRecord) -> None:
    codes = map(log.ids.code, (agent.multi_agent_episode_id or agent.id_, agent.agent))
    for name, value in zip(
        ("order", "rank", "episode", "agent"), (order, rank, *codes), strict=True
    ):
        log.rows[name][rows] = value


def for_learning(log: Log, spaces: AgentSpaces, keep_infos: bool = False) -> Log:
    """Give a full `log` the masks and global states in its infos, in place of those infos."""
    log = state_durations(log)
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
