"""The HTTP server: who may call it, and how requests reach the code that answers them."""

import asyncio
import hmac
import ipaddress
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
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

    def answer(self, reply: Reply) -> None:
        if not self.future.done():
            self.future.set_result(reply)


class Server:
    """It speaks HTTP only during `take`, in the caller's thread. Meanwhile requests wait in their
    sockets, and so form the next batch.
    """

    def __init__(self, address: Address, paths: Collection[str]) -> None:
        self._web: Any = require("aiohttp.web", "remote")
        self._paths, self._token = paths, address.token and f"Bearer {address.token}".encode()
        self._batch: list[Request] = []
        self._loop, self._aside = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        try:
            self._run(self._loop.run_until_complete, self._start(address))
        except OSError as error:
            self.close()
            raise UsageError(
                f"Cannot listen at {address.url}: {error}. If another server or trainer is there, "
                "close it or choose another port."
            ) from None

    def _run(self, method: Callable[..., Any], *arguments: Any) -> None:
        """A thread runs one event loop at a time, and a notebook's has one already."""
        if asyncio._get_running_loop():
            self._aside.submit(method, *arguments).result()
        else:
            method(*arguments)

    async def _start(self, address: Address) -> None:
        web = self._web
        server = web.Server(self._handle, access_log=None, auto_decompress=False)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, address.host, address.port, backlog=1024).start()
        address.port = self._runner.addresses[0][1]

    async def _handle(self, request: Any) -> Any:
        if not (reply := self._refusal(request)):
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # or the client waits
            try:
                body = await request.content.readexactly(request.content_length)
            except (asyncio.IncompleteReadError, ConnectionError):
                return self._web.Response(status=400)  # the client has gone
            if self._paths:
                self._loop.stop()  # after the other requests that are here already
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
        if not self._paths:
            return Reply.refusal(503, "The server stops.")
        if request.method != "POST" or request.path not in self._paths:
            return Reply.refusal(404, f"This server takes a POST to {' or '.join(self._paths)}.")
        if headers.get("Content-Type", "").partition(";")[0].strip().lower() != _JSON:
            return Reply.refusal(415, f"The header Content-Type must be {_JSON}.")
        if size is None:
            return Reply.refusal(411, "A request needs the header Content-Length.")
        if size > MOST_BYTES:
            return Reply.refusal(413, f"The message has {size:,} bytes, over {MOST_BYTES:,}.")
        return None

    def take(self, seconds: float) -> list[Request]:
        """Send the replies so far. Returns the new requests, after waiting so long for any."""
        timer = self._loop.call_later(seconds, self._loop.stop)
        try:
            self._run(self._loop.run_forever)
        finally:
            timer.cancel()
        found, self._batch = self._batch, []
        return found

    def close(self) -> None:
        self._run(self._close)
        self._aside.shutdown()

    def _close(self) -> None:
        self._paths = ()  # so that no request stops the loop again
        self._loop.run_until_complete(self._stop())
        self._loop.close()

    async def _stop(self) -> None:
        await self._runner.cleanup()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
