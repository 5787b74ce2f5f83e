"""Whatever a user gives as a player: one player, a mixture of them, or one for each seat."""

import itertools
import math
import os
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams
from everyturn.core.policies import config_io
from everyturn.core.policies.players import (
    AS_SERVED,
    TRAINED,
    Player,
    RulePlayer,
    SetPlayer,
    Style,
    player_of,
    seated,
)
from everyturn.core.policies.policy_set import PolicySet, load_policy_set
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.checkpoints import INDEX, damage_reported, read_checkpoint
from everyturn.errors import UsageError, suggest
from everyturn.parts.evaluation.mcts import Mcts
from everyturn.parts.evaluation.rules import name_of
from everyturn.parts.serving.policy import Searching

CODE = ("algorithm", "model", "env_to_module", "module_to_env")  # what a run may need again
MOST_CASES = 10_000
Dealer: TypeAlias = Callable[[tuple[int, ...]], PolicyMapping]  # from the seed of its draws


class Mixture:
    """A player that is one of several, [drawn once for each episode](judging.md#players).

    `weights` is a dict from players to their weights, or a list of such pairs. The weights need not
    add up to 1.
    """

    def __init__(self, weights: Mapping[Any, float] | Iterable[tuple[Any, float]]) -> None:
        try:
            pairs = [
                (x, y) for x, y in (weights.items() if isinstance(weights, Mapping) else weights)
            ]
        except (TypeError, ValueError):
            pairs = []
        sound = all(isinstance(x, Real) and 0 <= float(x) < math.inf for _, x in pairs)
        if not (sound and (total := sum(x for _, x in pairs))):
            raise UsageError(
                "A mixture needs players with weights of at least 0, and not all 0, such as "
                f'{{"runs/a": 0.3, "random": 0.7}}. It got {weights!r:.100}.'
            )
        self.players, self.weights = [x for x, _ in pairs], [float(x / total) for _, x in pairs]

    def __repr__(self) -> str:
        pairs = zip(self.players, self.weights, strict=True)
        return f"Mixture({', '.join(f'{label_of(x)}: {weight:.3g}' for x, weight in pairs)})"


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

        def deal(seed: tuple[int, ...]) -> PolicyMapping:
            drawn = np.random.default_rng(seed).choice(len(dealers), p=self._weights)
            return dealers[drawn]((*seed, 1))

        return deal

    def cases(self) -> list[tuple[float, Entrant]]:
        pairs = zip(self._weights, self.parts, strict=True)
        return [(weight * x, case) for weight, each in pairs for x, case in each.cases() if weight]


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

        def nobody(agent: Agent, spaces: AgentSpaces) -> Actor:
            raise UsageError(
                f"Agent {agent!r} has no player among {self._keys!r:.100}. Add it or its team to "
                'the dict, or give "*" a player for all others.'
            )

        return lambda seed: seated(
            {i: deal((*seed, i + 1)) for i, deal in enumerate(dealers)},
            lambda agent: self._place(agent, teams),
            nobody,
        )

    def cases(self) -> list[tuple[float, Entrant]]:
        options = [each.cases() for each in self.parts]
        if (count := math.prod(map(len, options))) > MOST_CASES:
            raise UsageError(f"These mixtures give {count:,} line-ups, of at most {MOST_CASES:,}.")
        drawn = (zip(*each, strict=True) for each in itertools.product(*options))
        return [(math.prod(x), BySeat(dict(zip(self._keys, y, strict=True)))) for x, y in drawn]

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
    if isinstance(source, Mixture):
        return Mixed([entrant_of(x, style, code) for x in source.players], source.weights)
    if isinstance(source, Mapping) and source:
        return BySeat({seat: entrant_of(x, style, code) for seat, x in source.items()})
    label, folder = label or label_of(source), None
    source, simulations = _split(source)
    if simulations is not None:
        style = style._replace(simulations=simulations)
    if isinstance(source, str) and source.partition(":")[0] == "mcts":
        return Single(Mcts(source), label)
    if callable(source) and not isinstance(source, type):
        return Single(RulePlayer(source), label)
    if is_folder(source):
        if (seeds := runs_in(source)) != [Path(source)]:
            raise UsageError(f"{source} is a folder of seeds. Name one run, such as {seeds[0]}.")
        needed = {key: code[key] for key in code.keys() & code_needed(source)} if code else {}
        folder, source = source, load_policy_set(source, **needed)
    return Single(player_of(source, style), label, folder)


def _split(source: Any) -> tuple[Any, int | None]:
    """A player that searches is `policy.searching(200)`, or a run as in "runs/four@200"."""
    if isinstance(source, Searching):
        return source.policy, source.simulations
    found = re.fullmatch(r"(.+)@(\d+)", source) if isinstance(source, str) else None
    return (found[1], int(found[2])) if found and not Path(source).exists() else (source, None)


def is_folder(source: Any) -> bool:
    if isinstance(source, str):
        return source != "random" and source.partition(":")[0] != "mcts"
    return isinstance(source, os.PathLike)


def runs_in(folder: Any) -> list[Path]:
    """The folder itself, or the runs that `train --seeds` put there."""
    path = Path(folder).expanduser()
    seeds = [] if (path / INDEX).exists() else [x.parent for x in path.glob(f"seed-*/{INDEX}")]
    return sorted(seeds, key=lambda x: (len(x.name), x.name)) or [Path(folder)]


class Training(NamedTuple):
    """How a run was trained. Its `settings` leave out the seeds."""

    settings: dict[str, Any]
    seed: int
    steps: int


def training_of(folder: Any) -> Training:
    saved = read_checkpoint(folder, "run", "training")
    with damage_reported(folder):
        run, steps = saved["run"], saved["training"]["metrics"]["totals"][0]
        unseeded = run["settings"] | {"seed": None, "eval_seed": None}
        return Training(run | {"settings": unseeded}, run["settings"]["seed"], steps)


def seeds_of(source: Any) -> list[Any]:
    """The players of one entry: those of a list, the runs of a folder of seeds, or else itself."""
    if isinstance(source, list | tuple) and source:
        return list(source)
    folder, simulations = _split(source)
    if not is_folder(folder) or (runs := runs_in(folder)) == [Path(folder)]:
        return [source]
    return [run if simulations is None else f"{run}@{simulations}" for run in runs]


def label_of(source: Any) -> str:
    if isinstance(source, str | os.PathLike | Mixture):
        return str(source)
    return name_of(source) if callable(source) else "The policy"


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


def code_needed(run: Any) -> set[str]:
    """A run gets only the code that it names, so that it can meet runs of the default model."""
    saved = read_checkpoint(run, "policies")
    with damage_reported(run):
        specs = [record["recipe"] for record in saved["policies"]["policies"].values()]
        return {key for key in CODE if any(config_io.code_in(each.get(key)) for each in specs)}
