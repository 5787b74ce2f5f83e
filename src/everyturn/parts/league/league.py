"""Self-play against earlier versions of the learner."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from everyturn import UsageError
from everyturn import toolkit as tk
from everyturn.core.policies.scoring import score

RESULTS = ("losses", "draws", "wins")
_ELO_STEP = 4.0


@dataclass
class Standing:
    """A snapshot's rating, and the learner's results against it."""

    rating: float
    lately: float = 0.5  # a running mean of the learner's scores
    results: list[int] = field(default_factory=lambda: [0, 0, 0])


class League(tk.Matchmaker):
    """The settings of self-play against earlier snapshots of the learner.

    The learner plays each team in turn, and one snapshot of all its policies plays the other teams.
    See [its settings](settings.md#league).
    """

    size: Annotated[tk.Count, Field(le=1000)] = 8
    """The largest number of snapshots. When the league is full, a new one replaces the oldest."""
    snapshot_every: tk.Count = 20_000
    """The number of environment steps between two snapshots."""
    opponents: Literal["uniform", "hardest"] = "uniform"
    """With "uniform", every snapshot is equally likely to be the opponent. With "hardest", those
    that have recently beaten the learner are drawn more often.
    """
    self_play: tk.Share = 0.0
    """The fraction of episodes in which the learner plays every team."""

    def start(self) -> None:
        if len(self.seats) < 2:
            frozen = [
                x for team, members in self.teams.items() if team not in self.seats for x in members
            ]
            raise UsageError(
                "A league needs one seat for the learner and another for its snapshots, but frozen "
                f"policies play {frozen}. Leave out league=, or assign one of those agents to a "
                "policy that learns."
            )
        self.rating, self.standings = 1000.0, dict[int, Standing]()

    def keep(self, env_steps: int) -> list[int]:
        every = self.snapshot_every
        if not self.standings or env_steps // every > max(self.standings) // every:
            self.standings[env_steps] = Standing(self.rating)
        self.standings = dict(sorted(self.standings.items())[-self.size :])
        return list(self.standings)

    def pick(self, turn: int, rng: np.random.Generator) -> dict[Any, int]:
        if rng.random() < self.self_play:
            return {}
        hardest = self.opponents == "hardest"
        odds = np.cumsum([0.01 + hardest * (1 - x.lately) ** 2 for x in self.standings.values()])
        step = list(self.standings)[odds.searchsorted(rng.random() * odds[-1])]
        seat = self.seats[turn % len(self.seats)]
        return {team: step for team in self.teams if team != seat}

    def record(self, match: tk.Match) -> None:
        """Compare the learner's team with each that the snapshot played, and with no frozen one."""
        rivals = {team: x for team, x in match.opponents.items() if isinstance(x, int)}
        if not (
            match.learners and rivals and (standing := self.standings.get(max(rivals.values())))
        ):
            return
        mine, theirs = match.returns[match.learners[0]], [match.returns[team] for team in rivals]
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

    def get_state(self) -> dict[str, Any]:
        standings = {step: asdict(each) for step, each in self.standings.items()}
        return {"rating": self.rating, "standings": standings}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.rating = state["rating"]
        newest = sorted(state["standings"].items())[-self.size :]
        self.standings = {step: Standing(**each) for step, each in newest}
