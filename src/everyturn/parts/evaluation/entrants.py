"""Whatever a user gives as a player: one player, a mixture of them, or one for each seat."""

import bisect
import functools
import hashlib
import itertools
import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams
from everyturn.core.policies.players import (
    AS_SERVED,
    TRAINED,
    Player,
    SetPlayer,
    Style,
    player_of,
    seated,
)
from everyturn.core.policies.policy_set import PolicySet
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.errors import UsageError, suggest
from everyturn.parts.evaluation.mcts import Mcts
from everyturn.parts.evaluation.mixtures import (
    Mixture,
    is_folder,
    label_of,
    resolved,
    runs_in,
    searching,
)

MOST_CASES = 10_000
Dealer: TypeAlias = Callable[[tuple[int, ...]], PolicyMapping]  # from the seed of its draws


class Entrant:
    """A player as it is judged. It may be made of `parts`, and comes from the runs in `folders`."""

    def __init__(self, parts: Sequence["Entrant"]) -> None:
        self.parts = parts
        self.folders: list[Any] = [folder for each in parts for folder in each.folders]
        self.reads_info: bool = any(each.reads_info for each in parts)
        self.sets: list[PolicySet] = [one for each in parts for one in each.sets]
        self.teams: Teams = next((each.teams for each in parts if each.teams.given), Teams())

    @abstractmethod
    def dealer(self, name: str, teams: Teams, frozen: bool = False) -> Dealer:
        """Its actors are called `name`. With `frozen`, a run's frozen players keep their agents."""

    @abstractmethod
    def cases(self) -> list[tuple[float, "Entrant"]]:
        """Each way in which its mixtures can be drawn, with its probability."""

    def trials(self) -> list["Entrant"]:
        """A few of its `cases`, in which each of its players appears in each of its seats."""
        return [case for each in self.parts for case in each.trials()] or [self]

    def seats(self, teams: Teams, agents: Sequence[Agent]) -> dict[Team, list[Agent]]:
        """The teams of `agents` in which it has an actor of its own."""
        return self.parts[0].seats(teams, agents)

    def require_known(self, teams: Teams, agents: Sequence[Agent]) -> None:
        """Refuse the name of a seat that the declared `agents` do not have."""
        for each in self.parts:
            each.require_known(teams, agents)


class Single(Entrant):
    def __init__(self, player: Player, label: str, folder: Any = None) -> None:
        super().__init__(())
        self.player, self.label, self.folders = player, label, [folder] if folder else []
        self.teams, self.reads_info = player.teams, player.reads_info
        self.sets = [player.policy_set] if isinstance(player, SetPlayer) else []

    def dealer(self, name: str, teams: Teams, frozen: bool = False) -> Dealer:
        own = self.player.lineup() if frozen and name == TRAINED else self.player.mapping(name)

        def mapping(agent: Agent, spaces: AgentSpaces) -> Actor:
            try:
                return own(agent, spaces)
            except UsageError as error:
                raise UsageError(f"{self.label} cannot play as {agent!r}. {error}") from None

        return lambda seed: mapping

    def cases(self) -> list[tuple[float, Entrant]]:
        return [(1.0, self)]

    def seats(self, teams: Teams, agents: Sequence[Agent]) -> dict[Team, list[Agent]]:
        if isinstance(self.player, SetPlayer):
            return self.player.policy_set.with_trained_members(teams.among(agents))
        return teams.among(agents)


class Mixed(Entrant):
    def __init__(self, parts: Sequence[Entrant], weights: Sequence[float]) -> None:
        super().__init__(parts)
        self._weights = weights

    def dealer(self, name: str, teams: Teams, frozen: bool = False) -> Dealer:
        dealers = [each.dealer(name, teams, frozen) for each in self.parts]
        ends = list(itertools.accumulate(self._weights[:-1]))

        def deal(seed: tuple[int, ...]) -> PolicyMapping:
            # Seeding a generator would take longer than a short episode does.
            digest = hashlib.blake2b(b"%d " * len(seed) % seed, digest_size=6).digest()
            return dealers[bisect.bisect(ends, int.from_bytes(digest) / 2**48)]((*seed, 1))

        return deal

    def cases(self) -> list[tuple[float, Entrant]]:
        pairs = zip(self._weights, self.parts, strict=True)
        return [(weight * x, case) for weight, each in pairs for x, case in each.cases()]


class BySeat(Entrant):
    """A key is an agent's id, a team's name or a pattern of ids, and counts in that order."""

    def __init__(self, players: Mapping[Any, Entrant]) -> None:
        super().__init__(list(players.values()))
        self._keys = list(players)

    def _place(self, agent: Agent, teams: Teams) -> int | None:
        texts: list[Any] = list(map(str, self._keys))
        for keys, name in ((self._keys, agent), (texts, str(agent)), (texts, str(teams.of(agent)))):
            if name in keys:
                return keys.index(name)
        return next((i for i, text in enumerate(texts) if fnmatchcase(str(agent), text)), None)

    def dealer(self, name: str, teams: Teams, frozen: bool = False) -> Dealer:
        dealers = [each.dealer(name, teams) for each in self.parts]
        place = functools.lru_cache(10_000)(lambda agent: self._place(agent, teams))

        def nobody(agent: Agent, spaces: AgentSpaces) -> Actor:
            raise UsageError(
                f"Agent {agent!r} has no player among {self._keys!r:.100}. Add it or its team to "
                'the dict, or give "*" a player for all others.'
            )

        return lambda seed: seated(
            {i: deal((*seed, i + 1)) for i, deal in enumerate(dealers)},
            place,
            nobody,
        )

    def cases(self) -> list[tuple[float, Entrant]]:
        options = [each.cases() for each in self.parts]
        if (count := math.prod(map(len, options))) > MOST_CASES:
            raise UsageError(f"These mixtures give {count:,} line-ups, of at most {MOST_CASES:,}.")
        drawn = (zip(*each, strict=True) for each in itertools.product(*options))
        return [(math.prod(x), BySeat(dict(zip(self._keys, y, strict=True)))) for x, y in drawn]

    def trials(self) -> list[Entrant]:
        options = dict(zip(self._keys, (each.trials() for each in self.parts), strict=True))
        turns = range(max(map(len, options.values())))
        return [BySeat({key: x[i % len(x)] for key, x in options.items()}) for i in turns]

    def seats(self, teams: Teams, agents: Sequence[Agent]) -> dict[Team, list[Agent]]:
        return {
            team: members
            for team, members in teams.among(agents).items()
            if any(self._place(agent, teams) is not None for agent in members)
        }

    def require_known(self, teams: Teams, agents: Sequence[Agent]) -> None:
        names = [str(each) for each in (*agents, *teams.among(agents))]
        for key in map(str, self._keys):
            if key not in names and not any(fnmatchcase(name, key) for name in names):
                raise UsageError(f"There is no agent or team {key!r}. {suggest(key, names)}")
        super().require_known(teams, agents)


def entrant_of(
    source: Any, style: Style = AS_SERVED, code: Mapping[str, Any] = {}, label: str = ""
) -> Entrant:
    """`code` has the user's own model, connectors and algorithm, for the runs that need them."""
    return _entrant(resolved(source, code, label), style)


def _entrant(loaded: Any, style: Style) -> Entrant:
    if isinstance(loaded, Mixture):
        drawn = [(x, y) for x, y in zip(loaded.players, loaded.weights, strict=True) if y]
        mixed = Mixed([_entrant(x, style) for x, _ in drawn], [y for _, y in drawn])
        mixed.folders = [loaded._folder] if loaded._folder else mixed.folders
        return mixed
    if isinstance(loaded, Mapping):
        return BySeat({seat: _entrant(each, style) for seat, each in loaded.items()})
    if Mcts.is_named_by(loaded.player):
        return Single(Mcts(loaded.player), loaded.label)
    if loaded.simulations is not None:
        style = style._replace(simulations=loaded.simulations)
    return Single(player_of(loaded.player, style), loaded.label, loaded.folder)


class Training(NamedTuple):
    """How a run was trained. Its `settings` leave out the seeds."""

    settings: dict[str, Any]
    seed: int
    steps: int


def training_of(folder: Any) -> Training:
    saved = read_checkpoint(folder, "run", "training")
    with damage_reported(folder):
        run = saved["run"]
        steps = saved["training"]["metrics"]["totals"][0] if "training" in saved else 0  # a mixture
        unseeded = run["settings"] | {"seed": None, "eval_seed": None}
        return Training(run | {"settings": unseeded}, run["settings"].get("seed", 0), steps)


def seeds_of(source: Any) -> list[Any]:
    """The players of one entry: those of a list, the runs of a folder of seeds, or else itself."""
    if isinstance(source, list | tuple) and source:
        return list(source)
    folder, simulations = searching(source)
    if not is_folder(folder) or (runs := runs_in(folder)) == [Path(folder)]:
        return [source]
    return [run if simulations is None else f"{run}@{simulations}" for run in runs]


def named(players: Any) -> dict[str, Any]:
    """A dict as it is, and a list by how each prints. Others that print alike go by their place."""
    if isinstance(players, Mapping):
        return dict(players)
    if not isinstance(players, list | tuple):
        raise UsageError(f"Give the players as a dict by name, or a list, not {players!r:.60}.")
    labels = [label_of(x) if callable(x) else str(x) for x in players]
    alike, found = Counter(labels), dict[str, Any]()
    for place, (label, each) in enumerate(zip(labels, players, strict=True)):
        name = (
            label if isinstance(each, str | os.PathLike) or alike[label] == 1 else f"policy_{place}"
        )
        while name in found:
            name += "'"
        found[name] = each
    return found
