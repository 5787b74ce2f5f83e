"""The counts and recent returns of a run, and its rows of metrics."""

import bisect
import json
import operator
import os
import tempfile
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from everyturn.core.collecting.rollout import EpisodeResult, Rollout
from everyturn.core.envs.infos import means_of
from everyturn.core.envs.tick import Agent
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.storage.files import FilePath
from everyturn.core.storage.json_text import json_text
from everyturn.core.storage.ownership import METRICS

FEWEST_EPISODES, _MOST_EPISODES, _SHARE_OF_RUN = 5, 100, 0.1  # that a recent mean covers
_MOST_BYTES = 2**22  # of rows in memory; more move to a temporary file


class _Window(deque[tuple[int, Any]]):
    """The step at which each of the latest episodes was counted, and its value."""

    def __init__(self, entries: Iterable[Any] = ()) -> None:
        super().__init__(map(tuple, entries), _MOST_EPISODES)

    def recent(self) -> list[tuple[int, Any]]:
        """A fixed number of episodes would be the whole of a short run."""
        since = self[-1][0] * (1 - _SHARE_OF_RUN) if self else 0
        entries = list(self)
        first = bisect.bisect_right(entries, since, key=operator.itemgetter(0))
        return entries[-max(len(entries) - first, FEWEST_EPISODES) :]

    def values(self) -> list[Any]:
        return [value for _, value in self.recent()]

    def mean(self) -> float | None:
        return fmean(self.values()) if self else None


class Metrics:
    """`has_rivals` says whether agents that learn have played for different teams."""

    def __init__(self) -> None:
        self.env_steps = self.agent_steps = self.episodes = 0
        self.seconds, self.has_rivals = 0.0, False
        self.faults: Counter[str] = Counter()
        self._lines = tempfile.SpooledTemporaryFile(_MOST_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._lines.close)
        self._steps: Counter[str] = Counter()
        self._returns, self._lengths, self._numbers = _Window(), _Window(), _Window()
        self._timed = _Window()  # the return and the time of episodes that have a clock
        self._returns_of: dict[str, _Window] = defaultdict(_Window)
        self._changed_at: int | None = None  # the step at which the task last changed
        self._mixed_until = -1  # episodes counted until this step may have begun before that
        self._ticks = 0  # since the environments were started
        self._biased_until = -1  # until this step, only the shorter first episodes had ended

    def count(self, rollouts: Sequence[Rollout], builder: PolicyBuilder, copies: int) -> None:
        """Add a round of `copies` environments.

        A league's snapshots, which come and go, count in `agent_steps` alone.
        """
        trained, frozen, before = builder.policies, builder.policy_set.frozen, self.env_steps
        self.env_steps = now = before + sum([rollout.env_steps for rollout in rollouts])
        self._ticks += (now - before) // copies
        for rollout in rollouts:
            if max(rollout._clocks_after.values(), default=0) >= self._ticks:
                self._biased_until = now
            self.episodes += len(rollout._results)
            for actor, steps in rollout._counts():
                self.agent_steps += steps
                if actor in trained or actor in frozen:
                    self._steps[actor] += steps
            for result in rollout._results[-4 * _MOST_EPISODES :]:
                self._count_episode(result, builder)
                changed_at = self._changed_at
                if changed_at is not None and before - result.ticks * copies < changed_at:
                    self._mixed_until = now

    def count_quiet(self, name: str, steps: int, agent_steps: int, copies: int) -> None:
        """Add rounds in which no episode ended, and all steps were those of one policy."""
        if self._biased_until == self.env_steps:
            self._biased_until += steps
        self.env_steps, self._ticks = self.env_steps + steps, self._ticks + steps // copies
        self.agent_steps += agent_steps
        self._steps[name] += agent_steps

    def _count_episode(self, result: EpisodeResult, builder: PolicyBuilder) -> None:
        now, returns, learning = self.env_steps, defaultdict(list), []
        for agent, name in result.actors.items():
            if name in builder.policies:
                learning.append(agent)
            elif name not in builder.policy_set.frozen:
                continue
            returns[name].append(result.returns[agent])
        for name, values in returns.items():
            self._returns_of[name].append((now, fmean(values)))
        if learning:
            self._returns.append((now, fmean([result.returns[agent] for agent in learning])))
            if result.elapsed is not None:
                self._timed.append((now, [self._returns[-1][1], result.elapsed]))
        if len(learning) > 1 and not self.has_rivals:
            self.has_rivals = not _one_team(learning, result.returns, builder)
        self._lengths.append((now, result.ticks))
        self._numbers.append((now, result.numbers))

    def row(self, policies: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """`policies` has what each one's learner reports."""
        return {
            "env_steps": self.env_steps,
            "agent_steps": self.agent_steps,
            "episodes": self.episodes,
            "return": self._returns.mean(),
            "episode_length": self._lengths.mean(),
            **per_time(self._timed.values()),
            "info": means_of(self._numbers.values()),
            "seconds": self.seconds,
            "steps_per_second": self.env_steps / self.seconds if self.seconds else 0.0,
            **self.faults,
            "policies": {
                name: {
                    "agent_steps": self._steps[name],
                    "return": self._returns_of[name].mean(),
                    **each,
                }
                for name, each in policies.items()
            },
        }

    def _window_of(self, metric: str) -> _Window | None:
        if metric.startswith("info/"):
            return self._numbers
        by_policy = {f"policies/{name}/return": each for name, each in self._returns_of.items()}
        return {"return": self._returns, "episode_length": self._lengths, **by_policy}.get(metric)

    def values_of(self, metric: str) -> list[float] | None:
        """The values whose mean a metric is, or None if it is no mean over training episodes."""
        window, key = self._window_of(metric), metric.removeprefix("info/")
        if window is self._numbers:
            return [numbers[key] for numbers in window.values() if key in numbers]
        return None if window is None else window.values()

    def note_change(self) -> None:
        """From here on, the environments may pose another task."""
        self._changed_at = self._mixed_until = self.env_steps

    def spans_a_change(self, metric: str) -> bool:
        """Whether a metric covers episodes that may have begun before the task last changed."""
        window = self._window_of(metric)
        return window is not None and any(step <= self._mixed_until for step, _ in window.recent())

    def is_biased(self, metric: str) -> bool:
        """Whether a metric covers episodes that ended while longer first episodes still ran."""
        window = self._window_of(metric)
        return window is not None and any(step <= self._biased_until for step, _ in window.recent())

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
            "returns": list(map(list, self._returns)),
            "lengths": list(map(list, self._lengths)),
            "numbers": [[step, list(map(list, each.items()))] for step, each in self._numbers],
            "returns_of": {name: list(map(list, each)) for name, each in self._returns_of.items()},
            **({"timed": list(map(list, self._timed))} if self._timed else {}),
            "has_rivals": self.has_rivals,
            "changed_at": self._changed_at,
            "mixed_until": self._mixed_until,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.env_steps, self.agent_steps, self.episodes, self.seconds = state["totals"]
        self.faults, self._steps = Counter(state["faults"]), Counter(state["steps"])
        self._returns, self._lengths = _Window(state["returns"]), _Window(state["lengths"])
        self._numbers = _Window((step, dict(pairs)) for step, pairs in state["numbers"])
        self._returns_of |= {name: _Window(each) for name, each in state["returns_of"].items()}
        self.has_rivals, self._timed = state["has_rivals"], _Window(state.get("timed", ()))
        self._changed_at, self._mixed_until = state["changed_at"], state["mixed_until"]


def per_time(episodes: Sequence[Sequence[float]]) -> dict[str, float]:
    """The metrics of episodes with a clock, from the return and the time of each."""
    if not any(time for _, time in episodes):
        return {}
    paid, time = map(fmean, zip(*episodes, strict=True))
    return {"episode_time": time, "return_per_time": paid / time}


def _one_team(agents: list[Agent], returns: Mapping[Agent, float], builder: PolicyBuilder) -> bool:
    """Without `teams`, those who are paid alike or learn from joint steps share a goal."""
    if (teams := builder.policy_set.teams).given:
        return len(set(map(teams.of, agents))) == 1
    joint = all(each.joint for each in builder.data.values())
    return joint or len({returns[agent] for agent in agents}) == 1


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
