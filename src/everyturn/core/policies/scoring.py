"""The score of one side against another, in a game with any number of teams."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams


def team_returns(returns: Mapping[Agent, float], teams: Teams) -> dict[Team, float]:
    """The mean return of each team that took part."""
    by_team = defaultdict(list)
    for agent, value in returns.items():
        by_team[teams.of(agent)].append(value)
    return {team: fmean(values) for team, values in by_team.items()}


def score(own: float, rivals: Iterable[float]) -> float:
    """The share of the returns `rivals` that `own` is above, where a tie counts half.

    Equal players who take each seat in turn score 0.5, while their share of outright wins falls
    with the number of teams.
    """
    leads = [round(own - each, 9) for each in rivals]
    return fmean((1 + (lead > 0) - (lead < 0)) / 2 for lead in leads)
