"""A client for `et.Remote` and `everyturn serve`. This file needs only NumPy, and can be copied."""

import http.client
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import numpy as np

_ENCODER = json.JSONEncoder(default=lambda array: array.tolist(), separators=(",", ":"))
_RESEND_AFTER = 60  # seconds without a reply


class EpisodeLost(Exception):
    """The server has given up the episode, or was restarted."""


class Client:
    """Plays episodes for [a trainer or a served policy](remote.md), one at a time.

    `token` is by default the variable `EVERYTURN_TOKEN`. While the server is away or full, the
    client tries again for `wait` seconds, and then raises `ConnectionError`. A request that the
    server refuses raises `ValueError`, and one for a lost episode raises `Client.EpisodeLost`.
    """

    EpisodeLost = EpisodeLost

    def __init__(
        self, url: str = "http://127.0.0.1:7878", *, token: str | None = None, wait: float = 30.0
    ) -> None:
        parts, token = urlsplit(url), token or os.environ.get("EVERYTURN_TOKEN")
        if parts.scheme not in ("http", "https"):
            raise ValueError(f"The url must begin with http:// or https://, but it is {url!r}.")
        kind = http.client.HTTPConnection if parts.scheme == "http" else http.client.HTTPSConnection
        self._connection = kind(parts.netloc, timeout=_RESEND_AFTER)
        self._root = f"{parts.path.rstrip('/')}/v1/"
        self._url, self._wait, self._headers = url, wait, {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self._reached = self._gone = False  # whether the server ever answered, and has ceased to

    def run(
        self, function: Callable[..., Any], episodes: int | None = None, **env_args: Any
    ) -> list[Any]:
        """Call `function(sim, **env_args)` for each episode, and return the results.

        A lost episode is replaced by a new one. Without `episodes`, it plays until the server has
        gone, and keeps no results.
        """
        results: list[Any] = []
        while len(results) != episodes:
            try:
                with suppress(EpisodeLost):
                    with self.episode() as sim:
                        result = function(sim, **env_args)
                    results += [result] * (episodes is not None)
            except ConnectionError:
                if episodes is None and self._reached and self._gone:
                    break
                raise
        return results

    @contextmanager
    def episode(self) -> Iterator["RemoteSim"]:
        """Begin an episode, and give its `sim` to a `with` block, which must end all agents."""
        message = json.dumps({"nonce": os.urandom(16).hex()})
        sim = RemoteSim(self, **self._post("begin", message, self._wait))
        try:
            yield sim
        except Exception:
            with suppress(EpisodeLost, ValueError, OSError):  # it frees the episode's place
                sim._send(done=True, wait=0)
            raise
        sim._send(done=True)

    def _post(self, path: str, body: str, wait: float) -> Any:
        """The server answers a repeated request as it did the first time."""
        deadline = None
        for pause in itertools.chain([0, 0.01, 0.05], itertools.repeat(0.25)):
            sent = False
            try:
                self._connection.request("POST", self._root + path, body.encode(), self._headers)
                sent = True
                response = self._connection.getresponse()
                status, text = response.status, response.read().decode()
                if status != 429 and status < 500:
                    break
                problem, self._gone = text, status != 429
            except BaseException as error:
                self.close()
                if not isinstance(error, OSError | http.client.HTTPException):
                    raise
                if isinstance(error, TimeoutError) and wait and sent:
                    continue  # a trainer may take long to learn
                problem, self._gone = str(error), True
            if (deadline := deadline or time.monotonic() + wait) < time.monotonic():
                raise ConnectionError(f"No answer from {self._url} in {wait:g} seconds: {problem}")
            time.sleep(pause)
        self._reached, self._gone = True, False
        if status != 200:
            raise (EpisodeLost if status == 410 else ValueError)(json.loads(text)["error"])
        return json.loads(text)

    def close(self) -> None:
        """Close the connection. A later call opens it again."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RemoteSim:
    """The calls of a `Simulation`'s `sim`. Rewards and ends travel with the next decision."""

    def __init__(self, client: Client, episode: str, seed: int, **_: Any) -> None:
        self.seed, self._client, self._episode = seed, client, episode
        self._step, self._calls = 0, list[str]()

    def act(
        self, agent: Any, obs: Any, *, mask: Any = None, info: Any = None, time: Any = None
    ) -> Any:
        return self.act_all({agent: obs}, masks={agent: mask}, infos={agent: info}, time=time)[
            agent
        ]

    def act_all(
        self, obs: Mapping[Any, Any], *, masks: Any = None, infos: Any = None, time: Any = None
    ) -> dict[Any, Any]:
        masks, infos = masks or {}, infos or {}
        for agent in {*masks, *infos} - obs.keys():
            raise ValueError(f"Agent {agent!r} has a mask or an info, but no observation.")
        for agent, each in obs.items():
            self._add(
                "act", agent, obs=each, mask=masks.get(agent), info=infos.get(agent), time=time
            )
        return dict(zip(obs, map(_with_arrays, self._send()), strict=True)) if obs else {}

    def reward(self, agent: Any, amount: float, *, time: Any = None) -> None:
        self._add("reward", agent, amount=float(amount), time=time)

    def end(
        self,
        agent: Any = None,
        obs: Any = None,
        *,
        truncated: bool = False,
        info: Any = None,
        time: Any = None,
    ) -> None:
        self._add("end", agent, obs=obs, truncated=bool(truncated), info=info, time=time)

    def _add(self, call: str, agent: Any, **fields: Any) -> None:
        given = {name: each for name, each in fields.items() if each is not None}
        self._calls.append(_ENCODER.encode({"call": call, "agent": agent} | given))

    def _send(self, done: bool = False, wait: float | None = None) -> list[Any]:
        calls, self._calls, self._step = ",".join(self._calls), [], self._step + 1
        head = f'"episode":"{self._episode}","step":{self._step - 1},"done":{str(done).lower()}'
        wait = self._client._wait if wait is None else wait
        return self._client._post("step", f'{{{head},"calls":[{calls}]}}', wait)["actions"]


def _with_arrays(value: Any) -> Any:
    """A list becomes an array if its items are alike, and otherwise a tuple."""
    if isinstance(value, dict):
        return {key: _with_arrays(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    items = tuple(map(_with_arrays, value))
    kinds = {(type(x), getattr(x, "dtype", 0), getattr(x, "shape", 0)) for x in items}
    alike = len(kinds) <= 1 and not any(isinstance(x, dict | tuple) for x in items[:1])
    return np.array(items) if alike else items
