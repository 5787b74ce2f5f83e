"""A progress bar for `Trainer.train`, which in self-play shows the strength against an opponent."""

import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from everyturn.parts.evaluation.text import number, printable

_SECONDS_PER_LINE = 5
_LOSSES = {"loss": "loss", "held_out_loss": "held out"}  # which an offline run shows
_MATCHES, _EPISODES, _SHARE_OF_TIME = 20, 100, 0.05  # for the strength, in one call of `train`


def plays_itself(trainer: Any) -> bool:
    """Whether the return of training says nothing, since the learner's rivals are itself."""
    metrics, returns = trainer._metrics, trainer._metrics.values_of("return")
    steady = len(returns) > 1 and np.ptp(returns) <= 1e-6 * max(1, *map(abs, returns))
    return bool(trainer._settings.league or (metrics.has_rivals and steady))


def _infos(info: Mapping[str, float], chosen: Collection[str], most: int = 3) -> str:
    """A few of the user's numbers: first the `chosen` ones, and then any of success."""
    keys = sorted(info, key=lambda key: (key not in chosen, "success" not in key))[:most]
    return "".join(f"  {' '.join(printable(key).split()):.24} {number(info[key])}" for key in keys)


class Progress:
    """A bar on a terminal, one line that is rewritten in a notebook, and plain lines in a pipe."""

    def __init__(self, trainer: Any, steps: int) -> None:
        self._trainer, self._steps, self._start = trainer, steps, trainer._metrics.env_steps
        self._began, self._shown, self._line = time.monotonic(), -float("inf"), ""
        self._chosen = [(trainer._settings.best_by or "").partition("info/")[2]]
        self._evaluation, self._strength, self._losses = "", "", dict[str, float]()
        self._matches, self._spent, self._checked = 0, 0.0, dict[str, float]()
        # OpenSpiel's bot is quick, and a policy that can search soon beats random play every time.
        quick = str(trainer._env).startswith(("openspiel:", "everyturn:connect_four"))
        self._opponents = ["mcts:25"] * bool(quick and trainer._builder.game) + ["random"]
        self._notebook, self._bar = Console().is_jupyter, None
        if sys.stdout.isatty() and not self._notebook:
            text = TextColumn("{task.description}", markup=False)
            self._bar = Bar(text, BarColumn(), TimeRemainingColumn(), auto_refresh=False)
            self._task = self._bar.add_task("", total=steps)
            self._bar.start()

    def show(self, last: bool = False) -> None:
        metrics, now = self._trainer._metrics, time.monotonic()
        pause = 0.1 if self._bar else 0.5 if self._notebook else _SECONDS_PER_LINE
        if not last and now - self._shown < pause:
            return
        self._shown, done, row = now, metrics.env_steps - self._start, metrics.row({})
        # A bounded number shows its last check, since its value at an episode's end would mislead.
        info = {
            k: x for k, x in row["info"].items() if k not in self._trainer._settings.constraints
        }
        text = (
            f"steps {metrics.env_steps:,}/{self._start + self._steps:,}  "
            f"{done / max(now - self._began, 1e-9):,.0f} steps/s  "
            f"{self._headline(row['return'])}"
            f"{_infos(info | self._checked, [*self._chosen, *self._checked])}{self._evaluation}"
        )
        if self._bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        elif self._notebook:
            filled = "█" * min(20, 20 * done // self._steps)
            self._line = f"{filled:░<20} {text}".ljust(len(self._line))
            print(f"\r{self._line}", end="", flush=True)
        else:
            print(text, flush=True)

    def _headline(self, mean_return: float | None) -> str:
        if not self._trainer._offline:
            return self._strength or f"return {number(mean_return)}"
        return "  ".join(f"{name} {x:.3g}" for name, x in self._losses.items()) or "loss -"

    def add_to(self, row: dict[str, Any], last: bool) -> None:
        """Note a row's evaluation. In self-play, add the `strength` to it now and then."""
        found: Any = next(iter(row["policies"].values()), {})
        self._losses |= {name: found[key] for key, name in _LOSSES.items() if key in found}
        checks = row.get("constraints", {}).items()
        self._checked = {key: each["mean"] for key, each in checks if each["mean"] is not None}
        if report := row.get("evaluation"):
            key = "win_rate" if "win_rate" in report else "return"
            self._evaluation = f"  evaluated {key.replace('_', ' ')} {number(report[key])}"
            self._evaluation += _infos(report["info"], self._chosen, 1)
        now, due = time.monotonic(), _MATCHES * (row["env_steps"] - self._start) // self._steps
        affordable = self._spent <= _SHARE_OF_TIME * (now - self._began)
        if (last or (due > self._matches and affordable)) and plays_itself(self._trainer):
            row |= self._played()
            self._matches, self._spent = due, self._spent + time.monotonic() - now
        if last:
            self.show(True)

    def _played(self) -> dict[str, Any]:
        for opponent in list(self._opponents):
            try:
                report = self._trainer.evaluate(_EPISODES, opponent)
            except Exception:  # a run that trains must not stop for the sake of its display
                self._opponents.remove(opponent)
                continue
            found = {key: report[key] for key in ("return", "win_rate", "loss_rate")}
            wins, earned = found["win_rate"], number(found["return"])
            self._strength = f"against {opponent}: wins {wins:.0%}, return {earned}"
            return {"strength": {"opponent": opponent, **found}}
        return {}

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        elif self._line:
            print()
