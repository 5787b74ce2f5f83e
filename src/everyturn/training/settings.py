"""The trainer's own settings."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from everyturn.algorithms.settings import Count, Positive, Settings, Whole
from everyturn.errors import UsageError
from everyturn.training.forms import ALGORITHMS
from everyturn.training.league import League


def _league(value: Any) -> Any:
    if isinstance(value, bool):
        return League() if value else None
    return League(**value) if isinstance(value, dict) else value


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


_Folder = Annotated[Path, BeforeValidator(path_of)]


class RunSettings(Settings, title="Trainer"):
    """`model` to `without_connectors` may each be a dict, by the names of policies."""

    num_envs: Count | None = None
    """Copies of the environment, per worker. By default 8 with PPO, and otherwise 1."""
    seed: Whole = 0
    """One seed gives one result on the CPU."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the environment."""
    late_rewards: bool = False
    """Keep a finished agent's last step open until the episode ends."""
    assign: dict[Any, str] | Callable[[Any], str] | None = None
    """Patterns of agent ids, each with a policy's name; or a function from an id to a name."""
    league: Annotated[League | None, BeforeValidator(_league)] = None
    """`True` or an `et.League`: play against snapshots of the learner."""
    model: Any = None
    """A `torch.nn.Module` that encodes the batch, or a class or function that makes one."""
    views: Any = None
    """Named `et.View`s for the model to read."""
    env_to_module: Any = None
    """Connectors on what the model reads."""
    module_to_env: Any = None
    """Connectors on the actions."""
    learner: Any = None
    """Connectors on the training batch."""
    drop_obs: Any = None
    """Parts of the observation to hide from the model."""
    without_connectors: Any = None
    """Names of default connectors to leave out."""
    dataset: _Folder | None = None
    """Recorded episodes: what BC learns from, or what a replay buffer starts with."""
    start_from: _Folder | None = None
    """A run whose weights and statistics the policies start with."""
    device: Annotated[str, BeforeValidator(str)] = "cpu"
    """Where to learn: "cpu" or "cuda"."""
    compile: bool | None = None
    """Make each update one graph. By default, when the run is long enough to gain."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """Torch's threads while training. By default 1 for small networks."""
    processes: Whole = 0
    """Subprocesses that step the environments."""
    workers: Annotated[Whole, Field(le=10_000)] = 0
    """Ray actors that sample."""
    max_lag: Whole = 0
    """How many rounds a slow worker may fall behind. With 0, each round waits for all."""
    worker_timeout: Positive = 300.0
    """Seconds that a worker may take for one rollout before it is replaced."""
    worker_resources: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """What each worker reserves in Ray, such as `{"GPU": 0.25}`. "CPU" is 1 unless given."""
    placement_timeout: Positive = 30.0
    """Seconds to wait for the cluster to have room for the workers."""
    max_restarts: Whole = 3
    """Failures of one worker in a row that a run survives."""
    ray_address: str | None = None
    """The cluster to join. By default the Ray that is running here, or else a new local one."""
    out: _Folder | None = None
    """A run folder for settings, metrics and checkpoints."""
    overwrite: bool = False
    """Replace a run that is already in `out`."""
    checkpoint_seconds: Positive = 30.0
    """The time between two checkpoints in `out`."""
    save_buffer: bool = True
    """Keep replay buffers in checkpoints."""
    report_every: Count = 2048
    """Environment steps between two rows of metrics."""
    eval_every: Count | None = None
    """Environment steps between two evaluations during training."""
    eval_episodes: Count = 100
    """Episodes in each."""
    eval_opponent: Annotated[str | None, BeforeValidator(_opponent)] = None
    """Their opponent: "random", "mcts" or a run folder."""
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
