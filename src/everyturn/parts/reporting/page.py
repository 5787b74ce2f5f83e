"""Gathers what the report shows, and writes it with its scripts as one HTML file."""

import base64
import io
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn import __version__
from everyturn.core.envs.tick import Envs
from everyturn.core.storage.json_text import json_text, labels
from everyturn.core.storage.ownership import require_free
from everyturn.errors import UsageError, noted, require
from everyturn.parts.diagnosis.diagnosing import diagnose
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.comparison import empty_or_marked, write_text
from everyturn.parts.evaluation.entrants import training_of
from everyturn.parts.evaluation.text import payoff_cells
from everyturn.parts.evaluation.tournament import one_by_one, payoffs_in
from everyturn.parts.evaluation.watching import can_draw, drawing, picture_of, text_of, trace
from everyturn.parts.reporting.curves import (
    axis_of,
    band,
    chosen_metric,
    curves_of,
    legend,
    opponents_of,
)
from everyturn.parts.reporting.scores import Scores

_MOST_METRICS, _MOST_LINE_UPS, _MOST_EPISODES_SHOWN = 60, 64, 4
_MOST_NUMBERS, _MOST_BARS = 16, 10  # of one decision: plotted over time, and probabilities
_EPISODE_BYTES = 3_000_000  # for all the episodes of a page: half for frames, and half for the rest


class Page:
    """Reads the curves at once, so that a mistake shows before any episode is played."""

    def __init__(self, groups: Mapping[str, list[Path]], metric: str | None) -> None:
        self._plotly = require("plotly.offline", "plot")
        runs = {run: curves_of(run) for members in groups.values() for run in members}
        learned = {run: curves for run, curves in runs.items() if metric or "return" in curves}
        first = chosen_metric(learned, metric)
        known = dict.fromkeys(
            key for curves in runs.values() for key in curves if key != "env_steps"
        )
        order = sorted(known, key=lambda key: (key != first, key.count("/") > 1))[:_MOST_METRICS]
        opponents = {name: opponents_of(members[0]) for name, members in groups.items()}
        curves = {
            key: [
                (name, label, _rounded(band(found)))
                for name, label in legend(opponents, key).items()
                if (found := [runs[run][key] for run in groups[name] if key in runs[run]])
            ]
            for key in order
        }
        self._groups = groups
        self._data: dict[str, Any] = {
            "curves": list(curves.items()),
            "axes": list(map(axis_of, curves)),
            "training": " ".join(_length(*each) for each in groups.items()),
            "settings": _differing(groups),
        }

    def judge(self, arena: Arena, episodes: int, seed: int, win: Any, frames: bool) -> None:
        scores, env = Scores(arena, self._groups, episodes, seed, win), arena.factory.env
        self.comparison = table = scores.table
        verdicts = table._verdicts(list(table))
        verdicts += table._verdicts(list(self._groups)) * (len(table) > len(self._groups))
        shown = list(self._groups)[:_MOST_EPISODES_SHOWN]
        shown += [name for name in table if name not in self._groups][
            : _MOST_EPISODES_SHOWN - len(shown)
        ]
        pictures, room = frames and can_draw(arena.factory), _EPISODE_BYTES // 2 // len(shown)
        self._data |= {
            "title": env if isinstance(env, str) else getattr(env, "__name__", ""),
            "version": __version__,
            "seed": seed,
            "opponent": scores.opponent,
            "scores": [list(scores.beside(key).items()) for key, _ in self._data["curves"]],
            "players": [
                {"name": name, "baseline": name not in self._groups, "seeds": row["seeds"]}
                | {"measures": row["measures"], "verdict": row["verdict"]}
                for name, row in table.items()
            ],
            "table": table._cells(),
            "method": " ".join(table._method()),
            "verdicts": verdicts + table.notes,
            "payoffs": _payoffs(arena, episodes, seed),
            "episodes": [_episode(arena, name, seed, frames, pictures, room) for name in shown],
        }

    def diagnose(self, arena: Arena, seconds: float) -> None:
        self._data["diagnoses"] = list(diagnose(self._groups, arena, seconds).items())

    def write(self, path: Path) -> None:
        """No text of the user's can end the script that holds it, since it has no "<"."""
        here = Path(__file__).parent
        parts = {name: (here / f"page.{name}").read_text("utf-8") for name in ("css", "js")}
        parts |= {"plotly": self._plotly.get_plotlyjs()}
        parts |= {"data": json_text(self._data).replace("<", "\\u003c")}
        pieces = (here / "page.html").read_text("utf-8").split("@@")
        write_text(
            path.expanduser(), "".join(parts[x] if i % 2 else x for i, x in enumerate(pieces))
        )


def require_page(path: Path) -> None:
    """Only an earlier report is replaced, since `--out` has a default and follows the runs."""
    require_free(path := path.expanduser())
    if not empty_or_marked(path, b"<title>everyturn report</title>"):
        raise UsageError(f"{path} is there already, and is no report. Give --out another name.")


def _length(name: str, runs: list[Path]) -> str:
    steps = [training_of(each).steps for each in runs]
    span = " to ".join(f"{x:,}" for x in sorted({min(steps), max(steps)}))
    return f"{name} was trained for {span} steps{' with each seed' * (len(runs) > 1)}."


def _rounded(values: Any) -> Any:
    return [_rounded(x) for x in values] if np.ndim(values) else float(f"{values:.6g}")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(json.loads(json_text(value)), ensure_ascii=False)


def _differing(groups: Mapping[str, list[Path]]) -> list[list[str]]:
    """The settings in which groups differ. That another algorithm has none is no difference."""
    trained = [training_of(members[0]) for members in groups.values()]
    runs = [dict(_flat(each.settings | {"steps": each.steps})) for each in trained]
    rows = [["setting", *groups]]
    for key in dict.fromkeys(key for run in runs for key in run):
        values = [run.get(key) for run in runs]
        if key.startswith("algorithm."):
            kinds = [run.get(f"{key.rpartition('.')[0]}.algo") for run in runs]
            users = {x for x, y in zip(kinds, values, strict=True) if y not in (None, "null")}
            values = [y for x, y in zip(kinds, values, strict=True) if x in users]
        if len(set(values)) > 1:
            name = key.removeprefix("settings.").removeprefix("algorithm.")
            rows.append([name, *(run.get(key, "").strip('"') for run in runs)])
    return rows


def _payoffs(arena: Arena, episodes: int, seed: int) -> dict[str, Any] | None:
    """Every seed plays if that is few enough line-ups, or else the first of each entry."""
    seats = len(arena.seats()[1])
    options = one_by_one(arena), one_by_one(arena, 1)
    if seats < 2 or len(options[0]) < 2:
        return None
    try:
        few = (each for each in options if len(each) ** seats <= _MOST_LINE_UPS)
        result = (
            payoffs_in(arena, players, episodes, seed) if (players := next(few, None)) else None
        )
    except UsageError as error:  # as when a run was trained for one seat only
        return {"note": str(error)}
    if not result:
        return {"note": f"There are more than {_MOST_LINE_UPS} line-ups. Use et.payoffs."}
    return result | {"seats": labels(result["seats"]), "cells": payoff_cells(result)}


def _episode(
    arena: Arena, name: str, seed: int, frames: bool, pictures: bool, room: int
) -> dict[str, Any]:
    """Frames and decisions each get `room` bytes. Past that, frames thin out and decisions stop."""

    def frame_of(envs: Envs) -> str | None:
        if not pictures:
            return text_of(envs) if frames else None
        picture_of(envs, 400).save(out := io.BytesIO(), "WEBP", quality=70, method=0)
        return base64.b64encode(out.getvalue()).decode()

    with noted("This was in the episode that the page shows. To draw nothing, give --no-frames."):
        factory = drawing(arena.factory) if pictures else arena.factory
        found = trace(arena.seating(name), factory, seed, frame_of)
    every = 1 + sum(len(each or "") for each in found["frames"]) // room
    decisions, last = [], len(found["frames"]) - 1
    for each in map(_shown, found["decisions"]):
        if (room := room - len(json_text(each))) < 0:
            break
        decisions.append(each)
    returns = found["returns"] or {}
    return {
        "name": name,
        "pictures": pictures,
        "frames": [
            x if i % every == 0 or i == last else None for i, x in enumerate(found["frames"])
        ],
        "decisions": decisions,
        "returns": list(zip(labels(returns), returns.values(), strict=True)),
        "whole": found["whole"] and room >= 0,
    }


def _shown(decision: Mapping[str, Any]) -> dict[str, Any]:
    """Values become text, and the first few numbers are kept to be plotted."""
    numbers = {f"info/{key}": x for key, x in decision["info"].items()}
    for name, value in [("action", decision["action"]), *decision["obs"].items()]:
        array: Any = value if isinstance(value, np.ndarray | np.generic | int) else None
        if np.asarray(array).dtype.kind in "biuf" and np.size(array) <= _MOST_NUMBERS:
            flat = np.ravel(value).tolist()
            numbers |= {f"{name}[{i}]" if np.ndim(array) else name: x for i, x in enumerate(flat)}
    odds = decision["probabilities"]
    bars = None if odds is None else _bars(odds, decision["action"], decision["first_action"])
    return {key: decision[key] for key in ("tick", "judged", "value", "reward")} | {
        "agent": str(decision["agent"]),
        "obs": [[name, _text(value)] for name, value in decision["obs"].items()],
        "action": _text(decision["action"]),
        "probabilities": bars,
        "numbers": [[x, _rounded(y)] for x, y in numbers.items()][: 2 * _MOST_NUMBERS],
    }


def _bars(odds: Any, taken: Any, first: int) -> list[list[Any]]:
    """The likeliest actions and the one taken, and then all other possible ones as one bar."""
    shown = {i for i in np.argsort(-odds)[:_MOST_BARS] if odds[i] >= 0.001} | {int(taken) - first}
    bars = [[str(i + first), _rounded(odds[i])] for i in sorted(shown) if 0 <= i < len(odds)]
    rest = [x for i, x in enumerate(odds) if x > 0 and i not in shown]
    return bars + [[f"{len(rest):,} more", _rounded(sum(rest))]] * bool(rest)


def _text(value: Any) -> str:
    with np.printoptions(
        precision=4, threshold=200, edgeitems=2, linewidth=sys.maxsize, suppress=True, legacy="1.25"
    ):
        return " ".join(str(value).split())[:1000]
