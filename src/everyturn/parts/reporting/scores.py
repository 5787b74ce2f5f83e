"""The scores of runs and baselines, and beside which learning curves they belong."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.comparing import SELF_PLAY, compared
from everyturn.parts.evaluation.entrants import entrant_of, training_of
from everyturn.parts.reporting.curves import opponents_of


class Scores:
    """Plays the episodes. In a game of pure rivalry, the arena gets the opponent random."""

    def __init__(
        self, arena: Arena, groups: Mapping[str, list[Path]], episodes: int, seed: int, win: Any
    ) -> None:
        self.table = compared(arena, episodes, seed, win)
        if SELF_PLAY in self.table.notes:
            arena.opponent = entrant_of("random")
            self.table = compared(arena, episodes, seed, win)
            self.table.notes.append("The opponent is random, since none was given.")
        self.opponent = opponent = getattr(arena.opponent, "label", None)
        runs = [training_of(members[0]).settings["settings"] for members in groups.values()]
        rivals = [opponents_of(members[0]) for members in groups.values()]
        elsewhere = any(each["eval_env"] or each["eval_env_args"] for each in runs)
        prefixes = ["strength/", *["evaluation/"] * (not elsewhere)]
        self._alike = [x for x in prefixes if all(each[x] == opponent for each in rivals)]
        self._alike += [""] * (opponent is None)

    def beside(self, metric: str) -> dict[str, float]:
        """Each player's score, if `metric` was measured as that was: with the same opponent."""
        key = next((metric.removeprefix(x) for x in self._alike if metric.startswith(x)), None)
        found = {name: row["measures"].get(key) for name, row in self.table.items()}
        return {name: each["mean"] for name, each in found.items() if each}
