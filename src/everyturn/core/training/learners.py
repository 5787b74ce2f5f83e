"""The learners of a run's policies, and how they use the machine."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from everyturn.core import seams
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience.log import Log
from everyturn.core.learning.algorithm import data_of
from everyturn.core.learning.learner import Learner, Round
from everyturn.core.learning.updater import Updater
from everyturn.core.models.policy import Policy
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.samplers.peers import ALONE, Peers
from everyturn.core.samplers.replay import Replay
from everyturn.core.samplers.stored import undeclared
from everyturn.core.training.divergence import Place, non_finite
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError

_EAGER_UPDATES = 128  # compiling takes about as long as these
_SMALL_NETWORK = 300_000  # weights; below this, more threads cost more than they give


def usable(settings: RunSettings, given: Collection[str]) -> str:
    """The trainer's device. A stored run from a machine with a GPU loads on one without.

    `given` names the settings that the user gave now.
    """
    device = settings.device
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise UsageError(f'device is "cpu", "cuda" or "cuda:N", not {device!r}.')
    if settings.learners:  # they have the device, which this machine may lack
        if index:
            raise UsageError(
                f'Ray gives each learner its GPU, so device is "cuda", not {device!r}.'
            )
        if kind == "cuda" and settings.learner_resources.get("GPU", 1) < 1 < settings.learners:
            raise UsageError(
                'Learners cannot share a GPU, so "GPU" in learner_resources must be 1.'
            )
        return "cpu"
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        problem = f"device={device!r}, but torch finds no such GPU here."
        if "device" in given:
            raise UsageError(f'{problem} Use device="cpu", or install a CUDA build of torch.')
        warnings.warn(f"{problem} The run goes on on the CPU.", stacklevel=4)
        return "cpu"
    return device


class Learners(dict[str, Learner]):
    """By the names of their policies."""

    def __init__(
        self,
        builder: PolicyBuilder,
        settings: RunSettings,
        start: seams.StartingRuns | None,
        make_env: Callable[[], Any],
        peers: Peers = ALONE,
    ) -> None:
        self._peers = peers
        self._goal_env = functools.cache(make_env)  # a copy that only computes rewards
        self._builder, self._settings, self._start = builder, settings, start
        if start:  # as in a resumed run, what was trained apart stays apart
            builder.owners.separate = start.separate
            builder.model_version = start.model_version
        self.non_finite_by_design: dict[str, set[Place]] = {}
        self.teams: list[seams.TeamLearner] = []  # of the policies that learn from joint steps
        self._pricing = seams.Pricing() if settings.constraints else None
        self.tallies: Sequence[Any] = ()  # of the latest round's steps, for the constraints

    def catch_up(self) -> None:
        """Give a learner to each policy that has appeared."""
        if len(self) == len(self._builder.policies):
            return
        new = [each for name, each in self._builder.policies.items() if name not in self]
        if self._start:  # first, so that a target network is a copy of these weights
            trained = [each.policy for each in self.values() if each.updater.updates]
            for policy in new:
                self._start.copy_to(policy, trained)
        teams = [] if self.teams else self._new_teams()
        for policy in new:
            self[policy.name] = self._new_learner(policy, teams)
            if self._settings.anchor_steps is not None:
                self[policy.name].anchor = seams.Anchor(self._settings, policy)
                if self._start:  # a resumed run may be past it, and need no teacher
                    self[policy.name]._set_clock(0)
            self.non_finite_by_design[policy.name] = set(non_finite(policy.get_state()))
            self._choose_mode(self[policy.name])
        for team in teams:
            team.seat(self)
        self.teams += teams

    def _new_teams(self) -> list[seams.TeamLearner]:
        return [
            seams.TeamLearner(
                members,
                self._builder.state_width,
                seed_for(self._settings.seed, f"team {number}"),
                self._peers,
            )
            for number, members in enumerate(self._builder.joint_teams())
        ]

    def _new_learner(self, policy: Policy, teams: Sequence[seams.TeamLearner]) -> Learner:
        seed = seed_for(self._settings.seed, f"learn {policy.name}")
        if not data_of(policy.algorithm).joint:
            return Learner(policy, seed, self._goal_env, self._peers)
        if not (own := [team for team in teams if policy in team.policies]):
            raise undeclared(type(policy.algorithm).__name__, policy.trial_input.agent)
        return seams.MemberLearner(policy, seed, self._goal_env, own)

    def keep_buffers(self) -> None:
        """Before `close`: fetch the replay buffers that other processes hold."""

    def close(self) -> None:
        if self._goal_env.cache_info().currsize and hasattr(env := self._goal_env(), "close"):
            self._goal_env.cache_clear()
            env.close()

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> Sequence[Rollout]:
        """Returns the rollouts that reached the learners."""
        self.catch_up()
        priced = rollouts
        if self._pricing:
            priced, self.tallies = self._pricing.apply(now.prices, rollouts, self)
        for name, learner in self.items():
            learner.learn([_of_policy(rollout, name) for rollout in priced], now)
        for team in self.teams:
            team.learn(rollouts)
        return rollouts

    def faults(self) -> dict[str, int]:
        """What went wrong since the last call, as counts to add to the metrics."""
        return {}

    def held(self) -> dict[str, Any]:
        """The steps that wait for a later round."""
        return {name: learner.held() for name, learner in self.items()}

    def hold(self, held: Mapping[str, Any]) -> None:
        for name, each in held.items():
            self[name].hold(each)

    def abandon(self, episodes: Collection[str] | None = None) -> None:
        """These episodes will never end. By default, that holds for all that are running."""
        for learner in self.values():
            learner.abandon(episodes)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the passes over a rollout that an error cuts short.

        Learners with a buffer need no copy, since each of their updates stands alone.
        """
        before = [
            (each, each.policy.get_state(), each.get_state())
            for each in self.values()
            if not each.sampler._replays
        ]
        try:
            yield
        except BaseException:
            for learner, policy, state in before:
                if math.isfinite(learner.updater.total_weight()):  # else the run has diverged
                    learner.policy.set_state(policy)
                    learner.set_state(state)
                    learner.updater.forget_reports()
            raise

    @property
    def whole(self) -> bool:
        return not any(each._stored.adding for each in self._buffered().values())

    def fill_buffers(self, open_dataset: Callable[[], seams.DatasetSource]) -> None:
        """Apply the setting `dataset` to a new run."""
        if self._settings.dataset and (buffered := self._buffered()):
            for parts in open_dataset().once():
                self.preload([(name, log) for name, log in parts if name in buffered])

    def preload(self, parts: Sequence[tuple[str, Log]]) -> None:
        """Store the steps of one file, each log for the policy of that name."""
        for name, log in parts:
            self[name].preload(log)
        for team in self.teams:
            names = [policy.name for policy in team.policies]
            team.preload([log for name, log in parts if name in names])

    def get_ready(self) -> None:
        """For a call of `train`."""

    @contextmanager
    def on_this_machine(self, env_steps: int) -> Iterator[None]:
        """Set torch and NumPy up for training, and leave them as they were."""
        settings = self._settings
        small = all(
            sum(map(len, each.updater.weights.blocks)) < _SMALL_NETWORK
            and not any(isinstance(part, torch.nn.Conv2d) for part in each.policy.network.modules())
            for each in self.values()
        )
        before = torch.get_num_threads()
        torch.set_num_threads(settings.threads or (1 if small else before))
        try:
            with (
                _blas().limit(limits=torch.get_num_threads()),  # plain networks act in NumPy
                torch.random.fork_rng(devices=[]),  # for a model's dropout
                torch.enable_grad(),
            ):
                seed = seed_for(settings.seed, f"torch {env_steps}").generate_state(1)[0]
                torch.default_generator.manual_seed(int(seed))
                yield
        finally:
            torch.set_num_threads(before)

    def _choose_mode(self, learner: Learner) -> None:
        """The default rests on a count of updates, not on timing, so that seeds reproduce."""
        wanted, policies, first = self._settings.compile, [learner.policy], 0
        if learner.teams:  # an update runs the networks of a whole team
            policies = [each for team in learner.teams for each in team.policies]
        if wanted is None and learner.batcher.device.type == "cuda":
            wanted = not any(each.item_encoders or each.game for each in policies)
        elif wanted is None:
            wanted, first = all(each.encoder.dense for each in policies), _EAGER_UPDATES
        required = bool(self._settings.compile)
        for updater in learner.updaters if wanted else ():
            if required or updater.pure:
                updater.planned_graph = functools.partial(_graphs_for, updater, required), first

    def require_finite(self) -> None:
        """Weights that have diverged must not replace a checkpoint."""
        for learner in self.values():
            total = sum(each.total_weight() for each in learner.updaters)
            learner.require_finite(total, "its weights are")
            loss = sum(each.last_loss() for each in learner.updaters)
            learner.require_finite(loss, f"{learner.name}.loss is")

    def metrics(self) -> dict[str, dict[str, Any]]:
        return {name: learner.metrics() for name, learner in self.items()}

    @property
    def replay(self) -> bool:
        """Whether any has a replay buffer."""
        return bool(self._buffered())

    def _buffered(self) -> dict[str, Replay]:
        return {name: x.sampler for name, x in self.items() if isinstance(x.sampler, Replay)}

    def get_state(self) -> dict[str, Any]:
        return {name: learner.get_state() for name, learner in self.items()}

    def buffers(self) -> dict[str, Any]:
        found = {name: each.buffer._get_state() for name, each in self._buffered().items()}
        for name, state in found.items():
            if self[name].teams:
                state["joint"] = [team.steps.get_state() for team in self[name].led]
        return found

    def set_state(self, states: Mapping[str, Any]) -> None:
        """A policy that is new to the run has no state yet."""
        for name, state in states.items():
            self[name].set_state(state)

    def restore_buffers(self, buffers: Mapping[str, Any]) -> None:
        for name, each in self._buffered().items():
            each._restore_buffer(buffers.get(name))
        for team in self.teams:
            team.restore_joint_steps(buffers)


def _graphs_for(updater: Updater, required: bool) -> Any:
    """Compiling reads private names of torch, which another version may lack."""
    try:
        return seams.Graphs(updater, required)
    except (ImportError, AttributeError) as error:
        problem = f"This everyturn cannot compile with torch {torch.__version__}: {error}."
        if required:
            raise UsageError(f"{problem} Use compile=False.") from error
        warnings.warn(f"{problem} Updates run eagerly, which is slower.", stacklevel=2)
        return None


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _of_policy(rollout: Rollout, name: str) -> Rollout:
    parts = [part for part in rollout._parts if part.actor == name]
    return (
        rollout if len(parts) == len(rollout._parts) else dataclasses.replace(rollout, _parts=parts)
    )
