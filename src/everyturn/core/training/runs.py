"""The description of a run that a checkpoint holds, and checks on how a run is set up."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import optree

from everyturn.core.connectors.base import EpisodeConnector
from everyturn.core.policies import config_io
from everyturn.core.policies.builder import SHARED, PolicyBuilder
from everyturn.core.policies.config_io import is_algorithm, storable
from everyturn.core.policies.policy_set import storable_teams
from everyturn.core.policies.saved_env import env_form, same_env
from everyturn.core.storage.checkpoints import checkpoint_files
from everyturn.core.storage.codec import UserCode
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.settings import UNSTORED, RunSettings, names_a_run
from everyturn.errors import UsageError


def described(env: Any, builder: PolicyBuilder, settings: RunSettings) -> dict[str, Any]:
    algorithm = builder.algorithms | dict.fromkeys(builder.policy_set.frozen, "frozen")
    stored = {name: each for name, each in settings if name not in UNSTORED}
    if isinstance(settings.assign, dict):
        stored["assign"] = {storable(agent): name for agent, name in settings.assign.items()}
    stored["teams"] = storable_teams(settings.teams)
    return {
        "env": config_io.plain(env),
        "algorithm": config_io.plain(algorithm if builder.named else algorithm[SHARED]),
        "settings": config_io.plain(stored)
        | {name: config_io.plain_arguments(stored[name]) for name in ("env_args", "eval_env_args")},
    }


def resumed(
    saved: Mapping[str, Any], given: Mapping[str, Any], folder: Path
) -> tuple[Any, Any, dict[str, Any]]:
    """The environment, algorithm and settings of a checkpoint, under those `given` now."""
    run, given = saved["run"], dict(given)
    algorithm, again = run["algorithm"], given.pop("algorithm", None) or None
    config_io.require_class_used(algorithm, again)
    if _is_one(algorithm):
        algorithm = config_io.with_class(algorithm, again)
    else:
        algorithm = {**algorithm, **saved["policies"]["frozen"]}
        if isinstance(again, type):
            again = dict.fromkeys(algorithm, again)
        elif not isinstance(again or {}, Mapping):
            raise UsageError(f"Give algorithm= as a class, or as a dict by {list(algorithm)}.")
        algorithm |= {
            n: config_io.with_class(algorithm.get(n), x) for n, x in (again or {}).items()
        }
    algorithm = _retuned(algorithm, given)
    if isinstance(given.get("env_args"), Mapping) and same_env(run, given.get("env")):
        given["env_args"] = {**run["settings"]["env_args"], **given["env_args"]}
    if players := (saved["training"]["league"] or {}).get("players"):
        run = _with_players(run, players, given)
    for name in (
        name for name in ("league", "constraints") if isinstance(given.get(name), Mapping)
    ):
        given[name] = {**(run["settings"].get(name) or {}), **given[name]}
    stored = {name: each for name, each in run["settings"].items() if name not in UNSTORED}
    stored["tensorboard"] &= bool(given.get("out"))
    stored |= {"env": env_form(run["env"]), "algorithm": algorithm}
    stored["eval_env"] = env_form(stored["eval_env"])
    for name in (name for name, each in given.items() if each is None):
        stored |= _turned_off(name)
    settings = config_io.with_code(stored, given)
    opponent = settings["eval_opponent"]
    if settings["eval_every"] and names_a_run(opponent) and "eval_opponent" not in given:
        settings["eval_opponent"] = _stored_opponent(opponent, folder)
    return settings.pop("env"), settings.pop("algorithm"), settings


def _with_players(run: Any, players: Mapping[str, Any], given: dict[str, Any]) -> Any:
    """A league's outside players are the stored copies, unless they are `given` again."""
    league = given.get("league")
    if isinstance(league, Mapping) and isinstance(league.get("players"), Mapping):
        given["league"] = {**league, "players": {**players, **league["players"]}}
    if isinstance(stored := run["settings"]["league"], UserCode):
        return run
    return run | {"settings": run["settings"] | {"league": stored | {"players": players}}}


def _is_one(algorithm: Any) -> bool:
    """Whether it is one algorithm, and not a dict of them by policy."""
    return is_algorithm(algorithm) or isinstance(algorithm, UserCode)


def same_task(run: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two runs, as checkpoints describe them, train on the same environment."""
    one, two = (json_text([each["env"], each["settings"]["env_args"]]) for each in (run, other))
    return one == two


def changed(run: Mapping[str, Any], settings: RunSettings, given: Mapping[str, Any]) -> set[str]:
    """Those of the names `given` at a resume that ask for anything but what the run had.

    An algorithm's class, or a frozen function, brings only code.
    """
    before, again = run["settings"], given.get("algorithm")
    now = {name: config_io.plain(each) for name, each in settings if name in before}
    found = {name for name in given if name not in now or now[name] != before[name]}
    parts = again.values() if isinstance(again, Mapping) else ()
    return found if any(map(is_algorithm, (again, *parts))) else found - {"algorithm"}


def _turned_off(name: str) -> dict[str, Any]:
    """What None means for a setting. One that cannot be off, such as the seed, stays as stored."""
    if name in ("env", "seed"):
        return {}
    if name not in RunSettings.model_fields:
        return {name: None}  # to be refused
    field = RunSettings.model_fields[name]
    if not (default := field.get_default(call_default_factory=True)):
        return {name: default}
    return {name: False} if default is True or name == "late_rewards" else {}


def _stored_opponent(stored: str, folder: Path) -> Path:
    """Version 0.1 stored the path as given, most often from a folder above the run."""
    for base in (Path.cwd(), *folder.parents):
        if checkpoint_files(path := base / Path(stored).expanduser()):
            return path
    raise UsageError(
        f"The run's eval_opponent {stored} is not a saved run. Give its folder as eval_opponent=, "
        "or turn evaluation off with eval_every=None."
    )


def _retuned(algorithm: Any, given: dict[str, Any]) -> Any:
    """Move the settings of the stored algorithms, such as `lr`, out of `given` and into them."""
    several = isinstance(algorithm, Mapping) and not _is_one(algorithm)
    players, before = dict(algorithm) if several else {"": algorithm}, dict(given)
    for name, form in players.items():
        if isinstance(form, Mapping) and is_algorithm(form):
            # A run from an earlier release lacks the settings that came later.
            known = {*form, *config_io.class_of(form["algo"]).model_fields} - {"algo"}
            changes = {key: before[key] for key in before if key in known}
            players[name] = {**form, **changes}
            for key in changes:
                given.pop(key, None)
    return players if several else players[""]


def offline_name(builder: PolicyBuilder) -> str | None:
    """The name of an algorithm of the run that learns from a dataset alone."""
    names = (name for name, data in builder.data.items() if data._offline)
    return next((type(builder.algorithms[name]).__name__ for name in names), None)


def check(env: Any, builder: PolicyBuilder, settings: RunSettings) -> None:
    """Refuse settings that do not go together."""
    offline, samplers = offline_name(builder), builder.data.values()
    learner = optree.tree_leaves(settings.learner)  # it may be a list, or a dict of them
    problems = {
        f"{offline} needs dataset= (--set dataset=DIR).": offline and not settings.dataset,
        f"{offline} learns from a dataset alone, so every algorithm of the run must be {offline} "
        "or its like, with no league and no workers.": offline
        and (not all(each._offline for each in samplers) or settings.league or settings.workers),
        f"{offline} takes no observe_id, since a dataset declares no agents.": offline
        and settings.observe_id,
        "OnEpisodes does not apply to a dataset. Change the episodes first, and write them with "
        "et.write_dataset.": settings.dataset
        and any(isinstance(x, EpisodeConnector) for x in learner),
        "dataset= is for BC, IQL, DQN, SAC and other algorithms with Offline or Replay data. To "
        "start PPO from data, train BC or IQL and pass its folder as start_from=.": settings.dataset
        and not (offline or any(each._replays for each in samplers)),
        "Only BC and IQL can do without an environment, or others with Offline data.": env is None
        and not offline,
        f"best_by={settings.best_by!r} needs eval_every.": not settings.eval_every
        and (settings.best_by or "").lstrip("-").startswith("evaluation/"),
        "tensorboard=True needs a run folder: set out=.": settings.tensorboard and not settings.out,
    }
    for message in (message for message, found in problems.items() if found):
        raise UsageError(message)


def require_effects(
    builder: PolicyBuilder, settings: RunSettings, given: Collection[str], resumed: bool
) -> None:
    """Refuse any of the settings `given` now that would be ignored.

    A resumed run may have stored settings that are idle, since their switch is off now.
    """
    settings._require_effects(given)
    for each in builder.algorithms.values():
        if resumed:  # whose keywords include the algorithms' settings
            each._require_effects(given)
        if not resumed or "algorithm" in given:
            each._require_effects()
    offline, chosen = offline_name(builder), dict(settings)
    asked = [name for name in given if chosen.get(name)]
    if "best_by" in asked and not settings.out and settings.stop_at is None:
        raise UsageError("best_by has no effect without out or stop_at. Set one of them too.")
    for name in asked:
        if offline and name in ("num_envs", "late_rewards", "processes", "overlap"):
            raise UsageError(
                f"{name} has no effect on {offline}, which samples nothing. Leave it out."
            )
        if resumed and (name == "start_from" or (name == "dataset" and not offline)):
            raise UsageError(
                f"{name} has no effect on a resumed run, which has its own weights and replay "
                "buffers. Leave it out, or begin a new run with start_from=."
            )
