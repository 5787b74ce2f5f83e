"""Carries out what a matchmaker picks, and keeps the snapshots that it asks for."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.envs.tick import Agent
from everyturn.core.policies.matchmaker import Match, Matchmaker
from everyturn.core.policies.players import learns_to_mix, seated
from everyturn.core.policies.scoring import team_returns
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.errors import UsageError, suggest

if TYPE_CHECKING:
    from everyturn.core.policies.builder import PolicyBuilder

_MOST_LOGGED = 8  # entries of a list, in a row of the metrics file


class Snapshot(NamedTuple):
    """The name of a snapshot's actor. It is no text, so no policy of the user's can have it."""

    policy: str
    step: int


class Matches:
    """`snapshots` has the state of each policy, by the step at which it was taken."""

    def __init__(self, matchmaker: Matchmaker, builder: "PolicyBuilder") -> None:
        self._given, self._name = matchmaker, type(matchmaker).__name__
        self._builder, self._policy_set = builder, builder.policy_set
        self.snapshots: dict[int, dict[str, Any]] = {}
        self._actors: dict[int, dict[str, Actor]] = {}
        self._begun = False

    @functools.cached_property
    def matchmaker(self) -> Matchmaker:
        """Read it only once the run has met its agents."""
        policy_set = self._policy_set
        teams = policy_set.teams.among(policy_set.agents)
        if policy_set.teams.given and len(teams) == 1:
            raise UsageError("A league needs two or more teams, but teams= gives only one.")
        if len(teams) < 2:
            raise UsageError(
                "A league needs an environment that declares two or more agents (possible_agents) "
                f"for the learner to play. This one has {policy_set.agents}."
            )
        return self._given._started(teams, list(policy_set.with_trained_members(teams)))

    def begin(self, env_steps: int) -> None:
        """A restored matchmaker has been asked for this step already."""
        if not self._begun:
            self.keep_up(env_steps)

    def keep_up(self, env_steps: int) -> None:
        """Take and drop snapshots, as the matchmaker says."""
        if not isinstance(kept := self.matchmaker.keep(env_steps), Iterable):
            raise UsageError(f"{self._name}.keep must return a list of steps, not {kept!r:.60}.")
        kept, self._begun = list(kept), True
        if env_steps in kept and env_steps not in self.snapshots:
            policies = self._policy_set.policies.items()
            self.snapshots[env_steps] = {name: each.get_state() for name, each in policies}
        self._retain(kept)

    def _retain(self, steps: Iterable[int]) -> None:
        self.snapshots = {step: self._snapshot(step, "keep") for step in steps}
        self._actors = {step: x for step, x in self._actors.items() if step in self.snapshots}

    def _snapshot(self, step: Any, method: str) -> dict[str, Any]:
        if step not in self.snapshots:
            raise UsageError(
                f"{self._name}.{method} gave the snapshot {step!r}, but those of the steps "
                f"{list(self.snapshots)!s:.200} are kept. A snapshot is taken when keep names "
                "the present step."
            )
        return self.snapshots[step]

    def mapping(self, turn: int, rng: np.random.Generator) -> PolicyMapping:
        """Who plays each agent of one episode."""
        if not isinstance(
            picked := self.matchmaker.pick(turn, rng) if self._begun else {}, Mapping
        ):
            raise UsageError(f"{self._name}.pick must return a dict by team, not {picked!r:.60}.")
        if not (picked := dict(picked)):
            return self._builder.actor
        for team in picked.keys() - self.matchmaker.teams.keys():
            hint = suggest(team, self.matchmaker.teams)
            raise UsageError(f"{self._name}.pick gave the unknown team {team!r}. {hint}")
        taken = {team: self._mapping_of(player) for team, player in picked.items()}
        return seated(taken, self._policy_set.teams.of, self._builder.actor)

    def _mapping_of(self, player: int | str) -> PolicyMapping:
        """`player` is the step of a snapshot, or the name of a policy."""
        if isinstance(player, str):
            return functools.partial(self._builder.actor_named, player, source=f"{self._name}.pick")
        actors = self._actors_of(player)  # now, since it may be dropped before a late agent joins

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            usual = self._builder.actor(agent, spaces)
            return actors.get(usual.name, usual)

        return mapping

    def _actors_of(self, step: int) -> dict[str, Actor]:
        if step not in self._actors:
            states, policies = self._snapshot(step, "pick"), self._policy_set.policies
            actors: dict[str, Any] = {name: policies[name].untrained_copy() for name in states}
            for name, actor in actors.items():
                actor.set_state(states[name])
                actor.name, actor.transient = Snapshot(name, step), True
                # A snapshot learns nothing, so it has no use for moves that only explore.
                live = policies[name]
                actor.explore = live.stochastic or learns_to_mix(live) or bool(live.game)
            self._actors[step] = actors
        return self._actors[step]

    def record(self, results: Iterable[EpisodeResult]) -> None:
        teams, learning = self._policy_set.teams, self._policy_set.policies
        for result in results:
            players: list[Any] = [(teams.of(agent), x) for agent, x in result.actors.items()]
            opponents: dict[Any, Any] = {
                team: x for team, x in players if type(x) is str and x not in learning
            }
            opponents |= {team: x.step for team, x in players if type(x) is Snapshot}
            learners = list(dict.fromkeys(team for team, x in players if x in learning))
            self.matchmaker.record(Match(team_returns(result.returns, teams), opponents, learners))

    def metrics(self) -> dict[str, Any]:
        return self.matchmaker.metrics()

    def get_state(self) -> dict[str, Any]:
        state = copy.deepcopy(self.matchmaker.get_state())
        return {"matchmaker": state, "snapshots": dict(self.snapshots)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """A snapshot that it has already may be given as None."""
        self.matchmaker.set_state(state["matchmaker"])
        for step, states in state["snapshots"].items():
            if states is not None:
                self.snapshots[step] = states
        self._retain(state["snapshots"])
        self._begun = True


def logged(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A row of metrics with only the last entries of a league's lists, which bounds its size."""
    if not isinstance(league := row.get("league"), Mapping):
        return row
    short = {key: x[-_MOST_LOGGED:] if isinstance(x, list) else x for key, x in league.items()}
    return {**row, "league": short}
