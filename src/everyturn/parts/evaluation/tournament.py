"""Players against each other: round robins, and the payoffs of every line-up."""

import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.envs.ids import EnvSource
from everyturn.core.experience.teams import Teams
from everyturn.core.policies.scoring import score, team_returns
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, whole_number
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import MOST_CASES, BySeat, Entrant, named
from everyturn.parts.evaluation.intervals import mean_interval
from everyturn.parts.evaluation.matches import Match, play_match
from everyturn.parts.evaluation.reports import ONE_SEED, possible_returns
from everyturn.parts.evaluation.seating import Seating


def one_by_one(arena: Arena, most: int | None = None) -> dict[str, Entrant]:
    """Each seed of an entry, or each of the first `most`, is a player of its own."""
    return {
        name
        if len(seeds) == 1
        else f"{name}/{each.folders[0].name if _in_seeds(each) else i}": each
        for name, seeds in arena.players.items()
        for i, each in enumerate(seeds[:most])
    }


def _in_seeds(entrant: Entrant) -> bool:
    return getattr(next(iter(entrant.folders), None), "name", "").startswith("seed-")


@generators_restored()
def payoffs(
    env: EnvSource | None,
    players: Mapping[str, Any] | Sequence[Any],
    episodes: int = 100,
    *,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Play `episodes` episodes with [every line-up](judging.md#every-line-up) of the `players`.

    With K players and S seats, `returns` has the shape [K] * S + [S]: an axis for the player of
    each seat, and then the seat whose return it is. `intervals` has one more axis, for both ends.
    `players` and `seats` have the names. A seat is a team, or an agent if there are no teams or
    only one. The other arguments are those of `compare`.
    """
    arena = Arena(env, named(players), options)
    return payoffs_in(arena, one_by_one(arena), episodes, seed)


def payoffs_in(
    arena: Arena, players: Mapping[str, Entrant], episodes: int, seed: int
) -> dict[str, Any]:
    teams, seats = arena.seats()
    if not 0 < (count := len(players) ** len(seats)) <= MOST_CASES or len(seats) > 30:
        total = f"{count:,}" if count < 10**18 else f"{len(players)}^{len(seats)}"
        raise UsageError(
            f"{len(players)} players in {len(seats):,} seats make {total} line-ups, and the limits "
            f"are {MOST_CASES:,} line-ups and 30 seats. Give fewer players, or teams=."
        )
    shape, entrants = [*[len(players)] * len(seats), len(seats)], list(players.values())
    returns, intervals = np.zeros(shape), np.full([*shape, 2], np.nan)
    for places in np.ndindex(*shape[:-1]):
        lineup = {seat: entrants[i] for seat, i in zip(seats, places, strict=True)}
        by_seat, match = returns_by_seat(arena, teams, lineup, episodes, seed)
        possible = possible_returns([match])
        for i, values in enumerate(by_seat):
            returns[*places, i] = fmean(values)
            intervals[*places, i] = mean_interval(values, possible) or np.nan
    names = {"players": list(players), "seats": list(seats), "episodes": len(match.outcomes)}
    notes = [*arena.notes, *[ONE_SEED] * match.one_seed]
    return names | {"returns": returns, "intervals": intervals, "notes": notes}


def returns_by_seat(
    arena: Arena, teams: Teams, lineup: Mapping[Any, Entrant], episodes: int, seed: int
) -> tuple[list[list[float]], Match]:
    """[seats, episodes], where `lineup` has a player for each seat."""
    seating = Seating(BySeat(lineup), None, teams)
    match = play_match(seating, arena.factory, episodes, seed, arena.hooks)
    by_team = [team_returns(each.returns, teams) for each in match.outcomes]
    return [[each.get(seat, 0.0) for each in by_team] for seat in lineup], match


@generators_restored()
def round_robin(
    runs: Sequence[Any] | Mapping[str, Any],
    episodes: int = 100,
    *,
    env: EnvSource | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    teams: Any = None,
    model: Any = None,
    env_to_module: Any = None,
    module_to_env: Any = None,
    algorithm: Any = None,
    explore: bool | None = None,
) -> dict[str, Any]:
    """Play `episodes` episodes between each pair of `runs`, and rank them by their returns.

    `runs` is a list or a dict of any [players](judging.md#players). In the result,
    `return_table[a][b]` is a's mean return in its games with b, and `table[a][b]` is its mean
    score, with 1 for a win and 0.5 for a draw. `returns` and `scores` have the mean of each run's
    row, from the highest return down. See [a round robin](judging.md#a-round-robin).

    By default the environment and the teams are those that the runs were trained with. `env` and
    `teams` replace them. The other arguments are [as for `compare`](judging.md#options).
    """
    code = {"model": model, "env_to_module": env_to_module, "module_to_env": module_to_env}
    given = {"env_args": env_args, "teams": teams, "algorithm": algorithm, "explore": explore}
    arena = Arena(env, named(runs), given | code, inherit=True)
    return round_robin_in(arena, one_by_one(arena), episodes, seed)


def round_robin_in(
    arena: Arena, players: Mapping[str, Entrant], episodes: int, seed: int
) -> dict[str, Any]:
    if len(players) < 2:
        raise UsageError("A round robin needs two or more players.")
    sides = arena.seats()[0] if arena.teams.given else arena.teams
    each_way = math.ceil(whole_number("episodes", episodes, 1) / 2)

    def play(one: str, other: str | None) -> Match:
        rival = None if other is None else players[other]
        return play_match(Seating(players[one], rival, sides, False), arena.factory, each_way, seed)

    table: dict[str, dict[str, float]] = {name: {} for name in players}
    return_table: dict[str, dict[str, float]] = {name: {} for name in players}
    for one, other in itertools.combinations(players, 2):
        # Each faces the other on the same seeds, so that their order in the list decides nothing.
        first, second = _figures(play(one, other), sides), _figures(play(other, one), sides)
        for a, b, mine, theirs in ((one, other, first, second), (other, one, second, first)):
            table[a][b] = 0.5 + (mine.score - theirs.score) / 2
            return_table[a][b] = (mine.own_return + theirs.rivals_return) / 2
    for name in players:
        # Two partners get one return, so only this game tells which of them is the better.
        return_table[name][name] = _return_alone(play(name, None), sides)
    scores, returns = (
        {name: fmean(row.values()) for name, row in each.items()} for each in (table, return_table)
    )
    ranked = sorted(players, key=lambda name: (-round(returns[name], 9), -scores[name]))
    return {
        "episodes": 2 * each_way,
        "table": table,
        "scores": {name: scores[name] for name in ranked},
        "return_table": return_table,
        "returns": {name: returns[name] for name in ranked},
        "notes": arena.notes,
    }


class _Figures(NamedTuple):
    """Means over a match in which one run plays each team in turn, and its rival all the others."""

    score: float
    own_return: float
    rivals_return: float


def _figures(match: Match, teams: Teams) -> _Figures:
    rows = []
    for outcome in match.outcomes:
        returns = team_returns(outcome.returns, teams)
        own = returns.pop(match.seating.seat(outcome.number), 0.0)
        others = list(returns.values()) or [0.0]
        rows.append((score(own, others), own, fmean(others)))
    return _Figures(*map(fmean, zip(*rows, strict=True)))


def _return_alone(match: Match, teams: Teams) -> float:
    """The mean return of the teams, in a match with no opponent."""
    returns = (team_returns(outcome.returns, teams) for outcome in match.outcomes)
    return fmean(fmean(each.values() or [0.0]) for each in returns)
