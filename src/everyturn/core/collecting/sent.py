"""Keeping the actions that environments got, beside those that a policy sampled."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice, MappingForEpisode, PolicyMapping
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.writer import LogWriter
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array


class Noting(Actor):
    """Also logs what the environment got. The `actor`'s views go on reading what it sampled."""

    def __init__(self, actor: Actor) -> None:
        super().__init__(actor.name, actor.spaces)
        self.actor, self.sampled, self.outputs = actor, actor.sampled, actor.outputs
        self.history, self.views = actor.history, actor.views
        self.columns = [f"sent {i}" for i in range(len(actor.spaces.actions.leaves))]

    def playing_in(self, envs: Envs) -> "Noting":
        return Noting(self.actor.playing_in(envs))

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        sampled, sent, extras = choice = self.actor.act(log, rows, rng)
        if sent is sampled:
            return choice
        return Choice(sampled, sent, {**extras, **dict(zip(self.columns, sent, strict=True))})


def noting(mapping: PolicyMapping) -> MappingForEpisode:
    """The matchmaker that always gives `mapping`, with each actor in a `Noting`."""
    wrapped = functools.cache(Noting)

    def noted(agent: Any, spaces: Any) -> Actor:
        return wrapped(mapping(agent, spaces))

    return lambda number, rng: noted


def separated(rollout: Rollout, writers: Iterable[LogWriter]) -> Rollout:
    """The rollout of `Noting` actors without their notes, which become its `_as_sent`."""
    sampled, sent = [], []
    for part, writer in zip(rollout._parts, writers, strict=True):
        actor: Any = writer.actor
        log = part.log.sharing()
        notes = [log.extras.pop(name) for name in actor.columns if name in log.extras]
        other = log.sharing()
        other.action_layout = actor.spaces.actions
        other.actions = notes or [
            column.astype(leaf.dtype, copy=False)
            for leaf, column in zip(other.action_layout.leaves, log.actions, strict=True)
        ]
        sampled.append(part._replace(log=log, altered=bool(notes)))
        sent.append(part._replace(log=other, altered=False))
    as_sent = dataclasses.replace(rollout, _parts=sent)
    return dataclasses.replace(rollout, _parts=sampled, _as_sent=as_sent)
