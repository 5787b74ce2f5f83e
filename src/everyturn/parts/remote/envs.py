"""Ticks from the clients that have asked: each episode of theirs is one environment."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.envs.adapter import NOT_AGENTS, Answer
from everyturn.core.envs.infos import numbers_in
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.slots import Seating, SlottedEnvs
from everyturn.core.envs.tick import (
    Actions,
    Agent,
    Arrivals,
    Info,
    Observations,
    SeedOf,
    Terms,
    Tick,
    checked_observations,
)
from everyturn.core.spaces.changing import check_changing
from everyturn.core.spaces.layout import Array, Space
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError, UsageError, suggest, whole_number
from everyturn.parts.datasets.codebook import Codebook
from everyturn.parts.remote.messages import LARGEST, Act, End, Reward
from everyturn.parts.remote.server import Address, Reply
from everyturn.parts.remote.sessions import Session, Sessions
from everyturn.parts.serving.histories import Histories

MAX_CLIENTS = 256
MOST_AGENTS = 4096  # at once in one episode, with those that can still be paid after their end
_MOST_CLIENTS, _HINT_AFTER = 10_000, 30
_ONE_PLACE, _NOBODY = np.zeros(1, np.int64), np.zeros(0, np.int64)


class Clients:
    """Where they call, who their agents are, and their limits. It stands in for a group of envs."""

    objects: Sequence[Any] = ()

    def __init__(
        self,
        address: Address,
        spaces_of: Callable[[Agent], tuple[Space, Space]],
        agents: Sequence[Agent],
        max_clients: int,
        timeout: float,
    ) -> None:
        self.address, self._spaces_of, self.agents = address, spaces_of, list(agents)
        self.size, self.timeout = whole_number("max_clients", max_clients, 1), timeout
        if self.size > _MOST_CLIENTS:
            raise UsageError(f"max_clients is {_MOST_CLIENTS:,} at most, not {self.size:,}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout is a positive number of seconds, not {timeout!r:.60}.")

    def spaces(self, env: int, agent: Agent) -> tuple[Space, Space]:
        return self._spaces_of(agent)


class RemoteEnvs(SlottedEnvs):
    """It checks each call as that arrives, so no client can make the collector raise."""

    arriving = True
    until = math.inf  # on `time.monotonic`: when to stop waiting for requests

    def __init__(self, clients: Clients, keep_infos: bool, patience: int) -> None:
        super().__init__(clients, keep_infos, patience)  # type: ignore[arg-type]
        self._address, self._declared = clients.address, set(clients.agents)
        self.sessions = Sessions(self.size, clients.timeout, keep_infos, self._check)
        self.faults = self.sessions.faults
        self.playing: dict[int, Session] = {}  # by environment, from their first tick on
        self._leaving: list[Session] = []  # which the collector got last

    def listen(self, terms: Terms) -> None:
        self._terms, self._hint_at = terms, time.monotonic() + _HINT_AFTER
        self.sessions.listen(self._address)

    def reset(self, seed_of: SeedOf) -> Tick:
        """Episodes begin when their clients ask."""
        if (seed := seed_of(0)) is not None:
            self.sessions.seeds = np.random.default_rng(seed)
        self.sessions.forget()
        self.playing, self._leaving = {}, []
        return self._scatter(_NOBODY, [])

    def arrived(self, actions: Sequence[Actions], most: int) -> Arrivals | None:
        sessions = self.sessions
        if not sessions.server:
            raise UsageError(
                "A Remote's episodes are played by its clients, so only a trainer or a Runner can "
                "take it. To score or record a policy there, run everyturn serve RUN --log FOLDER."
            )
        self._deliver(actions)
        while self._leaving:
            self.playing.pop((session := self._leaving.pop()).env, None)
            sessions.release(session)
        while (now := time.monotonic()) < self.until:
            sessions.poll(0 if sessions.ready else min(0.2, self.until - now))
            if sessions.ready:
                break
            if now > self._hint_at and self.until == math.inf:
                self._hint_at = math.inf
                warnings.warn(f"No client has asked at {self._address.url} yet.", stacklevel=2)
        return self._arrivals(most) if sessions.ready else None

    def _deliver(self, actions: Sequence[Actions]) -> None:
        given: dict[int, dict[Agent, Any]] = {}
        for spaces, places, columns in actions:
            values = spaces.actions.unstack(columns, len(places))
            if book := Codebook.required_by(spaces):
                values = [book.answers(columns, row) for row in range(len(places))]
            for place, action in zip(places.tolist(), values, strict=True):
                given.setdefault(place % self.size, {})[self._agent_at[place]] = action
        for env, chosen in given.items():
            if self.sessions.is_running(session := self.playing[env]):
                reply = Reply.of({"actions": [chosen[agent] for agent in session.asking]})
                self.sessions.answer(session, reply)

    def _arrivals(self, most: int) -> Arrivals:
        going_on, beginning, lost = dict[int, Answer](), dict[int, Answer](), list[int]()
        self._hint_at = math.inf
        while self.sessions.ready and len(going_on) < most:
            session, answer, is_lost = self.sessions.ready.popleft()
            if answer and session.begun:
                going_on[session.env] = answer
            elif answer and answer.obs:
                session.begun, self.playing[session.env] = True, session
                beginning[session.env], self._seatings[session.env] = answer, Seating()
            lost += [session.env] * (is_lost and session.begun)
            self._leaving += [session] * (is_lost or bool(answer and answer.over))
        return Arrivals(self._tick_of(going_on), self._tick_of(beginning), lost)

    def _tick_of(self, answers: dict[int, Answer]) -> Tick | None:
        return self._scatter(np.array([*answers]), [*answers.values()]) if answers else None

    def _check(self, session: Session, call: Act | Reward | End) -> None:
        agent = call.agent
        seating = self._seatings[session.env] if session.begun else Seating()
        if agent in NOT_AGENTS or (self.agents and not (agent is None or agent in self._declared)):
            hint = suggest(agent, self.agents) if self.agents else "That id is reserved."
            raise EnvError(f"There is no agent {agent!r}. {hint}")
        if isinstance(call, Reward):
            late = call.amount and agent in seating.ended and agent not in seating.places
            if late and not self._terms.drops_late:
                raise EnvError(
                    f"Agent {agent!r} is paid over late_rewards={self._patience} decisions after "
                    "its end, when its last step has closed."
                )
            session.paid[agent] = paid = session.paid.get(agent, 0.0) + abs(call.amount)
            if paid > LARGEST:
                raise EnvError(f"Agent {agent!r} is paid over {LARGEST:.0e} in one step.")
        elif isinstance(call, End) and call.obs is None:
            (call.info or {}).pop(MASK, None)  # it has no observation to go with
            playing = session.calls.playing
            for each in playing if agent is None else [agent] * (agent in playing):
                self._require_numbers(self._terms.actor_of(each, self.spaces(each)), each, call)
        elif agent is not None:
            session.newcomers += agent not in seating.places
            if len(seating.places) + session.newcomers > MOST_AGENTS:
                raise EnvError(f"An episode can have {MOST_AGENTS:,} agents at once.")
            actor = self._terms.actor_of(agent, self.spaces(agent))
            if agent in session.calls.playing:
                self._require_numbers(actor, agent, call)
            if isinstance(call, Act):
                session.paid.pop(agent, None)
            try:
                self._convert(session, call, actor)
            except (ValueError, TypeError, LookupError) as error:
                raise EnvError(f"Agent {agent!r}: {str(error).rstrip('.'):.1000}.") from None

    def _require_numbers(self, actor: Any, agent: Agent, call: Act | End) -> None:
        """Those that the agent's learner reads in the info with which a step closes."""
        for key in (name.partition("/")[2] for name in self._terms.columns_of(actor) or ()):
            if not abs(numbers_in(call.info).get(key, math.inf)) <= LARGEST:
                raise EnvError(
                    f"Agent {agent!r}: the run learns from the number {key!r}, so the info of each "
                    f"end, and of each act but the first, needs one within ±{LARGEST:.0e}."
                )

    def _convert(self, session: Session, call: Act | End, actor: Any) -> None:
        """Turn a call's observation and mask into arrays, which the agent's policy can take."""
        spaces, acts = self.spaces(call.agent), isinstance(call, Act)
        if (mask := getattr(call, "mask", None)) is not None:
            flat = type(mask) is list and mask and type(mask[0]) in (bool, int, float)
            call.info = (call.info or {}) | {MASK: np.array(mask) if flat else mask}
        if (book := Codebook.required_by(spaces)) and book.is_row(call.obs):
            batch = spaces.obs.split(book.observed(call.obs, batched=False)[0])
            (call.obs,) = spaces.obs.unstack(batch, 1)
        seen = checked_observations(spaces, _ONE_PLACE, [call.obs], [call.info or {}], acts, False)
        check_changing(spaces.changing, seen.obs, text=True)
        (call.obs,) = spaces.obs.unstack(seen.obs, 1)
        if acts and self._terms.timed and call.time is None is session.calls.time:
            raise EnvError("the run discounts by time, so each episode's first act needs a time")
        if self._terms.columns_of(actor) is not None and _overflows(actor, seen):
            raise EnvError(f"with normalize_obs=False, obs must lie within ±{LARGEST:.0e}")
        if acts:
            _try_out(actor, call.agent, seen)

    def last_infos(self, envs: Array, whole: bool) -> list[Mapping[Agent, Info]]:
        return [self.playing[env].calls.endings for env in envs.tolist()]

    def states(self, envs: Array) -> list[Any]:
        return [None]

    def call(self, method: MethodCall) -> list[Any]:
        raise UsageError("A Remote's simulators run in its clients, so they cannot be called.")

    def render(self) -> None:
        return None

    def close(self) -> None:
        self.sessions.close()


def _overflows(actor: Any, seen: Observations) -> bool:
    """Whether a network would learn from an enormous number just as it is."""
    raw = getattr(getattr(actor, "algorithm", None), "normalize_obs", None) is False
    return raw and any(
        x.dtype.kind == "f" and (abs(x) > np.float64(LARGEST)).any() for x in seen.obs
    )


def _try_out(actor: Any, agent: Agent, seen: Observations) -> None:
    """Raise for what fits the spaces, and does not suit the policy behind `actor`."""
    while hasattr(actor, "actor"):
        actor = actor.actor
    if getattr(actor, "masked", None) and seen.masks is None and not actor._trains:
        raise EnvError("the policy was trained with action masks, so act needs a mask")
    if getattr(actor, "pointing", None):  # its set may be empty, or too large
        trial = Histories(actor.variant(actor.name, False))
        trial.writer.act(trial.observe([agent], seen, np.zeros(1)), np.random.default_rng(0))
