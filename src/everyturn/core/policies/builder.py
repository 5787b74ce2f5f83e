"""Builds the policies of a training run from its settings, as their agents appear."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import optree
import torch

from everyturn.core import seams
from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.shortcuts import QuickCollector
from everyturn.core.connectors.base import EpisodeConnector
from everyturn.core.connectors.trial_input import MODEL_VERSION, TrialInput
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.teams import Teams
from everyturn.core.learning.algorithm import data_of
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.config_io import storable
from everyturn.core.policies.matches import Matches
from everyturn.core.policies.players import (
    PolicyFinder,
    SetPlayer,
    frozen_reads_info,
    learns_to_mix,
    player_of,
)
from everyturn.core.policies.policy_set import PolicySet, by_policy, settings_for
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


class Findings(NamedTuple):
    """What a builder has found out besides its settings, which one in another process needs."""

    agents: list[Agent]
    played: dict[Agent, str]
    state_width: int
    model_version: int
    separate: bool
    sampled_before: dict[str, bool]


class PolicyBuilder:
    """Fills `policy_set`, and says who plays in training.

    `algorithm` is one for all policies, or a dict of algorithms and frozen players by name.
    """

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
            name: _frozen_form(each)
            for name, each in players.items()
            if name not in self.algorithms
        }
        if not self.algorithms or not all(isinstance(name, str) and name for name in players):
            raise UsageError('Give at least one algorithm, under a name: {"name": et.PPO()}.')
        assign = settings.assign
        if assign is None and self.named:
            assign = {"*": next(iter(players))} if len(players) == 1 else {n: n for n in players}
        self.policies: dict[str, Policy] = {}  # those of `policy_set`
        self.policy_set = PolicySet(self.policies, frozen, assign or {}, Teams(settings.teams))
        self.policy_set.constraints = settings.constraints
        self.settings, self._device = settings, torch.device(device)
        self._by_spaces: dict[str, str] | None = {} if assign is None else None
        self._names = list(players) if self.named else list(self.policy_set.patterns.values())
        self._frozen_mappings = {
            name: player_of(self.policy_set.frozen_player(name)).mapping(name) for name in frozen
        }
        self.owners = UserObjects()
        self._played: dict[Agent, str] = {}  # the policy or frozen player of each declared agent
        self.state_width = 0
        self.game: seams.GameSpec | None = None
        self._must_mix: bool | None = False
        self._sampled_before: dict[str, bool] = {}  # by the policies of a resumed run
        self.model_version = MODEL_VERSION  # of new policies
        self.matches = Matches(settings.league, self) if settings.league else None
        for name in self.policy_set.patterns.values():
            self._require_known(name, "assign=")
        for name in self.algorithms:
            self._recipe(name)

    def suit(self, budget: int | None) -> None:
        """Give the algorithms of a new run the defaults for its `budget`."""
        for name, algorithm in self.algorithms.items():
            suited = algorithm._suited_to(budget)
            size = suited.pop("num_envs", None)
            self.algorithms[name] = algorithm._with(suited)
            self.data[name] = data = data_of(self.algorithms[name])
            if size and data.num_envs == type(data).model_fields["num_envs"].default:
                self.data[name] = data.replace(num_envs=size)

    @property
    def central(self) -> bool:
        return any(GLOBAL_STATE in each.columns for each in self.data.values())

    @property
    def searches(self) -> bool:
        return any(each.search for each in self.data.values())

    @property
    def reads_infos(self) -> bool:
        columns = any(info_columns(each.columns) for each in self.data.values())
        return columns or bool(self.settings.constraints) or self._rules_read_info

    @property
    def _rules_read_info(self) -> bool:
        return frozen_reads_info(self.policy_set) or bool(self.matches and self.matches.reads_info)

    @property
    def reads_episodes(self) -> bool:
        connectors = optree.tree_leaves(self.settings.learner)
        return any(isinstance(each, EpisodeConnector) for each in connectors)

    def collector(self, factory: Callable[[], Any], seed: np.random.SeedSequence) -> QuickCollector:
        settings = self.settings
        return QuickCollector(
            factory,
            self._match,
            settings.num_envs or 1,
            seed,
            late_rewards=settings.late_rewards,
            keep_infos=self.reads_infos or self.reads_episodes,  # which show them
            only_numbers=not (self.reads_episodes or self._rules_read_info),
            state=self.central,
            processes=settings.processes,
            hooks=settings.hooks,
            compile=settings.compile,
            same_mapping=not settings.league,
            threads=settings.threads or 1,
        )

    def _match(self, number: int, rng: np.random.Generator) -> PolicyMapping:
        if not self.matches:
            return self.actor
        return self.matches.mapping(sum(divmod(number, self.settings.num_envs or 1)), rng)

    def actor(self, agent: Agent, spaces: AgentSpaces) -> Actor:
        if self.policy_set.teams.given:
            self.policy_set.teams.of(agent)  # it must have one
        return self._actor(self._name(agent, spaces, self._by_spaces), agent, spaces)

    def actor_named(self, name: str, agent: Agent, spaces: AgentSpaces, source: str) -> Actor:
        """A policy or a frozen player in another seat than its usual ones."""
        if name not in (known := [*self._names, *self.policies]):
            raise UsageError(
                f"{source} gave the unknown policy {name!r}. {suggest(name, known)} Name any "
                'other policy beside the algorithm, as in {"main": et.PPO(), "dice": "random"}.'
            )
        return self._actor(name, agent, spaces)

    def _actor(self, name: str, agent: Agent, spaces: AgentSpaces) -> Actor:
        if name in self._frozen_mappings:
            return self._frozen_mappings[name](agent, spaces)
        policy = self.policies.get(name) or self.build(name, spaces, self._trial_input(agent))
        return _fitting(policy, agent, spaces)

    def _trial_input(self, agent: Agent) -> TrialInput:
        return TrialInput(agent, (), True, self.policy_set.agents, self.model_version)

    def scratch_finder(self) -> PolicyFinder:
        """For an evaluation. An agent that is new gets a policy that training never sees."""
        policies, by_spaces = dict(self.policies), copy.copy(self._by_spaces)

        def find(agent: Agent, spaces: AgentSpaces) -> Policy:
            self.policy_set.teams.of(agent)  # it must have one
            if (name := self._name(agent, spaces, by_spaces)) in self.policy_set.frozen:
                return self.policy_set.trained_for(agent, spaces)
            if name not in policies:
                _require_room(policies, name)
                policies[name] = self._new_policy(name, spaces, self._trial_input(agent), None)
                if by_spaces is not None:
                    by_spaces[spaces.key] = name
            return _fitting(policies[name], agent, spaces)

        return find

    def _name(self, agent: Agent, spaces: AgentSpaces, by_spaces: Mapping[str, str] | None) -> str:
        """`by_spaces` has the names given so far, in a run without `assign`."""
        if by_spaces is not None:
            if known := by_spaces.get(spaces.key) or by_spaces.get(spaces.outline):
                return known
            for known in by_spaces.values():  # its spaces may have a table's labels
                if known in self.policies and self.policies[known].spaces.fits(spaces):
                    return known
            # Workers meet undeclared agents in any order, and must agree on the name.
            digest = hashlib.sha256(spaces.key.encode()).hexdigest()
            return f"{SHARED}_{digest[:6]}" if by_spaces else SHARED
        name = self.policy_set.assigned(agent)
        if name is None and not self.policy_set.choose:
            raise UsageError(
                f"Agent {agent!r} has no policy: it matches none of the patterns "
                f"{list(self.policy_set.patterns)}. Add one to assign=, for one of the policies "
                f"{self._names}."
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
        _require_room(self.policies, name)
        self.policies[name] = policy = self._new_policy(name, spaces, trial_input, self.owners)
        if self._by_spaces is not None:
            self._by_spaces[spaces.key] = name
        return policy

    def _new_policy(
        self, name: str, spaces: AgentSpaces, trial_input: TrialInput, owners: UserObjects | None
    ) -> Policy:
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
        policy.inference.compile = self.settings.compile
        policy.teams, policy.masked = self.policy_set.teams, None
        policy.stochastic = self._samples(policy)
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
        if self._must_mix is None:
            return bool(policy.algorithm.mixes())
        return self._must_mix and learns_to_mix(policy)

    def declare(self, agents: Mapping[Agent, AgentSpaces], complete: bool = False) -> None:
        """Meet some or all of the agents, so that mistakes show before training starts."""
        self.policy_set.agents, resumed = list(agents) if complete else [], bool(self.policies)
        if self._by_spaces is not None and self.policies:
            for agent, spaces in agents.items():  # a loaded run must fit the environment
                policy = self.policy_set.trained_for(agent, spaces)
                if not policy.spaces.fits(spaces):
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
                self._played[agent] = self._name(agent, spaces, self._by_spaces)
            if self.policy_set.choose:  # a saved run cannot call it
                self.policy_set.patterns[storable(agent)] = self.policy_set.choose(agent)
        if self.matches and complete:
            self.matches.declare(agents)
        if self.policy_set.agents and self.settings.assign:
            self._require_patterns_used(resumed)
        if self.policies and (self.policy_set.agents or self._names):
            self._require_policies_for_settings()

    def _require_patterns_used(self, resumed: bool) -> None:
        agents = self.policy_set.agents
        ids, exact = list(map(str, agents)), set(map(storable, agents))
        for pattern, name in self.policy_set.patterns.items():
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
        sides = self.policy_set.teams
        if members and self.matches and not sides.given:
            raise UsageError(
                f"{type(self.policies[joint[0]].algorithm).__name__} makes one team of all its "
                "agents, but a league sets them against each other. Name the sides with teams=."
            )
        teams = sides.among(members).values() if sides.given else [list(members)]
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

    def findings(self) -> Findings:
        return Findings(
            agents=self.policy_set.agents,
            played=self._played,
            state_width=self.state_width,
            model_version=self.model_version,
            separate=self.owners.separate,
            sampled_before=self._sampled_before,
        )

    def take_on(self, findings: Findings) -> None:
        self.policy_set.agents, self._played = findings.agents, findings.played
        self.state_width, self.model_version = findings.state_width, findings.model_version
        self.owners.separate, self._sampled_before = findings.separate, findings.sampled_before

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


def _frozen_form(source: Any) -> Any:
    """A player as a set keeps it. A checkpoint's form of a run or a function stays as it is."""
    keys = source.keys() if isinstance(source, Mapping) else set()
    if keys >= {"policies", "frozen", "assign"} or isinstance(source, UserCode):
        return source
    return player.policy_set if isinstance(player := player_of(source), SetPlayer) else source


def _require_room(policies: Mapping[str, Policy], name: str) -> None:
    if len(policies) >= _MOST_POLICIES:
        raise UsageError(f"A run can have {_MOST_POLICIES:,} policies. {name!r} is one more.")


def _fitting(policy: Policy, agent: Agent, spaces: AgentSpaces) -> Policy:
    if not policy.spaces.fits(spaces):
        raise UsageError(
            f"Agent {agent!r} has {spaces}, but its policy {policy.name!r} has {policy.spaces}. "
            "Agents with different spaces need different policies."
        )
    return policy
