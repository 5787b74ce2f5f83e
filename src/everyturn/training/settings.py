"""The trainer's own settings."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from everyturn.cluster.settings import ClusterSettings
from everyturn.errors import UsageError
from everyturn.learning.settings import Count, Needs, Positive, Whole
from everyturn.policies.config_io import ALGORITHMS


def path_of(given: object) -> Path:
    """An absolute path, which means the same after a change of the working folder."""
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


_Folder = Annotated[Path, BeforeValidator(path_of)]


class RunSettings(ClusterSettings, title="Trainer"):
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the environment, or the one config that it takes."""
    dataset: _Folder | None = None
    """Recorded episodes: what BC learns from, or what a replay buffer starts with."""
    start_from: Annotated[Any, BeforeValidator(_runs)] = None
    """A run whose weights and statistics the policies start with, or a dict of runs by policy."""
    device: Annotated[str, BeforeValidator(str)] = "cpu"
    """Where to learn: "cpu" or "cuda"."""
    compile: bool | None = None
    """Make each update one graph. By default, when the run is long enough to gain."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """The threads of torch and NumPy while training. By default 1 for small networks."""
    out: _Folder | None = None
    """A run folder for settings, metrics and checkpoints."""
    overwrite: bool = False
    """Replace a run that is already in `out`."""
    checkpoint_seconds: Annotated[Positive, Needs("out")] = 30.0
    """The time between two checkpoints in `out`."""
    save_buffer: bool = True
    """Keep replay buffers in checkpoints."""
    report_every: Count = 2048
    """Environment steps between two rows of metrics."""
    eval_every: Count | None = None
    """Environment steps between two evaluations during training."""
    eval_episodes: Annotated[Count, Needs("eval_every")] = 100
    """Episodes in each."""
    eval_opponent: Annotated[str | None, BeforeValidator(_opponent), Needs("eval_every")] = None
    """Their opponent: "random", "mcts" or a run folder."""
    eval_simulations: Annotated[Count | None, Needs("eval_every")] = None
    """Simulations for each move in them, for a policy of AlphaZero."""
    eval_env: Annotated[Any, Needs("eval_every")] = None
    """Their environment, if it is not that of training."""
    eval_env_args: Annotated[dict[str, Any], Needs("eval_every")] = Field(default_factory=dict)
    """Its arguments. Without `eval_env`, they are merged into `env_args`."""
    eval_seed: Annotated[Whole | None, Needs("eval_every")] = None
    """Their seed. By default it is that of the run."""
    best_by: str | None = None
    """The metric that chooses the best checkpoint. With a minus sign before it, lower is better."""
    stop_at: float | None = None
    """Stop when that metric reaches this value."""
    tensorboard: bool = False
    """Also write the metrics to `out` for TensorBoard."""

    @classmethod
    def _explain(cls, error: Any) -> str:
        name = error["loc"][0]
        owners = [kind.__name__ for kind in ALGORITHMS.values() if name in kind.model_fields]
        if owners and error["type"] == "extra_forbidden":
            return f"{name} is a setting of the algorithm, as in et.{owners[0]}({name}=...)."
        return super()._explain(error)


# These belong to one start of a run, and a checkpoint leaves them out.
UNSTORED = ("out", "overwrite", "ray_address")
