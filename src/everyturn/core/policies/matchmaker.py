"""The protocol of whatever picks who plays in each episode of training."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.experience.teams import Team
from everyturn.core.settings import Stateful
from everyturn.errors import UsageError

# The step of a snapshot, the name of a policy or a guest, or one policy of a snapshot.
Pick: TypeAlias = int | str | tuple[str, int]


class Match(NamedTuple):
    """An episode that has ended, by team."""

    returns: dict[Team, float]
    """The mean return of each team's members."""
    opponents: dict[Team, Pick]
    """Who played, as `pick` names them, in each team that had more than its own learners."""
    learners: list[Team]
    """The teams in which a policy that learns played."""


class Matchmaker(Stateful):
    """Picks who plays each team in each episode. The trainer's setting `league` takes one.

    Its fields are its settings. The run gets a copy, on which `start` is called, so create there
    whatever changes. That copy has `teams`, the agents of each team, and `seats`, the teams with a
    member that learns. Workers call `pick` on copies that get its state before each round.
    """

    def start(self) -> None:
        """Create the matchmaker's state."""

    def guests(self) -> Mapping[str, Any]:
        """Return outside [players](judging.md#players) by name, whom `pick` may then seat."""
        return {}

    def stand_ins(self) -> Iterable[str]:
        """Return the names of the policies that learn only in the seats that `pick` gives them."""
        return ()

    def keep(self, env_steps: int) -> Iterable[int]:
        """Return the steps of the snapshots to keep. Naming `env_steps` takes a new one.

        It is called before the first round, and after each one.
        """
        return ()

    def pick(self, turn: int, rng: np.random.Generator) -> Mapping[Team, Pick]:
        """Return who plays some teams: a snapshot's step, or the name of a policy or a guest.

        `(name, step)` is one policy of a snapshot. Other teams have their usual policies. The
        k-th episode of environment i has `turn` k + i.
        """
        raise UsageError(f"The matchmaker {type(self).__name__} needs a method pick(turn, rng).")

    def record(self, match: Match) -> None:
        """Take account of an episode that has ended."""

    def metrics(self) -> dict[str, Any]:
        """Return what each row of metrics has under `league`."""
        return {}

    def get_state(self) -> Any:
        """Return what a checkpoint must hold, as dicts, lists, numbers and arrays."""

    def set_state(self, state: Any) -> None:
        """Take on what `get_state` returned. It is called after `start`."""

    def _stored_guests(self) -> dict[str, Any]:
        """What a resumed run's setting `players` becomes."""
        return {}

    def _described(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields}

    def _started(self, teams: dict[Team, list[Any]], seats: list[Team]) -> "Matchmaker":
        other = self.replace()
        other._start_with(teams, seats)
        return other

    def _start_with(self, teams: dict[Team, list[Any]], seats: list[Team]) -> None:
        self.teams, self.seats = teams, seats
        self._require_saved_state()
        self.start()
