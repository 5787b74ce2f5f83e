"""Evaluation: new episodes without learning, as every team against an opponent."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.hooks import Hook
from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.collecting.runner import mapping_of, require_an_end
from everyturn.core.envs.infos import means_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.policy_set import TRAINED, PolicySet, player_of
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.training.env_facts import facts_of, require_members
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, whole_number
from everyturn.parts.evaluation import openspiel
from everyturn.parts.evaluation.seeding import SeededByEpisode, below

_RATES = ("loss_rate", "draw_rate", "win_rate")
_Z = 1.96  # intervals hold 95%


class Match(NamedTuple):
    """The episodes of an evaluation, in the order of their seeds."""

    outcomes: list[EpisodeResult]
    seats: dict[Team, list[Agent]]  # those that the policies played in turn, against an opponent
    exploitability: float | None

    def seat_in(self, outcome: EpisodeResult) -> Team:
        return _seat(self.seats, outcome.number)


def evaluate(
    policy_set: PolicySet,
    factory: Callable[[], Any],
    episodes: int,
    opponent: Any = None,
    explore: bool | None = None,
    seed: int = 0,
    exploitability: bool = False,
    hooks: Sequence[Hook] = (),
) -> dict[str, Any]:
    """Play a match, and return its report. With `explore=None`, policies act as they are served."""
    match = play_match(
        policy_set, factory, episodes, opponent, explore, seed, exploitability, hooks
    )
    report = _report(match.outcomes, policy_set.teams, match.seats)
    return report | {"exploitability": match.exploitability} if exploitability else report


@generators_restored()
def play_match(
    policy_set: PolicySet,
    factory: Callable[[], Any],
    episodes: int,
    opponent: Any,
    explore: bool | None,
    seed: int,
    exploitability: bool = False,
    hooks: Sequence[Hook] = (),
) -> Match:
    episodes = whole_number("episodes", episodes, 1)
    seeds = seed_for(whole_number("seed", seed), "evaluate")
    searching = openspiel.names_mcts(opponent)
    rival = opponent if opponent is None or searching else player_of(opponent)
    own, teams, seats = policy_set.seated(explore), policy_set.teams, dict[Team, list[Agent]]()

    seeded = functools.cache(lambda actor: SeededByEpisode(actor, seeds, collector.size))

    def matchmaker(number: int, rng: np.random.Generator) -> PolicyMapping:
        seat = _seat(seats, number) if seats else None

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            opposes = seats and teams.of(agent) != seat
            actor = (others if opposes else own)(agent, spaces)
            return seeded(actor) if getattr(actor, "explore", True) else actor

        return mapping

    def episode_seed(number: int) -> int:
        return int(below(seeds, number).generate_state(1)[0] >> 1)  # 31 bits suit every simulator

    # A return counts a late reward either way, and no step needs it here.
    options: Any = {"late_rewards": False, "keep_infos": False, "episode_seed": episode_seed}
    options["hooks"] = hooks
    with closing(
        Collector(factory, matchmaker, math.isqrt(min(episodes, 256)), seeds, **options)
    ) as collector:
        if rival is not None:
            seats |= seats_against_opponent(policy_set, collector, factory)
            others = (
                openspiel.searcher(rival, collector)
                if searching
                else mapping_of(rival, "opponent", explore)
            )
        gain = openspiel.exploitability(policy_set, collector, explore) if exploitability else None
        return Match(_play(collector, episodes), seats, gain)


def seats_against_opponent(
    policy_set: PolicySet, collector: Collector, factory: Callable[[], Any]
) -> dict[Team, list[Agent]]:
    """The teams that the policies play in turn, each with the members that are known."""
    teams, agents = policy_set.teams, collector.agents or list(facts_of(factory).agents)
    require_members(teams, agents, factory)
    if len(everyone := teams.among(agents)) < 2:
        kind = "team" if teams.given else "agent"
        raise UsageError(f"The environment has only one {kind}, so it takes no opponent.")
    return policy_set.seats(agents) or everyone


def _seat(seats: Mapping[Team, Any], episode: int) -> Team:
    return list(seats)[episode % len(seats)]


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


def _report(
    outcomes: Sequence[EpisodeResult], teams: Teams, seats: Mapping[Team, list[Agent]]
) -> dict[str, Any]:
    returns: dict[Agent, list[float]] = defaultdict(list)
    results: dict[Team, list[int]] = defaultdict(list)
    means = []
    for outcome in outcomes:
        if seats:
            seat = _seat(seats, outcome.number)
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
