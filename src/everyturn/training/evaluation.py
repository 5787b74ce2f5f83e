"""Playing without learning: against an opponent from every seat, and in round robins."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import numpy as np

from everyturn.envs.adapter import Agent
from everyturn.envs.ids import EnvSource, factory_of
from everyturn.errors import UsageError, whole_number
from everyturn.sampling.actors import Actor, Lineup
from everyturn.sampling.driver import Options
from everyturn.sampling.rollout import Outcome
from everyturn.sampling.runner import Sampler, lineup_of, require_an_end
from everyturn.spaces.agent import AgentSpaces
from everyturn.training import openspiel
from everyturn.training.league import result_of
from everyturn.training.recipes import seed_for
from everyturn.training.runs import saved_env
from everyturn.training.sources import probe
from everyturn.training.teams import TRAINED, Team, player_of

_RATES = ("loss_rate", "draw_rate", "win_rate")
_Z = 1.96  # intervals hold 95%


def evaluate(
    team: Team,
    factory: Callable[[], Any],
    episodes: int,
    opponent: Any = None,
    explore: bool | None = None,
    seed: int = 0,
    exploitability: bool = False,
) -> dict[str, Any]:
    episodes = whole_number("episodes", episodes, 1)
    seeds = seed_for(whole_number("seed", seed), "evaluate")
    searching = isinstance(opponent, str) and opponent.partition(":")[0] == "mcts"
    rival = opponent if opponent is None or searching else player_of(opponent)
    explore = isinstance(rival, Team) if explore is None else explore
    own, seats = team.seated(explore), list[Agent]()

    def cast(number: int, rng: np.random.Generator) -> Lineup:
        return functools.partial(_versus, own, others, seats[number % len(seats)]) if seats else own

    # Late rewards change no return, and spare the warning about them.
    options = Options(late_rewards=True, keep_infos=False)
    with closing(Sampler(factory, cast, math.isqrt(min(episodes, 256)), seeds, options)) as sampler:
        driver = sampler.driver
        if rival is not None:
            agents = driver.agents or list(probe(factory).agents)
            if len(agents) < 2:
                raise UsageError("The environment has only one agent, so it takes no opponent.")
            seats += [
                agent for agent in agents if team.assigned(agent) not in team.frozen
            ] or agents
            others = (
                openspiel.searcher(rival, driver)
                if searching
                else lineup_of(rival, "opponent", explore)
            )
        extra = {"exploitability": openspiel.exploitability(team, driver)} if exploitability else {}
        outcomes = _play(sampler, episodes)
    return _report(outcomes, seats) | extra


def _versus(own: Lineup, others: Lineup, seat: Agent, agent: Agent, spaces: AgentSpaces) -> Actor:
    return (own if agent == seat else others)(agent, spaces)


def _play(sampler: Sampler, episodes: int) -> list[Outcome]:
    """The episodes that begin first. Taking those that end first would favour short ones."""
    found: dict[int, Outcome] = {}
    while len(found) < episodes:
        rollout = sampler.sample(8)
        found |= {each.number: each for each in rollout._outcomes if each.number < episodes}
        require_an_end(rollout)
    return [found[number] for number in range(episodes)]


def _report(outcomes: Sequence[Outcome], seats: Sequence[Agent]) -> dict[str, Any]:
    returns: dict[Agent, list[float]] = defaultdict(list)
    results: dict[Agent, list[int]] = defaultdict(list)
    means = []
    for outcome in outcomes:
        if seats:
            own = listed = [seats[outcome.number % len(seats)]]
            results[own[0]].append(result_of(outcome.returns, own[0]))
        else:
            listed = list(outcome.returns)
            own = [agent for agent in listed if outcome.actors.get(agent) == TRAINED] or listed
        for agent in listed:
            returns[agent].append(outcome.returns.get(agent, 0.0))
        means.append(fmean([outcome.returns.get(agent, 0.0) for agent in own] or [0.0]))
    mean = fmean(means)
    margin = _Z * stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    report: dict[str, Any] = {
        "episodes": len(outcomes),
        "return": mean,
        "return_interval": None if margin is None else [mean - margin, mean + margin],
        "returns": {agent: fmean(values) for agent, values in returns.items()},
        "episode_length": fmean(outcome.ticks for outcome in outcomes),
    }
    if seats:
        report |= _rates([result for each in results.values() for result in each])
        report["seats"] = {
            seat: {"episodes": len(each), **_rates(each)} for seat, each in results.items()
        }
    return report


def _rates(results: Sequence[int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for result in (2, 1, 0):
        found[_RATES[result]] = rate = results.count(result) / len(results)
        found[f"{_RATES[result]}_interval"] = wilson(rate, len(results))
    return found


def wilson(rate: float, count: int) -> list[float]:
    """Wilson's interval, which holds up at rates of 0 and 1."""
    pull = _Z**2 / count
    middle, margin = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [
        max(0.0, min(rate, (middle - margin) / (1 + pull))),
        min(1.0, max(rate, (middle + margin) / (1 + pull))),
    ]


def round_robin(
    runs: Sequence[Any] | Mapping[str, Any],
    episodes: int = 100,
    *,
    env: EnvSource | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Play `episodes` between each two of `runs`: folders, or a dict of names and trained policies.

    `table[a][b]` is a's mean score against b, with 1 for a win and 0.5 for a draw. `scores` has
    each one's mean of those, best first. The environment is by default that of the first run.
    """
    named = dict(runs) if isinstance(runs, Mapping) else {str(run): run for run in runs}
    teams = {name: player_of(run) for name, run in named.items()}
    if len(teams) < 2 or not all(isinstance(team, Team) for team in teams.values()):
        raise UsageError("A round robin needs two or more different trained runs.")
    first = next(iter(named.values()))
    loaded = hasattr(first, "_team")
    if loaded and env is None:
        raise UsageError("A round robin between loaded policies needs env=.")
    factory = factory_of(env) if loaded and env else factory_of(*saved_env(first, env))
    table: dict[str, dict[str, float]] = {name: {} for name in teams}
    for one, other in combinations(teams, 2):
        report = evaluate(teams[one], factory, episodes, teams[other], seed=seed)
        table[one][other] = report["win_rate"] + report["draw_rate"] / 2
        table[other][one] = 1 - table[one][other]
    scores = {name: fmean(row.values()) for name, row in table.items()}
    return {
        "episodes": episodes,
        "table": table,
        "scores": dict(sorted(scores.items(), key=lambda pair: -pair[1])),
    }
