"""A run's policies behind the server: it answers, logs, and takes up newer checkpoints."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.sent import noting, separated
from everyturn.core.envs.tick import Agent, Terms
from everyturn.core.experience.columns import STATE_OUT
from everyturn.core.models.policy import Policy
from everyturn.core.policies.policy_set import load_policy_set
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.masks import MASK
from everyturn.core.storage.checkpoints import checkpoint_digest
from everyturn.errors import EnvError, UsageError, whole_number
from everyturn.parts.remote.envs import MAX_CLIENTS, Clients, RemoteEnvs
from everyturn.parts.remote.exploring import Exploring
from everyturn.parts.remote.messages import ACT, Alone, parsed
from everyturn.parts.remote.server import Address, Reply, Request
from everyturn.parts.serving.policy import ServedPolicy

ROUND_SECONDS, _ROUND_STEPS = 1.0, 8192  # after either, the steps so far go to the log


class Service:
    """The arguments are the options of `everyturn serve`. It listens until `run` returns."""

    def __init__(
        self,
        folder: Path,
        address: Address,
        *,
        name: str | None = None,
        code: Mapping[str, Any] = {},
        log: Path | None = None,
        explore: bool | None = None,
        epsilon: float = 0.0,
        noise: float = 0.0,
        follow: bool = False,
        seed: int | None = None,
        max_clients: int = MAX_CLIENTS,
        timeout: float = 600.0,
        say: Callable[[str], None] = print,
    ) -> None:
        self._folder, self._follow, self._say = folder.expanduser(), follow, say
        self._digest = checkpoint_digest(self._folder)
        self._load = lambda: load_policy_set(self._folder, name, **code)
        self._policies, self._explore, self.stopping = self._load(), explore, threading.Event()
        self._actors = {
            key: Exploring(policy, explore, epsilon, noise, self._refuse)
            for key, policy in self._policies.policies.items()
        }
        self._seed = None if seed is None else whole_number("seed", seed)
        self._alone: dict[Policy, ServedPolicy] = {}
        self._clients = Clients(address, self._spaces_of, (), max_clients, timeout)
        mapping = noting(lambda agent, _: self._actor_of(agent))
        with ExitStack() as cleanup:
            seeds = np.random.SeedSequence(self._seed)
            self._collector = Collector(lambda: self, mapping, 1, seeds, keep_infos=bool(log))
            cleanup.enter_context(closing(self._collector))
            self._remote.sessions.routes[ACT] = self._act_alone
            timed = any(x.actor.algorithm.discount_by == "time" for x in self._actors.values())
            self._remote.listen(Terms(mapping(0, self._collector.rng), timed and bool(log), False))
            self._collector.advance(0)
            self._log = log and self._writer(log, cleanup)
            self._chores = cleanup.enter_context(ThreadPoolExecutor(1))
            self._cleanup = cleanup.pop_all()

    def _envs(self, keep_infos: bool, patience: int, processes: int) -> RemoteEnvs:
        self._remote = RemoteEnvs(self._clients, keep_infos, patience)
        return self._remote

    def _writer(self, folder: Path, cleanup: ExitStack) -> Any:
        from everyturn.parts.datasets.parquet import DatasetWriter
        from everyturn.parts.datasets.writing import require_among

        writer = cleanup.enter_context(DatasetWriter(folder, append=True, pieces=True))
        if earlier := [AgentSpaces.shared(*pair) for pair in writer.earlier_spaces]:
            for actor in self._actors.values():
                require_among(actor.spaces, earlier)
        writer.flush()
        return writer

    def _actor_of(self, agent: Agent) -> Exploring:
        """Without `assign`, a run names its policies after the stems of their agents' ids."""
        name = self._policies.assigned(agent)
        if name is None and len(self._actors) == 1:
            return next(iter(self._actors.values()))
        for each in (name,) if name else (str(agent), str(agent).rstrip("0123456789").rstrip("_-")):
            if each in self._actors:
                return self._actors[each]
        raise EnvError(
            f"None of the run's trained policies, {[*self._actors]}, is known to play {agent!r}. "
            "Serve one of them for all agents with --name."
        )

    def _spaces_of(self, agent: Agent) -> Any:
        spaces = self._actor_of(agent).spaces
        return spaces.obs.space, spaces.actions.space

    def _refuse(self, env: int, error: Exception) -> None:
        sessions, session = self._remote.sessions, self._remote.playing[env]
        if sessions.is_running(session):
            sessions.refuse(session, f"The policy cannot act: {error!s:.1000}")

    def _act_alone(self, request: Request) -> Reply:
        message = parsed(Alone, request.body)
        policy, info = self._actor_of(message.agent).actor, {MASK: message.mask}
        if policy.remembers:
            raise EnvError("This policy reads an agent's history, so it acts only in an episode.")
        if policy not in self._alone:
            self._alone[policy] = ServedPolicy(policy, self._seed)
        try:
            action = self._alone[policy].act(message.obs, message.agent, 0, info, self._explore)
        except Exception as error:
            raise EnvError(f"{error!s:.1000}") from None
        finally:
            self._alone[policy].reset(message.agent)
        return Reply.of({"action": action})

    def run(self) -> None:
        """Answer until `stopping` is set. Another thread writes the log and reads checkpoints."""
        with self._cleanup:
            chore: Future[Any] = self._chores.submit(self._keep_up, None)
            while not self.stopping.is_set():
                self._remote.until = time.monotonic() + ROUND_SECONDS
                self._collector.advance(_ROUND_STEPS)
                if self._log or chore.done():  # a slow disk must not let the log fall behind
                    self._take_up(chore.result())
                    chore = self._chores.submit(self._keep_up, self._cut())
                else:
                    self._cut()
            self._remote.until = 0
            self._collector.advance(2**62)
            self._remote.sessions.lose_all()
            self._collector.advance(2**62)
            chore.result()
            self._write(self._cut())

    def _cut(self) -> Rollout | None:
        self._collector.lost.clear()
        return separated(self._collector.cut(), self._collector.writers.values())._as_sent

    def _write(self, rollout: Rollout | None) -> None:
        if not (self._log and rollout):
            return
        for part in rollout._parts:
            part.log.extras.pop(STATE_OUT, None)
        for chunk in (chunks := [*rollout._records()]):
            self._log.add(chunk)
        if chunks:
            self._log.flush()

    def _keep_up(self, rollout: Rollout | None) -> Any:
        """Write a round's steps. Returns the policies of a newer checkpoint, if there is one."""
        self._write(rollout)
        try:
            if self._follow and (digest := checkpoint_digest(self._folder)) not in (
                None,
                self._digest,
            ):
                self._digest = digest
                return self._load()
        except (UsageError, OSError) as error:
            warnings.warn(f"The newer checkpoint is not served. {error}", stacklevel=1)
        return None

    def _take_up(self, newer: Any) -> None:
        if not newer:
            return
        actors, policies = self._actors, newer.policies
        if actors.keys() != policies.keys() or not all(
            actor.can_take_up(policies[name]) for name, actor in actors.items()
        ):
            cause = "It has other policies, spaces, views or memory, so it needs a restart."
            warnings.warn(f"The newer checkpoint is not served. {cause}", stacklevel=1)
            return
        for name, actor in actors.items():
            actor.take_up(policies[name])
        self._policies, self._alone = newer, {}
        self._say(f"Took up the newer checkpoint in {self._folder}.")
