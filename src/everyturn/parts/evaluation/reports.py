"""Evaluation: new episodes without learning, as every team against an opponent."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.hooks import Hook
from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.collecting.runner import require_an_end
from everyturn.core.envs.infos import means_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team
from everyturn.core.models.policy import Policy
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.players import TRAINED, SetPlayer
from everyturn.core.training.generators import generators_restored
from everyturn.errors import whole_number
from everyturn.parts.evaluation import openspiel
from everyturn.parts.evaluation.seating import Seating, opponent_of
from everyturn.parts.evaluation.seeding import SeededByEpisode, below

_RATES = ("loss_rate", "draw_rate", "win_rate")
_Z = 1.96  # intervals hold 95%


class Match(NamedTuple):
    """The episodes of an evaluation, in the order of their seeds."""

    outcomes: list[EpisodeResult]
    seating: Seating
    measured: float | None


@generators_restored()  # loading an opponent may draw
def evaluate(
    player: SetPlayer,
    factory: Callable[[], Any],
    episodes: int,
    *,
    opponent: Any = None,
    seed: int = 0,
    exploitability: bool = False,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Play a match, and return its report. The opponent explores as the player does."""
    seating = Seating(player, opponent_of(opponent, player.style.explore))
    measure = functools.partial(openspiel.exploitability, player) if exploitability else None
    match = play_match(seating, factory, episodes, seed, hooks=hooks, measure=measure)
    report = _report(match.outcomes, seating)
    return report | {"exploitability": match.measured} if exploitability else report


@generators_restored()
def play_match(
    seating: Seating,
    factory: Callable[[], Any],
    episodes: int,
    seed: int,
    *,
    hooks: Sequence[Hook] = (),
    measure: Callable[[Collector], float] | None = None,
) -> Match:
    """`measure` is called before the first episode, so that it can refuse at once."""
    episodes = whole_number("episodes", episodes, 1)
    seeds = seed_for(whole_number("seed", seed), "evaluate")

    @functools.cache
    def seeded(actor: Actor) -> Actor:
        greedy = isinstance(actor, Policy) and not actor.explore
        return actor if greedy else SeededByEpisode(actor, seeds, collector.size)

    def matchmaker(number: int, rng: np.random.Generator) -> PolicyMapping:
        mapping = seating.mapping(number)
        return lambda agent, spaces: seeded(mapping(agent, spaces))

    def episode_seed(number: int) -> int:
        return int(below(seeds, number).generate_state(1)[0] >> 1)  # 31 bits suit every simulator

    collector = Collector(
        factory,
        matchmaker,
        math.isqrt(min(episodes, 256)),
        seeds,
        late_rewards=False,  # a return counts a late reward either way, and no step needs it here
        keep_infos=False,
        episode_seed=episode_seed,
        hooks=hooks,
    )
    with closing(collector):
        seating.meet(collector, factory)
        measured = measure(collector) if measure else None
        return Match(_play(collector, episodes), seating, measured)


def _play(collector: Collector, episodes: int) -> list[EpisodeResult]:
    """The episodes that begin first. Taking those that end first would favour short ones."""
    # Environments that take seeds only when all are reset play in waves.
    wave = collector.size if collector.envs.one_seed else episodes
    found: dict[int, EpisodeResult] = {}
    for first in range(0, episodes, wave):
        wanted = range(first, min(first + wave, episodes))
        collector.restart(first // wave)
        while len(found) < wanted.stop:
            rollout = collector.sample(8)
            found |= {each.number: each for each in rollout._results if each.number in wanted}
            require_an_end(rollout)
    return [found[number] for number in range(episodes)]


def _report(outcomes: Sequence[EpisodeResult], seating: Seating) -> dict[str, Any]:
    teams, seats = seating.teams, seating.seats
    returns: dict[Agent, list[float]] = defaultdict(list)
    results: dict[Team, list[int]] = defaultdict(list)
    means = []
    for outcome in outcomes:
        if seats:
            seat = seating.seat(outcome.number)
            own = listed = [x for x in outcome.returns if teams.of(x) == seat] or seats[seat]
            results[seat].append(teams.result(outcome.returns, seat))
        else:
            listed = list(outcome.returns)
            own = [agent for agent in listed if outcome.actors.get(agent) == TRAINED] or listed
        for agent in listed:
            returns[agent].append(outcome.returns.get(agent, 0.0))
        means.append(fmean([outcome.returns.get(agent, 0.0) for agent in own] or [0.0]))
    report: dict[str, Any] = {
        "episodes": len(outcomes),
        "return": fmean(means),
        "return_interval": t_interval(means) if len(means) > 1 else None,
        "returns": {agent: fmean(values) for agent, values in returns.items()},
        "episode_length": fmean(outcome.ticks for outcome in outcomes),
        "episode_returns": means,
        "info": means_of(outcome.numbers for outcome in outcomes),
    }
    if seats:
        report |= _rates([result for each in results.values() for result in each])
        report["seats"] = {
            seat: {"episodes": len(each), **_rates(each)} for seat, each in results.items()
        }
    return report | {"teams": dict(seats)} if seats and teams.given else report


def _rates(results: Sequence[int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for result in (2, 1, 0):
        found[_RATES[result]] = rate = results.count(result) / len(results)
        found[f"{_RATES[result]}_interval"] = wilson(rate, len(results))
    return found


def t_interval(values: Sequence[float]) -> list[float]:
    """Student's 95% interval for the mean of two or more values."""
    # With t = sqrt(dof) * tan(angle), the angle's density is proportional to cos ** (dof - 1).
    dof = len(values) - 1
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(dof)), 10_000)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (dof - 1))
    t = math.sqrt(dof) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    mean, margin = fmean(values), t * stdev(values) / math.sqrt(len(values))
    return [mean - margin, mean + margin]


def wilson(rate: float, count: int) -> list[float]:
    """Wilson's interval, which holds up at rates of 0 and 1."""
    pull = _Z**2 / count
    middle, margin = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [
        max(0.0, min(rate, (middle - margin) / (1 + pull))),
        min(1.0, max(rate, (middle + margin) / (1 + pull))),
    ]
