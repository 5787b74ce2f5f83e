"""Policy-space response oracles (Lanctot et al. 2017)."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from everyturn.core.envs.ids import EnvSource
from everyturn.core.models.seeds import seed_for
from everyturn.core.spaces.layout import Array
from everyturn.core.storage.checkpoints import MIXTURE, damage_reported, read_checkpoint
from everyturn.core.storage.files import FilePath
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.folders import RunFolder
from everyturn.core.training.generators import generators_restored
from everyturn.core.training.settings import path_of
from everyturn.errors import UsageError, require, whole_number
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import entrant_of, named
from everyturn.parts.evaluation.guests import Guest
from everyturn.parts.evaluation.mixtures import (
    Member,
    Mixture,
    resolved,
    restored,
    stored,
    task,
)
from everyturn.parts.evaluation.replying import require_rivals, trained_reply
from everyturn.parts.evaluation.served_mixture import ServedMixture
from everyturn.parts.league.solvers import LOCAL_SEARCH, returns_of, solved
from everyturn.parts.league.tables import ExactTable, PlayedTable

_POPULATION = "population"
_NOT_ZERO_SUM = (
    "This is no zero-sum game for two, so its table is solved by a local search (SciPy's SLSQP) "
    "for a Nash equilibrium, and not by a linear program. Such a game may have several equilibria, "
    "and playing one guarantees no return against others."
)
_STALLED = (
    "The last two replies earned no more than the mixture that they met, though it can still be "
    "exploited. Give each reply more steps."
)


@generators_restored()
def psro(
    env: EnvSource,
    iterations: int = 20,
    steps: int = 50_000,
    *,
    exact: bool = False,
    episodes: int = 1000,
    players: Mapping[str, Any] | Sequence[Any] = ("random",),
    reply: Any = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: FilePath | None = None,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    env_args: Mapping[str, Any] | None = None,
    teams: Any = None,
) -> dict[str, Any]:
    """Grow [a population](populations.md#psro) by `iterations` replies of `steps` steps each.

    The population begins with `players`. Each reply is trained against an equilibrium of the
    population's payoffs. Those come from `episodes` episodes of each line-up, or with `exact=True`
    from the tree of a small game, and then it stops early if nothing can exploit the mixture.
    `reply` and `settings` are as for `best_response`.

    The result has the `mixture`, and `out` is the folder in which to save it after each iteration.
    The same call resumes from there. `callback(row)` gets each iteration's row of the `history`,
    and stops the run by returning `True`.
    """
    require("scipy.optimize", "populations")
    iterations, steps = whole_number("iterations", iterations), whole_number("steps", steps, 1)
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed)
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback is one function of a row, not {callback!r:.60}.")
    if exact and episodes != 1000:
        raise UsageError("episodes has no effect with exact=True. Leave it out.")
    starters = {name: resolved(x, label=str(name)) for name, x in named(players).items()}
    if not starters:
        raise UsageError('PSRO needs at least one player to begin with, such as "random".')
    arena = Arena(env, starters, {"env_args": env_args, "teams": teams})
    require_rivals(arena)
    for name, each in starters.items():
        Guest(entrant_of(each)).require_fit(name, arena.factory, arena.teams)
    table = ExactTable(arena) if exact else PlayedTable(arena, episodes, seed)
    _require_room(len(starters) + iterations, len(table.seats), table.most_lineups)
    digest = hashlib.sha256(json_text(stored(starters)).encode()).hexdigest() if out else None
    run = task(
        env,
        arena.factory.args,
        steps=steps,
        exact=exact,
        episodes=episodes,
        players=digest,
        reply=reply,
        settings=settings,
        seed=seed,
        teams=table.seats,
    )
    population = _Population(list(starters.values()), table)
    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(path_of(out)))) if out else None
        if folder and folder.files.has_run:
            code = {**(settings or {}), "algorithm": type(reply) if reply else None}
            population.resume(folder.path, run, code)
        else:
            population.solve(0)
        stop = False
        while not stop:
            done = len(population.history) - 1
            if not (stop := done >= iterations or population.is_unbeatable()):
                rivals = entrant_of(population.mixture(population.history[-1]))
                own_seed = int(seed_for(seed, f"reply {done}").generate_state(1)[0])
                trainer = trained_reply(arena, rivals, steps, own_seed, reply, settings)
                population.members.append(Member(f"reply_{done + 1}", trainer._policy_set))
                population.solve(trainer._metrics.env_steps)
            if folder:
                folder.save({"run": run, **population.sections()})
            stop = stop or bool(callback and callback(dict(population.history[-1])))
    return population.result(seed, run)


class _Population:
    """Its `history` has a row for the first `members`, and one for each reply since."""

    def __init__(self, members: list[Any], table: ExactTable | PlayedTable) -> None:
        self.members, self._table = members, table
        self.history: list[dict[str, Any]] = []

    def solve(self, new_steps: int) -> None:
        """Take the newest members into the table, and add a row."""
        table, before = self._table, self.history[-1] if self.history else None
        table.extend(self.members)
        weights, solver, gap = solved(table.returns)
        row: dict[str, Any] = {"iteration": len(self.history), "env_steps": new_steps, "gain": None}
        if before:
            old, row["env_steps"] = self._weights(before), before["env_steps"] + new_steps
            earned = [returns_of(table.returns, old, seat, seat) for seat in range(len(old))]
            row["gain"] = fmean(x[-1] - x @ own for x, own in zip(earned, old, strict=True))
        row |= table.figures(weights) | {"solver": solver, "gap": gap, "weights": weights.tolist()}
        self.history.append(row)

    def _weights(self, row: Mapping[str, Any]) -> Array:
        """[S, K]. Members that came after the row have none."""
        return np.pad(row["weights"], [(0, 0), (0, len(self.members) - len(row["weights"][0]))])

    def mixture(self, row: Mapping[str, Any]) -> Mixture:
        by_seat = [Mixture(zip(self.members, x, strict=True)) for x in self._weights(row)]
        return Mixture([(dict(zip(self._table.seats, by_seat, strict=True)), 1)])

    def _best(self) -> dict[str, Any]:
        """The latest, unless an earlier one is known to be less exploitable."""
        return min(reversed(self.history), key=lambda row: row.get("exploitability", 0))

    def is_unbeatable(self) -> bool:
        scale = np.abs(self._table.returns).max()
        return bool(self.history[-1].get("exploitability", math.inf) <= 1e-9 * scale)

    def sections(self) -> dict[str, Any]:
        own = {"returns": self._table.returns, "history": self.history}
        return {MIXTURE: stored(self.mixture(self._best())), _POPULATION: own}

    def resume(self, folder: Path, run: Mapping[str, Any], code: Mapping[str, Any]) -> None:
        saved = read_checkpoint(folder, "run", MIXTURE, _POPULATION)
        if _POPULATION not in saved:
            raise UsageError(f"{folder} holds a run that is not of PSRO. Choose another folder.")
        with damage_reported(folder):
            old, new = ({"env": x["env"], **x["settings"]} for x in (saved["run"], run))
            if other := [key for key in new if json_text(old[key]) != json_text(new[key])]:
                raise UsageError(
                    f"The population in {folder} was grown with other values of "
                    f"{', '.join(other)}. Give the same again. To go on from its mixture with "
                    f"others, give players=[{str(folder)!r}] and another out."
                )
            self.history, members = saved[_POPULATION]["history"], saved[MIXTURE]["members"]
            for each in members[len(members) - len(self.history) + 1 :]:
                self.members.append(restored({"lineup": 0, "members": [each]}, code))
            self._table.returns = saved[_POPULATION]["returns"]
        self._table.extend(self.members)

    def result(self, seed: int, run: Mapping[str, Any]) -> dict[str, Any]:
        mixture = self.mixture(best := self._best())
        mixture._run = run
        found = {key: best[key] for key in ("exploitability", "solver", "gap") if key in best}
        return found | {
            "mixture": ServedMixture(mixture, seed),
            "players": self.members,
            "seats": list(self._table.seats),
            "weights": self._weights(best),
            "returns": self._table.returns,
            "history": self.history,
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        last, gains = self.history[-1], [row["gain"] for row in self.history[1:][-2:]]
        exploitable = "exploitability" in last and not self.is_unbeatable()
        stalled = exploitable and len(gains) == 2 and max(gains) <= 0
        return [_NOT_ZERO_SUM] * (last["solver"] == LOCAL_SEARCH) + [_STALLED] * stalled


def _require_room(players: int, seats: int, most: int) -> None:
    if seats * math.log(players) > math.log(most) + 1e-9 or not 1 < seats <= 30:
        raise UsageError(
            f"{players:,} players in {seats:,} seats make more line-ups than the {most:,} that "
            "PSRO can take. Give fewer iterations, or teams=, or train with league=True."
        )
