"""The getters and setters of a multi-agent episode."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from everyturn.parts.episodes.agent_log import OBSERVED, AgentLog
from everyturn.parts.episodes.chunk import Chunk
from everyturn.parts.episodes.column import Column
from everyturn.parts.episodes.getters import MISSING, select
from everyturn.parts.episodes.single import SingleAgentEpisode
from everyturn.parts.episodes.spans import OUTPUT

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
        acted = (rows for rows in self._agent_logs().values() if rows.first <= rows.acted)
        return {rows.log.tick.item(rows.first) - self.env_t_started for rows in acted}

    def get_observations(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        """Return `{agent: item or batch}`. By default, indices count environment steps.

        With `env_steps=False`, indices count each agent's own steps. `return_list=True` returns one
        dict per position. The other options are those of `SingleAgentEpisode`. In the other
        getters, a step's action, model outputs and total reward have the index of its observation.
        """
        return self._get("obs", indices, self._chosen(agent_ids), **options)

    def get_actions(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("actions", indices, self._chosen(agent_ids), **options)

    def get_rewards(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("rewards", indices, self._chosen(agent_ids), **options)

    def get_infos(self, indices: Any = None, agent_ids: Any = None, **options: Any) -> Any:
        return self._get("infos", indices, self._chosen(agent_ids), **options)

    def get_extra_model_outputs(
        self, key: str | None = None, indices: Any = None, agent_ids: Any = None, **options: Any
    ) -> Any:
        """With no `key`, each agent's value is a dict of all its outputs."""
        chosen = self._chosen(agent_ids)
        known = {a: rows.keys for a, rows in self._agent_logs().items() if rows.keys is not None}
        keys = dict.fromkeys(name for each in known.values() for name in each)

        def get(name: str) -> Any:
            """An agent that has yet to act could have any key."""
            others = {a for a, x in known.items() if name not in x}
            having = {agent: each for agent, each in chosen.items() if agent not in others}
            return self._get(f"{OUTPUT}{name}", indices, having, **options)

        if key is not None:
            if known and key not in keys:
                raise KeyError(f"{self._where()}: there is no extra model output {key!r}.")
            return get(key)
        listed = options.get("return_list")
        empty = self._get(OUTPUT, indices, {}, **options)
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
        one = isinstance(agent_ids, str) or (isinstance(agent_ids, tuple) and agent_ids in members)
        wanted = set(agent_ids) if isinstance(agent_ids, Collection) and not one else {agent_ids}
        return {agent: each for agent, each in members.items() if agent in wanted or not wanted}

    def _get(
        self,
        name: str,
        indices: Any,
        members: Mapping[Any, SingleAgentEpisode],
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
    ) -> Any:
        padded, from_start, found = fill is not None, neg_index_as_lookback, {}
        if not env_steps:
            self._require(not return_list, "return_list needs env_steps=True")
            for agent, member in members.items():
                column = Column(member, name)
                items, single = column.items(indices, from_start, padded, indices is not None)
                if items:
                    found[agent] = column.styled(items, single, fill, one_hot_discrete)
            return found

        def where() -> str:
            return f"{self._where()}, {name} of the agents {list(members)}"

        zero, reach, lenient = self.env_t_started, self._reach, padded or return_list
        length = self.env_t - zero + (name in OBSERVED and self.is_reset)
        inside = type(indices) is int and indices >= (0 if from_start else -length)
        carried = set() if inside or indices is None else self._carried()
        oldest = min([-reach, *carried])
        places, single = select(indices, length, -oldest, from_start, lenient, where)
        if not (inside or lenient or isinstance(places, range)):
            for place in {each for each in places if each < -reach} - carried:
                raise IndexError(f"{where()}: {-place} steps back is past its {reach} of lookback.")
        rows: Any = [{} for _ in places] if return_list else found
        ticks = [zero + place for place in places]
        for agent, member in members.items() if ticks else ():
            held = member._rows.between(max(min(ticks), zero + oldest), max(ticks), name)
            styled = Column(member, name).styled
            if return_list:
                for row, tick in zip(rows, ticks, strict=True):
                    if padded or tick in held:
                        row[agent] = styled([held.get(tick, MISSING)], True, fill, one_hot_discrete)
            elif items := [held.get(tick, MISSING) for tick in ticks if padded or tick in held]:
                found[agent] = styled(items, single, fill, one_hot_discrete)
        return rows

    def set_observations(
        self, *, new_data: ByAgent, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite observations of closed steps. As in the other setters, indices count each
        agent's own steps.
        """
        options = {"at_indices": at_indices, "neg_index_as_lookback": neg_index_as_lookback}
        self._set(lambda member: member.observations, new_data, options)

    def set_actions(self, *, new_data: ByAgent, **options: Any) -> None:
        self._set(lambda member: member.actions, new_data, options)

    def set_rewards(self, *, new_data: ByAgent, **options: Any) -> None:
        self._set(lambda member: member.rewards, new_data, options)

    def set_extra_model_outputs(self, *, key: str, new_data: ByAgent, **options: Any) -> None:
        self._set(lambda member: member._output(key), new_data, options)

    def _set(self, column_of: Callable[[Any], Column], new_data: ByAgent, options: Any) -> None:
        for agent in new_data.keys() - self.agent_episodes.keys():
            raise KeyError(f"{self._where()}: there is no agent {agent!r}.")
        columns = [(column_of(self.agent_episodes[agent]), x) for agent, x in new_data.items()]
        for column, plan in [(column, column.plan(data, **options)) for column, data in columns]:
            column.commit(plan)
