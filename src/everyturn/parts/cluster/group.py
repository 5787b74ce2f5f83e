"""The Ray actors of the learners, which are asked together and replaced when they fail."""

from collections.abc import Callable, Mapping
from typing import Any

from everyturn.core.training.cluster_settings import START_SECONDS, ClusterSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.pool import Pool, require_room
from everyturn.parts.cluster.session import ray


class GroupError(Exception):
    """A learner died or hung, or they lost touch. The text says which, and why."""


class Group(Pool):
    """Each actor holds `make(rank)`. One that failed is missing from `places` until `fill`."""

    def __init__(
        self, make: Callable[[int], Any], settings: ClusterSettings, needs: Mapping[str, float]
    ) -> None:
        super().__init__("learner", make, needs, settings)
        self._causes: list[str] = []  # of the failures that `require_all` has yet to report
        try:
            require_room(settings, needs)
        except BaseException:
            self.close()
            raise

    def fill(self) -> None:
        """Start the actors that are missing."""
        vacant = [rank for rank in range(self._settings.learners) if rank not in self.places]
        try:
            for rank in vacant:
                self.reserve(rank)
            self.await_room(vacant, len(vacant))
            calls = {rank: self.start(rank, rank) for rank in vacant}
            self._answers(calls, max(self._settings.learner_timeout, START_SECONDS))
        except BaseException:
            for rank in vacant:
                self.vacate(rank)
            raise
        self.require_all()

    def ask(self, method: str, *arguments: Any) -> dict[int, Any]:
        """The answer of each actor that gives one, by rank."""
        return self.ask_each(method, dict.fromkeys(self.places, arguments))

    def ask_each(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        calls = {
            rank: self.call(rank, method, *arguments[rank])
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
        self.vacate(rank)
        self._causes.append(f"learner {rank} was lost: {cause}")
        self.warn_of_replacing(rank, cause)

    def require_all(self, *complaints: str | None) -> None:
        """Raise if an actor failed since the last call, or if one has a complaint."""
        causes, self._causes = self._causes, []
        causes += [f"the learners lost touch: {each}" for each in complaints if each]
        if causes:
            raise GroupError(causes[0])
