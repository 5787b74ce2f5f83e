"""From episodes to logs and batches, and from a log's rows to chains."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.episodes.chain import BLANK, Chain
from everyturn.episodes.getters import stack
from everyturn.episodes.multi import MultiAgentEpisode
from everyturn.episodes.single import SingleAgentEpisode
from everyturn.errors import UsageError
from everyturn.experience import rules
from everyturn.experience.batch import Batch, gather
from everyturn.experience.columns import GLOBAL_STATE, INFOS, OBSERVED, SINGLE_AGENT
from everyturn.experience.log import Log
from everyturn.experience.ticks import TickTable
from everyturn.experience.views import RESERVED, View, Views, box_of, spaces_of_extras
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.codec import Opaque, signature
from everyturn.spaces.layout import Array, BadValueError, Layout, Space, objects, space_of, tree_map
from everyturn.spaces.masks import MASK

Episode = SingleAgentEpisode | MultiAgentEpisode


def to_batch(
    chunks: Episode | Iterable[Episode],
    views: Mapping[str, View] | None = None,
    agent_ids: Any = None,
) -> Batch:
    """One row per closed step, by chunk, then agent, then step, as in `rollout.batch()`.

    Views read the chunks' lookback. `agent_ids` narrows it to some agents.
    """
    logs = to_logs(chunks)
    nothing = Layout(box_of((), np.dtype(np.float32)))
    sources = [
        (log, Views(views, log.obs_layout, log.action_layout, spaces_of_extras(log.extras)))
        for log in logs
    ]
    return gather(sources or [(Log(nothing, nothing), Views(None, nothing, nothing))], agent_ids)


def episodes_in(source: Any) -> Iterator[Episode]:
    """The episodes of an episode, a rollout, a dataset, or a list of any of them."""
    if isinstance(source, Episode):
        yield source
    elif hasattr(source, "episodes"):
        yield from source.episodes()
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
        for each in source:
            yield from episodes_in(each)
    else:
        raise UsageError(f"Expected episodes, a rollout or a dataset, not {source!r:.60}.")


def members_of(episode: Episode) -> list[SingleAgentEpisode]:
    members = (
        [episode] if isinstance(episode, SingleAgentEpisode) else episode.agent_episodes.values()
    )
    return list(members)


def agent_of(member: SingleAgentEpisode) -> Any:
    return SINGLE_AGENT if member.agent_id is None else member.agent_id


def spaces_of(member: SingleAgentEpisode) -> tuple[Any, Any]:
    """The given spaces, or else Boxes with the shapes and dtypes of the data."""
    chain, given = member._chain, (member.observation_space, member.action_space)
    values = chain.obs[1:], chain.actions[1 : chain.head + (chain.state == rules.OPEN)]
    return tuple(
        _inferred(each) if space is None else space
        for space, each in zip(given, values, strict=True)
    )  # type: ignore[return-value]


def _inferred(values: Sequence[Any]) -> Space:
    def space(leaf: Array) -> Space:
        return (
            box_of(leaf.shape[1:], leaf.dtype) if leaf.dtype.kind in "biuf" else Opaque("objects")
        )

    return space_of(tree_map(space, stack(values or [np.float32(0)])))


def to_logs(source: Any, spaces: tuple[Any, Any] | None = None) -> list[Log]:
    """One log for each pair of spaces. `spaces` replaces those of the episodes."""
    members = [
        (order, rank, member)
        for order, episode in enumerate(episodes_in(source))
        for rank, member in enumerate(members_of(episode))
    ]
    groups: dict[str, tuple[AgentSpaces, list[Any]]] = {}
    known: dict[tuple[int, int], tuple[Any, str]] = {}  # holds the spaces, so that ids stay theirs
    for entry in [each for each in members if len(each[2])] or members[:1]:
        pair = spaces or spaces_of(entry[2])
        ids = id(pair[0]), id(pair[1])
        key = (known.get(ids) or known.setdefault(ids, (pair, signature(*pair))))[1]
        (groups.get(key) or groups.setdefault(key, (AgentSpaces.shared(*pair), [])))[1].append(
            entry
        )
    return [_log_of(*group) for group in groups.values()]


def _log_of(spaces: AgentSpaces, members: Sequence[tuple[int, int, SingleAgentEpisode]]) -> Log:
    log = Log(spaces.obs, spaces.actions, 1 + sum(member._chain.head for *_, member in members))
    for order, rank, member in members:
        if member.is_reset:
            rows = log.append(member._chain.head)
            eps_id = member.multi_agent_episode_id or member.id_
            who = order, rank, log.ids.code(eps_id), log.ids.code(agent_of(member))
            for name, value in zip(("order", "rank", "episode", "agent"), who, strict=True):
                log.rows[name][rows] = value
            try:
                _write(log, rows, member._chain, spaces)
            except BadValueError as error:
                step = member._chain.t[1 + error.index]
                raise UsageError(
                    f"Agent {agent_of(member)!r} at timestep {step} of episode {member.id_!r}: "
                    f"{error}."
                ) from None
    return log


def _write(log: Log, rows: Array, chain: Chain, spaces: AgentSpaces) -> None:
    steps = rows[:-1]
    infos = [each if isinstance(each, Mapping) else {} for each in chain.infos[1:]]
    for name in ("status", "t", "tick", "rewards"):
        getattr(log, name)[rows] = getattr(chain, name)[1:]
    for index in np.flatnonzero(~np.isfinite(log.rewards[rows])).tolist():
        raise BadValueError(index, (), "is not finite").within("the reward")
    log.prev[rows[1:]], log.next[steps] = steps, rows[1:]
    for row, delayed in zip(rows.tolist(), chain.delayed[1:], strict=True):
        for delay, amount in delayed or ():
            log.reserve(0, 1)
            log.payments["earlier"][0] = entry = log.payments["earlier"][0] + 1
            log.payments[entry] = log.rows["payment"][row], delay, amount, 0
            log.rows["payment"][row] = entry
    obs = spaces.stack(chain.obs[1:])
    try:
        actions = spaces.actions.stack(chain.actions[1:-1])
    except BadValueError as error:
        raise error.within("actions") from None
    for columns, values, places in ((log.obs, obs, rows), (log.actions, actions, steps)):
        for column, each in zip(columns, values, strict=True):
            column[places] = each
    if (masks := spaces.legal(obs, infos, False)) is not None:
        log.write_extra(MASK, rows, masks)
    if all(GLOBAL_STATE in info for info in infos):
        states = np.array([info[GLOBAL_STATE] for info in infos])
        if states.dtype == np.float32 and states.ndim == 2:
            log.ticks = log.ticks or TickTable(states.shape[1])
            log.rows["joint"][rows] = log.ticks.append(states, np.zeros((len(rows), 0), bool))
    for key in chain.keys or () if len(steps) else ():
        items = [outputs[key] for outputs in chain.outputs[1:-1]]
        column = stack(items)
        if key == "durations":  # of steps that a connector merged
            log.tick[rows[1:]] = log.tick[rows[0]] + np.cumsum(column)
        elif key in RESERVED and key not in log.extras:
            raise UsageError(f"The extra model output {key!r} has the name of a batch column.")
        else:
            log.write_extra(
                key, steps, column if isinstance(column, np.ndarray) else objects(items)
            )


def values_of(layout: Layout, leaves: Sequence[Array], rows: int) -> list[Any]:
    """The `rows` values in one array [rows, ...] per leaf. A space may have no leaf."""
    return layout.unstack(leaves) if leaves else [layout.join([]) for _ in range(rows)]


def chains_in(log: Log) -> Iterator[tuple[int, Chain]]:
    """Each agent's rows as a chain, with the log's row of the first one."""
    rows = log.in_order(np.arange(1, log.size))
    # With late rewards, an agent whose last step is still open has not ended yet.
    rows = rows[(log.status[log.prev[rows]] != rules.OPEN) | (log.prev[rows] == 0)]
    if not len(rows):
        return
    columns = {
        name: getattr(log, name)[rows].tolist() for name in ("status", "t", "tick", "rewards")
    }

    def delayed(entry: int) -> list[Any]:
        earlier, delay, amount, _ = log.payments.item(entry)
        return [*delayed(earlier), (delay, amount)] if entry else []

    columns["delayed"] = [delayed(each) or None for each in log.rows["payment"][rows].tolist()]
    columns["obs"] = values_of(log.obs_layout, [each[rows] for each in log.obs], len(rows))
    columns["actions"] = values_of(
        log.action_layout, [each[rows] for each in log.actions], len(rows)
    )
    infos = log.extras[INFOS][rows] if INFOS in log.extras else [None] * len(rows)
    columns["infos"] = [dict(info or {}) for info in infos]
    for info, joint in zip(columns["infos"], log.rows["joint"][rows], strict=True):
        info.update({GLOBAL_STATE: log.ticks.state[joint]} if log.ticks else {})
    keys = tuple(name for name in log.extras if name not in OBSERVED)
    outputs = zip(*(log.extras[key][rows] for key in keys), strict=True)
    columns["outputs"] = [dict(zip(keys, values, strict=True)) for values in outputs]
    columns["born"], columns["acted"] = columns["tick"], [tick + 1 for tick in columns["tick"]]
    columns["delayed"] = [each and list(each) for each in columns["delayed"]]
    columns["paid"] = list(map(payments, columns["acted"], columns["rewards"], columns["delayed"]))
    starts = np.flatnonzero(log.prev[rows] == 0).tolist()
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        chain = Chain(columns["t"][start])
        for name, blank in BLANK.items():
            getattr(chain, name).extend(
                columns[name][start:stop] if name in columns else [blank] * (stop - start)
            )
        if chain.state != rules.OPEN:
            chain.actions[-1] = chain.outputs[-1] = None
        chain.keys, chain.ended = keys, chain.tick[-1]
        chain.begin_at(1 + chain.status[1:].count(rules.HISTORY))
        yield int(rows[start]), chain


def payments(tick: int, total: float, delayed: Any) -> tuple[tuple[int, float], ...]:
    """(tick, reward) for a step whose first tick is `tick`, from what the log keeps of them."""
    later = tuple((tick + delay, amount) for delay, amount in delayed or ())
    first = total - sum(amount for _, amount in later)
    return ((tick, first), *later) if first else later
