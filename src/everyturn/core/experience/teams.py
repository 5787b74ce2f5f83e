"""Teams: the agents that win together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from statistics import fmean
from typing import Any, TypeAlias

from everyturn.errors import UsageError, suggest

Team: TypeAlias = Hashable  # a team's name
ALL = "all"  # the setting that makes one team of all agents, and that team's name
_EXAMPLE = '[["north", "south"], ["east", "west"]]'


class Teams:
    """`given` is the setting `teams`: lists of ids, a dict of them by name, a function, or "all".

    Lists are named 0, 1 and so on, and a function gives the name of an agent's team. With None,
    each agent is a team of one, which has the agent's id as its name.
    """

    def __init__(self, given: Any = None) -> None:
        self.given = given is not None
        self.function: Callable[[Any], Any] | None = given if callable(given) else None
        self.everyone = isinstance(given, str) and given == ALL
        self.listed = _lists(given) if self.given and not (self.function or self.everyone) else {}
        self._teams: dict[Hashable, Team] = {}
        for team, members in self.listed.items():
            for agent in members:
                if agent in self._teams:
                    first = self._teams[agent]
                    where = f"teams {first!r} and {team!r}" if first != team else "one team twice"
                    raise UsageError(f"teams= puts agent {agent!r} in {where}. List it once.")
                self._teams[agent] = team

    def of(self, agent: Hashable) -> Team:
        """The name of the agent's team. A listed id may be the agent's text."""
        if not self.given:
            return agent
        if self.everyone:
            return ALL
        if self.function:
            return _name(self.function(agent), f"For agent {agent!r}, teams= gives")
        team = self._teams.get(agent, self._teams.get(str(agent)))
        if team is None:
            hint = suggest(agent, self._teams, listed=False)
            raise UsageError(
                f"Agent {agent!r} is in no team of teams={list(self.listed.values())!s:.200}. "
                f"Every agent needs one, even if it is alone there. {hint}".rstrip()
            )
        return team

    def among(self, agents: Iterable[Hashable]) -> dict[Team, list[Hashable]]:
        """`agents` by team. A listed team that has none of them has its listed ids."""
        found: dict[Team, list[Hashable]] = {team: [] for team in self.listed}
        for agent in agents:
            found.setdefault(self.of(agent), []).append(agent)
        return {team: members or self.listed[team] for team, members in found.items()}

    def unseen(self, agents: Iterable[Hashable]) -> list[Hashable]:
        """The listed ids that stand for none of `agents`."""
        seen = {form for agent in agents for form in (agent, str(agent))}
        return [agent for agent in self._teams if agent not in seen]

    def result(self, returns: Mapping[Hashable, float], team: Team) -> int:
        """0, 1 or 2 for a loss, a draw or a win: the team's return against the best other one.

        A team's return is the mean over its members that took part, so its size does not count.
        """
        by_team = defaultdict(list)
        for agent, value in returns.items():
            by_team[self.of(agent)].append(value)
        own = fmean(by_team.pop(team, [0.0]))
        lead = round(own - max(map(fmean, by_team.values()), default=0.0), 9)
        return 1 + (lead > 0) - (lead < 0)


def _lists(given: Any) -> dict[Team, list[Hashable]]:
    named = dict(enumerate(given)) if isinstance(given, list | tuple) else given
    if not (isinstance(named, Mapping) and named):
        raise UsageError(
            f"teams= takes a list of ids for each team, as in {_EXAMPLE}, a function from an id to "
            f'the name of its team, or "all" for one team, not {given!r:.80}.'
        )
    found = {}
    for team, members in named.items():
        if isinstance(members, str | Mapping) or not isinstance(members, Iterable):
            raise UsageError(
                f"Team {team!r} of teams= is {members!r:.80}, not a list of ids. Write {_EXAMPLE}."
            )
        found[_name(team, "teams= has")] = ids = [_id(each) for each in members]
        if not ids:
            raise UsageError(f"Team {team!r} of teams= is empty.")
    return found


def _id(given: Any) -> Hashable:
    if isinstance(given, list):  # TOML has no tuples
        return tuple(map(_id, given))
    if not isinstance(given, Hashable):
        raise UsageError(f"teams= has {given!r:.80}, which cannot be an agent's id.")
    return given


def _name(team: Any, source: str) -> Team:
    if getattr(team, "shape", None) == ():  # a NumPy scalar
        team = team.item()
    if not isinstance(team, str | int):
        raise UsageError(f"{source} the team {team!r:.80}. A team's name is a text or an integer.")
    return team
