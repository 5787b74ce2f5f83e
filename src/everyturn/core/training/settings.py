"""The trainer's own settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from everyturn.core.policies.config_io import ALGORITHMS, class_of
from everyturn.core.settings import Count, Needs, Positive, Whole
from everyturn.core.training.cluster_settings import ClusterSettings
from everyturn.errors import UsageError


def path_of(given: object) -> Path:
    """An absolute path, which means the same after a change of the working folder."""
    if not (isinstance(given, str | os.PathLike) or type(given) is int):  # as in --set out=1
        raise UsageError(f"Expected the path of a folder, not a {type(given).__name__}.")
    text = os.fspath(given) if isinstance(given, os.PathLike) else str(given)
    path = Path(text).expanduser().absolute()
    if re.search(r"[\x00-\x1f\x7f]", text) and not path.exists():
        raise UsageError(
            f"The path {text!r} has a control character, which is what a backslash before a letter "
            'such as t or n becomes in Python and TOML. Write it with slashes, as in "runs/new".'
        )
    return path


def names_a_run(opponent: object) -> bool:
    if isinstance(opponent, str):
        return opponent not in ("", "random") and opponent.partition(":")[0] != "mcts"
    return isinstance(opponent, os.PathLike)


def _opponent(value: Any) -> Any:
    return str(path_of(value)) if names_a_run(value) else value


def _runs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: path_of(run) for name, run in value.items() if run is not None}
    return None if value is None else path_of(value)


def _datasets(value: Any) -> Any:
    folders = getattr(value, "paths", value)  # of an open dataset
    if not isinstance(folders, list | tuple):
        return None if value is None else path_of(value)
    return path_of(folders[0]) if len(folders) == 1 else list(map(path_of, folders))


_Folder = Annotated[Path, BeforeValidator(path_of)]


class RunSettings(ClusterSettings, title="Trainer"):
    env_args: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the environment, or the contents of [the one
    config](rllib.md#constructors) that its constructor takes.
    """
    budget: Count | None = None
    """The number of environment steps that the whole run is to take, over all calls of `train`.
    The [defaults follow it](units.md#a-budget). The command line's `--steps` sets it.
    """
    dataset: Annotated[Any, BeforeValidator(_datasets)] = None
    """A folder of recorded episodes, or a list of such folders. BC and IQL learn from them, and
    an algorithm with a replay buffer starts with them in its buffer.
    """
    start_from: Annotated[Any, BeforeValidator(_runs)] = None
    """A run folder whose weights and normalisation statistics the policies start with, or a dict of
    run folders by policy name. Each policy copies the stored policy of the same name, or else the
    only one whose spaces fit. See [what carries over](algorithms.md#start-from-another-run).
    """
    anchor_steps: Annotated[Whole | None, Needs("start_from")] = None
    """A run that [starts from BC or IQL](offline.md#from-logs-to-live) is held near that policy for
    this many steps, ever more loosely. By default it is 50,000.
    """
    device: Annotated[str, BeforeValidator(str)] = "cpu"
    """The device on which the networks learn: "cpu", "cuda" or "cuda:N"."""
    out: _Folder | None = None
    """The run folder, to which the trainer writes settings, metrics and checkpoints."""
    overwrite: Annotated[bool, Needs("out")] = False
    """If true, this run replaces one that is already in `out`."""
    checkpoint_seconds: Annotated[Positive, Needs("out")] = 30.0
    """The number of seconds between two checkpoints. If a checkpoint is slow to write, the wait
    grows to four times as long as the writing took.
    """
    save_buffer: bool = True
    """If true, checkpoints include the replay buffers."""
    report_every: Count = 2048
    """The least number of environment steps between two rows of metrics, and so between two calls
    of a callback. A row comes only at the end of a rollout.
    """
    eval_every: Count | None = None
    """The number of environment steps between two evaluations during training. An evaluation
    waits for the end of its rollout, since the policy does not change before that.
    """
    eval_episodes: Annotated[Count, Needs("eval_every")] = 100
    """The number of episodes in each evaluation."""
    eval_opponent: Annotated[str | None, BeforeValidator(_opponent), Needs("eval_every")] = None
    """The opponent in evaluations: "random", "mcts", "mcts:N" for N simulations, or a run folder. A
    folder is stored as an absolute path.
    """
    eval_simulations: Annotated[Count | None, Needs("eval_every")] = None
    """In evaluations, an AlphaZero policy searches with this many simulations for each move."""
    eval_env: Annotated[Any, Needs("eval_every")] = None
    """The [environment of the evaluations](monitoring.md#evaluate-on-other-data). By default it is
    the training environment.
    """
    eval_env_args: Annotated[dict[str, Any], Needs("eval_every")] = Field(default_factory=dict)
    """The arguments of the evaluation environment. Without `eval_env`, they are merged into
    `env_args`.
    """
    eval_seed: Annotated[Whole | None, Needs("eval_every")] = None
    """The seed of the evaluations. By default it is 0, so that all runs play the same episodes."""
    best_by: str | None = None
    """The [metric that chooses the best
    checkpoint](monitoring.md#the-best-checkpoint-and-stopping). Higher is better, unless the name
    starts with a minus sign. By default it is `evaluation/return` with `eval_every`, and otherwise
    `return`, unless the learner is its own opponent. It needs `out` or `stop_at`.
    """
    stop_at: float | None = None
    """Training stops when the metric of `best_by` reaches this value."""
    tensorboard: bool = False
    """If true, the metrics are also written to `out` for TensorBoard."""

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = error["loc"][0]
        owners = [kind for kind in ALGORITHMS.values() if name in class_of(kind).model_fields]
        if owners and error["type"] == "extra_forbidden":
            return f"{name} is a setting of the algorithm, as in et.{owners[0]}({name}=...)."
        return super()._explain(error)


# These belong to one start of a run, and a checkpoint leaves them out.
UNSTORED = ("out", "overwrite", "ray_address")
