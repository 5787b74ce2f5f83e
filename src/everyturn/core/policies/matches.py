"""Carries out what a matchmaker picks, and keeps the snapshots that it asks for."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from everyturn.core import seams
from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.envs.tick import Agent
from everyturn.core.policies.matchmaker import Match, Matchmaker, Pick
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


class GuestName(NamedTuple):
    """The name of a guest's actors."""

    name: str


class Matches:
    """`snapshots` has the state of each policy, by the step at which it was taken."""

    def __init__(self, matchmaker: Matchmaker, builder: "PolicyBuilder") -> None:
        self._given, self._name = matchmaker, type(matchmaker).__name__
        self._builder, self._policy_set = builder, builder.policy_set
        self.snapshots: dict[int, dict[str, Any]] = {}
        self._actors: dict[int, dict[str, Actor]] = {}
        self._begun = False
        self._guests = {name: seams.Guest.of(x) for name, x in matchmaker.guests().items()}
        taken = {*builder.algorithms, *builder._names, *self._policy_set.frozen}
        for name in taken & self._guests.keys():
            raise UsageError(
                f"{name!r} names both a policy and a player of the league. Rename one."
            )
        self.reads_info = any(each.reads_info for each in self._guests.values())
        self._dealers = {
            name: each.entrant().dealer(GuestName(name), self._policy_set.teams)  # type: ignore[arg-type]
            for name, each in self._guests.items()
        }

    def _is_frozen(self, agent: Agent) -> bool:
        frozen = self._policy_set.frozen
        return bool(frozen) and self._policy_set.assigned(agent) in frozen

    def require_fit(self, factory: Callable[[], Any], processes: int) -> None:
        for name, each in self._guests.items():
            each.require_fit(name, factory, self._policy_set.teams, self._is_frozen, processes)

    def declare(self, agents: Mapping[Agent, AgentSpaces]) -> None:
        """Build the policies that have no agents of their own. They must fit every seat."""
        for name in self._given.stand_ins():
            if name in self._policy_set.frozen or name in map(self._policy_set.assigned, agents):
                raise UsageError(
                    f"The exploiter {name!r} must be a policy that learns, and has no agents in "
                    'assign=. Add one, as in {"main": et.PPO(), "hunter": et.PPO()} with '
                    'assign={"*": "main"}.'
                )
            for agent, spaces in agents.items():
                if not self._is_frozen(agent):
                    self._builder.actor_named(name, agent, spaces, "exploiters=")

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
        drawn = {player: self._mapping_of(player, rng) for player in dict.fromkeys(picked.values())}
        taken = {team: drawn[player] for team, player in picked.items()}
        return seated(taken, self._policy_set.teams.of, self._builder.actor)

    def _mapping_of(self, player: Pick, rng: np.random.Generator) -> PolicyMapping:
        usual, source = self._builder.actor, f"{self._name}.pick"
        if player in self._dealers:
            guest = self._dealers[player]((int(rng.integers(2**63)),))
            return seated({True: usual}, self._is_frozen, guest)
        if isinstance(player, str):
            named = functools.partial(self._builder.actor_named, player, source=source)
            stands_in = player in self._given.stand_ins()
            return seated({True: usual}, self._is_frozen, named) if stands_in else named
        name, step = player if isinstance(player, tuple) else (None, player)
        actors = self._actors_of(step)  # now, since it may be dropped before a late agent joins
        if name is not None and name not in actors:
            raise UsageError(f"{self._name}.pick gave {player}, but that snapshot has {[*actors]}.")

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            own = usual(agent, spaces)
            if name and own.name in actors:  # which refuses spaces that do not fit
                own = self._builder.actor_named(name, agent, spaces, source)
            return actors.get(own.name, own)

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
        frozen = self._policy_set.frozen
        for result in results:
            opponents, learners = dict[Any, Pick](), dict[Any, None]()
            # Whoever was picked for a team counts before its frozen members.
            for agent, actor in sorted(result.actors.items(), key=lambda x: x[1] not in frozen):
                if actor in learning:
                    learners[teams.of(agent)] = None
                if (picked := self._pick_of(agent, actor)) is not None:
                    opponents[teams.of(agent)] = picked
            match = Match(team_returns(result.returns, teams), opponents, list(learners))
            self.matchmaker.record(match)

    def _pick_of(self, agent: Agent, actor: Any) -> Pick | None:
        """How `pick` names an actor. That is None for the agent's own policy, if it learns."""
        if type(actor) is GuestName:
            return actor.name
        name = actor.policy if type(actor) is Snapshot else actor
        own = name in self._policy_set.policies and self._policy_set.assigned(agent) in (None, name)
        if type(actor) is Snapshot:
            return actor.step if own else (name, actor.step)
        return None if own else name

    def metrics(self) -> dict[str, Any]:
        return self.matchmaker.metrics()

    def get_state(self) -> dict[str, Any]:
        state = copy.deepcopy(self.matchmaker.get_state())
        return {"matchmaker": state, "snapshots": dict(self.snapshots)}

    def stored(self) -> dict[str, Any]:
        """Its state, and the guests, which workers have already."""
        guests = self._given._stored_guests()
        return self.get_state() | ({"players": guests} if guests else {})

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
