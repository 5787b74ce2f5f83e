"""One actor's log, and the agents that are writing to it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.adapter import Agent, Info
from everyturn.envs.state import InfoWithState
from everyturn.errors import EnvError
from everyturn.experience import rules
from everyturn.experience.log import GLOBAL_STATE, INFOS, Log
from everyturn.experience.views import View, Views
from everyturn.sampling.actors import Actor
from everyturn.sampling.rollout import Part
from everyturn.spaces.layout import Array, BadValueError, Layout, Tree, objects
from everyturn.spaces.masks import MASK


class Checked(NamedTuple):
    """N observations that are fit to be written."""

    obs: list[Array]
    extras: dict[str, Array]


def broken(agent: Agent, step: int, problem: object) -> EnvError:
    return EnvError(f"Agent {agent!r} at step {step} of its episode: {problem}.")


class Track:
    """Each agent of a running episode has a slot here. The methods take arrays of slots.

    `now` is the tick of each slot's episode. `pay` and `observe` also take one slot as an int,
    with scalars for the rest, which is several times quicker than arrays of one.
    """

    def __init__(self, actor: Actor, views: Mapping[str, View] | None, keep_infos: bool) -> None:
        self.actor, self._keep_infos = actor, keep_infos
        self.log = Log(actor.spaces.obs, actor.sampled)
        for name, space in actor.outputs.items():
            self.log.extras[name] = Layout(space).zeros(self.log.capacity)[0]
        views = {**actor.views, **(views or {})}
        self.views = Views(views, actor.spaces.obs, actor.sampled, actor.outputs)
        self._history = max(actor.history, self.views.history)
        self.heads = np.zeros(0, np.int64)
        self._blank = Log(actor.spaces.obs, actor.sampled, 1)  # row `slot + 1` starts a slot's rows
        self._free: list[int] = []

    @property
    def idle(self) -> bool:
        return len(self._free) == len(self.heads)

    def claim(self) -> int:
        """A free slot."""
        if not self._free:
            count = len(self.heads)
            self._blank.append(count + 1)
            self.heads = np.concatenate([self.heads, np.zeros(count + 1, np.int64)])
            self._free = list(range(2 * count, count - 1, -1))
        return self._free.pop()

    def assign(self, slots: Any, episode: Any, rank: int, eps_id: Any, agent: Agent) -> None:
        """Give `slots` to an agent that has yet to observe."""
        blank, rows = self._blank, slots + 1
        blank.episode[rows], blank.rank[rows] = episode, rank
        blank.eps_id[rows], blank.agent_id[rows] = eps_id, agent
        self.heads[slots] = 0

    def free(self, slot: int) -> None:
        self.heads[slot] = 0
        self._free.append(slot)

    def check(
        self,
        obs: Sequence[Tree] | Tree,
        infos: Sequence[Info],
        must_act: Any,
        batched: bool = False,
    ) -> Checked:
        """Raises BadValueError. `infos` has one entry for each observation, or none."""
        spaces = self.actor.spaces
        columns, extras = spaces.stack(obs, batched), {}
        masks = spaces.legal(columns, infos, must_act)
        if masks is not None:
            extras[MASK] = masks
        if infos and type(infos[0]) is InfoWithState:
            extras[GLOBAL_STATE] = _states(infos, self.log.extras.get(GLOBAL_STATE))
        if self._keep_infos and any(infos):
            extras[INFOS] = objects(infos)
        return Checked(columns, extras)

    def pay(self, slots: Any, rewards: Any, now: Any) -> Any:
        """Returns which rewards found an open step."""
        return rules.pay(self.log, self.heads[slots], rewards, now)

    def observe(self, slots: Any, checked: Checked, now: Any) -> None:
        log, blank, one = self.log, self._blank, type(slots) is int
        new = log.grow(1 if one else len(slots))
        rows = new.start if one else np.arange(new.start, new.stop)
        blanks = slots + 1
        log.numbers[new] = blank.numbers[blanks] if one else blank.numbers.take(blanks, axis=0)
        log.objects[new] = blank.objects[blanks] if one else blank.objects.take(blanks, axis=0)
        for column, values in zip(log.obs, checked.obs, strict=True):
            column[new] = values
        for name, values in checked.extras.items():
            log.write_extra(name, new, values)
        rules.observe(log, self.heads[slots], rows, now)
        self.heads[slots] = rows

    def end(
        self, slots: Array, terminated: Array, now: Array, hold: bool = False, infos: Any = ()
    ) -> None:
        """With `hold`, the last steps collect rewards until `release`.

        `infos` has, for each slot, the info that came with no final observation, or None.
        """
        finals = rules.end(self.log, self.heads[slots], terminated, now, self.log.repeat)
        for row, info in zip(finals, infos if self._keep_infos else (), strict=False):
            if info:  # the repeated observation keeps its own mask and state
                old = (self.log.extras[INFOS][row] if INFOS in self.log.extras else None) or {}
                keys = (MASK, GLOBAL_STATE) if type(old) is InfoWithState else (MASK,)
                kept = {key: old[key] for key in keys if key in old}
                self.log.write_extra(INFOS, np.array([row]), objects([{**info, **kept}]))
        self.heads[slots] = rules.hold(self.log, finals) if hold else 0

    def release(self, slots: Array) -> None:
        rules.release(self.log, self.heads[slots])

    def act(self, slots: Array, rng: np.random.Generator) -> list[Array]:
        """Open a step for each slot. Returns the actions to send, one array per leaf."""
        log, rows = self.log, self.heads[slots]
        sampled, sent, extras = self.actor.act(log, rows, rng)
        for column, values in zip(log.actions, sampled, strict=True):
            column[rows] = values
        for name, values in extras.items():
            log.write_extra(name, rows, values)
        rules.act(log, rows)
        return sent

    def cut(self) -> Part:
        """Hand over the log, and go on with a successor."""
        part = Part(self.actor.name, self.log, self.views)
        self.log, self.heads = self.log.cut(self.heads, self._history)
        return part


def _states(infos: Sequence[Info], earlier: Array | None) -> Array:
    width = len(infos[0][GLOBAL_STATE]) if earlier is None else earlier.shape[1]
    for index, info in enumerate(infos):
        if len(info[GLOBAL_STATE]) != width:
            raise BadValueError(index, (), f"no longer has {width} entries").within("state()")
    states = np.array([info[GLOBAL_STATE] for info in infos])
    for index in np.flatnonzero(~np.isfinite(states).all(axis=1)).tolist():
        raise BadValueError(index, (), "holds NaN or infinity").within("state()")
    return states
