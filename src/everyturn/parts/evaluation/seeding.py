"""Actors whose draws are seeded by episode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice, RandomActor
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.log import Log
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array, tree_map


def below(seeds: np.random.SeedSequence, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, *key))


class SeededByEpisode(Actor):
    """Each draw depends on its episode, agent and step alone, not on the episodes beside it."""

    def __init__(self, actor: Actor, seeds: np.random.SeedSequence, num_envs: int) -> None:
        super().__init__(actor.name, actor.spaces)
        self._actor, self._seeds, self._num_envs = actor, seeds, num_envs
        self.sampled, self.outputs = actor.sampled, actor.outputs
        self.history, self.views = actor.history, actor.views

    def playing_in(self, envs: Envs) -> Actor:
        return SeededByEpisode(self._actor.playing_in(envs), self._seeds, self._num_envs)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        envs, counts = np.divmod(log.rows["order"][rows], 1 << 32)
        keys = np.stack([counts * self._num_envs + envs, log.rows["rank"][rows], log.t[rows]], 1)
        rngs = [np.random.default_rng(below(self._seeds, *key)) for key in keys.tolist()]
        if _draws_by_row(self._actor):
            together: Any = _RowDraws(rngs)
            return self._actor.act(log, rows, together)
        groups = [np.flatnonzero(envs == env) for env in np.unique(envs)]  # which act together
        choices = [self._actor.act(log, rows[each], rngs[each[0]]) for each in groups]
        order = np.concatenate(groups).argsort()
        return tree_map(lambda *parts: np.concatenate(parts)[order], *choices)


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
