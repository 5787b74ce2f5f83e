"""Self-play against earlier versions of the learner."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from everyturn.experience.teams import Teams
from everyturn.learning.settings import Count, Settings, Share
from everyturn.models.policy import Policy
from everyturn.policies.scoring import score, team_returns
from everyturn.sampling.rollout import EpisodeResult
from everyturn.storage.format1 import policy_state

RESULTS = ("losses", "draws", "wins")
_ELO_STEP = 4.0
_MOST_LOGGED = 8  # snapshots in a row of the metrics file


class League(Settings):
    """The settings of self-play against earlier snapshots of the learner.

    The learner plays each team in turn, and one snapshot of all its policies plays the other teams.
    See [its settings](settings.md#league).
    """

    size: Annotated[Count, Field(le=1000)] = 8
    """The largest number of snapshots. When the league is full, a new one replaces the oldest."""
    snapshot_every: Count = 20_000
    """The number of environment steps between two snapshots."""
    opponents: Literal["uniform", "hardest"] = "uniform"
    """With "uniform", every snapshot is equally likely to be the opponent. With "hardest", those
    that have recently beaten the learner are drawn more often.
    """
    self_play: Share = 0.0
    """The fraction of episodes in which the learner plays every team."""


class Snapshot(NamedTuple):
    """The name of a snapshot's actor. It is no text, so no policy of the user's can have it."""

    policy: str
    step: int


@dataclass
class Standing:
    """A snapshot's rating, and the learner's results against it."""

    rating: float
    lately: float = 0.5  # a running mean of the learner's scores
    results: list[int] = field(default_factory=lambda: [0, 0, 0])


class SnapshotPool:
    """The snapshots, by the step of their taking. `restore(name, state)` builds a policy."""

    def __init__(
        self, settings: League, teams: Teams, restore: Callable[[str, Any], Policy]
    ) -> None:
        self.settings, self._teams, self._restore_snapshot = settings, teams, restore
        self.rating = 1000.0
        self.standings: dict[int, Standing] = {}
        self.snapshots: dict[int, dict[str, Any]] = {}  # the state of each policy
        self._actors: dict[int, dict[str, Policy]] = {}

    def keep_up(self, policies: Mapping[str, Policy], env_steps: int) -> None:
        """Take a snapshot if one is due."""
        every = self.settings.snapshot_every
        if not self.snapshots or env_steps // every > max(self.snapshots) // every:
            self.snapshots[env_steps] = {name: each.get_state() for name, each in policies.items()}
            self.standings[env_steps] = Standing(self.rating)
            self._retain_newest()

    def _retain_newest(self) -> None:
        kept = sorted(self.standings)[-self.settings.size :]
        self.snapshots = {step: self.snapshots[step] for step in kept}
        self.standings = {step: self.standings[step] for step in kept}
        self._actors = {step: self._actors[step] for step in kept if step in self._actors}

    def draw(self, rng: np.random.Generator) -> Mapping[str, Policy]:
        """The opponents of one episode, by the names of the policies that they once were."""
        if rng.random() < self.settings.self_play:
            return {}
        hardest = self.settings.opponents == "hardest"
        odds = np.cumsum(
            [0.01 + hardest * (1 - each.lately) ** 2 for each in self.standings.values()]
        )
        step = list(self.standings)[odds.searchsorted(rng.random() * odds[-1])]
        if step not in self._actors:
            states = self.snapshots[step].items()
            actors: dict[str, Any] = {
                name: self._restore_snapshot(name, state) for name, state in states
            }
            for name, actor in actors.items():
                actor.name, actor.transient = Snapshot(name, step), True
            self._actors[step] = actors
        return self._actors[step]

    def score(self, outcomes: Iterable[EpisodeResult], learners: Mapping[str, Policy]) -> None:
        """Compare the learner's team with each that the snapshot played, and with no frozen one."""
        team_of = self._teams.of
        for outcome in outcomes:
            actors: Mapping[Any, Any] = outcome.actors
            own = [team_of(agent) for agent, actor in actors.items() if actor in learners]
            rivals = {team_of(x): each.step for x, each in actors.items() if type(each) is Snapshot}
            if not (own and rivals and (standing := self.standings.get(max(rivals.values())))):
                continue
            returns = team_returns(outcome.returns, self._teams)
            mine, theirs = returns[own[0]], [returns[team] for team in rivals]
            standing.results[int(2 * score(mine, [max(theirs)]))] += 1
            found = score(mine, theirs)
            standing.lately += 0.02 * (found - standing.lately)
            expected = 1 / (1 + 10 ** ((standing.rating - self.rating) / 400))
            self.rating += _ELO_STEP * (found - expected)

    def metrics(self) -> dict[str, Any]:
        table = [
            {"step": step, "rating": each.rating, **dict(zip(RESULTS, each.results, strict=True))}
            for step, each in self.standings.items()
        ]
        return {"rating": self.rating, "snapshots": table}

    def logged(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row of metrics with only the newest snapshots, so that each takes bounded room."""
        league = self.metrics()
        return {**row, "league": league | {"snapshots": league["snapshots"][-_MOST_LOGGED:]}}

    def get_state(self) -> dict[str, Any]:
        standings = {step: asdict(each) for step, each in self.standings.items()}
        return {"rating": self.rating, "standings": standings, "snapshots": dict(self.snapshots)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """`state` may leave out the snapshots that this pool has."""
        self.rating = state["rating"]
        self.standings = {step: Standing(**each) for step, each in state["standings"].items()}
        for step, states in state["snapshots"].items():
            self.snapshots[step] = {name: policy_state(each) for name, each in states.items()}
        self._retain_newest()
