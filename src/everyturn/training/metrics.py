"""The counts and recent returns of a run, and its rows of metrics."""

import json
import os
import tempfile
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from everyturn.envs.infos import means_of
from everyturn.sampling.rollout import Rollout
from everyturn.storage.files import FilePath
from everyturn.storage.json_text import json_text
from everyturn.storage.ownership import METRICS

_WINDOW = 100  # episodes
_MOST_BYTES = 2**22  # of rows in memory; more move to a temporary file


def _window() -> deque[float]:
    return deque(maxlen=_WINDOW)


def _mean(values: Collection[float]) -> float | None:
    return fmean(values) if values else None


class Metrics:
    def __init__(self) -> None:
        self.env_steps = self.agent_steps = self.episodes = 0
        self.seconds = 0.0
        self.faults: Counter[str] = Counter()
        self._lines = tempfile.SpooledTemporaryFile(_MOST_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._lines.close)
        self._steps: Counter[str] = Counter()
        self._returns, self._lengths = _window(), _window()
        self._returns_of: dict[str, deque[float]] = defaultdict(_window)
        self._numbers: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)

    def count(self, rollout: Rollout, trained: Collection[str], frozen: Collection[str]) -> None:
        """A league's snapshots, which come and go, count in `agent_steps` alone."""
        self.env_steps += rollout.env_steps
        self.episodes += len(rollout._results)
        for actor, steps in rollout._counts():
            self.agent_steps += steps
            if actor in trained or actor in frozen:
                self._steps[actor] += steps
        for result in rollout._results[-4 * _WINDOW :]:
            returns = defaultdict(list)
            for agent, name in result.actors.items():
                if name in trained or name in frozen:
                    returns[name].append(result.returns[agent])
            for name, values in returns.items():
                self._returns_of[name].append(fmean(values))
            if own := [value for name in returns if name in trained for value in returns[name]]:
                self._returns.append(fmean(own))
            self._lengths.append(result.ticks)
            self._numbers.append(result.numbers)

    def row(self, policies: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """`policies` has what each one's learner reports."""
        return {
            "env_steps": self.env_steps,
            "agent_steps": self.agent_steps,
            "episodes": self.episodes,
            "return": _mean(self._returns),
            "episode_length": _mean(self._lengths),
            "info": means_of(self._numbers),
            "seconds": self.seconds,
            "steps_per_second": self.env_steps / self.seconds if self.seconds else 0.0,
            **self.faults,
            "policies": {
                name: {
                    "agent_steps": self._steps[name],
                    "return": _mean(self._returns_of[name]),
                    **each,
                }
                for name, each in policies.items()
            },
        }

    def keep(self, row: Mapping[str, Any]) -> None:
        self._lines.seek(0, os.SEEK_END)
        self._lines.write(line_of(row))

    def lines(self) -> Iterator[bytes]:
        """Every row of the run so far."""
        self._lines.seek(0)
        yield from iter(self._lines.readline, b"")

    def get_state(self) -> dict[str, Any]:
        return {
            "totals": [self.env_steps, self.agent_steps, self.episodes, self.seconds],
            "faults": dict(self.faults),
            "steps": dict(self._steps),
            "returns": list(self._returns),
            "lengths": list(self._lengths),
            "numbers": [list(map(list, each.items())) for each in self._numbers],
            "returns_of": {name: list(each) for name, each in self._returns_of.items()},
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.env_steps, self.agent_steps, self.episodes, self.seconds = state["totals"]
        self.faults, self._steps = Counter(state["faults"]), Counter(state["steps"])
        self._returns.extend(state["returns"])
        self._lengths.extend(state["lengths"])
        self._numbers.extend(map(dict, state.get("numbers", ())))
        for name, values in state["returns_of"].items():
            self._returns_of[name].extend(values)


def line_of(row: Mapping[str, Any]) -> bytes:
    return f"{json_text(row)}\n".encode()


def read_metrics(folder: FilePath, until: float = float("inf")) -> Iterator[dict[str, Any]]:
    """The whole rows of a run folder, up to the step `until`."""
    path = Path(folder, METRICS).expanduser()
    if path.is_file():
        with path.open("rb") as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                    if row["env_steps"] <= until:
                        yield row
                except (ValueError, LookupError, TypeError):
                    continue  # a kill tore it


def scalars(row: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in a row, by names such as "policies/prey/return"."""
    found: dict[str, float] = {}
    for key, value in row.items():
        if isinstance(value, Mapping):
            found |= scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            found[f"{prefix}{key}"] = value
    return found
