"""A few episodes of a run as it is served, as it samples, and of random play in its place."""

import functools
import itertools
import time
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.envs.tick import Agent
from everyturn.core.models.policy import Policy
from everyturn.core.policies.players import TRAINED, Player, RulePlayer, SetPlayer
from everyturn.core.policies.scoring import team_returns
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.diagnosis.history import NotChecked
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import Single, entrant_of
from everyturn.parts.evaluation.intervals import difference_interval, differences_of
from everyturn.parts.evaluation.matches import Match, play_match
from everyturn.parts.evaluation.reports import _own
from everyturn.parts.evaluation.seating import Seating

SERVED, SAMPLING, RANDOM = "served", "sampling", "random"
_EPISODES = (16, 64, 256, 1024, 4096)  # each is tried if the one before leaves a question open


class Steps(NamedTuple):
    """The T decisions of one agent in one episode."""

    clock: Array  # [T], in the units by which its policy discounts
    rewards: Array  # [T]
    terminated: Array  # [T]
    values: Array  # [T], or NaN if the policy has none
    actions: Array  # [T, D], all entries as the environment got them


class Lead(NamedTuple):
    """A mean difference between returns, over the same episodes."""

    mean: float
    interval: list[float]
    returns: dict[str, Array]  # [episodes], by player


class _InPlaceOf(SetPlayer):
    """`other` plays the run's own agents, while its frozen players stay as they are."""

    def __init__(self, run: SetPlayer, other: Player) -> None:
        super().__init__(run.policy_set, run.style)
        self._other = other

    def mapping(self, name: str) -> PolicyMapping:
        return self._other.mapping(name)


class Trials:
    """Plays only when it is asked, and not past `deadline`. If `arena` is text, it says why not."""

    def __init__(
        self, arena: Arena | str, entry: str, seed: int, rivals: bool | None, deadline: float
    ) -> None:
        self._arena, self._place = arena, (entry, seed)
        self._rivals, self._deadline = rivals, deadline
        self._matches: dict[tuple[str, int, bool], Match | NotChecked] = {}
        self._policies: dict[Agent, Policy] = {}
        self._steps: dict[tuple[str, Agent], list[Any]] = {}

    @property
    def arena(self) -> Arena:
        if isinstance(self._arena, str):
            raise NotChecked(self._arena)
        return self._arena

    @property
    def player(self) -> SetPlayer:
        entrant: Any = self.arena.players[self._place[0]][self._place[1]]
        return entrant.player

    @functools.cached_property
    def against_random(self) -> bool:
        """Rivals take their seats in turn, against random play."""
        if self._rivals is not None:
            return self._rivals
        match = self._match(RANDOM, _EPISODES[0], False)
        own = ({x: each.returns[x] for x in _own(each, match.seating)} for each in match.outcomes)
        return any(len({*team_returns(x, self.arena.teams).values()}) > 1 for x in own)

    def match(self, who: str, episodes: int = _EPISODES[0]) -> Match:
        return self._match(who, episodes, self.against_random)

    def _match(self, who: str, episodes: int, opposed: bool) -> Match:
        """A failure is kept too, so that no other check waits for it again."""
        if (key := (who, episodes, opposed)) not in self._matches:
            try:
                self._matches[key] = self._played(*key)
            except (NotChecked, UsageError) as error:
                self._matches[key] = NotChecked(str(error))
            except Exception as error:  # the checks of its metrics still hold
                self._matches[key] = NotChecked(f"Playing it raised {error!r}.")
        if isinstance(found := self._matches[key], NotChecked):
            raise found
        return found

    def _played(self, who: str, episodes: int, opposed: bool) -> Match:
        policy_set, style = self.player.policy_set, self.player.style

        def policy_for(agent: Agent, spaces: AgentSpaces) -> Policy:
            self._policies[agent] = policy_set.trained_for(agent, spaces)
            return self._policies[agent]

        def look(rollout: Rollout | None = None) -> None:
            if time.monotonic() >= self._deadline:
                raise NotChecked("The time to play ran out. Give more with --seconds.")
            if rollout and (who, episodes) == (SERVED, _EPISODES[0]):
                self._note(rollout)

        look()
        style = style._replace(scratch=policy_for, explore=who == SAMPLING or style.explore)
        own = RulePlayer(RANDOM) if who == RANDOM else SetPlayer(policy_set, style)
        player = Single(_InPlaceOf(self.player, own), "The run")
        seating = Seating(player, entrant_of(RANDOM) if opposed else None, self.arena.teams)
        return play_match(seating, self.arena.factory, episodes, 0, look=look)

    def _note(self, rollout: Rollout) -> None:
        for log in (part.log for part in rollout._parts if part.actor == TRAINED):
            if not len(rows := log.in_order(log.closed())):
                continue
            policy, values = self._policies[log.agent_id(rows[0])], np.full(len(rows), np.nan)
            with suppress(UsageError):  # not every algorithm has a value
                values = policy.values(log, rows) * policy.reward_scale()
            sent = policy.to_env([column[rows] for column in log.actions], policy.see(log, rows))
            actions = np.hstack([x.reshape(len(rows), -1) for x in sent], dtype=float)
            way = policy.algorithm._discount()
            clock = way.times_in(log) if way.horizon else log.tick if way.by_tick else log.t
            columns = clock[rows], log.rewards[rows], log.read("terminateds", rows)
            keys = zip(log.eps_id(rows), log.agent_id(rows), strict=True)
            for key, t, *step in zip(keys, log.t[rows], *columns, values, actions, strict=True):
                self._steps.setdefault(key, [])[t:] = [step]  # a dropped episode's id comes again

    @functools.cached_property
    def steps(self) -> dict[Policy, list[Steps]]:
        """What each policy did in the first episodes, as it is served."""
        whole, found = {x.eps_id for x in self.match(SERVED).outcomes}, dict[Policy, list[Steps]]()
        for (episode, agent), steps in self._steps.items():
            if episode in whole:
                own = Steps(*map(np.array, zip(*steps, strict=True)))
                found.setdefault(self._policies[agent], []).append(own)
        return found

    def lead(self, ahead: str, behind: Mapping[str, float], most: int = 20_000) -> Lead:
        """The return of one player less a weighted sum of others'.

        It plays more episodes until the sign is clear, or they would take a player `most` ticks.
        """
        found = None
        for episodes, more in itertools.pairwise([*_EPISODES, most + 1]):
            try:
                matches = {who: self.match(who, episodes) for who in (ahead, *behind)}
            except NotChecked:
                if found is None:
                    raise
                break
            returns = {who: _returns(match) for who, match in matches.items()}
            own = returns[ahead][None]
            bar = np.sum([weight * returns[who][None] for who, weight in behind.items()], 0)
            gaps = differences_of(own, bar)
            low, high = (difference_interval(own, bar) if gaps.any() else None) or (0.0, 0.0)
            found = Lead(float(gaps.mean()), [low, high], returns)
            ticks = max(fmean(x.ticks for x in each.outcomes) for each in matches.values())
            margin = (high - low) / 4  # since each further look is another chance of an error
            alike = low == high and episodes > _EPISODES[0]
            if low > margin or high < -margin or alike or more * ticks > most:
                break
        assert found
        return found


def _returns(match: Match) -> Array:
    """[episodes]: the mean return of the run's own agents."""
    own = ([x.returns.get(agent, 0.0) for agent in _own(x, match.seating)] for x in match.outcomes)
    return np.array([fmean(each or [0.0]) for each in own])
