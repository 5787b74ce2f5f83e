"""Single- and multi-agent reinforcement learning that learns from every decision exactly once.

Each name is imported when it is first used, so the data layer runs without torch or Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everyturn.errors import UsageError as UsageError

__version__ = "0.1.0"

_HOMES = {
    "errors": ["UsageError"],
    "experience.views": ["View"],
    "experience.episodes": ["SingleAgentEpisode", "MultiAgentEpisode", "to_batch"],
    "experience.replay": ["ReplayBuffer"],
    "connectors.observations": ["DropObservations", "FlattenObservations", "NormalizeObservations"],
    "connectors.rewards": ["ClipRewards", "NormalizeRewards"],
    "connectors.actions": ["ClipActions", "FlattenActions", "RescaleActions"],
    "connectors.on_episodes": ["OnEpisodes"],
    "sampling.runner": ["Runner"],
    "datasets.parquet": ["read_dataset", "write_dataset"],
    "datasets.minari": ["from_minari", "to_minari"],
    "datasets.recording": ["record"],
    "algorithms.ppo": ["PPO"],
    "algorithms.dqn": ["DQN"],
    "algorithms.sac": ["SAC"],
    "algorithms.bc": ["BC"],
    "training.trainer": ["Trainer"],
    "training.league": ["League"],
    "training.evaluation": ["round_robin"],
    "training.saved_policy": ["load_policy"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'everyturn' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"everyturn.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
