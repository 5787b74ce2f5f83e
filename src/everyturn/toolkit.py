"""The parts from which algorithms are written, ours and yours alike."""

from everyturn.learning.algorithm import Loss, PeriodicCopy, Polyak, Update
from everyturn.learning.data import Offline, Replay, Rollouts
from everyturn.learning.estimators import gae, n_step, td_lambda, vtrace
from everyturn.learning.off_policy import OffPolicy
from everyturn.learning.optimizers import Adam
from everyturn.learning.settings import (
    Count,
    Fixed,
    Hidden,
    Needs,
    Positive,
    Schedule,
    Share,
    Whole,
)
from everyturn.models.acting import Decision
from everyturn.models.actions import masked
from everyturn.models.batches import Batch, Steps
from everyturn.models.distributions import Distribution, squashed_normal
from everyturn.models.networks import Network, Spec, StochasticNetwork
from everyturn.models.residual import ResidualNetwork

__all__ = [
    "Adam", "Batch", "Count", "Decision", "Distribution", "Fixed", "Hidden", "Loss", "Needs",
    "Network", "OffPolicy", "Offline", "PeriodicCopy", "Polyak", "Positive", "Replay",
    "ResidualNetwork", "Rollouts", "Schedule", "Share", "Spec", "Steps", "StochasticNetwork",
    "Update", "Whole", "gae", "masked", "n_step", "squashed_normal", "td_lambda", "vtrace",
]  # fmt: skip
