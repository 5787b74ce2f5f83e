"""One of several learners, in its Ray actor."""

import dataclasses
import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.distributed import FileStore, TCPStore

from everyturn.core.experience.log import Log
from everyturn.core.learning.learner import Round
from everyturn.core.models.seeds import seed_for
from everyturn.core.samplers.peers import Peers
from everyturn.core.training.learners import Learners
from everyturn.core.training.settings import RunSettings
from everyturn.parts.cluster.plans import built_from
from everyturn.parts.cluster.session import ray
from everyturn.parts.cluster.worker import packed, unpacked

Address = str | tuple[str, int]  # of a store: a file, or a host and a port
_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass
class Task:
    """A round to learn from. It keeps its `number` when it is repeated after a failure."""

    number: int
    rollouts: list[Any]  # references into Ray's store
    now: Round
    abandoned: Sequence[list[str] | None]  # the arguments for `Learners.abandon`


class Report(NamedTuple):
    failure: str | None  # why the exchange with the others broke off
    delivered: list[int]  # the places of the rollouts that every learner could fetch
    metrics: dict[str, dict[str, Any]]
    states: Any  # of the policies and of their learners, from the first learner alone
    tallies: Sequence[Any] = ()  # for the constraints, likewise


class LearnerActor:
    def __init__(self, plan: bytes, rank: int) -> None:
        make_env, self._builder = built_from(plan, "learner")
        self._settings = settings = cast(RunSettings, self._builder.settings)
        self._peers = Peers(rank, settings.learners, torch.device(settings.device))
        self._learners = Learners(self._builder, settings, None, make_env, self._peers)
        self._number = -1
        self._held: Any = None  # the steps that waited when the latest round began
        self._store: Any = None
        self._gloo_interface = os.environ.get("GLOO_SOCKET_IFNAME")  # the user's, for several nodes
        os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # so that a failed exchange raises
        if ray.util.get_node_ip_address() == _LOOPBACK:  # NCCL reads this only once
            os.environ["NCCL_SOCKET_IFNAME"] = _interface_with(_LOOPBACK)

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def listen(self, one_node: bool) -> Address:
        """Open the store in which the learners find each other. It has no authentication."""
        if one_node:  # a private file, so that nothing listens and no name server is asked
            folder = ray.get_runtime_context().get_temp_dir()
            return os.path.join(tempfile.mkdtemp(prefix="learners-", dir=folder), "store")
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, 0), family=family)  # torch's own takes every address
        address = host, server.getsockname()[1]
        self._store = TCPStore(
            *address, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return address

    def leave(self) -> Any:
        """Returns the steps that waited when the latest round began, or None before the first."""
        self._peers.leave()
        return self._held

    def join(self, address: Address, states: Any, held: Any) -> str | None:
        """Go back to the last whole round, and meet the others. Returns what went wrong."""
        self.adopt(states)
        self._learners.hold(held or {})
        self._held = self._learners.held()
        try:
            store = self._connect(address)
        except RuntimeError as error:
            return str(error)
        self._peers.join(store, self._settings.learner_timeout / 2)
        return self._peers.failure

    def _connect(self, address: Address) -> Any:
        """The store. This also picks Gloo's interface, which would follow the host's name."""
        if isinstance(address, str):
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_with(_LOOPBACK)
            return FileStore(address)
        own = ray.util.get_node_ip_address()
        os.environ["GLOO_SOCKET_IFNAME"] = self._gloo_interface or _interface_with(own)
        return TCPStore(*address) if self._peers.rank else self._store

    def adopt(self, states: Any) -> None:
        records, learners = unpacked(states)
        self._builder.adopt(records)
        self._learners.catch_up()
        self._learners.set_state(learners)

    def learn(self, task: Task) -> Report:
        learners, peers, now = self._learners, self._peers, task.now
        peers.repeating, self._number = task.number == self._number, task.number
        peers.seeds = np.random.default_rng(seed_for(self._settings.seed, f"peers {now.env_steps}"))
        for episodes in task.abandoned:
            learners.abandon(episodes)
        self._held, delivered = learners.held(), []
        try:
            rollouts = list(map(_fetched, task.rollouts))
            missing = peers.totals([each is None for each in rollouts])
            delivered = [place for place, count in enumerate(missing) if not count]
            with learners.on_this_machine(now.env_steps):
                learners.learn([rollouts[place] for place in delivered], now)
            for learner in learners.values():  # machines may round differently
                for updater in learner.updaters:
                    peers.copy_first(updater.weights.blocks + updater.weights.buffers())
            learners.require_finite()
        except Exception:
            peers.leave()
            if not peers.failure:  # or else the round is repeated anyway
                raise
        finally:
            peers.repeating = False
        if peers.failure:
            return Report(peers.failure, [], {}, None)
        tallies = () if peers.rank else learners.tallies
        return Report(None, delivered, learners.metrics(), self._states(), tallies)

    def _states(self) -> Any:
        if self._peers.rank:
            return None
        policies = {name: x.get_state() for name, x in self._builder.policies.items()}
        return packed((policies, self._learners.get_state()))

    def preload(self, parts: Sequence[tuple[str, Log]]) -> Any:
        """Returns the states, since the connectors have seen these steps."""
        self._learners.preload(parts)
        return self._states()

    def buffers(self) -> Any:
        return packed(self._learners.buffers())

    def restore_buffers(self, buffers: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        self._learners.restore_buffers(buffers)
        return self._learners.metrics()


def _interface_with(address: str) -> str:
    """Its name, or "" for an address that is only forwarded here, which leaves torch to choose."""
    import psutil  # Ray brings it

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (x.address for x in own)), "")


def _fetched(reference: Any) -> Any:
    """None for a rollout that was lost with its node."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayError:
        return None
