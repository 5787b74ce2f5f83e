"""The Ray actors of the learners, which are asked together and replaced when they fail."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle

from everyturn.core.training.cluster_settings import START_SECONDS, ClusterSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.session import Place, await_room, connected, ray, require_room


class Host:
    """It makes its guest in `start`, so that an error there reaches the caller as it is."""

    def start(self, paths: list[str], make: bytes, rank: int) -> None:
        sys.path += [path for path in paths if path not in sys.path]
        self._guest = cloudpickle.loads(make)(rank)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._guest, method)(*arguments)


_RemoteHost = ray.remote(Host)


class GroupError(Exception):
    """A learner died or hung, or they lost touch. The text says which, and why."""


class Group:
    """Each actor holds `make(rank)`. One that failed is missing from `places` until `fill`."""

    def __init__(
        self, make: Callable[[int], Any], settings: ClusterSettings, needs: Mapping[str, float]
    ) -> None:
        """`needs` are the resources of one actor."""
        self._make, self._settings, self._needs = cloudpickle.dumps(make), settings, needs
        self.places: dict[int, Place] = {}
        self._causes: list[str] = []  # of the failures that `require_all` has yet to report
        with ExitStack() as stack:
            stack.enter_context(connected(settings.ray_address, settings._cpus()))
            require_room(settings, needs)
            stack.callback(self._dismiss)
            self._stack = stack.pop_all()

    def fill(self) -> None:
        """Start the actors that are missing."""
        settings = self._settings
        vacant = [rank for rank in range(settings.learners) if rank not in self.places]
        try:
            for rank in vacant:
                self.places[rank] = Place(_RemoteHost, self._needs, "learner")
            new = {rank: self.places[rank] for rank in vacant}
            await_room([*new.values()], len(new), settings.placement_timeout)
            calls = {x: new[x].actor.start.remote(sys.path, self._make, x) for x in new}
            self._answers(calls, max(settings.learner_timeout, START_SECONDS))
        except BaseException:
            for rank in self.places.keys() & vacant:
                self.places.pop(rank).vacate()
            raise
        self.require_all()

    def ask(self, method: str, *arguments: Any) -> dict[int, Any]:
        """The answer of each actor that gives one, by rank."""
        return self.ask_each(method, dict.fromkeys(self.places, arguments))

    def ask_each(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        calls = {
            rank: self.places[rank].actor.call.remote(method, *arguments[rank])
            for rank in sorted(arguments.keys() & self.places.keys())
        }
        return self._answers(calls, self._settings.learner_timeout)

    def _answers(self, calls: Mapping[int, Any], seconds: float) -> dict[int, Any]:
        """An exception in an actor would only recur in another, so it is raised here."""
        found, raised = {}, []
        if calls:
            ray.wait(
                list(calls.values()), num_returns=len(calls), timeout=seconds, fetch_local=False
            )
        for rank, call in calls.items():
            try:
                if ray.wait([call], timeout=0, fetch_local=False)[0]:
                    found[rank] = ray.get(call, timeout=seconds)
                else:
                    self._lose(rank, f"it gave no answer in time (learner_timeout={seconds:g})")
            except ray.exceptions.RayTaskError as error:
                raised.append((rank, error))
            except ray.exceptions.RayError as error:
                self._lose(rank, " ".join(str(error).split()))
        for rank, first in raised:
            if isinstance(first.cause, UsageError):
                raise first.cause from None
            first.cause.add_note(f"This was in learner {rank}.")
            raise first.cause from first
        return found

    def _lose(self, rank: int, cause: str) -> None:
        self.places.pop(rank).vacate()
        self._causes.append(f"learner {rank} was lost: {cause}")
        warnings.warn(f"Learner {rank} is being replaced: {cause:.200}", stacklevel=2)

    def require_all(self, *complaints: str | None) -> None:
        """Raise if an actor failed since the last call, or if one has a complaint."""
        causes, self._causes = self._causes, []
        causes += [f"the learners lost touch: {each}" for each in complaints if each]
        if causes:
            raise GroupError(causes[0])

    def _dismiss(self) -> None:
        for place in self.places.values() if ray.is_initialized() else ():
            place.vacate()

    def close(self) -> None:
        self._stack.close()
