"""The episode of several agents: one log each, and the environment's clock."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from everyturn.core.experience import rules
from everyturn.parts.episodes.by_agent import ByAgent, ChunkByAgent
from everyturn.parts.episodes.chunk import Bounds
from everyturn.parts.episodes.records import ChunkRecord
from everyturn.parts.episodes.single import SingleAgentEpisode, member_of
from everyturn.parts.episodes.values import same

ALL = "__all__"
_STEP = ("observations", "actions", "rewards", "infos", "extra_model_outputs")
_ENDED = "agent {!r} has ended, so it cannot act or observe. Give it a new id"


class MultiAgentEpisode(ChunkByAgent):
    """An episode of several agents, or a chunk (a consecutive part) of it.

    Pass the data as lists with one dict `{agent: value}` for each environment step. `actions[i]`
    holds the actions taken on `observations[i]`.

    An agent's step opens when the agent acts. It sums the agent's rewards until it closes, at the
    agent's next observation, termination or truncation. A step belongs to the chunk in which it
    closes. A reward after an agent's end goes to its last step, which must be in the same chunk.
    See [episodes](episodes.md).
    """

    def __init__(
        self,
        id_: str | None = None,
        *,
        observations: Sequence[ByAgent] | None = None,
        observation_space: Any = None,
        infos: Sequence[ByAgent] | None = None,
        actions: Sequence[ByAgent] | None = None,
        action_space: Any = None,
        rewards: Sequence[ByAgent] | None = None,
        terminateds: ByAgent | bool = False,
        truncateds: ByAgent | bool = False,
        extra_model_outputs: Sequence[ByAgent] | None = None,
        env_t_started: int | None = None,
        agent_t_started: ByAgent | None = None,
        len_lookback_buffer: int | str = "auto",
        agent_episode_ids: ByAgent | None = None,
        agent_module_ids: ByAgent | None = None,
        agent_to_module_mapping_fn: Callable[[Any, "MultiAgentEpisode"], Any] | None = None,
    ) -> None:
        super().__init__(id_)
        self.observation_space = {} if observation_space is None else observation_space
        self.action_space = {} if action_space is None else action_space
        self.agent_to_module_mapping_fn = agent_to_module_mapping_fn or _default_module
        self.agent_episodes = {}
        self.is_terminated = self.is_truncated = self.is_reset = False
        self.env_t = self.env_t_started = env_t_started or 0
        self._modules = dict(agent_module_ids or {})
        self._episode_ids = dict(agent_episode_ids or {})
        self._first_t = dict(agent_t_started or {})
        self._uncredited: list[Any] = []  # (tick, agent, reward) that no step got

        seen, steps = list(observations or ()), max(len(observations or ()) - 1, 0)
        notes = list(infos or [{}] * len(seen))
        moves, paid = list(actions or ()), list(rewards or ())
        outputs = list(extra_model_outputs or [{}] * steps)
        lists = dict(zip(_STEP[1:], (moves, paid, notes, outputs), strict=True))
        self._reach = self._given_lookback(len_lookback_buffer, len(seen), lists)
        self.env_t -= self._reach
        last_seen = {agent: i for i, each in enumerate(seen) for agent in each}
        last_acted = {agent: i for i, each in enumerate(moves) for agent in each}
        ended, stopped = _flags(terminateds), _flags(truncateds)
        for i, obs in enumerate(seen):
            if i:
                self._step(obs, moves[i - 1], paid[i - 1], notes[i], outputs[i - 1])
            else:
                self.add_env_reset(observations=obs, infos=notes[0])
            for agent in obs:
                if last_acted.get(agent, -1) < i == last_seen[agent] < steps:  # it left in silence
                    self._end_agent(agent, _ending(agent, ended, stopped) or rules.TERMINATED)
        self._end(ended, stopped)
        self._uncredited = [each for each in self._uncredited if each[0] > self.env_t_started]
        for agent, rows in self._agent_logs().items():
            rows.begin_at(max(rows.row_at(self.env_t_started), 1), self._first_t.get(agent, 0))
            self.agent_episodes[agent]._auto_lookback = self._auto_lookback and rows.first > 1
        self._latest = self._began

    def __len__(self) -> int:
        return self.env_t - self.env_t_started

    def __repr__(self) -> str:
        facts = f"id_={self.id_!r}, len={len(self)}, agents={list(self.agent_episodes)}"
        return f"MultiAgentEpisode({facts}, return={self.get_return():g}, done={self.is_done})"

    def _where(self) -> str:
        return f"Episode {self.id_!r} at env timestep {self.env_t}"

    @property
    def agent_ids(self) -> set[Any]:
        return set(self.agent_episodes)

    @property
    def agent_episode_ids(self) -> dict[Any, str]:
        return {agent: episode.id_ for agent, episode in self.agent_episodes.items()}

    @property
    def agent_t_started(self) -> dict[Any, int]:
        starts = {agent: episode.t_started for agent, episode in self.agent_episodes.items()}
        return defaultdict(int, self._first_t | starts)

    def module_for(self, agent_id: Any) -> Any:
        if agent_id not in self._modules:
            self._modules[agent_id] = self.agent_to_module_mapping_fn(agent_id, self)
        return self._modules[agent_id]

    def _member(self, agent: Any) -> SingleAgentEpisode:
        """The episode of an agent that is new."""
        episode = SingleAgentEpisode(
            self._episode_ids.get(agent),
            observation_space=self.observation_space.get(agent),
            action_space=self.action_space.get(agent),
            t_started=self._first_t.get(agent),
            agent_id=agent,
            module_id=self.module_for(agent),
            multi_agent_episode_id=self.id_,
        )
        return episode.to_numpy() if self.is_numpy else episode

    def add_env_reset(self, *, observations: ByAgent, infos: ByAgent | None = None) -> None:
        self._require(not (self.is_reset or self.is_done), "it was reset already")
        self._require_dicts(("observations", "infos"), (observations, infos))
        self.agent_episodes |= {agent: self._member(agent) for agent in observations}
        self._observe(observations, infos or {})
        self.is_reset, self._began = True, time.time()
        self._latest = self._began

    def add_env_step(
        self,
        observations: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        infos: ByAgent | None = None,
        *,
        terminateds: ByAgent | None = None,
        truncateds: ByAgent | None = None,
        extra_model_outputs: ByAgent | None = None,
    ) -> None:
        """Store one environment step: the actions, their model outputs and the step's results."""
        self._require_dicts(("terminateds", "truncateds"), (terminateds, truncateds))
        self._step(observations, actions, rewards, infos, extra_model_outputs)
        if (terminateds and any(terminateds.values())) or (truncateds and any(truncateds.values())):
            self._end(terminateds or {}, truncateds or {})
        self._latest = time.time()

    def _require_dicts(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for value in values:
            if not (value is None or type(value) is dict or isinstance(value, Mapping)):
                name = next(name for name, each in zip(names, values, strict=True) if each is value)
                raise self._error(f"{name} must be a dict by agent, not {value!r:.60}")

    def _step(
        self, seen: ByAgent, actions: ByAgent, rewards: ByAgent, infos: Any, outputs: Any
    ) -> None:
        """Everything is checked before anything is written."""
        self._require_dicts(_STEP, (seen, actions, rewards, infos, outputs))
        seen, actions, outputs = seen or {}, actions or {}, outputs or {}
        members, paid, joining = self.agent_episodes, [], {}
        if not self.is_reset or self.is_terminated or self.is_truncated:
            problem = "it is done, and takes no" if self.is_reset else "add_env_reset precedes a"
            raise self._error(f"{problem} step of the agents {list({**actions, **seen})}")
        for agent in actions:
            self._require_action(agent, outputs.get(agent, {}))
        for agent in outputs:
            if agent not in actions and outputs[agent]:
                raise self._error(f"agent {agent!r} has outputs, but no action")
        for agent in rewards or ():
            paid.append((agent, reward := self._reward(rewards[agent], agent)))
            if reward and agent not in actions:
                self._require_payable(agent)
        for agent in seen:
            if agent not in members:
                joining[agent] = self._member(agent)
            elif members[agent]._rows.done:
                raise self._error(_ENDED.format(agent))

        self.env_t = now = self.env_t + 1
        for agent in actions:
            members[agent]._rows.act(actions[agent], outputs.get(agent, {}), now)
        for agent, reward in paid:
            if reward and not (agent in members and members[agent]._rows.pay(reward, now)):
                self._uncredited.append((now, agent, reward))
        members |= joining
        self._observe(seen, infos or {})

    def _require_payable(self, agent: Any) -> None:
        if agent in (ALL, "__common__"):
            raise self._error(f"a reward under {agent!r} reaches no step. Pay each agent by its id")
        member = self.agent_episodes.get(agent)
        if member is None or not (rows := member._rows).done or not member.t:
            return
        # The clock also tells what the constructor is about to make lookback.
        if not rows.steps or rows.when("born", rows.head) <= self.env_t_started <= self.env_t:
            raise self._error(
                f"agent {agent!r} is paid after its end, but its last step is in an earlier "
                "chunk. Cut after its last reward, or join the chunks with concat_episode first"
            )

    def _require_action(self, agent: Any, outputs: Any) -> None:
        if (member := self.agent_episodes.get(agent)) is None:
            raise self._error(f"agent {agent!r} acts, but has not observed")
        if member._rows.status != rules.SEEN:
            again = "agent {!r} acts again before its next observation"
            raise self._error((_ENDED if member.is_done else again).format(agent))
        if not (type(outputs) is dict or isinstance(outputs, Mapping)):
            raise self._error(f"the outputs of agent {agent!r} must be a dict")
        member._require_keys(outputs)

    def _observe(self, observations: ByAgent, infos: ByAgent) -> None:
        for agent, obs in observations.items():
            self.agent_episodes[agent]._rows.observe(obs, infos.get(agent), self.env_t)

    def _end_agent(self, agent: Any, status: int) -> None:
        """A `status` of 0 ends nothing."""
        rows = self.agent_episodes[agent]._rows
        if status and not rows.done:
            rows.end(status, self.env_t)

    def _end(self, terminateds: ByAgent, truncateds: ByAgent) -> None:
        members, for_all = self.agent_episodes.values(), _ending(ALL, terminateds, truncateds)
        for agent in self.agent_episodes.keys() & {*terminateds, *truncateds}:
            self._end_agent(agent, _ending(agent, terminateds, truncateds))
        everyone = bool(members) and all(each.is_done for each in members)
        if everyone or for_all:
            terminated = everyone or for_all == rules.TERMINATED
            for agent in self.agent_episodes:
                self._end_agent(agent, for_all)
            # The agents' own flags outrank the one for all.
            only_truncated = bool(members) and all(each.is_truncated for each in members)
            self.is_terminated = terminated and not only_truncated
            self.is_truncated = not self.is_terminated

    def get_terminateds(self) -> dict[Any, bool]:
        return {a: x.is_terminated for a, x in (self.agent_episodes | {ALL: self}).items()}

    def get_truncateds(self) -> dict[Any, bool]:
        return {a: x.is_truncated for a, x in (self.agent_episodes | {ALL: self}).items()}

    def get_return(self, include_hanging_rewards: bool = False) -> float:
        """Return the sum of all agents' rewards, except those of steps that are still open.

        It includes rewards that belong to no step, such as one before an agent's first action.
        `include_hanging_rewards=True` adds the rewards of the open steps.
        """
        total = sum((each.get_return() for each in self.agent_episodes.values()), 0.0)
        total += sum(reward for *_, reward in self._uncredited)
        if include_hanging_rewards:
            total += sum(rows.log.rewards.item(rows.head) for rows in self._agent_logs().values())
        return total

    def get_agents_that_stepped(self) -> set[Any]:
        return {a for a, x in self._agent_logs().items() if x.log.tick[x.head] == self.env_t}

    def get_agents_to_act(self) -> set[Any]:
        return {a for a in self.get_agents_that_stepped() if not self.agent_episodes[a].is_done}

    def agent_steps(self) -> int:
        return sum(map(len, self.agent_episodes.values()))

    def validate(self) -> None:
        for episode in self.agent_episodes.values():
            episode.validate()

    def to_numpy(self) -> Self:
        """Make the getters return batches as arrays, with time on axis 0."""
        self.is_numpy = True
        for member in self.agent_episodes.values():
            member.to_numpy()
        return self

    def print(self) -> None:
        """Print a grid of environment steps and agents, with an x where an agent observes."""
        places = range(-self._reach, len(self) + self.is_reset)
        width = max([2, *(len(str(place)) for place in places[:: max(len(places) - 1, 1)])]) + 2
        margin = max([1, *(len(str(agent)) for agent in self.agent_episodes)]) + 2
        print(("ts".ljust(margin) + "".join(str(place).ljust(width) for place in places)).rstrip())
        for agent, rows in self._agent_logs().items():
            seen = rows.between(self.env_t_started - self._reach, self.env_t, "obs")
            marks = (" x" * (self.env_t_started + place in seen) for place in places)
            print((str(agent).ljust(margin) + "".join(x.ljust(width) for x in marks)).rstrip())

    def cut(self, len_lookback_buffer: int = 0) -> Self:
        """Return an empty chunk that continues the episode and takes over the open steps.

        Its lookback has each agent's last `len_lookback_buffer` closed steps, however old they are.
        """
        if self.is_done:
            raise self._error(f"it is done, and cannot be cut (agents {list(self.agent_episodes)})")
        successor = self._successor(len_lookback_buffer)
        successor.is_numpy = False
        for member in successor.agent_episodes.values():
            member.is_numpy = False
        return successor

    def slice(self, slice_: Bounds, *, len_lookback_buffer: int | None = None) -> Self:
        """Return environment steps i to j - 1 as a new chunk, without any later rewards."""
        start, stop, stride = slice_.indices(len(self))
        if stride != 1:
            raise NotImplementedError("A multi-agent episode takes slices with a stride of 1 only.")
        own = max([self._reach, *(rows.first - 1 for rows in self._agent_logs().values())])
        lookback = own if len_lookback_buffer is None else self._lookback(len_lookback_buffer)
        other = self._shell()
        if len_lookback_buffer is not None:
            other._reach = min(lookback, self._reach + start)
        other.env_t_started = begin = self.env_t_started + start
        other.env_t = end = self.env_t_started + max(start, stop)
        other._uncredited = [each for each in self._uncredited if begin < each[0] <= end]
        if end < self.env_t:
            other.is_terminated = other.is_truncated = False
        for agent, rows in self._agent_logs().items():
            if last := rows.row_at(end):
                window = rows.window(max(rows.row_at(begin), 1), last, lookback)
                window.rewind(end)
                other.agent_episodes[agent] = self.agent_episodes[agent]._with(window)
        return other

    def _shell(self) -> Self:
        other = super()._shell()
        other.agent_episodes, other._modules = {}, dict(self._modules)
        other._uncredited = list(self._uncredited)
        return other

    def _clone(self) -> Self:
        other = self._shell()
        other.agent_episodes = {agent: each._clone() for agent, each in self.agent_episodes.items()}
        return other

    def concat_episode(self, other: "MultiAgentEpisode") -> None:
        """Append the chunk that starts where this one stops."""
        self._require(isinstance(other, MultiAgentEpisode), f"cannot append {other!r:.60}")
        self._require_successor(other, self.env_t, other.env_t_started)
        for agent, theirs in other.agent_episodes.items():
            if (mine := self.agent_episodes.get(agent)) is not None:
                problem = f"cannot append steps from timestep {theirs.t_started}"
                mine._require(mine.t == theirs.t_started, problem)
                mine._require_keys(theirs._rows.keys)
                left = mine._rows.action_by(mine._rows.head, self.env_t)
                carried = theirs._rows.action_by(theirs._rows.first, self.env_t)
                if not same(left, carried):
                    problem = f"the chunk to append starts with {carried!r:.60}"
                    raise mine._error(f"its open actions are {left!r:.60}, but {problem}")
        for agent, theirs in other.agent_episodes.items():
            if agent in self.agent_episodes:
                self.agent_episodes[agent]._rows.extend(theirs._rows)
                self.agent_episodes[agent]._rows.redate_end(self.env_t_started)
            else:
                joining = self.agent_episodes[agent] = theirs._clone()
                joining.is_numpy = self.is_numpy
        self.env_t, self.is_reset = other.env_t, self.is_reset or other.is_reset
        self.is_terminated, self.is_truncated = other.is_terminated, other.is_truncated
        self._uncredited = self._uncredited + other._uncredited
        self._modules = other._modules | self._modules
        self._absorb(other)

    def _records(self) -> list[ChunkRecord]:
        self._require_steps()
        agents = [member._agent_record() for member in self.agent_episodes.values()]
        clock = self.env_t_started, self.env_t, self._reach, self.is_reset
        end = self.is_terminated, self.is_truncated
        return [ChunkRecord(self.id_, agents, end, clock, self._uncredited, self.custom_data)]


Episode = SingleAgentEpisode | MultiAgentEpisode


def episode_of(record: ChunkRecord) -> Episode:
    """The episode object that takes over the logs of `record`, one for each agent."""
    members = {each.agent_id: member_of(each) for each in record.agents}
    if record.clock is None:
        (episode,) = members.values()
        episode._flags = (False, False) if episode.is_reset else record.end
        episode.custom_data = record.custom_data
        return episode
    modules = {agent: member.module_id for agent, member in members.items()}
    multi = MultiAgentEpisode(record.id_, agent_module_ids=modules)
    multi.env_t_started, multi.env_t, multi._reach, multi.is_reset = record.clock
    multi.is_terminated, multi.is_truncated = record.end
    multi.agent_episodes, multi._uncredited = members, record.uncredited
    multi.custom_data = record.custom_data
    for name in ("observation_space", "action_space"):
        spaces = {agent: getattr(member, name) for agent, member in members.items()}
        setattr(multi, name, {agent: each for agent, each in spaces.items() if each is not None})
    return multi


def _ending(agent: Any, terminateds: ByAgent, truncateds: ByAgent) -> int:
    return rules.ending(bool(terminateds.get(agent)), bool(truncateds.get(agent)), False, False)


def _default_module(agent: Any, episode: MultiAgentEpisode) -> str:
    return "default_policy"


def _flags(given: ByAgent | bool | None) -> ByAgent:
    return given if isinstance(given, Mapping) else {ALL: bool(given)}
