"""The clients' episodes: their requests, each taken once, as the answers that a step would give."""

import hashlib
import heapq
import secrets
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from everyturn.core.envs.adapter import Answer
from everyturn.core.envs.tick import Agent
from everyturn.errors import EnvError, UsageError
from everyturn.parts.adapters.calls import Calls
from everyturn.parts.remote import messages
from everyturn.parts.remote.messages import Act, End, Reward, Step, parsed
from everyturn.parts.remote.server import Address, Reply, Request, Server

MOST_CALLS = 1_000_000  # between two decisions of an episode
_REMEMBERED = 10_000  # episodes that are over, whose last reply can still be repeated
_ANEW = "Begin a new episode."
_NO_ACTIONS = Reply.of({"actions": []})


@dataclass(slots=True)
class Session:
    """One episode of one client, which has the environment `env` to itself."""

    id_: str
    env: int
    seed: int
    calls: Calls
    heard: float  # when it got its last reply
    step: int = -1  # of its latest request
    reply: Reply | None = None  # to that request
    waiting: list[Request] = field(default_factory=list)  # for that reply, with any repeats
    asking: list[Agent] = field(default_factory=list)
    begun: bool = False  # whether it has had a tick
    pending: int = 0  # calls since the latest tick
    has_ends: bool = False  # among those
    newcomers: int = 0  # agents that those calls bring
    paid: dict[Agent, float] = field(default_factory=dict)  # the sizes of open steps' rewards


# It sees each call first. It raises for one that the collector would refuse, or else may convert.
Check: TypeAlias = Callable[[Session, Act | Reward | End], None]


class Sessions:
    """`ready` has the ticks that wait for the collector, each with whether its episode is lost.

    A lost one has an answer only if some agents had ended before. `routes` may get other paths.
    """

    def __init__(self, size: int, timeout: float, keep_infos: bool, check: Check) -> None:
        self._timeout, self._keep_infos, self._check = timeout, keep_infos, check
        self.routes: dict[str, Callable[[Request], Reply | None]]
        self.routes = {messages.BEGIN: self._begin, messages.STEP: self._step}
        self.ready: deque[tuple[Session, Answer | None, bool]] = deque()
        self.faults: Counter[str] = Counter()
        self.seeds = np.random.default_rng()
        self.server: Server | None = None
        self._size, self._free = size, list(range(size))
        self._running: dict[str, Session] = {}
        self._over: OrderedDict[str, tuple[int, Reply]] = OrderedDict()
        self._now = self._looked = 0.0

    def listen(self, address: Address) -> None:
        self.server = Server(address, self.routes)

    def poll(self, seconds: float) -> None:
        """Send the replies so far, and take what has come or comes in so many seconds."""
        assert self.server
        for request in self.server.take(seconds):
            try:
                reply = self.routes[request.path](request)
            except UsageError as error:
                reply = Reply.refusal(400, error)
                self.faults["refused_requests"] += 1
            if reply:
                request.answer(reply)
        if (passed := time.monotonic() - self._looked) > 0.1:
            # A client is not late for the time in which nobody listened.
            self._now, self._looked = self._now + min(passed, 0.5), self._looked + passed
            for session in [*self._running.values()]:
                if self._now - session.heard > self._timeout and not session.waiting:
                    cause = f"This episode sent nothing for {self._timeout:g} seconds. {_ANEW}"
                    self.lose(session, Reply.refusal(410, cause), session.step + 1)

    def _begin(self, request: Request) -> Reply:
        nonce = parsed(messages.Begin, request.body or b"{}").nonce or secrets.token_hex(16)
        if (id_ := hashlib.sha256(nonce.encode()).hexdigest()[:24]) in self._over:
            return Reply.refusal(410, f"The episode with this nonce is over. {_ANEW}")
        if id_ not in self._running:
            if not self._free:
                return Reply.refusal(429, f"The server has its {self._size:,} episodes at once.")
            env, seed = heapq.heappop(self._free), int(self.seeds.integers(2**31))
            self._running[id_] = Session(id_, env, seed, Calls(self._keep_infos), self._now)
        return Reply.of({"episode": id_, "seed": self._running[id_].seed})

    def _step(self, request: Request) -> Reply | None:
        message: Any
        content: Step | EnvError
        try:
            message = content = parsed(Step, request.body)
        except EnvError as error:
            content = error
            try:
                message = parsed(messages.Sender, request.body)
            except EnvError:
                raise error from None
        if not (session := self._running.get(message.episode)):
            step, reply = self._over.get(message.episode, (None, _NO_ACTIONS))
            cause = "This episode is over, or the server was restarted."
            return reply if step == message.step else Reply.refusal(410, f"{cause} {_ANEW}")
        if message.step == session.step >= 0:
            session.waiting += [request] * (not session.reply)
            return session.reply
        if message.step != session.step + 1 or session.waiting:
            expected = session.step + (not session.waiting)
            return Reply.refusal(409, f"This episode is at step {expected}, not {message.step}.")
        session.step, session.reply, session.waiting = message.step, None, [request]
        try:
            if isinstance(content, EnvError):
                raise content
            self._take(session, content)
        except UsageError as error:
            self.refuse(session, error)
        return None

    def _take(self, session: Session, message: Step) -> None:
        calls, acts = session.calls, list[Any]()
        session.pending += len(message.calls)
        if session.pending > MOST_CALLS:
            raise EnvError(f"There are over {MOST_CALLS:,} calls between two decisions.")
        for call in message.calls:
            self._check(session, call)
            if type(call) is Act:
                acts.append(call)
            elif acts:
                raise EnvError("Rewards and ends must come before the request's calls of act.")
            elif type(call) is Reward:
                calls.reward(call.agent, call.amount, call.time)
            elif type(call) is End:
                calls.end(call.agent, call.obs, call.truncated, call.info, call.time)
                session.has_ends = True
        if acts:
            obs, times = {x.agent: x.obs for x in acts}, {x.time for x in acts} - {None}
            if len(obs) < len(acts) or len(times) > 1 or message.done:
                raise EnvError(
                    "The calls of act in one request need different agents and one time, and "
                    "such a request cannot be done."
                )
            infos = {each.agent: each.info for each in acts if each.info}
            self.ready.append(
                (session, calls.ask(obs, None, infos, next(iter(times), None)), False)
            )
            session.asking, session.has_ends = [*obs], False
            session.pending = session.newcomers = 0
        elif message.done:
            self.ready.append((session, calls.finish(), False))
            self._close(session, _NO_ACTIONS, session.step)
        else:
            self.answer(session, _NO_ACTIONS)

    def answer(self, session: Session, reply: Reply) -> None:
        for request in session.waiting:
            request.answer(reply)
        session.reply, session.waiting, session.heard = reply, [], self._now

    def refuse(self, session: Session, error: object) -> None:
        self.faults["refused_requests"] += 1
        self.lose(session, Reply.refusal(400, error), session.step)

    def lose(self, session: Session, reply: Reply, step: int) -> None:
        """Give up an episode. Its request number `step` gets the `reply`."""
        last = session.calls.ask({}) if session.has_ends and session.begun else None
        self.ready.append((session, last, True))
        self.faults["lost_episodes"] += 1
        self._close(session, reply, step)

    def lose_all(self) -> None:
        for session in [*self._running.values()]:
            self.lose(
                session,
                Reply.refusal(410, f"The server gave up this episode. {_ANEW}"),
                session.step,
            )

    def forget(self) -> None:
        """The collector starts anew, so the clients must too."""
        self.lose_all()
        self.ready.clear()
        self._free = list(range(self._size))

    def is_running(self, session: Session) -> bool:
        return session.id_ in self._running

    def _close(self, session: Session, reply: Reply, step: int) -> None:
        self.answer(session, reply)
        del self._running[session.id_]
        self._over[session.id_] = step, reply
        if len(self._over) > _REMEMBERED:
            self._over.popitem(last=False)

    def release(self, session: Session) -> None:
        """The collector is done with it, so its environment is free."""
        heapq.heappush(self._free, session.env)

    def close(self) -> None:
        server, self.server = self.server, None
        if server:
            server.close()
