"""All that the core asks of the parts. A part is imported when one of its names is first read."""

from typing import TYPE_CHECKING

from everyturn import lazy

if TYPE_CHECKING:
    from everyturn.parts.adapters.arrays import ArrayEnvs as ArrayEnvs
    from everyturn.parts.adapters.envpool import EnvPool as EnvPool
    from everyturn.parts.adapters.game import GameAdapter as GameAdapter
    from everyturn.parts.adapters.gym import GymAdapter as GymAdapter
    from everyturn.parts.adapters.gym import GymEnvs as GymEnvs
    from everyturn.parts.adapters.gym_tuples import GymTuplesAdapter as GymTuplesAdapter
    from everyturn.parts.adapters.gym_tuples import pays_each_agent as pays_each_agent
    from everyturn.parts.adapters.gym_vector import VectorEnvs as VectorEnvs
    from everyturn.parts.adapters.openspiel import OpenSpielAdapter as OpenSpielAdapter
    from everyturn.parts.adapters.openspiel import load_game as load_game
    from everyturn.parts.adapters.pettingzoo import AECAdapter as AECAdapter
    from everyturn.parts.adapters.pettingzoo import ParallelAdapter as ParallelAdapter
    from everyturn.parts.adapters.pgx import Pgx as Pgx
    from everyturn.parts.adapters.processes import ProcessGroup as ProcessGroup
    from everyturn.parts.adapters.rllib import RLlibAdapter as RLlibAdapter
    from everyturn.parts.adapters.vmas import Vmas as Vmas
    from everyturn.parts.algorithms.alphazero import AlphaZero as AlphaZero
    from everyturn.parts.algorithms.appo import APPO as APPO
    from everyturn.parts.algorithms.bc import BC as BC
    from everyturn.parts.algorithms.dqn import DQN as DQN
    from everyturn.parts.algorithms.iql import IQL as IQL
    from everyturn.parts.algorithms.mmd import MMD as MMD
    from everyturn.parts.algorithms.ppo import PPO as PPO
    from everyturn.parts.algorithms.qmix import QMIX as QMIX
    from everyturn.parts.algorithms.sac import SAC as SAC
    from everyturn.parts.cluster.learners import RemoteLearners as RemoteLearners
    from everyturn.parts.cluster.source import ClusterSource as ClusterSource
    from everyturn.parts.compiling.actors import CompiledActor as CompiledActor
    from everyturn.parts.compiling.graphs import Graphs as Graphs
    from everyturn.parts.compiling.quiet_rounds import QuietRounds as QuietRounds
    from everyturn.parts.compiling.rollouts import CompiledRollouts as CompiledRollouts
    from everyturn.parts.compiling.samples import CompiledSamples as CompiledSamples
    from everyturn.parts.constraints.lagrangian import Lagrangian as Lagrangian
    from everyturn.parts.constraints.pricing import Pricing as Pricing
    from everyturn.parts.datasets.source import DatasetSource as DatasetSource
    from everyturn.parts.datasets.source import env_of_dataset as env_of_dataset
    from everyturn.parts.episodes.connector import logs_after as logs_after
    from everyturn.parts.episodes.rollouts import episodes_in as episodes_in
    from everyturn.parts.episodes.rollouts import records_of as records_of
    from everyturn.parts.evaluation.bounds import checked_constraints as checked_constraints
    from everyturn.parts.evaluation.guests import Guest as Guest
    from everyturn.parts.evaluation.progress import Progress as Progress
    from everyturn.parts.evaluation.reports import evaluate_set as evaluate_set
    from everyturn.parts.evaluation.rules import RuleActor as RuleActor
    from everyturn.parts.evaluation.rules import asked_by as asked_by
    from everyturn.parts.evaluation.served_mixture import load_mixture as load_mixture
    from everyturn.parts.games.connect_four import ConnectFour as ConnectFour
    from everyturn.parts.games.control import CartPole as CartPole
    from everyturn.parts.games.control import Pendulum as Pendulum
    from everyturn.parts.games.kuhn_poker import KuhnPoker as KuhnPoker
    from everyturn.parts.games.leduc_poker import LeducPoker as LeducPoker
    from everyturn.parts.hindsight.sampler import with_hindsight as with_hindsight
    from everyturn.parts.league.league import League as League
    from everyturn.parts.search.games import Games as Games
    from everyturn.parts.search.gumbel import SearchResult as SearchResult
    from everyturn.parts.search.making import simulator_of as simulator_of
    from everyturn.parts.search.network import network_search as network_search
    from everyturn.parts.search.network import require_searching as require_searching
    from everyturn.parts.search.simulator import GameSpec as GameSpec
    from everyturn.parts.search.simulator import Positions as Positions
    from everyturn.parts.search.simulator import Simulator as Simulator
    from everyturn.parts.serving.policy import ServedPolicy as ServedPolicy
    from everyturn.parts.sets.action_head import ActionHead as ActionHead
    from everyturn.parts.sets.action_head import draw_in_stages as draw_in_stages
    from everyturn.parts.sets.encoders import encoder_of as encoder_of
    from everyturn.parts.sets.pointers import MaskMissingItems as MaskMissingItems
    from everyturn.parts.sets.resizing import takes_other_sizes as takes_other_sizes
    from everyturn.parts.simulators.envs import CompiledEnvs as CompiledEnvs
    from everyturn.parts.teams.learners import MemberLearner as MemberLearner
    from everyturn.parts.teams.learners import TeamLearner as TeamLearner
    from everyturn.parts.warm_start.runs import Anchor as Anchor
    from everyturn.parts.warm_start.runs import StartingRuns as StartingRuns

__getattr__ = lazy.attributes(
    globals(),
    "everyturn.parts",
    {
        "adapters.arrays": ["ArrayEnvs"],
        "adapters.envpool": ["EnvPool"],
        "adapters.game": ["GameAdapter"],
        "adapters.gym": ["GymAdapter", "GymEnvs"],
        "adapters.gym_tuples": ["GymTuplesAdapter", "pays_each_agent"],
        "adapters.gym_vector": ["VectorEnvs"],
        "adapters.openspiel": ["OpenSpielAdapter", "load_game"],
        "adapters.pettingzoo": ["AECAdapter", "ParallelAdapter"],
        "adapters.pgx": ["Pgx"],
        "adapters.processes": ["ProcessGroup"],
        "adapters.rllib": ["RLlibAdapter"],
        "adapters.vmas": ["Vmas"],
        "algorithms.alphazero": ["AlphaZero"],
        "algorithms.appo": ["APPO"],
        "algorithms.bc": ["BC"],
        "algorithms.dqn": ["DQN"],
        "algorithms.iql": ["IQL"],
        "algorithms.mmd": ["MMD"],
        "algorithms.ppo": ["PPO"],
        "algorithms.qmix": ["QMIX"],
        "algorithms.sac": ["SAC"],
        "cluster.learners": ["RemoteLearners"],
        "cluster.source": ["ClusterSource"],
        "compiling.actors": ["CompiledActor"],
        "compiling.graphs": ["Graphs"],
        "compiling.quiet_rounds": ["QuietRounds"],
        "compiling.rollouts": ["CompiledRollouts"],
        "compiling.samples": ["CompiledSamples"],
        "constraints.lagrangian": ["Lagrangian"],
        "constraints.pricing": ["Pricing"],
        "datasets.source": ["DatasetSource", "env_of_dataset"],
        "episodes.connector": ["logs_after"],
        "episodes.rollouts": ["episodes_in", "records_of"],
        "evaluation.bounds": ["checked_constraints"],
        "evaluation.guests": ["Guest"],
        "evaluation.progress": ["Progress"],
        "evaluation.reports": ["evaluate_set"],
        "evaluation.rules": ["RuleActor", "asked_by"],
        "evaluation.served_mixture": ["load_mixture"],
        "games.connect_four": ["ConnectFour"],
        "games.kuhn_poker": ["KuhnPoker"],
        "games.control": ["CartPole", "Pendulum"],
        "games.leduc_poker": ["LeducPoker"],
        "hindsight.sampler": ["with_hindsight"],
        "league.league": ["League"],
        "search.games": ["Games"],
        "search.gumbel": ["SearchResult"],
        "search.making": ["simulator_of"],
        "search.network": ["network_search", "require_searching"],
        "search.simulator": ["GameSpec", "Positions", "Simulator"],
        "serving.policy": ["ServedPolicy"],
        "sets.action_head": ["ActionHead", "draw_in_stages"],
        "sets.encoders": ["encoder_of"],
        "sets.resizing": ["takes_other_sizes"],
        "sets.pointers": ["MaskMissingItems"],
        "simulators.envs": ["CompiledEnvs"],
        "teams.learners": ["MemberLearner", "TeamLearner"],
        "warm_start.runs": ["Anchor", "StartingRuns"],
    },
)
