"""One actor's log, and the writes of its columns of values."""

from collections.abc import Mapping

import numpy as np

from everyturn.core.collecting.actors import Actor
from everyturn.core.envs.tick import Info, Observations
from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import STATE_PLACE, Log
from everyturn.core.experience.views import View, Views
from everyturn.core.spaces.layout import Array, Layout, objects
from everyturn.core.spaces.masks import MASK


class LogWriter:
    """`views` are read by the rollout's batch, beside those that the actor reads itself."""

    def __init__(self, actor: Actor, views: Mapping[str, View] | None, ids: Ids) -> None:
        self.actor = actor
        self.log = Log(actor.spaces.obs, actor.sampled, ids=ids)
        for name, space in actor.outputs.items():
            self.log.extras[name] = Layout(space).zeros(self.log.capacity)[0]
        views = {**actor.views, **(views or {})}
        self.views = Views(views, actor.spaces.obs, actor.sampled, actor.outputs)
        self.history = max(actor.history, self.views.history)
        self.altered = False  # whether an environment got other actions than the log holds

    def cut(self, heads: Array) -> tuple[Log, Array]:
        """Hand over the log, and go on with its successor. Also returns where `heads` lie there."""
        log = self.log
        self.log, heads = log.cut(heads, self.history)
        if log.actor_states:
            log.actor_states = ()
            del log.extras[STATE_PLACE]
        return log, heads

    def store(self, rows: Array | slice, seen: Observations) -> None:
        """Put observations in the new `rows`."""
        log = self.log
        for leaf, values in enumerate(seen.obs):
            log.obs[leaf][rows] = values
        if seen.masks is not None:
            log.write_extra(MASK, rows, seen.masks)
        if seen.infos is not None:
            log.write_extra(INFOS, rows, seen.infos)

    def store_last_info(self, step: int, info: Info) -> None:
        """For an agent that ended with no observation. The repeated one keeps its own mask."""
        log, row = self.log, self.log.next[step]
        old = (log.extras[INFOS][row] if INFOS in log.extras else None) or {}
        mask = {MASK: old[MASK]} if MASK in old else {}
        log.write_extra(INFOS, np.array([row]), objects([{**info, **mask}]))

    def act(self, rows: Array, rng: np.random.Generator) -> list[Array]:
        """Open a step at each of `rows`. Returns the actions to send, one array per leaf."""
        log = self.log
        sampled, sent, extras = self.actor.act(log, rows, rng)
        self.altered |= sent is not sampled
        for leaf, values in enumerate(sampled):
            log.actions[leaf][rows] = values
        for name, values in extras.items():
            log.write_extra(name, rows, values)
        rules.act(log.status, rows)
        return sent
