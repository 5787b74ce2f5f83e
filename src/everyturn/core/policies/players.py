"""Players: whatever can act for agents without learning, and how several share an episode."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from everyturn.core import seams
from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Teams
from everyturn.core.models.networks import StochasticNetwork
from everyturn.core.models.policy import Policy
from everyturn.core.policies.policy_set import PolicySet, load_policy_set
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.errors import UsageError

TRAINED, FROZEN = "trained", "frozen"
PolicyFinder: TypeAlias = Callable[[Agent, AgentSpaces], Policy]


class Style(NamedTuple):
    """How a set of policies plays outside training."""

    explore: bool | None = None  # with None, each policy acts as it is served
    simulations: int | None = None  # before each move of the policies that can search
    scratch: PolicyFinder | None = None  # finds policies, and makes them for new agents

    def samples(self, policy: Policy) -> bool:
        return policy.stochastic if self.explore is None else self.explore


AS_SERVED = Style()


def learns_to_mix(policy: Policy) -> bool:
    """Whether its draws are a strategy. The random moves of a network of values only explore."""
    return bool(policy.algorithm.mixes()) or isinstance(policy.network, StochasticNetwork)


class Player(ABC):
    """Gives each agent an actor. `player_of` makes one from whatever a user gives."""

    teams = Teams()
    reads_info = False

    @abstractmethod
    def mapping(self, name: str) -> PolicyMapping:
        """It plays every agent, as actors called `name`."""

    def lineup(self) -> PolicyMapping:
        """Who plays when it is the one that is judged. Its own actors are called TRAINED."""
        return self.mapping(TRAINED)


class RulePlayer(Player):
    """`rule` is "random", or a function `(agent_id, obs) -> action`."""

    def __init__(self, rule: str | Callable[..., Any]) -> None:
        self._rule, self.reads_info = rule, callable(rule) and "info" in seams.asked_by(rule)

    def mapping(self, name: str) -> PolicyMapping:
        return mapping_of(self._rule, name)


class SetPlayer(Player):
    """A set's trained policies. In its `lineup`, frozen players keep their agents."""

    def __init__(self, policy_set: PolicySet, style: Style = AS_SERVED) -> None:
        if style.simulations is not None:
            games = [policy.game for policy in policy_set.policies.values()]
            style = style._replace(simulations=seams.require_searching(games, style.simulations))
        self.policy_set, self.style, self.teams = policy_set, style, policy_set.teams
        self.policy_for: PolicyFinder = style.scratch or policy_set.trained_for
        self.reads_info = frozen_reads_info(policy_set)

    def mapping(self, name: str) -> PolicyMapping:
        variants: dict[tuple[Policy, str], Actor] = {}

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            policy, style = self.policy_for(agent, spaces), self.style
            if (key := (policy, spaces.key)) not in variants:
                sized = policy.resized(spaces)
                variants[key] = sized.variant(name, style.samples(policy), style.simulations)
            return variants[key]

        return mapping

    def lineup(self) -> PolicyMapping:
        frozen = {name: self._frozen_mapping(name) for name in self.policy_set.frozen}
        return seated(frozen, self.policy_set.assigned, self.mapping(TRAINED))

    def _frozen_mapping(self, name: str) -> PolicyMapping:
        """It is made when an agent needs it, since the user's code cannot be restored."""

        @functools.cache
        def made() -> PolicyMapping:
            frozen = self.policy_set.frozen_player(name)
            return player_of(frozen, Style(self.style.explore)).mapping(FROZEN)

        return lambda agent, spaces: made()(agent, spaces)


class HasPolicies(ABC):
    """A public object that can be given as a player: a loaded policy, or a trainer."""

    @abstractmethod
    def _player(self, style: Style) -> SetPlayer: ...


def player_of(source: Any, style: Style = AS_SERVED) -> Player:
    """From "random", a function, a run folder, a set of policies, or what has policies."""
    if isinstance(source, str | os.PathLike):
        if source == "random":
            return RulePlayer("random")
        source = load_policy_set(source)
    if isinstance(source, PolicySet):
        return SetPlayer(source, style)
    if isinstance(source, HasPolicies):
        return source._player(style)
    if callable(source) and not isinstance(source, type):
        return RulePlayer(source)
    if isinstance(source, Player):
        return source
    raise UsageError(
        f'{source!r:.80} cannot play. A frozen policy or an opponent is "random", a run '
        "folder, a loaded policy, or a function (agent_id, obs) -> action."
        + " For a table of actions, give a function that looks them up. For an algorithm, give "
        "an object such as et.PPO(lr=3e-4)." * isinstance(source, Mapping)
    )


def frozen_reads_info(policy_set: PolicySet) -> bool:
    own = (
        each for each in policy_set.frozen.values() if callable(each) or isinstance(each, Player)
    )
    return any(player_of(each).reads_info for each in own)


def seated(
    taken: Mapping[Any, PolicyMapping], seat_of: Callable[[Agent], Any], others: PolicyMapping
) -> PolicyMapping:
    """Each agent is played by whoever has `taken` its seat, or else by `others`."""
    return lambda agent, spaces: taken.get(seat_of(agent), others)(agent, spaces)
