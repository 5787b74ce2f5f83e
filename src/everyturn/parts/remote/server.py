"""The HTTP server: who may call it, and how requests reach the thread that answers them."""

import asyncio
import hmac
import ipaddress
import os
import queue
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import to_json

from everyturn.errors import UsageError, require, whole_number

PORT = 7878
MOST_BYTES = 16 * 2**20
TOKEN = "EVERYTURN_TOKEN"  # the variable of the environment
_JSON = "application/json"


@dataclass
class Address:
    """Where a server listens. The port 0 becomes a free one when that first starts."""

    host: str = "127.0.0.1"
    port: int = PORT
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.host = "127.0.0.1" if self.host == "localhost" else str(self.host)
        self.token = self.token or os.environ.get(TOKEN) or None
        if whole_number("port", self.port) > 65_535:
            raise UsageError(f"port is 65,535 at most, not {self.port}.")
        if self.token and not (len(self.token) >= 16 and self.token.isascii()):
            raise UsageError("A token needs 16 ASCII characters or more.")
        if not (self.token or _is_loopback(self.host)):
            raise UsageError(
                f"Other machines could reach {self.host!r}, so the server needs a token. Set the "
                f"variable {TOKEN} to a secret, for the server and for its clients."
            )

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return host in ("127.0.0.1", "localhost") or ipaddress.ip_address(host).is_loopback
    return False


class Reply(NamedTuple):
    status: int
    body: bytes

    @staticmethod
    def of(content: Any, status: int = 200) -> "Reply":
        return Reply(status, to_json(content, fallback=lambda array: array.tolist()))

    @staticmethod
    def refusal(status: int, message: object) -> "Reply":
        return Reply.of({"error": str(message)}, status)


class Request(NamedTuple):
    path: str
    body: bytes
    future: "asyncio.Future[Reply]"


class Server:
    """A thread of its own speaks HTTP. One other thread calls `take` and `answer`.

    Requests and replies cross in batches, so a busy server pays for few changes of thread.
    """

    def __init__(self, address: Address, paths: Collection[str]) -> None:
        self._web: Any = require("aiohttp.web", "remote")
        self._paths, self._token = paths, address.token and f"Bearer {address.token}".encode()
        self._inbox: queue.SimpleQueue[list[Request]] = queue.SimpleQueue()
        self._batch: list[Request] = []
        self._replies: list[tuple[Request, Reply]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(address), self._loop).result()
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot listen at {address.url}: {error}. If another server or trainer is there, "
                "close it or choose another port."
            ) from None

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._stop())
        self._loop.close()

    async def _start(self, address: Address) -> None:
        web = self._web
        server = web.Server(self._handle, access_log=None, auto_decompress=False)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, address.host, address.port, backlog=1024).start()
        address.port = self._runner.addresses[0][1]

    async def _handle(self, request: Any) -> Any:
        if not (reply := self._refusal(request)):
            try:
                body = await request.content.readexactly(request.content_length)
            except (asyncio.IncompleteReadError, ConnectionError):
                return self._web.Response(status=400)  # the client has gone
            if not self._batch:
                self._loop.call_soon(self._hand_over)
            self._batch.append(Request(request.path, body, future := self._loop.create_future()))
            reply = await future
        return self._web.Response(status=reply.status, body=reply.body, content_type=_JSON)

    def _refusal(self, request: Any) -> Reply | None:
        headers, size = request.headers, request.content_length
        if "Origin" in headers:
            return Reply.refusal(403, "A web page may not call this server.")
        if self._token:
            given = headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._token):
                return Reply.refusal(401, "The header Authorization must be Bearer and the token.")
        elif not _is_loopback(_without_port(headers.get("Host", ""))):
            # A page can point its own domain at this machine, but it cannot change the name.
            return Reply.refusal(403, "Without a token, the Host must be localhost or 127.0.0.1.")
        if request.method != "POST" or request.path not in self._paths:
            return Reply.refusal(404, f"This server takes a POST to {' or '.join(self._paths)}.")
        if headers.get("Content-Type", "").partition(";")[0].strip().lower() != _JSON:
            return Reply.refusal(415, f"The header Content-Type must be {_JSON}.")
        if size is None:
            return Reply.refusal(411, "A request needs the header Content-Length.")
        if size > MOST_BYTES:
            return Reply.refusal(413, f"The message has {size:,} bytes, over {MOST_BYTES:,}.")
        return None

    def _hand_over(self) -> None:
        self._inbox.put(self._batch)
        self._batch = []

    def take(self, seconds: float) -> list[Request]:
        """Send the replies so far. Returns the new requests, after waiting so long for any."""
        self.send()
        found = []
        with suppress(queue.Empty):
            found = self._inbox.get(timeout=seconds)
            while True:
                found += self._inbox.get_nowait()
        return found

    def answer(self, request: Request, reply: Reply) -> None:
        self._replies.append((request, reply))

    def send(self) -> None:
        if self._replies:
            self._loop.call_soon_threadsafe(_settle, self._replies)
            self._replies = []

    def close(self) -> None:
        self.send()
        self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # which may collect a dropped trainer
            self._thread.join()

    async def _stop(self) -> None:
        await self._runner.cleanup()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()


def _settle(replies: list[tuple[Request, Reply]]) -> None:
    for request, reply in replies:
        if not request.future.done():
            request.future.set_result(reply)
