"""The environment that a saved run names."""

from collections.abc import Mapping
from typing import Any

from everyturn.core.envs.ids import names_user_code
from everyturn.core.policies import config_io
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError


def env_form(env: Any) -> Any:
    """An id that would import a module of the user's counts as their code."""
    return config_io.code_named(env) if isinstance(env, str) and names_user_code(env) else env


def same_env(run: Mapping[str, Any], env: Any) -> bool:
    return env is None or env == run["env"] or bool(config_io.code_in(env_form(run["env"])))


def saved_env(
    folder: FilePath, env: Any = None, env_args: Mapping[str, Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """The environment of a saved run, unless another is given, and its arguments."""
    run = read_checkpoint(folder, "run")
    with damage_reported(folder):
        stored = {"env": env_form(run["run"]["env"])}
        args = run["run"]["settings"]["env_args"] if same_env(run["run"], env) else {}
        stored["env_args"] = args | dict(env_args or {})
    settings = config_io.with_code(stored, {"env": env})
    if settings["env"] is None:
        raise UsageError(f"The run in {folder} has no environment. Give one as env= (or --env).")
    return settings["env"], settings["env_args"]


def saved_copies(folder: FilePath) -> int | None:
    """How many copies of the environment the run trained on, in each process."""
    copies: int | None = read_checkpoint(folder, "run")["run"]["settings"].get("num_envs")
    return copies
