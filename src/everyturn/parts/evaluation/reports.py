"""The report of one player: its returns, wins and numbers, each with its interval."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, cast

import numpy as np

from everyturn.core.collecting.hooks import FinishedEpisode, Hook
from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.envs.infos import means_of, numbers_in
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team
from everyturn.core.policies.players import TRAINED, SetPlayer, Style
from everyturn.core.training.generators import generators_restored
from everyturn.core.training.metrics import per_time
from everyturn.errors import UsageError, suggest, whole_number
from everyturn.parts.evaluation.bounds import Totals, bounds_of, verdicts
from everyturn.parts.evaluation.entrants import Single, entrant_of
from everyturn.parts.evaluation.exploitability import exact_gains
from everyturn.parts.evaluation.intervals import mean_interval, mean_of, possible_for, wilson
from everyturn.parts.evaluation.matches import Match, play_match
from everyturn.parts.evaluation.seating import Seating

RATES = {"win_rate": 1.0, "draw_rate": 0.5, "loss_rate": 0.0}  # with the score of such an episode
ONE_SEED = (
    "This environment takes one seed for all its copies. For one number of episodes, all players "
    "get the same starts, but later draws may differ between them."
)
_PLACE = "\0"  # among an episode's numbers, where its ending was kept


@generators_restored()  # loading an opponent may draw
def evaluate_set(
    player: SetPlayer, factory: Callable[[], Any], episodes: int, opponent: Any, **options: Any
) -> dict[str, Any]:
    """For a trainer. The opponent explores as the player does."""
    rival = None if opponent is None else entrant_of(opponent, Style(player.style.explore))
    seating = Seating(Single(player, "The policy"), rival, player.teams)
    options["constraints"] = player.policy_set.constraints
    return judged(seating, factory, episodes, **options)[0]


def judged(
    seating: Seating,
    factory: Callable[[], Any],
    episodes: int,
    seed: int,
    hooks: Sequence[Hook] = (),
    win: Any = None,
    exploitability: bool = False,
    constraints: Mapping[str, Any] = {},
) -> tuple[dict[str, Any], Match]:
    """Play a match, and return its report."""
    if not (win is None or isinstance(win, str) or callable(win)):
        raise UsageError(f"win is a key of info or a function (episode, seat), not {win!r:.60}.")
    gains = exact_gains(seating, factory) if exploitability else {}  # first, as it may refuse
    endings: list[FinishedEpisode] = []

    def keep(ending: FinishedEpisode) -> dict[str, int]:
        endings.append(ending)
        return {_PLACE: len(endings) - 1}

    company = len(seating.entrants) > 1 or any(each.frozen for each in seating.player.sets)
    kept = company or win is not None
    hooks, bounds = [*hooks, keep] if kept else hooks, bounds_of(constraints)
    totals = Totals(bounds, whole_number("episodes", episodes, 1)) if bounds else None
    match = play_match(seating, factory, episodes, seed, hooks, totals)
    scores, seats = [], seating.seats
    for outcome in match.outcomes if kept else ():
        seat = seating.seat(outcome.number) if seats else None
        numbers = cast(dict[str, float], outcome.numbers)
        ending = endings[int(numbers.pop(_PLACE))]
        numbers |= (own := _own_numbers(numbers, ending, _own(outcome, seating)))
        if win is not None:
            scores.append(_score(win, ending, seat, own))
        elif seats:
            scores.append(seating.teams.result(outcome.returns, seat) / 2)
    report = _report(match, scores)
    if gains:
        report |= {"exploitability": fmean(gains.values()), "gains": gains}
    if totals:
        values = zip(constraints, map(np.ndarray.tolist, totals.values()), strict=True)
        report |= {"constraints": totals.report(), "episode_constraints": dict(values)}
    notes = [*[ONE_SEED] * match.one_seed, *sameness("The policy", report)]
    notes += verdicts("The policy", report.get("constraints", {}))
    return report | {"notes": notes} if notes else report, match


def sameness(name: str, report: Mapping[str, Any]) -> list[str]:
    """A note if the interval of its return has no width."""
    if not (bounds := report["return_interval"]) or bounds[0] < bounds[1]:
        return []
    share = 100 * wilson(0, report["episodes"])[1]
    return [
        f"{name} had the same return in every episode, so its interval has no width. Unless all is "
        f"deterministic, {share:.2g}% of episodes may yet have another."
    ]


def _own(outcome: EpisodeResult, seating: Seating) -> list[Agent]:
    """The agents that are judged."""
    if seating.seats:
        seat = seating.seat(outcome.number)
        return [x for x in outcome.returns if seating.teams.of(x) == seat] or seating.seats[seat]
    return [x for x in outcome.returns if outcome.actors.get(x) == TRAINED] or [*outcome.returns]


def _own_numbers(
    numbers: Mapping[str, float], ending: FinishedEpisode, own: list[Agent]
) -> dict[str, float]:
    """An episode's `numbers` without the share of other players' infos. Those of hooks stay."""
    others = ending.returns.keys() - set(own)
    by_agent = {agent: numbers_in(info) for agent, info in ending.infos.items()}
    everyones = means_of(by_agent.values())
    from_hooks = {key: x for key, x in numbers.items() if x != everyones.get(key)}
    return means_of(x for agent, x in by_agent.items() if agent not in others) | from_hooks


def _score(win: Any, ending: FinishedEpisode, seat: Team, numbers: Mapping[str, float]) -> float:
    if not (callable(win) or win in numbers):
        raise UsageError(
            f"An episode ended without {win!r} in the player's own info. {suggest(win, numbers)} "
            "For any other test, give a function (episode, seat)."
        )
    score = win(ending, seat) if callable(win) else numbers[win]
    if np.ndim(score) or score not in RATES.values():
        raise UsageError(f"win gave {score!r:.60}, not True, False, or 0.5 for a draw.")
    return float(score)


def possible_returns(matches: Sequence[Match]) -> list[float]:
    """The lowest and highest return of any agent. Where all were 1, a failure would give 0."""
    returns = [x for match in matches for each in match.outcomes for x in each.returns.values()]
    low, high = min(returns, default=0.0), max(returns, default=0.0)
    return [0.0, 1.0] if low == high == 1 else [low, high]


def _report(match: Match, scores: list[float]) -> dict[str, Any]:
    outcomes, seating, means = match.outcomes, match.seating, []
    returns: dict[Agent, list[float]] = defaultdict(list)
    for outcome in outcomes:
        own = _own(outcome, seating)
        for agent in own if seating.seats else outcome.returns:
            returns[agent].append(outcome.returns.get(agent, 0.0))
        means.append(fmean([outcome.returns.get(agent, 0.0) for agent in own] or [0.0]))
    info = means_of(outcome.numbers for outcome in outcomes)
    by_episode = {key: [outcome.numbers.get(key) for outcome in outcomes] for key in info}
    given = {key: [x for x in each if x is not None] for key, each in by_episode.items()}
    report: dict[str, Any] = {
        "episodes": len(outcomes),
        "return": mean_of(means),
        "return_interval": mean_interval(means, possible_returns([match])),
        "returns": {agent: fmean(values) for agent, values in returns.items()},
        "episode_length": fmean(outcome.ticks for outcome in outcomes),
        "episode_returns": means,
        "info": info,
        "info_intervals": {key: mean_interval(x, possible_for(x)) for key, x in given.items()},
        "episode_info": by_episode,
    }
    times: list[Any] = [outcome.elapsed for outcome in outcomes]
    if None not in times and any(times):
        report |= per_time([*zip(means, times, strict=True)]) | {"episode_times": times}
        report["return_per_time_interval"] = mean_interval(rates_of(report))
    if scores:
        report |= _rates(scores) | {"episode_scores": scores}
    if seats := seating.seats:
        by_seat = {seat: scores[i :: len(seats)] for i, seat in enumerate(seats)}
        report["seats"] = {k: {"episodes": len(x), **_rates(x)} for k, x in by_seat.items() if x}
    return report | {"teams": dict(seats)} if seats and seating.teams.given else report


def rates_of(report: Mapping[str, Any]) -> list[float]:
    """For each episode, a number whose mean is `return_per_time`, and whose spread is its error.

    That is the delta method. A mean of each episode's own ratio would favour the short ones.
    """
    rate, pairs = report["return_per_time"], (report["episode_returns"], report["episode_times"])
    return [rate + (x - rate * y) / report["episode_time"] for x, y in zip(*pairs, strict=True)]


def _rates(scores: Sequence[float]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, score in RATES.items():
        found[name] = rate = scores.count(score) / len(scores)
        found[f"{name}_interval"] = wilson(rate, len(scores))
    return found
