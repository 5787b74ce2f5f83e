"""The policies of a training run. They are built as their agents appear."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from everyturn.core import seams
from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.connectors.trial_input import MODEL_VERSION, TrialInput
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.teams import Teams
from everyturn.core.learning.algorithm import data_of
from everyturn.core.models.networks import StochasticNetwork
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.config_io import storable
from everyturn.core.policies.matches import Matches
from everyturn.core.policies.policy_set import PolicySet, by_policy, player_of, settings_for
from everyturn.core.policies.recipe import Recipe, UserObjects
from everyturn.core.policies.records import game_in, spaces_in, trial_input_in
from everyturn.core.policies.settings import PolicySettings
from everyturn.core.samplers.columns import info_columns
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.codec import UserCode
from everyturn.core.storage.json_text import labels
from everyturn.errors import UsageError, suggest

SHARED = "policy"
_MOST_POLICIES = 1000
_BY_POLICY = [key for key in Recipe.model_fields if key != "algorithm"]


class TrainingSet(PolicySet):
    """`algorithm` is one for all policies, or a dict of algorithms and frozen players by name."""

    def __init__(self, algorithm: Any, settings: PolicySettings, device: str = "cpu") -> None:
        self.named = isinstance(algorithm, Mapping) and not config_io.is_algorithm(algorithm)
        players = dict(algorithm) if self.named else {SHARED: config_io.algorithm_of(algorithm)}
        self.algorithms = {
            n: config_io.algorithm_of(each)
            for n, each in players.items()
            if config_io.is_algorithm(each)
        }
        self.data = {name: data_of(each) for name, each in self.algorithms.items()}
        frozen = {
            name: each if _is_stored_player(each) else player_of(each)
            for name, each in players.items()
            if name not in self.algorithms
        }
        if not self.algorithms or not all(isinstance(name, str) and name for name in players):
            raise UsageError('Give at least one algorithm, under a name: {"name": et.PPO()}.')
        assign = settings.assign
        if assign is None and self.named:
            assign = {"*": next(iter(players))} if len(players) == 1 else {n: n for n in players}
        teams = Teams(settings.teams)
        super().__init__({}, frozen, assign if isinstance(assign, dict) else {}, teams)
        self.settings, self._device = settings, torch.device(device)
        self._choose = assign if callable(assign) else None
        self._by_spaces: dict[str, str] | None = {} if assign is None else None
        self._names = list(players) if self.named else list(self.patterns.values())
        self._frozen_mappings = {name: mapping_of(self.player(name), name, None) for name in frozen}
        self.owners = UserObjects()
        self.agents: list[Agent] = []  # those that the environment declares
        self._played: dict[Agent, str] = {}  # the policy or frozen player of each of them
        self.state_width, self._closed, self._watching = 0, False, False
        self.game: seams.GameSpec | None = None
        self._must_mix: bool | None = False
        self._sampled_before: dict[str, bool] = {}  # by the policies of a resumed run
        self.model_version = MODEL_VERSION  # of new policies
        self.matches = Matches(settings.league, self) if settings.league else None
        for name in self.patterns.values():
            self._require_known(name, "assign=")
        for name in self.algorithms:
            self._recipe(name)

    @property
    def central(self) -> bool:
        return any(GLOBAL_STATE in each.columns for each in self.data.values())

    @property
    def searches(self) -> bool:
        return any(each.search for each in self.data.values())

    @property
    def reads_infos(self) -> bool:
        return any(info_columns(each.columns) for each in self.data.values())

    def collector(self, factory: Callable[[], Any], seed: np.random.SeedSequence) -> Collector:
        settings = self.settings
        return Collector(
            factory,
            self._match,
            settings.num_envs or 1,
            seed,
            late_rewards=settings.late_rewards,
            keep_infos=self.reads_infos or bool(settings.learner),  # episode objects show them
            state=self.central,
            processes=settings.processes,
            hooks=settings.hooks,
        )

    def _match(self, number: int, rng: np.random.Generator) -> PolicyMapping:
        if not self.matches:
            return self.actor
        return self.matches.mapping(sum(divmod(number, self.settings.num_envs or 1)), rng)

    def assigned(self, agent: Agent) -> str | None:
        return self._choose(agent) if self._choose else super().assigned(agent)

    def actor(self, agent: Agent, spaces: AgentSpaces) -> Actor:
        if self.teams.given:
            self.teams.of(agent)  # it must have one
        return self._actor(self._name(agent, spaces), agent, spaces)

    def actor_named(self, name: str, agent: Agent, spaces: AgentSpaces, source: str) -> Actor:
        """A policy or a frozen player in another seat than its usual ones."""
        if name not in (known := [*self._names, *self.policies]):
            raise UsageError(
                f"{source} gave the unknown policy {name!r}. {suggest(name, known)} Name any "
                'frozen policy beside the algorithm, as in {"main": et.PPO(), "dice": "random"}.'
            )
        return self._actor(name, agent, spaces)

    def _actor(self, name: str, agent: Agent, spaces: AgentSpaces) -> Actor:
        if name in self.frozen:
            return self._frozen_mappings[name](agent, spaces)
        policy = self.policies.get(name) or self.build(
            name, spaces, TrialInput(agent, (), True, self.agents, self.model_version)
        )
        if not policy.spaces.fits(spaces):
            raise UsageError(
                f"Agent {agent!r} has {spaces}, but its policy {name!r} has {policy.spaces}. "
                "Agents with different spaces need different policies."
            )
        return policy

    def closed(self) -> TrainingSet:
        """The same policies for another environment, whose agents must not get new ones."""
        other = copy.copy(self)
        other._closed = True
        return other

    def _mapping(self, name: str, explore: bool | None) -> PolicyMapping:
        """An agent that training has not met gets a policy that training never sees."""
        scratch = copy.copy(self)
        scratch.policies, scratch._by_spaces = dict(self.policies), copy.copy(self._by_spaces)
        scratch._watching = True
        return PolicySet._mapping(scratch, name, explore)

    def trained_for(self, agent: Agent, spaces: AgentSpaces) -> Policy:
        if self._closed:
            return super().trained_for(agent, spaces)
        actor = self.actor(agent, spaces)
        mine = self.policies.get(actor.name)
        return mine or super().trained_for(agent, spaces)

    def _name(self, agent: Agent, spaces: AgentSpaces) -> str:
        if self._by_spaces is not None:
            if known := self._by_spaces.get(spaces.key) or self._by_spaces.get(spaces.outline):
                return known
            # Workers meet undeclared agents in any order, and must agree on the name.
            digest = hashlib.sha256(spaces.key.encode()).hexdigest()
            return f"{SHARED}_{digest[:6]}" if self.policies else SHARED
        name = self.assigned(agent)
        if name is None and not self._choose:
            raise UsageError(
                f"Agent {agent!r} has no policy: it matches none of the patterns "
                f"{list(self.patterns)}. Add one to assign=, for one of the policies {self._names}."
            )
        self._require_known(name, f"For agent {agent!r}, assign=")
        return str(name)

    def _require_known(self, name: Any, source: str) -> None:
        if not isinstance(name, str) or (self.named and name not in self._names):
            raise UsageError(
                f"{source} gives the unknown policy {name!r}. {suggest(name, self._names)}"
            )

    def _recipe(self, name: str) -> Recipe:
        shared = {key: getattr(self.settings, key) for key in _BY_POLICY}
        mine = {k: v for k, v in settings_for(name, shared, self._names).items() if v is not None}
        return Recipe(algorithm=self.algorithms[name if self.named else SHARED], **mine)

    def build(self, name: str, spaces: AgentSpaces, trial_input: TrialInput) -> Policy:
        if len(self.policies) >= _MOST_POLICIES:
            raise UsageError(f"A run can have {_MOST_POLICIES:,} policies. {name!r} is one more.")
        owners = None if self._watching else self.owners
        policy = Policy(
            name,
            spaces,
            self._recipe(name),
            trial_input,
            state_width=self.state_width,
            game=self.game,
            own=owners,
            seed=self.settings.seed,
        )
        policy.inference.place(self._device)
        policy.teams, policy.masked, policy.stochastic = self.teams, None, self._samples(policy)
        self.policies[name] = policy
        if self._by_spaces is not None:
            self._by_spaces[spaces.key] = name
        return policy

    def settle_sampling(self, must_mix: bool | None) -> None:
        """Decide which policies sample when served. `must_mix` is that of the environments."""
        self._must_mix = must_mix
        for policy in self.policies.values():
            policy.stochastic = self._samples(policy)

    def _samples(self, policy: Policy) -> bool:
        """The user decides, or else the stored run, the game or the algorithm, in that order."""
        given = self.settings.stochastic
        if (given := given.get(policy.name) if isinstance(given, dict) else given) is not None:
            return given
        if policy.name in self._sampled_before:
            return self._sampled_before[policy.name]
        mixes = bool(policy.algorithm.mixes())
        if self._must_mix is None:
            return mixes
        # The random moves with which a network of values explores are no strategy.
        return self._must_mix and (mixes or isinstance(policy.network, StochasticNetwork))

    def declare(self, agents: Mapping[Agent, AgentSpaces], complete: bool = False) -> None:
        """Meet some or all of the agents, so that mistakes show before training starts."""
        self.agents, resumed = list(agents) if complete else [], bool(self.policies)
        if self._by_spaces is not None and self.policies:
            for agent, spaces in agents.items():  # a loaded run must fit the environment
                if not (policy := PolicySet.trained_for(self, agent, spaces)).spaces.fits(spaces):
                    raise UsageError(
                        f"Agent {agent!r} has {spaces.actions.space}, but the run has pointers of "
                        f"the sizes {policy.spaces.actions.space}. To train on other sizes, begin "
                        "a new run with start_from=. To evaluate on them, use everyturn eval."
                    )
        firsts = {spaces.key: agent for agent, spaces in reversed([*agents.items()])}
        if self._by_spaces == {} and len(firsts) > 1:
            stems = {
                key: str(agent).rstrip("0123456789").rstrip("_-") for key, agent in firsts.items()
            }
            distinct = len({stem for stem in stems.values() if stem}) == len(stems)
            whole = dict(zip(firsts, labels(firsts.values()), strict=True))
            self._by_spaces = stems if distinct else whole
        for agent, spaces in agents.items():
            self.actor(agent, spaces)
            if complete:
                self._played[agent] = self._name(agent, spaces)
            if self._choose:  # a saved run cannot call it
                self.patterns[storable(agent)] = self._choose(agent)
        if self.agents and self.settings.assign:
            self._require_patterns_used(resumed)
        if self.policies and (self.agents or self._names):
            self._require_policies_for_settings()

    def _require_patterns_used(self, resumed: bool) -> None:
        ids, exact = list(map(str, self.agents)), set(map(storable, self.agents))
        for pattern, name in self.patterns.items():
            text = str(pattern)
            if pattern in exact or text in ids or any(fnmatchcase(x, text) for x in ids):
                continue
            problem = (
                f"The pattern {pattern!r} of policy {name!r} matches none of the environment's "
                f"agents. {suggest(pattern, ids)}"
            )
            if not resumed:
                raise UsageError(
                    f"{problem} For an agent that is not declared, give assign= as a function."
                )
            warnings.warn(problem, stacklevel=5)  # a stored run goes on, even with fewer agents

    def joint_teams(self) -> list[dict[Agent, Policy]]:
        """For each team, its declared members that learn from joint steps, with their policies.

        Without `teams`, all those agents are one team.
        """
        joint = [n for n, x in self.policies.items() if data_of(x.algorithm).joint]
        members = {a: self.policies[name] for a, name in self._played.items() if name in joint}
        if members and self.matches and not self.teams.given:
            raise UsageError(
                f"{type(self.policies[joint[0]].algorithm).__name__} makes one team of all its "
                "agents, but a league sets them against each other. Name the sides with teams=."
            )
        teams = self.teams.among(members).values() if self.teams.given else [list(members)]
        found = ({a: members[a] for a in team if a in members} for team in teams)
        return [team for team in found if team]

    def _require_policies_for_settings(self) -> None:
        names = [*self._names, *self.policies]
        for key in (*_BY_POLICY, "stochastic"):
            if by_policy(key, value := getattr(self.settings, key), names):
                for name in (name for name in value if name not in names):
                    raise UsageError(
                        f"{key}= is a dict by policy, but there is no policy {name!r}. "
                        f"{suggest(name, names)}"
                    )

    def _stored_teams(self) -> Any:
        """A saved run cannot call a function, so it keeps the answers for the declared agents."""
        answers = self.teams.function and self.teams.among(self.agents)
        return answers or super()._stored_teams()

    def adopt(self, records: Mapping[str, Any]) -> None:
        """Take on the states of these records of policies, building any that are new."""
        for name, record in records.items():
            self.state_width, self.game = record["state_width"], game_in(record) or self.game
            if name not in self.policies:
                self.build(name, spaces_in(record), trial_input_in(record))
            (policy := self.policies[name]).set_state(record["state"])
            if "stochastic" in record:  # only a checkpoint's has it
                self._sampled_before[name] = record["stochastic"]
                policy.stochastic = self._samples(policy)


def _is_stored_player(player: Any) -> bool:
    """Whether it is a checkpoint's form of a frozen run or function."""
    keys = player.keys() if isinstance(player, Mapping) else set()
    return keys >= {"policies", "frozen", "assign"} or isinstance(player, UserCode)
