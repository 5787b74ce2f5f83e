"""Rounds of rollouts from Ray workers, which are replaced when they fail."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.source import Source
from everyturn.core.envs.methods import MethodCall
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.records import record_of, spaces_in, trial_input_in
from everyturn.core.training.cluster_settings import START_SECONDS, ClusterSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.plans import plan_for
from everyturn.parts.cluster.pool import Pool
from everyturn.parts.cluster.session import ray
from everyturn.parts.cluster.worker import Sampled, Worker, packed, unpacked

_FOREVER = float("inf")


@dataclass
class _Post:
    """One worker at a time. `call` is the method that it is running, or "wait" for room."""

    number: int
    starts: int = 0  # how many workers have had it
    call: str | None = None
    ref: Any = None
    rollout: Any = None  # a second result of the call, which only the learners fetch
    deadline: float = _FOREVER
    version: int = 0  # of the weights that it samples with
    steps: int = 0  # that it was asked for
    failures: int = 0  # in a row

    def expect(self, call: str, seconds: float) -> None:
        self.call, self.deadline = call, time.monotonic() + seconds


class _Request(NamedTuple):
    """What the present round asks of the workers."""

    ticks: int
    wanted: int  # environment steps
    state: Any  # a reference to the policies and the league, in Ray's store


class ClusterSource(Source):
    def __init__(
        self,
        factory: Callable[[], Any],
        builder: PolicyBuilder,
        seed: np.random.SeedSequence,
        envs: int,
    ) -> None:
        """`envs` is the number of environments in each worker."""
        settings = cast(ClusterSettings, builder.settings)
        self._builder, self._settings = builder, settings
        make = functools.partial(Worker, plan_for(factory, builder))
        self._calls: list[Callable[[], MethodCall]] = []  # which a replacement makes too
        self._envs, self.size = envs, envs * settings.workers
        self._posts, self._entropy = [*map(_Post, range(settings.workers))], seed.entropy
        self._awaited = False  # whether the trainer is waiting for a round, which may hang
        self._version, self._snapshots = 0, dict[int, Any]()
        self._faults = Counter(restarts=0, lost_steps=0)
        self._running, self._abandoned = dict[int, list[str]](), list[str]()  # episodes' ids
        self._pool = Pool("worker", make, settings._worker_needs(), settings)
        try:
            for post in self._posts:
                self._hire(post)
            self._pool.await_room(range(settings.workers), settings.workers)
            while starting := [post for post in self._posts if post.call]:
                self._collect(starting)
        except BaseException:
            self.close()
            raise

    def _hire(self, post: _Post) -> None:
        post.expect("wait", _FOREVER)
        post.ref = self._pool.reserve(post.number)

    def begin(self, ticks: int, wanted: int) -> None:
        self._version += 1
        self._request = _Request(ticks, wanted, self._publish())
        self._hand_out(0)

    def _hand_out(self, taken: int) -> None:
        """Ask the idle workers for what the round lacks. It has `taken` steps so far."""
        ticks, wanted, state = self._request
        settings, lag = self._settings, self._settings.max_lag
        for post in self._posts:
            busy = sum(each.steps for each in self._posts if each.call == "sample")
            again = post.version == self._version
            if not post.call and (not again or lag) and (taken + busy < wanted or not lag):
                post.version, post.steps = self._version, ticks * self._envs
                post.expect("sample", settings.worker_timeout)
                apart = bool(settings.learners)
                found = self._pool.call(
                    post.number, "sample", ticks, state, self._snapshots, apart, results=1 + apart
                )
                post.ref, post.rollout = found if apart else (found, None)

    def finish(self) -> list[Rollout]:
        """A round has one rollout per worker. With a lag, they come from whoever is quickest."""
        wanted, lag = self._request.wanted, self._settings.max_lag
        found: list[tuple[int, Rollout]] = []
        self._awaited = True
        while True:
            self._hand_out(taken := sum(rollout.env_steps for _, rollout in found))
            sampling = [post for post in self._posts if post.call == "sample"]
            if len(found) >= len(self._posts) and taken < wanted:
                sampling = [post for post in sampling if self._version - post.version >= lag]
            if found and not sampling:
                self._awaited = False
                return [rollout for _, rollout in sorted(found, key=lambda pair: pair[0])]
            if all(post.call == "wait" for post in self._posts):
                self._pool.await_room(range(len(self._posts)), 1)
            found += self._collect(
                sampling + [s for s in self._posts if s.call in ("wait", "start")]
            )

    def call(self, method: MethodCall) -> list[Any]:
        return [each for post in self._posts for each in self._answers(post, method)]

    def remember(self, read: Callable[[], MethodCall]) -> None:
        self._calls.append(read)

    def _answers(self, post: _Post, method: MethodCall) -> list[Any]:
        """A worker that is sampling answers after that."""
        while True:
            while post.call in ("wait", "start"):
                if post.call == "wait":
                    self._pool.await_room([post.number], 1)
                self._collect([post])
            seconds = 2 * self._settings.worker_timeout
            try:
                return list(ray.get(self._pool.call(post.number, "call", method), timeout=seconds))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                self._replace(post, str(error))

    def _publish(self) -> Any:
        """Put the weights in Ray's store once per version, and each snapshot once."""
        builder = self._builder
        league = builder.matches.get_state() if builder.matches else {"snapshots": {}}
        self._snapshots = {
            step: self._snapshots.get(step) or ray.put(packed(snapshot))
            for step, snapshot in league.pop("snapshots").items()
        }
        records = {name: record_of(policy) for name, policy in builder.policies.items()}
        return ray.put(packed({"policies": records, "league": league}))

    def _collect(self, posts: list[_Post]) -> list[tuple[int, Rollout]]:
        """Wait a moment for the calls of `posts`, and deal with those that ended or are overdue."""
        refs = [post.ref for post in posts]
        ray.wait(refs, timeout=0.25)
        ready, found = ray.wait(refs, num_returns=len(refs), timeout=0)[0], []
        for post in posts:
            if post.ref not in ready:
                if time.monotonic() > post.deadline:
                    self._replace(
                        post,
                        "it gave no answer in time "
                        f"(worker_timeout={self._settings.worker_timeout:g})",
                    )
                continue
            try:
                result = ray.get(post.ref, timeout=self._settings.worker_timeout)
            except ray.exceptions.RayError as error:
                raised = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
                if isinstance(raised, UsageError):
                    raise type(raised)(f"Worker {post.number}: {raised}") from None
                self._replace(post, str(error))
                continue
            call, post.call = post.call, None
            if call == "wait":
                post.expect("start", max(self._settings.worker_timeout, START_SECONDS))
                # The first has the seed of a trainer that samples by itself, and so the same steps.
                key, post.starts = (post.number, post.starts), post.starts + 1
                seed = np.random.SeedSequence(self._entropy, spawn_key=key * any(key))
                calls = [read() for read in self._calls]
                post.ref = self._pool.start(post.number, seed, post.number, calls)
            elif call == "sample":
                found.append((post.number, self._received(post, result)))
        return found

    def _received(self, post: _Post, sampled: Sampled) -> Rollout:
        post.failures, rollout = 0, sampled.rollout
        if self._settings.learners:
            rollout.reference, post.rollout = post.rollout, None
        self._running[post.number] = list(rollout._clocks_after)
        for name, record in unpacked(sampled.new_policies).items():
            if name not in self._builder.policies:
                self._builder.build(name, spaces_in(record), trial_input_in(record))
        return rollout

    def _replace(self, post: _Post, cause: str) -> None:
        """What it sampled in earlier rounds ends at a cut, so its episodes count as truncated."""
        self._pool.vacate(post.number)
        self._faults["lost_steps"] += post.steps * (post.call == "sample")
        self._abandoned += self._running.pop(post.number, [])
        post.failures, post.version = post.failures + 1, 0
        if post.failures > self._settings.max_restarts:
            last = cause if cause.startswith("it ") else f"with this error:\n{cause}"
            raise UsageError(
                f"Worker {post.number} failed {post.failures} times in a row, so the run stops. "
                f"The last time, {last}"
            )
        self._faults["restarts"] += 1
        self._pool.warn_of_replacing(post.number, cause.strip().splitlines()[-1])
        self._hire(post)

    def faults(self) -> dict[str, int]:
        counts, self._faults = dict(self._faults), Counter()
        return counts

    def abandoned(self) -> list[str]:
        episodes, self._abandoned = self._abandoned, []
        return episodes

    def close(self) -> None:
        sound = (None,) if self._awaited else (None, "sample")
        hired = [x for x in self._pool.places if ray.is_initialized()]
        with closing(self._pool):
            calls = [self._pool.call(x, "close") for x in hired if self._posts[x].call in sound]
            if calls:
                ray.wait(calls, num_returns=len(calls), timeout=5)
