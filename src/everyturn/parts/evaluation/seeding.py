"""Actors whose draws are seeded by episode."""

import traceback
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice, RandomActor
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.log import Log
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array, tree_map
from everyturn.errors import UsageError
from everyturn.parts.evaluation.rules import RuleActor, name_of

# It sees an actor's rows of the first episode before it acts, and returns what takes the actions.
Watcher: TypeAlias = Callable[[Actor, Log, Array], Callable[[list[Array]], None] | None]


def below(seeds: np.random.SeedSequence, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, *key))


class Episodes:
    """The seeds of a match's episodes, and what its actors note about them."""

    def __init__(self, seeds: np.random.SeedSequence, watcher: Watcher | None) -> None:
        self.seeds, self.watcher, self.num_envs = seeds, watcher, 1
        self.starts: dict[int, int] = defaultdict(int)  # a checksum of the first observations

    def seed_of(self, episode: int) -> int:
        """31 bits suit every simulator."""
        return int(below(self.seeds, episode).generate_state(1)[0] >> 1)


class SeededByEpisode(Actor):
    """Each draw depends on its episode, agent and step alone, not on the episodes beside it."""

    def __init__(self, actor: Actor, episodes: Episodes) -> None:
        super().__init__(actor.name, actor.spaces)
        self._actor, self._episodes = actor, episodes
        self.sampled, self.outputs = actor.sampled, actor.outputs
        self.history, self.views = actor.history, actor.views

    def playing_in(self, envs: Envs) -> Actor:
        return SeededByEpisode(self._actor.playing_in(envs), self._episodes)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        episodes, (envs, counts) = self._episodes, np.divmod(log.rows["order"][rows], 1 << 32)
        numbers = counts * episodes.num_envs + envs
        for i in np.flatnonzero(log.tick[rows] == 0).tolist():
            leaves = (column[rows[i]].tobytes() for column in log.obs if column.dtype != object)
            episodes.starts[numbers.item(i)] += sum(map(zlib.crc32, leaves))
        done = episodes.watcher and episodes.watcher(self._actor, log, rows[numbers == 0])
        if isinstance(self._actor, Policy) and not self._actor.explore:
            choice = self._actor.act(log, rows, rng)
        else:
            choice = self._drawn(log, rows, numbers)
        if done:
            done([column[numbers == 0] for column in choice.sent])
        return choice

    def _drawn(self, log: Log, rows: Array, numbers: Array) -> Choice:
        log.noise_seed = 0  # a log's own noise depends on the copy that plays an episode
        keys = np.stack([numbers, log.rows["rank"][rows], log.t[rows]], 1).tolist()
        rngs = [np.random.default_rng(below(self._episodes.seeds, *key)) for key in keys]
        if _draws_by_row(self._actor):
            together: Any = _RowDraws(rngs)
            return self._actor.act(log, rows, together)
        groups = [np.flatnonzero(numbers == x) for x in np.unique(numbers)]  # which act together
        choices = [self._alone(log, rows[x], rngs[x[0]], numbers.item(x[0])) for x in groups]
        order = np.concatenate(groups).argsort()
        return tree_map(lambda *parts: np.concatenate(parts)[order], *choices)

    def _alone(self, log: Log, rows: Array, rng: np.random.Generator, episode: int) -> Choice:
        try:
            return self._actor.act(log, rows, rng)
        except Exception as error:
            if not isinstance(self._actor, RuleActor):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raised = f"{error!r}, at line {frame.lineno} of {frame.filename}."
            raise UsageError(
                f"The rule {name_of(self._actor.function)} failed at step {log.tick[rows[0]]} of "
                f"episode {episode}, whose seed is {self._episodes.seed_of(episode)}. "
                + (str(error) if isinstance(error, UsageError) else f"It raised {raised}")
            ) from error


def _draws_by_row(actor: Actor) -> bool:
    """Whether each of its draws has an equal share for each row. Search and users draw freely."""
    if isinstance(actor, Policy):
        shipped: bool = actor.algorithm.actor.__module__.startswith("everyturn.")
        return shipped and actor.game is None
    return isinstance(actor, RandomActor)


class _RowDraws:
    """Stands in for NumPy's generator, and fills each row of a draw from that row's own."""

    def __init__(self, rngs: Sequence[np.random.Generator]) -> None:
        self._rngs = rngs

    def _filled(self, size: Any, draw: Callable[[np.random.Generator, int], Array]) -> Array:
        share = int(np.prod(size)) // len(self._rngs)
        return np.concatenate([draw(rng, share) for rng in self._rngs]).reshape(size)

    def random(self, size: Any) -> Array:
        return self._filled(size, lambda rng, count: rng.random(count))

    def uniform(self, low: float, high: float, size: Any) -> Array:
        return low + (high - low) * self.random(size)

    def gumbel(self, size: Any) -> Array:
        return self._filled(size, lambda rng, count: rng.gumbel(size=count))

    def standard_normal(self, size: Any, dtype: Any = np.float64) -> Array:
        return self._filled(size, lambda rng, count: rng.standard_normal(count, dtype))

    normal = standard_normal
