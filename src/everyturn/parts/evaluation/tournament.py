"""Round robins between trained runs."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.envs.ids import EnvSource, factory_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Teams
from everyturn.core.policies import config_io
from everyturn.core.policies.players import Player, SetPlayer, Style, player_of
from everyturn.core.policies.policy_set import load_policy_set
from everyturn.core.policies.saved_env import saved_env
from everyturn.core.policies.scoring import score, team_returns
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.core.training.env_facts import facts_of
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, whole_number
from everyturn.parts.evaluation.reports import Match, play_match
from everyturn.parts.evaluation.seating import Seating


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

    `runs` is a list or a dict of run folders or loaded policies. In the result,
    `return_table[a][b]` is a's mean return in its games with b, and `table[a][b]` is its mean
    score, with 1 for a win and 0.5 for a draw. `returns` and `scores` have the mean of each run's
    row, from the highest return down. See [a round robin](multi-agent.md#a-round-robin).
    `explore` is that of `Trainer.evaluate`.

    By default the environment is that of the first folder, and the teams are those that the runs
    were trained with. `env` and `teams` replace them. Pass your own `model`, connectors and
    `algorithm` as for `load_policy`. They go only to the runs that were trained with your own code.
    """
    named = dict(runs) if isinstance(runs, Mapping) else _named(runs)
    code = {
        "model": model,
        "env_to_module": env_to_module,
        "module_to_env": module_to_env,
        "algorithm": algorithm,
    }
    entrants = {name: player_of(_loaded(run, code), Style(explore)) for name, run in named.items()}
    if len(entrants) < 2:
        raise UsageError("A round robin needs two or more trained runs.")
    for name in (name for name, each in entrants.items() if not isinstance(each, SetPlayer)):
        raise UsageError(f"A round robin is between trained runs, and {name!r} is none.")
    if folders := [run for run in named.values() if _is_folder(run)]:
        env, env_args = saved_env(folders[0], env, env_args)
    if env is None:
        raise UsageError("A round robin between loaded policies needs env=.")
    factory = factory_of(env, env_args)
    sides = _common_teams(entrants) if teams is None else Teams(teams)
    if sides.given and len(sides.among(facts_of(factory).agents)) == 1:
        sides = Teams()  # the runs meet as partners
    each_way = math.ceil(whole_number("episodes", episodes, 1) / 2)
    players = {name: _InEverySeat(name, each, sides) for name, each in entrants.items()}

    def play(one: str, other: str | None) -> Match:
        rival = None if other is None else players[other]
        return play_match(Seating(players[one], rival), factory, each_way, seed)

    table: dict[str, dict[str, float]] = {name: {} for name in entrants}
    return_table: dict[str, dict[str, float]] = {name: {} for name in entrants}
    for one, other in combinations(entrants, 2):
        # Each faces the other on the same seeds, so that their order in the list decides nothing.
        first, second = _figures(play(one, other), sides), _figures(play(other, one), sides)
        for a, b, mine, theirs in ((one, other, first, second), (other, one, second, first)):
            table[a][b] = 0.5 + (mine.score - theirs.score) / 2
            return_table[a][b] = (mine.own_return + theirs.rivals_return) / 2
    for name in entrants:
        # Two partners get one return, so only this game tells which of them is the better.
        return_table[name][name] = _return_alone(play(name, None), sides)
    scores, returns = (
        {name: fmean(row.values()) for name, row in each.items()} for each in (table, return_table)
    )
    ranked = sorted(entrants, key=lambda name: (-round(returns[name], 9), -scores[name]))
    return {
        "episodes": 2 * each_way,
        "table": table,
        "scores": {name: scores[name] for name in ranked},
        "return_table": return_table,
        "returns": {name: returns[name] for name in ranked},
    }


class _InEverySeat(Player):
    """A run without its frozen players, so that all entrants are judged on the same seats."""

    def __init__(self, name: str, run: Player, teams: Teams) -> None:
        self._name, self._run, self.teams = name, run, teams

    def mapping(self, name: str) -> PolicyMapping:
        trained = self._run.mapping(name)

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            try:
                return trained(agent, spaces)
            except UsageError as error:
                raise UsageError(
                    "In a round robin, each run's trained policies play every seat, and those of "
                    f"{self._name} cannot. {error}"
                ) from None

        return mapping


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


def _common_teams(entrants: Mapping[str, Player]) -> Teams:
    """A run without teams takes those of the others. A function cannot be compared."""
    given = {name: each.teams for name, each in entrants.items() if each.teams.given}
    listed = {
        frozenset(
            frozenset(map(config_io.storable, members)) for members in each.listed.values()
        ): name
        for name, each in given.items()
        if each.listed
    }
    if len(listed) > 1:
        one, other, *_ = listed.values()
        raise UsageError(
            f"{one} and {other} were trained with different teams. Say which hold, with teams= "
            "(on the command line: --set teams=...)."
        )
    return next((given[name] for name in [*listed.values(), *given]), Teams())


def _is_folder(run: Any) -> bool:
    return isinstance(run, str | os.PathLike) and run != "random"


def _named(runs: Sequence[Any]) -> dict[str, Any]:
    """Each run by how it prints. Loaded policies that print alike go by their place."""
    alike, named = Counter(map(str, runs)), dict[str, Any]()
    for place, run in enumerate(runs):
        name = str(run) if _is_folder(run) or alike[str(run)] == 1 else f"policy_{place}"
        while name in named:
            name += "'"
        named[name] = run
    return named


def _loaded(run: Any, code: Mapping[str, Any]) -> Any:
    """A run gets only the code that it names, so that it can meet runs of the default model."""
    if not _is_folder(run):
        return run
    saved = read_checkpoint(run, "policies")
    with damage_reported(run):
        specs = [record["recipe"] for record in saved["policies"]["policies"].values()]
        needed = [key for key in code if any(config_io.code_in(each.get(key)) for each in specs)]
    return load_policy_set(run, **{key: code[key] for key in needed})
