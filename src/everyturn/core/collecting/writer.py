"""One actor's log, and the writes of its columns of values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor
from everyturn.core.collecting.rollout import ActorLog
from everyturn.core.envs.tick import Info, Observations
from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import STATE_PLACE, Log
from everyturn.core.experience.views import View, Views
from everyturn.core.spaces.layout import Array, Layout, objects
from everyturn.core.spaces.masks import MASK

_CALL = 32  # a call of an actor costs about as much as this many rows
_WORTH_COMPILING = 512 * _CALL


class LogWriter:
    """`views` are read by the rollout's batch, beside those that the actor reads itself.

    `compile` is the trainer's setting. With None, the actor is compiled after a fixed amount of
    work, so that a seed still gives one result.
    """

    def __init__(
        self,
        actor: Actor,
        views: Mapping[str, View] | None,
        ids: Ids,
        noise_seed: int = 0,
        compile: bool | None = False,
    ) -> None:
        self.actor = actor
        self.compiled: Any = None
        self._patience = {None: _WORTH_COMPILING, True: _CALL, False: math.inf}[compile]
        self._rows_left = self._patience
        self.log = Log(actor.spaces.obs, actor.sampled, ids=ids)
        self.log.noise_seed = noise_seed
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

    def part(self, log: Log) -> ActorLog:
        return ActorLog(self.actor.name, log, self.views, self.altered)

    def lend(self) -> ActorLog:
        """The log itself, which must not change until `take_back`."""
        self.log.lent_steps = self.log.closed()
        return self.part(self.log)

    def take_back(self) -> None:
        """The steps that were lent are history, as after a cut."""
        log = self.log
        log.status[log.lent_steps], log.lent_steps = rules.HISTORY, None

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
        if isinstance(info, np.void):
            log.extras[INFOS][row] = info
            return
        mask = (log.extras[INFOS][row] if INFOS in log.extras else None) or {}
        log.write_extra(INFOS, np.array([row]), objects([{**info, **mask}]))

    def refresh(self, checking: bool = True) -> None:
        """Take account of the actor's schedules and, if `checking`, of changes to its network."""
        if self.compiled and not self.compiled.refreshed(checking):
            self._compile_later()

    def _compile_later(self) -> None:
        """An actor that keeps changing must not spend its time on being compiled."""
        self.compiled, self._patience = None, 2 * self._patience
        self._rows_left = self._patience

    def act(self, rows: Array, rng: np.random.Generator) -> list[Array]:
        """Open a step at each of `rows`. Returns the actions to send, one array per leaf."""
        log = self.log
        if self.compiled:
            if (sent := self.compiled.act(log, rows)) is not None:
                rules.act(log.status, rows)
                return sent
            self._compile_later()
        sampled, sent, extras = self.actor.act(log, rows, rng)
        self.altered |= sent is not sampled
        for leaf, values in enumerate(sampled):
            log.actions[leaf][rows] = values
        for name, values in extras.items():
            log.write_extra(name, rows, values)
        rules.act(log.status, rows)
        self._rows_left -= _CALL + len(rows)
        if self._rows_left <= 0:
            self.compiled, self._rows_left = self.actor.compiled(log, len(rows)), math.inf
        return sent
