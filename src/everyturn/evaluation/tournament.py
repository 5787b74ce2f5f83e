"""Round robins between trained runs."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from everyturn.envs.ids import EnvSource, factory_of
from everyturn.errors import UsageError
from everyturn.evaluation.generators import generators_restored
from everyturn.evaluation.reports import evaluate
from everyturn.experience.teams import Teams
from everyturn.policies import config_io
from everyturn.policies.policy_set import PolicySet, load_policy_set, player_of
from everyturn.policies.saved_env import saved_env
from everyturn.storage.checkpoints import damage_reported, read_checkpoint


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
) -> dict[str, Any]:
    """Play `episodes` episodes between each pair of `runs`, and return their scores.

    `runs` is a list or a dict of run folders or loaded policies. In the result, `table[a][b]` is
    a's mean score against b, with 1 for a win and 0.5 for a draw. `scores` has each run's mean over
    its opponents, best first.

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
    entrants = {name: _entrant(run, code) for name, run in named.items()}
    if len(entrants) < 2:
        raise UsageError("A round robin needs two or more different trained runs.")
    for name in (
        name for name, policy_set in entrants.items() if not isinstance(policy_set, PolicySet)
    ):
        raise UsageError(f"A round robin is between trained runs, and {name!r} is none.")
    if folders := [run for run in named.values() if _is_folder(run)]:
        env, env_args = saved_env(folders[0], env, env_args)
    if env is None:
        raise UsageError("A round robin between loaded policies needs env=.")
    factory = factory_of(env, env_args)
    sides = _common_teams(entrants) if teams is None else Teams(teams)
    table: dict[str, dict[str, float]] = {name: {} for name in entrants}
    for one, other in combinations(entrants, 2):
        report = evaluate(
            entrants[one].in_teams(sides), factory, episodes, entrants[other], seed=seed
        )
        table[one][other] = report["win_rate"] + report["draw_rate"] / 2
        table[other][one] = 1 - table[one][other]
    scores = {name: fmean(row.values()) for name, row in table.items()}
    return {
        "episodes": episodes,
        "table": table,
        "scores": dict(sorted(scores.items(), key=lambda pair: -pair[1])),
    }


def _common_teams(entrants: Mapping[str, PolicySet]) -> Teams:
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
        specs = [record["recipe"] for record in saved["policies"]["policies"].values()]
        needed = [key for key in code if any(config_io.code_in(each.get(key)) for each in specs)]
    return load_policy_set(run, **{key: code[key] for key in needed})
