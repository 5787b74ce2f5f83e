"""Config files and `--set`, turned into the trainer's arguments."""

import os
import pkgutil
import re
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from everyturn.errors import UsageError, suggest
from everyturn.parts.cli import values

SHIPPED = Path(__file__).parent / "configs"
_LARGEST = 2**20  # characters
_CODE = {"model", "env_to_module", "module_to_env", "learner", "assign", "teams"}
_CODE |= {"algorithm", "hooks"}
_ENV_TABLES = "env_args", "eval_env_args"
_PART = r""""[^"]*+"|'[^']*+'|[^.="'][^.=]*+"""  # of a key
_PAIR = re.compile(rf"((?:{_PART})(?:\.(?:{_PART}))*+)\s*=(.*)", re.DOTALL)
_NAMES = re.compile(  # keys whose value is a name or a path, even where it looks like a number
    r"(eval_)?env|best_by|out|dataset|start_from(\..+)?|eval_opponent|assign\..+"
    rf"|policies\.({_PART})\.(frozen|start_from)"
)


def read_config(name: str) -> dict[str, Any]:
    """A TOML file, or the config that ships under this name."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
    path = Path(name).expanduser()
    path = (
        path
        if path.exists() and not path.is_dir()
        else shipped.get(name.removesuffix(".toml"), path)
    )
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except FileNotFoundError:
        hint = suggest(name, shipped).replace("Valid names", "Those that ship are")
        raise UsageError(f"There is no config {name}. {hint}") from None
    except UnicodeDecodeError:
        raise UsageError(f"The config {name} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _LARGEST:
        raise UsageError(f"The config {name} is larger than the limit of 1 MB.")
    values.require_shallow(text, f"The config {name}")
    try:
        config = tomllib.loads(text)
    except ValueError as error:
        hint = values.toml_hint(text, error)
        raise UsageError(f"The config {name} is not valid TOML: {error}.{hint}") from None
    _check(config)
    for table in _ENV_TABLES:
        for key, each in config[table].items() if isinstance(config.get(table), dict) else ():
            if isinstance(each, str) and each.lower() == "false":
                raise UsageError(
                    f"{table}.{key} is the text {each!r}, which Python counts as true. Write false "
                    f'without quotes. If you mean the text, give --set "{table}.{key}={each!r}".'
                )
    return config


def with_pairs(config: Mapping[str, Any], pairs: Iterable[str]) -> dict[str, Any]:
    """`config` under pairs KEY=VALUE. Dots in a key lead into tables, except between quotes."""
    merged = dict(config)
    for pair in pairs:
        if not (found := _PAIR.fullmatch(pair.strip())):
            raise UsageError(f"Write a setting as KEY=VALUE, such as lr=3e-4, not {pair!r:.100}.")
        key, text = found[1].strip(), found[2].strip()
        *tables, last = (x[1:-1] if x[0] in "\"'" else x for x in re.findall(_PART, key))
        place = merged
        for table in tables:
            place[table] = dict(place[table]) if isinstance(place.get(table), dict) else {}
            place = place[table]
        if _NAMES.fullmatch(key) and (key, text[:1]) not in (("start_from", "{"), ("dataset", "[")):
            place[last] = values.name(key, text)
        elif tables and tables[0] in _ENV_TABLES:
            place[last] = values.env_argument(key, text)
        else:
            place[last] = values.setting(key, text)
    _check(merged)
    return merged


def _check(value: Any, keys: tuple[Any, ...] = ()) -> None:
    """Refuse deep nesting, and names in which a backslash was read as an escape."""
    if len(keys) > values.DEEPEST:
        raise values.too_deep(f"The setting {keys[0]!r:.100}")
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            _check(part, (*keys, key))
    elif (
        isinstance(value, str)
        and "env_args" not in str(keys[0])
        and re.search(r"[\x00-\x1f]", value)
    ):
        raise UsageError(
            f"{'.'.join(map(str, keys))} has a control character, such as a tab or a line break: "
            f"{value!r:.100}. {values.BACKSLASHES}"
        )


def with_imports(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Import the classes, functions and objects that the user has named as "module:name"."""
    findable(settings.get("eval_env"))
    if isinstance(league := settings.get("league"), dict):
        settings = {**settings, "league": _with_rules(league)}
    return {key: imported(key, each) if key in _CODE else each for key, each in settings.items()}


def _with_rules(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_rules(each) for key, each in value.items()}
    return player_named(value) if isinstance(value, str) else value


def findable(env: Any) -> Any:
    """An environment that the user has named, whose module may lie in the current folder."""
    if isinstance(env, str) and ":" in env:
        from everyturn.core.envs.ids import names_user_code

        if names_user_code(env):
            _search_current_folder()
    return env


def _search_current_folder() -> None:
    """Only once the user has named their code: other packages try optional imports there too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def imported(key: str, value: Any) -> Any:
    if key == "teams" and not (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value)):
        return value  # an agent's id may have a colon
    if isinstance(value, list):
        return [imported(key, each) for each in value]
    if isinstance(value, dict) and key != "assign" and "connector" not in value:
        return {name: imported(key, each) for name, each in value.items()}
    if not (isinstance(value, str) and ":" in value):
        return value
    _search_current_folder()
    try:
        found = pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {value!r} for {key}: {error}") from error
    return found() if isinstance(found, type) and key not in ("model", "algorithm") else found


def player_named(text: str) -> Any:
    """A rule that is named as MODULE:NAME is imported. Any other player stays text."""
    rule = re.fullmatch(r"(?!mcts:)[\w.]+:[\w.]+", text) and not os.path.lexists(text)
    return imported("a player", text) if rule else text


def _name_in(text: str) -> tuple[str | None, str]:
    """The two parts of [NAME=]PLAYER."""
    name, equals, player = text.partition("=")
    whole = not equals or os.path.exists(text.rpartition("@")[0]) or os.path.exists(text)
    return (None, text) if whole else (name, player)


def players_named(texts: Iterable[str]) -> dict[str, Any]:
    """Each is PLAYER or NAME=PLAYER. A folder of seeds has the name that its curve has."""
    from everyturn.parts.evaluation.mixtures import is_folder, runs_in

    found: dict[str, Any] = {}
    pairs = list(map(_name_in, texts))
    for name, player in pairs:
        if not name and is_folder(player) and len(runs := runs_in(player)) > 1:
            short = runs[0].resolve().parent.name
            name = None if short in [*found, *(x or y for x, y in pairs)] else short
        name = name or player
        while name in found:
            name += "'"
        found[name] = player_named(player)
    return found


def groups_named(texts: Iterable[str]) -> dict[str, list[Path]]:
    """Each is DIR or NAME=DIR."""
    from everyturn.parts.reporting.curves import grouped

    pairs = [(Path(folder), name) for name, folder in map(_name_in, texts)]
    return grouped([x for x, _ in pairs], {folder: name for folder, name in pairs if name})


def code_given(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name the user's code as MODULE:NAME, which later commands need again."""

    def has_code(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(has_code, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.]+", value))

    tables = {x: y for x, y in (config.get("policies") or {}).items() if "frozen" not in y}
    found = {}
    for key in sorted({*_CODE, "eval_env"}):
        typed = "algo" if key == "algorithm" and key not in config else key
        found[key] = config.get(typed)
        if any(typed in table for table in tables.values()):
            own = {name: table.get(typed, found[key]) for name, table in tables.items()}
            found[key] = {name: each for name, each in own.items() if has_code(each)}
    return {key: each for key, each in found.items() if has_code(each)}


def trainer_arguments(config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The algorithm and the trainer's settings, from a config's flat keys and `[policies.NAME]`.

    A policy's table goes before the flat keys, which apply to every policy that knows them.
    """
    from everyturn.core.policies.config_io import class_of
    from everyturn.core.policies.recipe import Recipe
    from everyturn.core.training.settings import RunSettings

    flat = dict(config)
    algo, tables = flat.pop("algo", "ppo"), flat.pop("policies", None)
    if tables is not None and not (
        isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())
    ):
        raise UsageError("policies holds one table for each policy, such as [policies.prey].")
    settings = {key: flat.pop(key) for key in RunSettings.model_fields if key in flat}
    players, known = {}, [*RunSettings.model_fields, "algo", "env", "steps", "policies"]
    own: dict[str, dict[str, Any]] = {
        key: {} for key in (*Recipe.model_fields, "stochastic") if key != "algorithm"
    }
    starts = {}
    for name, table in (tables or {"": {}}).items():
        if "frozen" in table:
            players[name] = table["frozen"]
            for key in table.keys() - {"frozen"}:
                raise UsageError(f"Policy {name!r} is frozen, so it takes no {key}.")
            continue
        kind, table = class_of(imported("algorithm", table.get("algo", algo))), dict(table)
        table.pop("algo", None)
        starts[name] = table.pop("start_from", None)
        for key in own:
            if key in table or key in settings:
                own[key][name] = table.pop(key, settings.get(key))
        known += kind.model_fields
        players[name] = kind(**{key: flat[key] for key in kind.model_fields if key in flat} | table)
    for key in (key for key in flat if key not in known):
        raise UsageError(f"Unknown setting {key!r}. {suggest(key, known)}")
    if named := {name: run for name, run in starts.items() if run is not None}:
        runs = settings.get("start_from")
        settings["start_from"] = (
            runs if isinstance(runs, dict) else dict.fromkeys(starts, runs)
        ) | named
    if not tables:
        return players[""], with_imports(settings)
    return players, with_imports(settings | {key: each for key, each in own.items() if each})


def own_code(pairs: list[str] | None, *more: str) -> dict[str, Any]:
    code = with_imports(with_pairs({}, pairs or []))
    *keys, last = *more, "algorithm", "model", "env_to_module", "module_to_env"
    for key in code.keys() - {*keys, last}:
        raise UsageError(f"Here --set takes {', '.join(keys)} or {last}, not {key!r}.")
    return code
