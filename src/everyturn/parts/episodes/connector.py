"""The learner connector that works on episode objects."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.connectors.base import EpisodeConnector, name_of
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, OBSERVED
from everyturn.core.experience.log import Log
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.episodes.multi import Episode
from everyturn.parts.episodes.records import records_in, to_logs
from everyturn.parts.episodes.single import SingleAgentEpisode
from everyturn.parts.episodes.spans import Declared

if TYPE_CHECKING:  # episodes need no torch
    from everyturn.core.models.policy import Policy


class OnEpisodes(EpisodeConnector):
    """Applies `fn` to the list of new episode chunks before they become a batch.

    `fn` returns another list. It may merge or drop steps, and may return episodes of length 0. An
    extra model output named "durations" says how long each step took, in environment steps. It may
    be any real number from 0 up.
    """

    def __init__(self, fn: Callable[[list[Any]], Iterable[Any]]) -> None:
        if not callable(fn):
            raise UsageError(
                f"OnEpisodes takes a function from a list of episodes to another, not {fn!r}."
            )
        self.fn = fn

    def __repr__(self) -> str:
        return f"{type(self).__name__}({name_of(self.fn) if hasattr(self, 'fn') else ''})"

    def __call__(self, chunks: list[Episode]) -> list[Episode]:
        return _episodes(self.fn(chunks), self)


def _episodes(result: Any, connector: OnEpisodes) -> list[Episode]:
    several = isinstance(result, Iterable) and not isinstance(result, Episode)
    listed: list[Any] = list(result) if several else [None]
    if not all(isinstance(each, Episode) for each in listed):
        raise UsageError(f"{connector!r} must return a list of episodes, not {result!r:.80}.")
    return listed


def rewritten(
    connector: OnEpisodes, chunks: list[Episode], needed: Collection[str], history: bool
) -> list[Episode]:
    """The connector's result, which must keep the `needed` extra outputs and entries of infos.

    With `history`, a chunk from the middle of an episode must not pass for its start.
    """
    before = _members(chunks)
    started = {member.id_: member.t_started for member in before}
    steps, had = sum(map(len, before)), {name: _rows_with(name, before) for name in needed}
    chunks = _episodes(connector(chunks), connector)
    after = _members(chunks)
    kept = sum(map(len, after))
    for name, rows in had.items():
        # Only some steps may have a mask, and dropping steps may drop those.
        if _rows_with(name, after) < (kept if rows == steps else rows * (kept == steps)):
            where = "infos" if name in (*OBSERVED, GLOBAL_STATE) else "extra_model_outputs"
            raise UsageError(
                f"{connector!r} returned steps without {name!r}, which training needs. Pass the "
                f"chunk's {where}= on to each episode that you build."
            )
    for member in after if history else ():
        if started.get(member.id_) and not member.t_started:
            raise UsageError(
                f"{connector!r} returned a chunk from the middle of an episode without its "
                "history, which the policy reads. Keep its t_started= and its lookback."
            )
    return chunks


def _members(chunks: list[Episode]) -> list[SingleAgentEpisode]:
    groups = (
        [x] if isinstance(x, SingleAgentEpisode) else x.agent_episodes.values() for x in chunks
    )
    return [member for group in groups for member in group if len(member)]


def _rows_with(name: str, members: list[SingleAgentEpisode]) -> int:
    if name not in (*OBSERVED, GLOBAL_STATE):
        return sum(len(member) for member in members if name in member.extra_model_outputs)
    infos = (info for member in members for info in member.get_infos(slice(0, len(member))))
    return sum(isinstance(info, Mapping) and info.get(name) is not None for info in infos)


def logs_after(
    policy: "Policy", rollout: Rollout, columns: Iterable[str], keep_infos: bool
) -> list[Log]:
    """The rollout after the policy's `OnEpisodes`, which must keep the `columns` that it has."""
    needed = {*columns, *(view.column for view in policy.batch_views.views.values())}
    if not policy.spaces.masks.in_obs:
        needed.add(MASK)
    needed &= {name for log in rollout.logs for name in log.extras} - {INFOS} | {GLOBAL_STATE}
    episodes = rollout.episodes()
    connectors: list[Any] = policy.pipelines.on_episodes
    for connector in connectors:
        episodes = rewritten(connector, episodes, sorted(needed), bool(policy.history))
    spaces = Declared(policy.spaces.obs.space, policy.sampled.space)
    return to_logs(records_in(episodes), spaces, keep_infos)
