"""Playing without learning: against an opponent from every seat, and in round robins."""

import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

import numpy as np

from everyturn.envs.ids import EnvSource, factory_of
from everyturn.envs.tick import Agent
from everyturn.envs.vector import VectorEnvs
from everyturn.errors import UsageError, whole_number
from everyturn.experience.log import Log
from everyturn.sampling.actors import Actor, Choice, PolicyMapping
from everyturn.sampling.collector import Collector
from everyturn.sampling.rollout import EpisodeResult
from everyturn.sampling.runner import lineup_of, require_an_end
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, tree_map
from everyturn.training import forms, openspiel
from everyturn.training.checkpoints import damage_reported, read_checkpoint
from everyturn.training.generators import generators_restored
from everyturn.training.league import result_of
from everyturn.training.recipes import seed_for
from everyturn.training.runs import saved_env
from everyturn.training.sources import probe
from everyturn.training.teams import TRAINED, Team, load_team, player_of

_RATES = ("loss_rate", "draw_rate", "win_rate")
_Z = 1.96  # intervals hold 95%


@generators_restored()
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

    seeded = functools.cache(lambda actor: _SeededByEpisode(actor, seeds, collector.size))

    def cast(number: int, rng: np.random.Generator) -> PolicyMapping:
        def lineup(agent: Agent, spaces: AgentSpaces) -> Actor:
            opposes = seats and agent != seats[number % len(seats)]
            actor = (others if opposes else own)(agent, spaces)
            return seeded(actor) if getattr(actor, "explore", True) else actor

        return lineup

    def episode_seed(number: int) -> int:
        return int(_below(seeds, number).generate_state(1)[0] >> 1)  # 31 bits suit every simulator

    # Late rewards change no return, and spare the warning about them.
    options: Any = {"late_rewards": True, "keep_infos": False, "episode_seed": episode_seed}
    with closing(
        Collector(factory, cast, math.isqrt(min(episodes, 256)), seeds, **options)
    ) as collector:
        if rival is not None:
            agents = collector.agents or list(probe(factory).agents)
            if len(agents) < 2:
                raise UsageError("The environment has only one agent, so it takes no opponent.")
            seats += [
                agent for agent in agents if team.assigned(agent) not in team.frozen
            ] or agents
            others = (
                openspiel.searcher(rival, collector)
                if searching
                else lineup_of(rival, "opponent", explore)
            )
        extra = (
            {"exploitability": openspiel.exploitability(team, collector)} if exploitability else {}
        )
        outcomes = _play(collector, episodes)
    return _report(outcomes, seats) | extra


def _below(seeds: np.random.SeedSequence, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, *key))


class _SeededByEpisode(Actor):
    """Each draw depends on its episode, agent and step alone, not on the episodes beside it."""

    def __init__(self, actor: Actor, seeds: np.random.SeedSequence, num_envs: int) -> None:
        super().__init__(actor.name, actor.spaces)
        self._actor, self._seeds, self._num_envs = actor, seeds, num_envs
        self.sampled, self.outputs = actor.sampled, actor.outputs
        self.history, self.views = actor.history, actor.views

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        choices = []
        for row in rows.tolist():
            env, count = divmod(int(log.rows["order"][row]), 1 << 32)
            key = count * self._num_envs + env, int(log.rows["rank"][row]), int(log.t[row])
            own = np.random.default_rng(_below(self._seeds, *key))
            choices.append(self._actor.act(log, np.array([row]), own))
        return tree_map(lambda *parts: np.concatenate(parts), *choices)


def _play(collector: Collector, episodes: int) -> list[EpisodeResult]:
    """The episodes that begin first. Taking those that end first would favour short ones."""
    # A vector environment takes seeds only when all of it is reset, so it plays in waves.
    wave = collector.size if isinstance(collector.envs, VectorEnvs) else episodes
    found: dict[int, EpisodeResult] = {}
    for first in range(0, episodes, wave):
        wanted = range(first, min(first + wave, episodes))
        collector.restart(first // wave)
        while len(found) < wanted.stop:
            rollout = collector.sample(8)
            found |= {each.number: each for each in rollout._results if each.number in wanted}
            require_an_end(rollout)
    return [found[number] for number in range(episodes)]


def _report(outcomes: Sequence[EpisodeResult], seats: Sequence[Agent]) -> dict[str, Any]:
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


@generators_restored()
def round_robin(
    runs: Sequence[Any] | Mapping[str, Any],
    episodes: int = 100,
    *,
    env: EnvSource | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    model: Any = None,
    env_to_module: Any = None,
    module_to_env: Any = None,
    algorithm: Any = None,
) -> dict[str, Any]:
    """Play `episodes` between each two of `runs`: folders or loaded policies, or a dict of them.

    `table[a][b]` is a's mean score against b, with 1 for a win and 0.5 for a draw. `scores` has
    each one's mean of those, best first. The environment is by default that of the first folder.
    `model`, the connectors and `algorithm` go to the folders that were trained with your own code.
    """
    named = dict(runs) if isinstance(runs, Mapping) else _named(runs)
    code = {
        "model": model,
        "env_to_module": env_to_module,
        "module_to_env": module_to_env,
        "algorithm": algorithm,
    }
    teams = {name: _entrant(run, code) for name, run in named.items()}
    if len(teams) < 2:
        raise UsageError("A round robin needs two or more different trained runs.")
    for name in (name for name, team in teams.items() if not isinstance(team, Team)):
        raise UsageError(f"A round robin is between trained runs, and {name!r} is none.")
    if folders := [run for run in named.values() if _is_folder(run)]:
        env, env_args = saved_env(folders[0], env, env_args)
    if env is None:
        raise UsageError("A round robin between loaded policies needs env=.")
    factory = factory_of(env, env_args)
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


def _is_folder(run: Any) -> bool:
    return isinstance(run, str | os.PathLike) and run != "random"


def _named(runs: Sequence[Any]) -> dict[str, Any]:
    """Each run by how it prints. Loaded policies that print alike go by their place."""
    alike = Counter(map(str, runs))
    return {
        str(run) if _is_folder(run) or alike[str(run)] == 1 else f"policy_{place}": run
        for place, run in enumerate(runs)
    }


def _entrant(run: Any, code: Mapping[str, Any]) -> Any:
    """A run gets only the code that it names, so that it can meet runs of the default model."""
    if not _is_folder(run):
        return player_of(run)
    saved = read_checkpoint(run, "policies")
    with damage_reported(run):
        recipes = [record["recipe"] for record in saved["policies"]["policies"].values()]
        needed = [key for key in code if any(forms.code_in(each.get(key)) for each in recipes)]
    return load_team(run, **{key: code[key] for key in needed})
