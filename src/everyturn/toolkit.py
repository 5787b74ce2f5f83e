"""The parts from which algorithms are written, ours and yours alike."""

from typing import TYPE_CHECKING

from everyturn import lazy
from everyturn.core.learning.algorithm import Loss, PeriodicCopy, Polyak, Update
from everyturn.core.learning.estimators import gae, n_step, td_lambda, vtrace
from everyturn.core.learning.off_policy import OffPolicy
from everyturn.core.learning.optimizers import Adam
from everyturn.core.learning.step import Step
from everyturn.core.models.acting import Decision
from everyturn.core.models.actions import masked
from everyturn.core.models.batches import Batch, Steps
from everyturn.core.models.distributions import Distribution, squashed_normal
from everyturn.core.models.networks import Network, Spec, StochasticNetwork
from everyturn.core.models.values import ReturnScale
from everyturn.core.policies.matchmaker import Match, Matchmaker
from everyturn.core.samplers.base import Batches, NewSteps, Sampler
from everyturn.core.samplers.replay import Replay, is_still_greedy
from everyturn.core.samplers.rollouts import Offline, Rollouts
from everyturn.core.settings import (
    Count,
    Fixed,
    Hidden,
    Needs,
    Positive,
    Schedule,
    Share,
    Whole,
)

if TYPE_CHECKING:
    from everyturn.parts.algorithms.soap import Soap
    from everyturn.parts.search.gumbel import search
    from everyturn.parts.search.residual import ResidualNetwork
    from everyturn.parts.search.simulator import GameSpec, Simulator, Turns
    from everyturn.parts.simulators.chance import chance_outcomes

__getattr__ = lazy.attributes(
    globals(),
    "everyturn.parts",
    {
        "algorithms.soap": ["Soap"],
        "search.gumbel": ["search"],
        "search.residual": ["ResidualNetwork"],
        "search.simulator": ["GameSpec", "Simulator", "Turns"],
        "simulators.chance": ["chance_outcomes"],
    },
)

__all__ = [
    "Adam", "Batch", "Batches", "Count", "Decision", "Distribution", "Fixed", "GameSpec", "Hidden",
    "Loss", "Match", "Matchmaker", "Needs", "Network", "NewSteps", "OffPolicy", "Offline",
    "PeriodicCopy", "Polyak", "Positive", "Replay", "ResidualNetwork", "ReturnScale", "Rollouts",
    "Sampler", "Schedule", "Share", "Simulator", "Soap", "Spec", "Step", "Steps",
    "StochasticNetwork", "Turns", "Update", "Whole", "chance_outcomes", "gae",
    "is_still_greedy", "masked", "n_step", "search", "squashed_normal", "td_lambda", "vtrace",
]  # fmt: skip
