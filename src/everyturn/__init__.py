"""Single- and multi-agent reinforcement learning in which every decision arrives exactly once.

Each name is imported when it is first used, so the data layer runs without torch or Ray.
"""

from typing import TYPE_CHECKING

from everyturn import lazy

if TYPE_CHECKING:
    from everyturn.core.collecting.runner import Runner as Runner
    from everyturn.core.connectors.actions import ClipActions as ClipActions
    from everyturn.core.connectors.actions import FlattenActions as FlattenActions
    from everyturn.core.connectors.actions import RescaleActions as RescaleActions
    from everyturn.core.connectors.observations import DropObservations as DropObservations
    from everyturn.core.connectors.observations import FlattenObservations as FlattenObservations
    from everyturn.core.connectors.observations import (
        NormalizeObservations as NormalizeObservations,
    )
    from everyturn.core.connectors.rewards import ClipRewards as ClipRewards
    from everyturn.core.connectors.rewards import NormalizeRewards as NormalizeRewards
    from everyturn.core.envs.array_env import ArrayEnv as ArrayEnv
    from everyturn.core.envs.array_env import ArrayTick as ArrayTick
    from everyturn.core.envs.compiled import compiled as compiled
    from everyturn.core.envs.game import Game as Game
    from everyturn.core.experience.views import View as View
    from everyturn.core.learning.algorithm import Algorithm as Algorithm
    from everyturn.core.replay.buffer import ReplayBuffer as ReplayBuffer
    from everyturn.core.training.trainer import Trainer as Trainer
    from everyturn.errors import UsageError as UsageError
    from everyturn.parts.adapters.simulation import Simulation as Simulation
    from everyturn.parts.algorithms.alphazero import AlphaZero as AlphaZero
    from everyturn.parts.algorithms.appo import APPO as APPO
    from everyturn.parts.algorithms.bc import BC as BC
    from everyturn.parts.algorithms.dqn import DQN as DQN
    from everyturn.parts.algorithms.iql import IQL as IQL
    from everyturn.parts.algorithms.mmd import MMD as MMD
    from everyturn.parts.algorithms.ppo import PPO as PPO
    from everyturn.parts.algorithms.qmix import QMIX as QMIX
    from everyturn.parts.algorithms.sac import SAC as SAC
    from everyturn.parts.datasets.minari import from_minari as from_minari
    from everyturn.parts.datasets.minari import to_minari as to_minari
    from everyturn.parts.datasets.parquet import read_dataset as read_dataset
    from everyturn.parts.datasets.parquet import write_dataset as write_dataset
    from everyturn.parts.datasets.recording import record as record
    from everyturn.parts.episodes.connector import OnEpisodes as OnEpisodes
    from everyturn.parts.episodes.multi import MultiAgentEpisode as MultiAgentEpisode
    from everyturn.parts.episodes.records import to_batch as to_batch
    from everyturn.parts.episodes.single import SingleAgentEpisode as SingleAgentEpisode
    from everyturn.parts.estimating.estimating import estimate as estimate
    from everyturn.parts.evaluation.comparing import compare as compare
    from everyturn.parts.evaluation.comparing import evaluate as evaluate
    from everyturn.parts.evaluation.mixtures import Mixture as Mixture
    from everyturn.parts.evaluation.replying import best_response as best_response
    from everyturn.parts.evaluation.tournament import payoffs as payoffs
    from everyturn.parts.evaluation.tournament import round_robin as round_robin
    from everyturn.parts.league.league import League as League
    from everyturn.parts.league.psro import psro as psro
    from everyturn.parts.remote.client import Client as Client
    from everyturn.parts.remote.remote import Remote as Remote
    from everyturn.parts.serving.policy import load_policy as load_policy
    from everyturn.parts.tables.importing import import_table as import_table

__version__ = "0.3.0"

_HOMES = {
    "errors": ["UsageError"],
    "core.experience.views": ["View"],
    "parts.episodes.single": ["SingleAgentEpisode"],
    "parts.episodes.multi": ["MultiAgentEpisode"],
    "parts.episodes.records": ["to_batch"],
    "core.replay.buffer": ["ReplayBuffer"],
    "core.envs.array_env": ["ArrayEnv", "ArrayTick"],
    "core.envs.compiled": ["compiled"],
    "core.envs.game": ["Game"],
    "parts.adapters.simulation": ["Simulation"],
    "core.connectors.observations": [
        "DropObservations",
        "FlattenObservations",
        "NormalizeObservations",
    ],
    "core.connectors.rewards": ["ClipRewards", "NormalizeRewards"],
    "core.connectors.actions": ["ClipActions", "FlattenActions", "RescaleActions"],
    "parts.episodes.connector": ["OnEpisodes"],
    "core.collecting.runner": ["Runner"],
    "parts.datasets.parquet": ["read_dataset", "write_dataset"],
    "parts.datasets.minari": ["from_minari", "to_minari"],
    "parts.datasets.recording": ["record"],
    "parts.tables.importing": ["import_table"],
    "core.learning.algorithm": ["Algorithm"],
    "parts.algorithms.ppo": ["PPO"],
    "parts.algorithms.appo": ["APPO"],
    "parts.algorithms.dqn": ["DQN"],
    "parts.algorithms.qmix": ["QMIX"],
    "parts.algorithms.sac": ["SAC"],
    "parts.algorithms.alphazero": ["AlphaZero"],
    "parts.algorithms.bc": ["BC"],
    "parts.algorithms.iql": ["IQL"],
    "parts.algorithms.mmd": ["MMD"],
    "core.training.trainer": ["Trainer"],
    "parts.league.league": ["League"],
    "parts.league.psro": ["psro"],
    "parts.estimating.estimating": ["estimate"],
    "parts.evaluation.comparing": ["compare", "evaluate"],
    "parts.evaluation.mixtures": ["Mixture"],
    "parts.evaluation.replying": ["best_response"],
    "parts.evaluation.tournament": ["payoffs", "round_robin"],
    "parts.remote.client": ["Client"],
    "parts.remote.remote": ["Remote"],
    "parts.serving.policy": ["load_policy"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)
__getattr__ = lazy.attributes(globals(), "everyturn", _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
