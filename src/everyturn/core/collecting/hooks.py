"""The user's own numbers for an episode that has ended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeAlias

from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.envs.infos import numbers_in
from everyturn.core.envs.tick import Agent, Info
from everyturn.errors import UsageError


@dataclass(frozen=True)
class FinishedEpisode:
    """What a hook is given. `infos` has the info with which each agent ended."""

    returns: dict[Agent, float]
    length: int
    terminated: bool
    infos: Mapping[Agent, Info]

    @property
    def mean_return(self) -> float:
        return fmean(self.returns.values() or [0.0])

    @property
    def info(self) -> dict[str, Any]:
        """The infos of all agents in one dict."""
        return {key: value for info in self.infos.values() for key, value in info.items()}


Hook: TypeAlias = Callable[[FinishedEpisode], Mapping[str, Any] | None]


def numbers_from(
    hooks: Sequence[Hook], result: EpisodeResult, infos: Mapping[Agent, Info]
) -> dict[str, float]:
    episode = FinishedEpisode(result.returns, result.ticks, result.terminated, infos)
    found: dict[str, float] = {}
    for hook in hooks:
        name = getattr(hook, "__name__", type(hook).__name__)
        try:
            numbers = hook(episode)
        except Exception as error:
            raise UsageError(f"The hook {name} raised {type(error).__name__}: {error}") from error
        if not isinstance(numbers, Mapping | None):
            raise UsageError(f"The hook {name} must return a dict of numbers, not {numbers!r:.60}.")
        found |= numbers_in(numbers)
    return found
