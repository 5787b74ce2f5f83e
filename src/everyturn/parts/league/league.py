"""Self-play against earlier versions of the learner, outside players and exploiters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from everyturn import UsageError
from everyturn import toolkit as tk
from everyturn.core import seams
from everyturn.core.policies.config_io import code_in
from everyturn.core.policies.matchmaker import Pick
from everyturn.core.policies.scoring import score
from everyturn.core.settings import OneOrMore
from everyturn.errors import suggest

RESULTS = ("losses", "draws", "wins")
_ELO_STEP = 4.0


@dataclass
class Standing:
    """The learner's rating when an opponent joined, and its results against that one."""

    rating: float
    lately: float = 0.5  # a running mean of the learner's scores
    results: list[int] = field(default_factory=lambda: [0, 0, 0])

    def counts(self) -> dict[str, int]:
        return dict(zip(RESULTS, self.results, strict=True))


class Opponent(NamedTuple):
    """What a function of the user's is told."""

    name: str | None  # of an outside player or an exploiter
    step: int | None  # of a snapshot
    score: float
    games: int


def _guests(players: Any) -> Any:
    if not isinstance(players, Mapping):
        raise ValueError('it should be a dict by name, as in {"old": "runs/old"}')
    return {name: seams.Guest.of(each) for name, each in players.items()}


def _opponents(value: Any) -> Any:
    if not (callable(value) or value in ("uniform", "hardest")):
        raise ValueError('it should be "uniform", "hardest" or a function')
    return value


class League(tk.Matchmaker):
    """The settings of [a league](populations.md#a-league): self-play against a pool of opponents.

    The learner plays each team in turn, and one opponent from the pool plays the other teams.
    See [its settings](settings.md#league).
    """

    size: Annotated[tk.Whole, Field(le=1000)] = 8
    """The largest number of snapshots. When the league is full, a new one replaces the oldest."""
    snapshot_every: tk.Count = 20_000
    """The number of environment steps between two snapshots."""
    opponents: Annotated[
        Literal["uniform", "hardest"] | Callable[[Any], float], BeforeValidator(_opponents)
    ] = "uniform"
    """With "uniform", each opponent is drawn by its weight. With "hardest", those that have
    recently beaten the learner are drawn more often. [A function](populations.md#who-is-drawn)
    gives a factor for each opponent's weight.
    """
    self_play: tk.Share = 0.8
    """The fraction of episodes in which the learner plays every team."""
    players: Annotated[dict[str, Any], BeforeValidator(_guests)] = {}  # noqa: RUF012
    """Outside opponents by name. Each is any [player](judging.md#players)."""
    exploiters: Annotated[tuple[str, ...], OneOrMore] = ()
    """The names of policies that have no agents of their own, and
    [learn to beat the learner](populations.md#exploiters).
    """
    weights: dict[str, Annotated[float, Field(ge=0)]] = {}  # noqa: RUF012
    """The weights of outside players and exploiters, by name. Each is 1 by default, which is the
    weight of all the learner's snapshots together.
    """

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
        names = [*self.players, *self.exploiters]
        for name in self.weights.keys() - set(names):
            raise UsageError(
                f"The league has a weight for {name!r}, which is none of its players or "
                f"exploiters. {suggest(name, names)}"
            )
        if not (self.size or any(self.weights.get(name, 1) for name in names)):
            raise UsageError(
                "A league of size=0 has no snapshots, so it needs players with a weight above 0."
            )
        if names and self.self_play == 1:
            raise UsageError(f"With self_play=1, the league would never draw {names}. Lower it.")
        self.rating, self.standings = 1000.0, dict[Pick, Standing]()
        self._renew([])

    def guests(self) -> Mapping[str, Any]:
        return self.players

    def stand_ins(self) -> tuple[str, ...]:
        return self.exploiters

    def _stored_guests(self) -> dict[str, Any]:
        return {name: each.record for name, each in self.players.items()}

    def _described(self) -> dict[str, Any]:
        forms = self._stored_guests().items()
        players = {name: x if code_in(x) else repr(self.players[name]) for name, x in forms}
        return super()._described() | {"players": players}

    @property
    def steps(self) -> list[int]:
        return [each for each in self.standings if isinstance(each, int)]

    def keep(self, env_steps: int) -> list[int]:
        every, steps = self.snapshot_every, self.steps
        due = self.size and (not steps or env_steps // every > max(steps) // every)
        self._renew(steps + [env_steps] * bool(due))
        if due:
            self.standings |= {(x, env_steps): Standing(self.rating) for x in self.exploiters}
        self._odds()  # a mistake in the user's function shows before training
        return self.steps

    def _renew(self, steps: list[int]) -> None:
        """The pool has the newest of `steps`, and whoever the settings name now."""
        old, steps = self.standings, sorted(steps)[max(0, len(steps) - self.size) :]
        earlier = [(x, step) for x in self.exploiters for step in steps if (x, step) in old]
        pool: list[Pick] = [*steps, *self.players, *self.exploiters, *earlier]
        self.standings = {each: old.get(each) or Standing(self.rating) for each in pool}
        self._known_odds: Any = None

    def _odds(self) -> Any:
        """The running sum of the opponents' weights."""
        if self._known_odds is None:
            count = len(self.steps)
            opponents = (_opponent(*each) for each in self.standings.items())
            self._known_odds = np.cumsum(
                [
                    self.weights.get(x.name or "", 1.0)
                    / (1 if x.step is None else count)
                    * self._factor(x)
                    for x in opponents
                ]
            )
        return self._known_odds

    def _factor(self, opponent: Opponent) -> float:
        if isinstance(self.opponents, str):
            return 0.01 + (self.opponents == "hardest") * (1 - opponent.score) ** 2
        factor: Any = self.opponents(opponent)
        if not (isinstance(factor, Real | np.bool_) and 0 <= float(factor) < math.inf):
            raise UsageError(
                f"The league's function opponents gave {factor!r:.60} for {opponent}, not a number "
                "of at least 0."
            )
        return float(factor)

    def pick(self, turn: int, rng: np.random.Generator) -> dict[Any, Pick]:
        if rng.random() < self.self_play or not (odds := self._odds())[-1]:
            return {}
        drawn = list(self.standings)[odds.searchsorted(rng.random() * odds[-1], "right")]
        seat = self.seats[turn % len(self.seats)]
        if drawn in self.exploiters:  # like a best response, it meets the learner in all others
            return {seat: drawn}
        return {team: drawn for team in self.teams if team != seat}

    def record(self, match: tk.Match) -> None:
        """Compare the learner's team with each that the opponent played, and with no frozen one."""
        rivals = {team: x for team, x in match.opponents.items() if x in self.standings}
        own = [match.returns[team] for team in match.learners if team not in rivals]
        if not (own and rivals):
            return
        drawn, theirs = next(iter(rivals.values())), [match.returns[team] for team in rivals]
        standing, mine, self._known_odds = self.standings[drawn], fmean(own), None
        standing.results[int(2 * score(mine, [max(theirs)]))] += 1
        found = fmean(score(each, theirs) for each in own)
        standing.lately += 0.02 * (found - standing.lately)
        if isinstance(drawn, int):  # nobody knows how others would be rated
            expected = 1 / (1 + 10 ** ((standing.rating - self.rating) / 400))
            self.rating += _ELO_STEP * (found - expected)

    def metrics(self) -> dict[str, Any]:
        standings = self.standings
        table = [
            {"step": step, "rating": standings[step].rating, **standings[step].counts()}
            for step in self.steps
        ]
        players = {
            name: {"score": each.lately, **each.counts()}
            for name, each in standings.items()
            if isinstance(name, str)
        }
        return {
            "rating": self.rating,
            "snapshots": table,
            **({"players": players} if players else {}),
        }

    def get_state(self) -> dict[str, Any]:
        standings = {key: asdict(each) for key, each in self.standings.items()}
        return {"rating": self.rating, "standings": standings}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.rating = state["rating"]
        self.standings = {key: Standing(**each) for key, each in state["standings"].items()}
        self._renew(self.steps)


def _opponent(key: Pick, standing: Standing) -> Opponent:
    name, step = (
        (None, key) if isinstance(key, int) else (key, None) if isinstance(key, str) else key
    )
    return Opponent(name, step, standing.lately, sum(standing.results))
