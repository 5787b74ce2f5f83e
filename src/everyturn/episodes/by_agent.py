"""The getters and setters of a multi-agent episode."""

from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any, TypeAlias

from everyturn.episodes.agent_log import OBSERVED, OUTPUTS, AgentLog
from everyturn.episodes.chunk import Chunk
from everyturn.episodes.column import Column
from everyturn.episodes.getters import MISSING, select
from everyturn.episodes.single import SingleAgentEpisode

ByAgent: TypeAlias = Mapping[Any, Any]


class ChunkByAgent(Chunk):
    agent_episodes: dict[Any, SingleAgentEpisode]
    env_t: int
    env_t_started: int
    is_reset: bool
    _reach: int  # how many env steps before index 0 every agent's data is complete

    def _agent_logs(self) -> dict[Any, AgentLog]:
        return {agent: episode._rows for agent, episode in self.agent_episodes.items()}

    def _carried(self) -> set[int]:
        """Where each agent's first step opened. Getters reach it, however short the lookback."""
        acted = (rows for rows in self._agent_logs().values() if rows.first <= rows.last_step)
        return {rows.log.tick.item(rows.first) - self.env_t_started for rows in acted}

    def get_observations(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        """`{agent: item or batch}`, on the environment's clock, or each agent's own.

        The options are those of a single agent's getters, `env_steps=False` for own clocks, and
        `return_list=True` for one dict per position. The other getters work alike: a step's action,
        outputs and whole reward sit where its observation does.
        """
        return self._get("obs", None, indices, self._chosen(agent_ids), **options)

    def get_actions(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("actions", None, indices, self._chosen(agent_ids), **options)

    def get_rewards(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("rewards", None, indices, self._chosen(agent_ids), **options)

    def get_infos(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("infos", None, indices, self._chosen(agent_ids), **options)

    def get_extra_model_outputs(
        self, key: str | None = None, indices: Any = None, agent_ids: Any = None, **options: Any
    ) -> Any:
        """With no `key`, each agent's value is a dict of all its outputs."""
        chosen = self._chosen(agent_ids)
        known = [rows.keys for rows in self._agent_logs().values() if rows.keys is not None]
        keys = dict.fromkeys(name for each in known for name in each)

        def get(name: str) -> Any:
            """An agent that has yet to act could have any key."""
            having = {
                a: x for a, x in chosen.items() if x._rows.keys is None or name in x._rows.keys
            }
            return self._get(OUTPUTS, name, indices, having, **options)

        if key is not None:
            if known and key not in keys:
                raise KeyError(f"{self._where()}: there is no extra model output {key!r}.")
            return get(key)
        listed = options.get("return_list")
        empty = self._get(OUTPUTS, None, indices, {}, **options)
        merged = empty if listed else [empty]
        for name in keys:
            for target, found in zip(merged, get(name) if listed else [get(name)], strict=True):
                for agent, value in found.items():
                    target.setdefault(agent, {})[name] = value
        return empty

    def _chosen(self, agent_ids: Any) -> dict[Any, SingleAgentEpisode]:
        members = self.agent_episodes
        if agent_ids is None:
            return members
        many = isinstance(agent_ids, Collection) and not isinstance(agent_ids, str)
        if many and isinstance(agent_ids, tuple) and agent_ids in members:
            many = False
        wanted = set(agent_ids) if many else {agent_ids}
        return {agent: each for agent, each in members.items() if agent in wanted or not wanted}

    def _get(
        self,
        name: str,
        key: str | None,
        indices: Any,
        members: Mapping[Any, SingleAgentEpisode],
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        padded, found = fill is not None, {}
        if not env_steps:
            self._require(not return_list, "return_list needs env_steps=True")
            for agent, member in members.items():
                column = Column(member, name, key)
                items, single = column.items(
                    indices, neg_index_as_lookback, padded, indices is not None
                )
                if items:
                    found[agent] = column.styled(items, single, fill, one_hot_discrete)
            return found

        def where() -> str:
            return f"{self._where()}, {key or name} of the agents {list(members)}"

        zero, reach = self.env_t_started, self._reach
        length = self.env_t - zero + (name in OBSERVED and self.is_reset)
        lenient = padded or return_list
        recent = indices is None or (
            type(indices) is int and indices == -1 and length > 0 and not neg_index_as_lookback
        )
        carried = set() if recent else self._carried()
        oldest = min([-reach, *carried])
        places, single = select(indices, length, -oldest, neg_index_as_lookback, lenient, where)
        if not (lenient or isinstance(places, range)):
            for place in {each for each in places if each < -reach} - carried:
                raise IndexError(f"{where()}: {-place} steps back is past its {reach} of lookback.")
        rows: Any = [{} for _ in places] if return_list else found
        if not places:
            return rows
        ticks = [zero + place for place in places]
        first, last = max(min(ticks), zero + oldest), max(ticks)
        for agent, member in members.items():
            held = member._rows.between(first, last, name)
            if not (held or padded):
                continue
            column, present = Column(member, name, key), [padded or tick in held for tick in ticks]
            items = column.picked([held.get(tick, MISSING) for tick in compress(ticks, present)])
            if return_list:
                for row, item in zip(compress(rows, present), items, strict=True):
                    row[agent] = column.styled([item], True, fill, one_hot_discrete)
            elif items:
                found[agent] = column.styled(items, single, fill, one_hot_discrete)
        return rows

    def set_observations(
        self, *, new_data: ByAgent, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite items of closed steps, on each agent's own clock. Other setters are alike."""
        self._set("obs", None, new_data, at_indices, neg_index_as_lookback)

    def set_actions(self, *, new_data: ByAgent, **options: Any) -> None:
        self._set("actions", None, new_data, **options)

    def set_rewards(self, *, new_data: ByAgent, **options: Any) -> None:
        self._set("rewards", None, new_data, **options)

    def set_extra_model_outputs(self, *, key: str, new_data: ByAgent, **options: Any) -> None:
        self._set(OUTPUTS, key, new_data, **options)

    def _set(
        self,
        name: str,
        key: str | None,
        new_data: ByAgent,
        at_indices: Any = None,
        neg_index_as_lookback: bool = False,
    ) -> None:
        plans = []
        for agent, data in new_data.items():
            if agent not in self.agent_episodes:
                raise KeyError(f"{self._where()}: there is no agent {agent!r}.")
            member = self.agent_episodes[agent]
            column = Column(member, name) if key is None else member._output(key)
            plans.append((column, column.plan(data, at_indices, neg_index_as_lookback)))
        for column, plan in plans:
            column.commit(plan)
