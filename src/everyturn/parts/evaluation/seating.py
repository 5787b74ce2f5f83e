"""A player in each of its seats in turn, against an opponent in all the others."""

from collections.abc import Callable
from typing import Any

from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams
from everyturn.core.policies.players import TRAINED, seated
from everyturn.core.training.env_facts import facts_of, require_members
from everyturn.errors import UsageError
from everyturn.parts.evaluation.entrants import Entrant


class Seating:
    """`seats` has the teams that the player takes in turn, each with the members that are known.

    Without an opponent there are none, and the player plays every agent. With `frozen`, a run's
    frozen players keep their agents, and otherwise its trained policies play those too.
    """

    def __init__(
        self, player: Entrant, opponent: Entrant | None, teams: Teams, frozen: bool = True
    ) -> None:
        self.player, self.teams, self._frozen = player, teams, frozen
        self.entrants = [player, opponent] if opponent else [player]
        self._own = player.dealer(TRAINED, teams, frozen)
        self._others = opponent.dealer("opponent", teams) if opponent else None
        self.seats: dict[Team, list[Agent]] = {}

    def meet(self, collector: Collector, factory: Callable[[], Any]) -> None:
        """Find the seats, before the first episode."""
        teams = self.teams
        for each in self.entrants if collector.agents else ():
            if each.parts:
                each.require_known(teams, collector.agents)
        if not self._others:
            return
        agents = collector.agents or list(facts_of(factory).agents)
        require_members(teams, agents, factory)
        if len(everyone := teams.among(agents)) < 2:
            kind = "team" if teams.given else "agent"
            raise UsageError(f"The environment has only one {kind}, so it takes no opponent.")
        self.seats = (self._frozen and self.player.seats(teams, agents)) or everyone

    def seat(self, episode: int) -> Team:
        return list(self.seats)[episode % len(self.seats)]

    def mapping(self, episode: int, seed: int) -> PolicyMapping:
        """The player's mixtures and the opponent's are drawn independently."""
        own = self._own((seed, episode, 1))
        if not self._others:
            return own
        return seated({self.seat(episode): own}, self.teams.of, self._others((seed, episode, 2)))
