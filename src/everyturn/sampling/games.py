"""The driver for any environment. It sorts each tick's dicts into one write per track."""

import functools
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from everyturn.envs.adapter import Agent, Info, Pool, Tick
from everyturn.errors import EnvError
from everyturn.sampling.actors import Cast, Lineup
from everyturn.sampling.driver import Driver, Options, checked_reward
from everyturn.sampling.rollout import Outcome, Stray
from everyturn.sampling.track import Checked, Track, broken
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import BadValueError, Tree

MOST_IDLE_TICKS = 100_000
_NO_INFO: Info = {}


@dataclass(slots=True)
class _Member:
    """An agent that has observed in a running episode."""

    agent: Agent
    game: "_Game"
    track: Track
    slot: int
    ended: bool = False


@dataclass(slots=True)
class _Game:
    env: int
    eps_id: str
    number: int
    sort_key: int
    lineup: Lineup
    now: int = -1
    members: dict[Agent, _Member] = field(default_factory=dict)
    returns: dict[Agent, float] = field(default_factory=dict)
    live: int = 0  # members that have not ended
    terminated: bool = False  # whether any member has
    over: bool = False


@dataclass(slots=True)
class _Entries:
    """What one tick holds for one track. Each entry starts with a member."""

    paid: list[tuple[_Member, float]] = field(default_factory=list)
    seen: list[tuple[_Member, Tree, Info]] = field(default_factory=list)
    ended: list[tuple[_Member, bool, Info | None]] = field(default_factory=list)


class GameDriver(Driver):
    def __init__(
        self, envs: Pool, cast: Cast, seed: np.random.SeedSequence, options: Options
    ) -> None:
        super().__init__(envs.size, cast, seed, options)
        self.envs, self.agents, self.single_agent = envs, envs.agents, envs.single_agent
        self._games: dict[int, _Game] = {}
        self._due: dict[Track, list[_Member]] = defaultdict(list)
        self._warned = False
        self._asked = 0  # the environment to ask about a new agent
        # Bounded, since an environment may invent ids without end.
        self._spaces_of = functools.lru_cache(maxsize=2048)(self._ask_spaces)

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self._spaces_of(agent)

    def _ask_spaces(self, agent: Agent) -> AgentSpaces:
        return AgentSpaces.shared(*self.envs.spaces(self._asked, agent))

    def start(self) -> None:
        for game in self._games.values():
            self._disband(game)
        self._games.clear()
        self._due.clear()
        self._settle(*self._reset(list(range(self.size))))

    def advance(self) -> int:
        actions: dict[int, dict[Agent, Tree]] = {env: {} for env in range(self.size)}
        for track, members in self._due.items():
            sent = track.act(np.array([member.slot for member in members]), self.rng)
            for member, action in zip(
                members, track.actor.spaces.actions.unstack(sent), strict=True
            ):
                actions[member.game.env][member.agent] = action
        self._due.clear()
        self._settle([self._games[env] for env in actions], self.envs.step(actions))
        return self.size

    def _reset(self, envs: list[int]) -> tuple[list[_Game], list[Tick]]:
        seeds = {env: self.take_seed(env) for env in envs}
        for env in envs:
            eps_id, number, key = self.next_episode(env)
            self._games[env] = _Game(env, eps_id, number, key, self.cast(number, self.rng))
        ticks = self.envs.reset(seeds)
        return [self._games[env] for env in envs], ticks

    def _settle(self, games: list[_Game], ticks: list[Tick]) -> None:
        """Write ticks, and go on until every environment has an agent that must act."""
        for _ in range(MOST_IDLE_TICKS):
            idle = self._write(games, ticks)
            over = [game.env for game in games if game.over]
            if not (over or idle):
                return
            games, ticks = self._reset(over) if over else ([], [])
            if idle:
                games, ticks = games + idle, ticks + self.envs.step({game.env: {} for game in idle})
        raise EnvError(f"The environment asked no agent to act in {MOST_IDLE_TICKS:,} steps.")

    def _write(self, games: list[_Game], ticks: list[Tick]) -> list[_Game]:
        """Check everything, then write it. Returns the running games in which nobody is due."""
        entries: dict[Track, _Entries] = defaultdict(_Entries)
        strays: list[Stray] = []
        pairs = zip(games, ticks, strict=True)
        idle = [game for game, tick in pairs if not self._sort(game, tick, entries, strays)]
        checked = {track: _check(track, held.seen) for track, held in entries.items() if held.seen}
        for track, held in entries.items():
            if held.paid:
                members, rewards = zip(*held.paid, strict=True)
                slots, now = _slots_and_clocks(members)
                for i in (~track.pay(slots, np.array(rewards), now)).nonzero()[0].tolist():
                    self._stray(members[i], rewards[i], strays)
            if held.seen:
                members = tuple([entry[0] for entry in held.seen])
                slots, now = _slots_and_clocks(members)
                track.observe(slots, checked[track], now)
                if due := [member for member in members if not member.ended]:
                    self._due[track] += due
            if held.ended:
                members, terminated, infos = zip(*held.ended, strict=True)
                slots, now = _slots_and_clocks(members)
                track.end(slots, np.array(terminated), now, self.options.late_rewards, infos)
        self.strays += strays
        for game in games:
            if game.over:
                self._finish(game)
        return [game for game in idle if not game.over]

    def _sort(
        self, game: _Game, tick: Tick, entries: dict[Track, _Entries], strays: list[Stray]
    ) -> bool:
        """File one tick under its tracks. Returns whether an agent is due."""
        game.now += 1
        members, returns = game.members, game.returns
        for agent, reward in tick.rewards.items():
            if type(reward) is not float or not -3e38 < reward < 3e38:
                reward = checked_reward(reward, agent, game.now)
            if reward:
                returns[agent] = returns.get(agent, 0.0) + reward
                if member := members.get(agent):
                    entries[member.track].paid.append((member, reward))
                else:
                    strays.append(Stray(game.eps_id, agent, game.now, reward))
        due, ended, infos = False, tick.ended, tick.infos
        for agent, obs in tick.obs.items():
            member = members.get(agent) or self._join(game, agent)
            if not member.ended:
                entries[member.track].seen.append((member, obs, infos.get(agent, _NO_INFO)))
                due = due or agent not in ended
            elif not (agent in ended or tick.over):
                raise broken(agent, game.now, "it must act again after its end. Give it a new id")
        for agent, terminated in ended.items():
            if (member := members.get(agent)) and not member.ended:
                self._end(member, terminated, tick, entries)
        game.over = tick.over or (bool(members) and not game.live)
        if tick.over:
            for member in members.values():
                if not member.ended:
                    self._end(member, tick.terminated, tick, entries)
        return due

    def _join(self, game: _Game, agent: Agent) -> _Member:
        self._asked = game.env
        track = self.track(game.lineup(agent, self.spaces(agent)))
        member = _Member(agent, game, track, track.claim())
        track.assign(member.slot, game.sort_key, len(game.members), game.eps_id, agent)
        game.members[agent] = member
        game.returns.setdefault(agent, 0.0)
        game.live += 1
        return member

    def _end(
        self, member: _Member, terminated: bool, tick: Tick, entries: dict[Track, _Entries]
    ) -> None:
        member.ended = True
        member.game.live -= 1
        member.game.terminated |= terminated
        info = None if member.agent in tick.obs else tick.infos.get(member.agent)
        entries[member.track].ended.append((member, terminated, info))

    def _stray(self, member: _Member, reward: float, strays: list[Stray]) -> None:
        strays.append(Stray(member.game.eps_id, member.agent, member.game.now, reward))
        if not (self._warned or self.options.late_rewards):
            self._warned = True
            warnings.warn(
                f"Agent {member.agent!r} was paid {reward} after its end. That counts in its "
                "return, but no step learns from it. With late_rewards=True, an agent's last "
                "step stays open until the episode ends.",
                stacklevel=2,
            )

    def _finish(self, game: _Game) -> None:
        actors = {agent: member.track.actor.name for agent, member in game.members.items()}
        self.outcomes.append(
            Outcome(game.eps_id, game.number, game.now, game.terminated, game.returns, actors)
        )
        if self.options.late_rewards:
            for member in game.members.values():
                member.track.release(np.array([member.slot]))
        self._disband(game)

    def _disband(self, game: _Game) -> None:
        for member in game.members.values():
            member.track.free(member.slot)
        game.members.clear()  # members point back at their game

    def clocks(self) -> dict[str, int]:
        return {game.eps_id: game.now for game in self._games.values()}

    def close(self) -> None:
        self.envs.close()


def _slots_and_clocks(members: tuple[_Member, ...]) -> tuple[Any, Any]:
    return np.array([each.slot for each in members]), np.array([each.game.now for each in members])


def _check(track: Track, seen: list[tuple[_Member, Tree, Info]]) -> Checked:
    members, observations, infos = zip(*seen, strict=True)
    try:
        return track.check(observations, infos, [not member.ended for member in members])
    except BadValueError as error:
        member = members[error.index]
        raise broken(member.agent, member.game.now, error) from None
