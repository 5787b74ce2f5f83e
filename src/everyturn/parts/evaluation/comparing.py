"""Judging with no trainer: one player, or several on the same episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.envs.ids import EnvSource
from everyturn.core.policies.players import FROZEN
from everyturn.core.spaces.layout import Array
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.bounds import verdicts
from everyturn.parts.evaluation.comparison import Comparison
from everyturn.parts.evaluation.entrants import named
from everyturn.parts.evaluation.intervals import (
    RATE,
    difference_interval,
    differences_of,
    interquartile_mean,
    mean_interval,
    mean_of,
    possible_for,
    seeds_interval,
    t_interval,
)
from everyturn.parts.evaluation.matches import Match
from everyturn.parts.evaluation.mixtures import label_of
from everyturn.parts.evaluation.reports import (
    ONE_SEED,
    RATES,
    judged,
    possible_returns,
    rates_of,
    sameness,
)
from everyturn.parts.evaluation.seating import Seating

SELF_PLAY = (
    "Each player met only itself, and what one seat won the others lost. Give an opponent, such as "
    "random, or play a round robin."
)
_UNSEEDED = (
    "The players did not get the same starts, so the environment seems to ignore its seed. The "
    "intervals hold, but are wider than they need be, and another call gives other figures."
)
_OTHER_COMPANY = (
    "Each run played with the frozen policies that it was trained with, and those differ. So a "
    "difference may be theirs. Give an opponent, or give each player as a dict by seat."
)


def evaluate(
    env: EnvSource | None,
    player: Any,
    episodes: int = 100,
    opponent: Any = None,
    *,
    seed: int = 0,
    win: Any = None,
    exploitability: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Play `episodes` episodes with any [player](judging.md#players), and return a
    [report](metrics.md#reports).

    With `env=None`, a run plays the environment that it was trained on. With an `opponent`, the
    player takes each seat in turn. `win` says [what a win is](judging.md#what-a-win-is).
    `exploitability=True` adds the [exact exploitability](judging.md#exploitability) of a small
    game. See the other [options](judging.md#options). For a folder of seeds, the result is its row
    of a comparison.
    """
    given = {"seed": seed, "win": win, "exploitability": exploitability, **options}
    return report_in(compare(env, {label_of(player): player}, episodes, opponent, **given))


def report_in(table: Comparison) -> dict[str, Any]:
    """That of its only entry."""
    (row,) = table.values()
    report: dict[str, Any] = row if row["seeds"] > 1 else row["reports"][0]
    notes = [each for each in table.notes if each != SELF_PLAY]
    return report | {"notes": notes} if notes else report


@generators_restored()  # loading a run may draw
def compare(
    env: EnvSource | None,
    players: Mapping[str, Any] | Sequence[Any],
    episodes: int = 100,
    opponent: Any = None,
    *,
    seed: int = 0,
    win: Any = None,
    exploitability: bool = False,
    **options: Any,
) -> Comparison:
    """Let several players play the same episodes, and return a [table](judging.md#compare-players).

    `players` is a dict by name, or a list. A folder of seeds, or a list of players in the dict, is
    one entry. Each entry's difference from the first is paired by episode. The other arguments are
    those of `evaluate`.
    """
    arena = Arena(env, named(players), options, opponent, bounded=True)
    return compared(arena, episodes, seed, win, exploitability)


def compared(
    arena: Arena,
    episodes: int,
    seed: int,
    win: Any = None,
    exploitability: bool = False,
    frozen: bool = True,
) -> Comparison:
    if not arena.players:
        raise UsageError("A comparison needs at least one player.")
    table, matches, first = Comparison(), list[Match](), dict[str, Array]()
    for name, seeds in arena.players.items():
        reports = []
        for each in seeds:
            seating = Seating(each, arena.opponent, arena.teams, frozen)
            rest = arena.hooks, win, exploitability, arena.constraints
            report, match = judged(seating, arena.factory, episodes, seed, *rest)
            reports.append(report)
            matches.append(match)
            if frozen and len(matches) > 1:
                _require_same_seats(next(iter(arena.players)), matches[0], name, match)
        values = _values(reports)
        table[name] = _row(reports, values, first, possible_returns(matches[-len(seeds) :]))
        first = first or values
    table.notes = [*arena.notes, *[ONE_SEED] * matches[0].one_seed]
    if any(each.starts != matches[0].starts for each in matches) and not matches[0].one_seed:
        table.notes.append(_UNSEEDED)
    if not arena.opponent and _cancel_out(matches):
        table.notes.append(SELF_PLAY)
    if len(matches) > 1 and len(set(map(_frozen_in, matches))) > 1:
        table.notes.append(_OTHER_COMPANY)
    table.notes += [note for name, row in table.items() for note in sameness(name, row)]
    for name, row in table.items():
        table.notes += verdicts(name, row.get("constraints", {}))
    return table


def _frozen_in(match: Match) -> int:
    """A checksum of the frozen players that came with the player, and took part."""
    if not any(FROZEN in each.actors.values() for each in match.outcomes):
        return 0
    return hash(json_text([[*x.record()["frozen"].values()] for x in match.seating.player.sets]))


def _seats(match: Match) -> list[Any]:
    seating = match.seating
    return list(seating.seats or seating.player.seats(seating.teams, match.agents))


def _require_same_seats(first: str, one: Match, name: str, other: Match) -> None:
    seats = _seats(one), _seats(other)
    if seats[0] != seats[1]:
        raise UsageError(
            f"{first} plays the seats {seats[0]!r:.100}, but {name} plays {seats[1]!r:.100}, so "
            "their returns cannot be compared. Give each as a dict by seat, as in {seat: player}, "
            "and an opponent for the other seats."
        )


def _cancel_out(matches: Sequence[Match]) -> bool:
    """Whether the agents' returns differ, and yet always have the same sum."""
    returns = [[*each.returns.values()] for match in matches for each in match.outcomes]
    spread = max((max(each) - min(each) for each in returns if each), default=0)
    alone = _seats(matches[0]) == list(matches[0].seating.teams.among(matches[0].agents))
    return bool(spread and np.ptp([sum(each) for each in returns]) <= 1e-6 * spread and alone)


def _values(reports: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Each measure as [seeds, episodes], with NaN where an episode has none."""
    found = {"return": np.array([each["episode_returns"] for each in reports])}
    if "episode_scores" in reports[0]:
        scores = np.array([each["episode_scores"] for each in reports])
        found |= {name: (scores == score) * 1.0 for name, score in RATES.items()}
    if all("return_per_time" in each for each in reports):
        found["return_per_time"] = np.array([*map(rates_of, reports)])
    for key in reports[0].get("constraints", ()):
        found[f"constraints/{key}"] = np.array([x["episode_constraints"][key] for x in reports])
    missing = [None] * reports[0]["episodes"]
    for key in sorted({key for each in reports for key in each["info"]}):
        found[f"info/{key}"] = np.array(
            [x["episode_info"].get(key, missing) for x in reports], float
        )
    return found


def _row(
    reports: list[dict[str, Any]],
    values: Mapping[str, Array],
    first: Mapping[str, Array],
    returns: Sequence[float],
) -> dict[str, Any]:
    """`first` has the values of the first entry, unless this is it. `returns` are possible ones."""
    measures = {}
    for key, each in values.items():
        given = ~np.isnan(each)
        by_seed = [mean_of(x[y]) for x, y in zip(each, given, strict=True) if y.any()]
        possible = returns if key == "return" else possible_for(each[given])
        if given.all():
            bounds = seeds_interval(each, possible)
        elif len(set(by_seed)) > 1:
            bounds = t_interval(by_seed)
        else:
            bounds = mean_interval(each[given] if len(each) == 1 else by_seed, possible)
        if bounds and possible == RATE:
            bounds = np.clip(bounds, *RATE).tolist()
        paired = key in first and given.all() and not np.isnan(first[key]).any()
        measures[key] = {
            "mean": mean_of(by_seed),
            "interval": bounds,
            "by_seed": by_seed,
            "difference": float(differences_of(each, first[key]).mean()) if paired else None,
            "difference_interval": difference_interval(each, first[key]) if paired else None,
        }
    if "exploitability" in reports[0]:
        exact = [each["exploitability"] for each in reports]
        bounds = t_interval(exact) if len(exact) > 1 else None
        figures = {"mean": float(np.mean(exact)), "interval": bounds, "by_seed": exact}
        measures["exploitability"] = dict.fromkeys(measures["return"]) | figures
    row: dict[str, Any] = {"seeds": len(reports), "episodes": reports[0]["episodes"]}
    for key in (key for key in measures if "/" not in key):
        row |= {key: measures[key]["mean"], f"{key}_interval": measures[key]["interval"]}
    row |= {key: measures["return"][key] for key in ("difference", "difference_interval")}
    for key, each in reports[0].get("constraints", {}).items():
        kept = [report["constraints"][key]["kept"] for report in reports]
        own = {name: measures[f"constraints/{key}"][name] for name in ("mean", "interval")}
        own |= {"kept": all(kept), "kept_by_seed": kept}
        row.setdefault("constraints", {})[key] = each | own
    low, high = row["difference_interval"] or (0, 0)
    row["verdict"] = (
        "better" if low > 0 else "worse" if high < 0 else "not shown" if first else None
    )
    if len(reports) > 1:
        row["iqm"], row["iqm_interval"] = interquartile_mean(values["return"])
    return row | {"measures": measures, "reports": reports}
