"""One policy's learner: it hands new steps to the sampler, and calls the algorithm's loop."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyturn.core import seams
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience.log import Log
from everyturn.core.experience.unfinished import Unfinished
from everyturn.core.learning.algorithm import Algorithm, data_of
from everyturn.core.learning.step import Step
from everyturn.core.learning.updater import Updater
from everyturn.core.models.policy import Policy
from everyturn.core.samplers.base import Batches, NewSteps
from everyturn.core.samplers.batcher import Batcher
from everyturn.core.samplers.columns import info_columns, with_identity, with_infos
from everyturn.core.samplers.peers import ALONE, Peers
from everyturn.core.samplers.replay import Replay
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

_OWN_METRICS = {"agent_steps", "return", "updates", "buffer_steps"}


class Round(NamedTuple):
    """Where a run stands after one round of sampling."""

    env_steps: int  # in all
    new_steps: int  # in this round
    ticks: int  # that each environment was asked for
    last: bool  # of this call of `train`
    end: int = 0  # the step at which that call ends
    budget: tuple[int, int] | None = None  # the steps between which a rate falls for the budget
    prices: Sequence[Any] = ()  # of the numbers that have constraints


class Waiting(NamedTuple):
    """Of rounds that were too short for a policy, since another one learns more often."""

    logs: list[Log]
    new_steps: int
    ticks: int

    def joined(self, logs: list[Log], now: Round) -> tuple[list[Log], int, int]:
        return self.logs + logs, self.new_steps + now.new_steps, self.ticks + now.ticks


_NOTHING_WAITS = Waiting([], 0, 0)


class Learner:
    """Improves one policy by its algorithm. `env()` gives a copy of the environment.

    With joint steps, its sampler only stores the steps of the policy's `members` agents, and the
    `updaters` are those of its teams.
    """

    teams: Sequence[Any] = ()  # that it learns in, from joint steps
    led: Sequence[Any] = ()  # those of them whose state it stores
    anchor: "seams.Anchor | None" = None  # of a run that started from an offline one

    def __init__(
        self,
        policy: Policy,
        seed: np.random.SeedSequence,
        env: Callable[[], Any],
        peers: Peers = ALONE,
        updaters: Sequence[Updater] = (),
        members: int = 1,
    ) -> None:
        self.policy, self.peers, self._seed = policy, peers, seed
        self.algorithm: Algorithm = policy.algorithm
        self.name, data = type(self.algorithm).__name__, data_of(self.algorithm)
        self.updaters = [*updaters] or [Updater(self.algorithm, policy.network, peers)]
        self.updater = self.updaters[0]
        self.batcher = Batcher(policy, data, seed, peers, self.updaters, env, members)
        self.sampler, self._infos = data._started(self.batcher), info_columns(data.columns)
        self._unfinished = Unfinished()
        self._waiting = _NOTHING_WAITS

    @property
    def env_steps(self) -> int:
        """The clock of the schedules."""
        return self.batcher.env_steps

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> None:
        """`rollouts` hold this policy's steps alone."""
        if self.take(rollouts, now) and self.sampler.due():
            self.run_loop(self.updater, Batches(self.sampler))

    def take(self, rollouts: Sequence[Rollout], now: Round) -> bool:
        """Returns whether the sampler got the new steps, which otherwise wait for more."""
        self.set_clock(now)
        self.peers.reseed(alike=True)
        logs = [self._with_columns(log) for rollout in rollouts for log in self._logs_of(rollout)]
        if self.policy.pipelines.on_episodes:
            self.batcher.require_agreement(
                x for log in logs for x in (log.t[: log.size], log.eps_id(log.closed()))
            )
        if logs:
            self.policy.masked = self.policy.masked or any(MASK in log.extras for log in logs)
        if self.sampler.whole_episodes:
            ended = {x.eps_id for each in rollouts for x in each._results}
            logs = self._unfinished.finish(logs, ended)
        logs, new_steps, ticks = self._waiting.joined(logs, now)
        if ticks < self.sampler.steps and not now.last:
            self._waiting = Waiting(logs, new_steps, ticks)
            return False
        self._waiting, unfinished = _NOTHING_WAITS, self._unfinished.steps
        self.sampler.add(NewSteps(logs, self.batcher, now.env_steps, new_steps, unfinished))
        return True

    def run_loop(self, updater: Updater, batches: Batches) -> None:
        updater.compile_if_due()
        before, seed = updater.updates, functools.partial(_seed_at, self._seed, self.env_steps)
        Step(updater, self.policy.scheduled, self.peers, seed)._run(
            updater.weights.network, batches
        )
        if updater.updates > before:
            self.require_finite(updater.last_loss(), f"{self.name}.loss is")

    def preload(self, log: Log) -> None:
        """Put steps of a dataset into the replay buffer."""
        assert isinstance(self.sampler, Replay)
        self.sampler._preload(NewSteps([self._with_columns(log)], self.batcher))

    def _with_columns(self, log: Log) -> Log:
        if self.batcher.discount.horizon:
            self.batcher.discount.require_clock(log, log.closed())
        log = with_infos(log, self._infos) if self._infos else log
        return with_identity(log, self.policy) if self.policy.identity else log

    def set_clock(self, now: Round) -> None:
        self._set_clock(now.env_steps)
        decay, lr, span = self.algorithm.lr_decay, self.algorithm.lr, None
        if decay is True and now.end:  # a subclass may give it another type
            span = 0, now.end
        elif decay == "budget" and isinstance(lr, float):
            span = now.budget
        if span:
            middle = now.env_steps - now.new_steps / 2  # so that the last round learns too
            self.policy.scheduled["lr"] *= max(0.0, 1 - (middle - span[0]) / (span[1] - span[0]))
        rate = self.policy.scheduled["lr"]
        self.policy.statistics.pace = min(self.updater.share_of_peak(rate), float(rate > 0))

    def only_stores_steps(self) -> bool:
        """Whether it is compiled, and new steps go to its uniform buffer just as they are."""
        sampler, policy = self.sampler, self.policy
        if not (isinstance(sampler, Replay) and self.updater.graph) or sampler.prioritized:
            return False
        looked_at = self.batcher.prepares or policy.pipelines.has_statistics or sampler.hindsight
        return not (looked_at or self._infos or policy.identity or self.batcher._central)

    def _set_clock(self, env_steps: int) -> None:
        self.batcher.env_steps = env_steps
        self.policy.scheduled |= self.algorithm.schedules(env_steps)
        if self.anchor:
            self.anchor.follow(self.updater, env_steps)

    def require_finite(self, total: float, subject: str) -> None:
        if not math.isfinite(total):
            raise UsageError(
                f"Policy {self.policy.name!r} diverged by step {self.env_steps:,}: {subject} no "
                "longer finite. Lower lr, set max_grad_norm or normalize_obs, and look for NaN in "
                "your loss, model and connectors."
            )

    def _logs_of(self, rollout: Rollout) -> list[Log]:
        if not self.policy.pipelines.on_episodes:
            return rollout.logs
        return seams.logs_after(self.policy, rollout, self.sampler.columns, bool(self._infos))

    def abandon(self, episodes: Collection[str] | None) -> None:
        """Stop waiting for the ends of these episodes, or with None of all."""
        if episodes is None:
            self._unfinished = Unfinished()
        else:
            self._unfinished.finish([], set(episodes))

    def held(self) -> tuple[Any, ...]:
        """What it keeps between rounds, and no file stores."""
        return copy.copy(self._unfinished), self._waiting, self.sampler._held()

    def hold(self, held: tuple[Any, ...]) -> None:
        unfinished, self._waiting, of_sampler = held
        self._unfinished = copy.copy(unfinished)
        self.sampler._hold(of_sampler)

    def metrics(self) -> dict[str, Any]:
        """Each metric of a loss is its mean in the last 16 updates that reported it."""
        recent: dict[str, list[float]] = defaultdict(list)
        for updater in self.updaters:
            for name, values in updater.reported().items():
                recent[name] += values
        found = {"lr": self.policy.scheduled["lr"]} | self._further_metrics() | self.batcher.scalars
        found |= {name: fmean(each) for name, each in recent.items()}
        for name in found.keys() & _OWN_METRICS:
            raise UsageError(f"{self.name} reports the metric {name!r}, whose name is taken.")
        if isinstance(self.sampler, Replay):
            found["buffer_steps"] = len(self.sampler.buffer)
        return {"updates": sum(each.updates for each in self.updaters)} | found

    @torch.no_grad()
    def _further_metrics(self) -> dict[str, float]:
        found = self.algorithm.metrics(self.policy.network, self.policy.scheduled)
        try:
            return {k: float(x.item() if isinstance(x, Tensor) else x) for k, x in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"{self.name}.metrics must return a dict of numbers, not {found!r:.60}."
            ) from None

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": self._get_updaters(),
            "rng": self.batcher.rng.bit_generator.state,
            "env_steps": self.env_steps,
            "sampler": copy.deepcopy(self.sampler.get_state()),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._set_updaters(state["optimizer"])
        self.batcher.rng.bit_generator.state = state["rng"]
        if self.sampler._replays:
            self.peers.set_apart(self.batcher.rng)
        self._set_clock(state["env_steps"])
        self.sampler.set_state(copy.deepcopy(state["sampler"]))

    def _get_updaters(self) -> Any:
        return self.updater.get_state()

    def _set_updaters(self, state: Any) -> None:
        self.updater.set_state(state)


def _seed_at(seed: np.random.SeedSequence, env_steps: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, env_steps))
