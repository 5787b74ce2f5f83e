"""Single- and multi-agent reinforcement learning in which every decision arrives exactly once.

Each name is imported when it is first used, so the data layer runs without torch or Ray.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everyturn.algorithms.alphazero import AlphaZero as AlphaZero
    from everyturn.algorithms.appo import APPO as APPO
    from everyturn.algorithms.bc import BC as BC
    from everyturn.algorithms.dqn import DQN as DQN
    from everyturn.algorithms.ppo import PPO as PPO
    from everyturn.algorithms.qmix import QMIX as QMIX
    from everyturn.algorithms.sac import SAC as SAC
    from everyturn.connectors.actions import ClipActions as ClipActions
    from everyturn.connectors.actions import FlattenActions as FlattenActions
    from everyturn.connectors.actions import RescaleActions as RescaleActions
    from everyturn.connectors.observations import DropObservations as DropObservations
    from everyturn.connectors.observations import FlattenObservations as FlattenObservations
    from everyturn.connectors.observations import NormalizeObservations as NormalizeObservations
    from everyturn.connectors.on_episodes import OnEpisodes as OnEpisodes
    from everyturn.connectors.rewards import ClipRewards as ClipRewards
    from everyturn.connectors.rewards import NormalizeRewards as NormalizeRewards
    from everyturn.datasets.minari import from_minari as from_minari
    from everyturn.datasets.minari import to_minari as to_minari
    from everyturn.datasets.parquet import read_dataset as read_dataset
    from everyturn.datasets.parquet import write_dataset as write_dataset
    from everyturn.datasets.recording import record as record
    from everyturn.envs.array_env import ArrayEnv as ArrayEnv
    from everyturn.envs.array_env import ArrayTick as ArrayTick
    from everyturn.envs.game import Game as Game
    from everyturn.episodes.multi import MultiAgentEpisode as MultiAgentEpisode
    from everyturn.episodes.records import to_batch as to_batch
    from everyturn.episodes.single import SingleAgentEpisode as SingleAgentEpisode
    from everyturn.errors import UsageError as UsageError
    from everyturn.evaluation.tournament import round_robin as round_robin
    from everyturn.experience.views import View as View
    from everyturn.learning.algorithm import Algorithm as Algorithm
    from everyturn.policies.league import League as League
    from everyturn.policies.loading import load_policy as load_policy
    from everyturn.replay.buffer import ReplayBuffer as ReplayBuffer
    from everyturn.sampling.runner import Runner as Runner
    from everyturn.training.trainer import Trainer as Trainer

__version__ = "0.3.0"

_HOMES = {
    "errors": ["UsageError"],
    "experience.views": ["View"],
    "episodes.single": ["SingleAgentEpisode"],
    "episodes.multi": ["MultiAgentEpisode"],
    "episodes.records": ["to_batch"],
    "replay.buffer": ["ReplayBuffer"],
    "envs.array_env": ["ArrayEnv", "ArrayTick"],
    "envs.game": ["Game"],
    "connectors.observations": ["DropObservations", "FlattenObservations", "NormalizeObservations"],
    "connectors.rewards": ["ClipRewards", "NormalizeRewards"],
    "connectors.actions": ["ClipActions", "FlattenActions", "RescaleActions"],
    "connectors.on_episodes": ["OnEpisodes"],
    "sampling.runner": ["Runner"],
    "datasets.parquet": ["read_dataset", "write_dataset"],
    "datasets.minari": ["from_minari", "to_minari"],
    "datasets.recording": ["record"],
    "learning.algorithm": ["Algorithm"],
    "algorithms.ppo": ["PPO"],
    "algorithms.appo": ["APPO"],
    "algorithms.dqn": ["DQN"],
    "algorithms.qmix": ["QMIX"],
    "algorithms.sac": ["SAC"],
    "algorithms.alphazero": ["AlphaZero"],
    "algorithms.bc": ["BC"],
    "training.trainer": ["Trainer"],
    "policies.league": ["League"],
    "evaluation.tournament": ["round_robin"],
    "policies.loading": ["load_policy"],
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
