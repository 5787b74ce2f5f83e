"""A player in each of its seats in turn, against an opponent in all the others."""

from collections.abc import Callable
from typing import Any

from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team
from everyturn.core.policies.players import Player, Style, player_of, seated
from everyturn.core.training.env_facts import facts_of, require_members
from everyturn.errors import UsageError
from everyturn.parts.evaluation import openspiel


def opponent_of(source: Any, explore: bool | None) -> Player | None:
    """`player_of`, which also takes "mcts:N", and None for no opponent."""
    if openspiel.names_mcts(source):
        return openspiel.Mcts(source)
    return None if source is None else player_of(source, Style(explore))


class Seating:
    """`seats` has the teams that the player takes in turn, each with the members that are known.

    Without an opponent there are none, and the player's lineup plays every agent.
    """

    def __init__(self, player: Player, opponent: Player | None) -> None:
        self._player, self._own = player, player.lineup()
        self._others = opponent.mapping("opponent") if opponent else None
        self.teams, self.seats = player.teams, dict[Team, list[Agent]]()

    def meet(self, collector: Collector, factory: Callable[[], Any]) -> None:
        """Find the seats, before the first episode."""
        if not self._others:
            return
        agents = collector.agents or list(facts_of(factory).agents)
        require_members(self.teams, agents, factory)
        if len(everyone := self.teams.among(agents)) < 2:
            kind = "team" if self.teams.given else "agent"
            raise UsageError(f"The environment has only one {kind}, so it takes no opponent.")
        self.seats = self._player.seats(agents) or everyone

    def seat(self, episode: int) -> Team:
        return list(self.seats)[episode % len(self.seats)]

    def mapping(self, episode: int) -> PolicyMapping:
        if not self._others:
            return self._own
        return seated({self.seat(episode): self._own}, self.teams.of, self._others)
