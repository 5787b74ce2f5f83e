"""A search for settings with Optuna, whose winner is confirmed on fresh seeds."""

import math
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from everyturn.core.policies.config_io import class_of
from everyturn.core.storage.checkpoints import INDEX
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.trainer import Trainer
from everyturn.errors import UsageError, require, whole_number
from everyturn.parts.cli.config import (
    findable,
    imported,
    player_named,
    trainer_arguments,
    with_imports,
)
from everyturn.parts.cli.display import say
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.comparing import compared
from everyturn.parts.evaluation.comparison import empty_or_marked, write_text
from everyturn.parts.evaluation.mixtures import code_needed
from everyturn.parts.evaluation.progress import plays_itself
from everyturn.parts.evaluation.text import number

# A pair is a range on a log scale, and a list has choices.
_RATE, _GAMMAS = (5e-5, 5e-3), [0.9, 0.95, 0.98, 0.99, 0.995]
_WIDTHS, _BATCHES = [[64, 64], [128, 128], [256, 256]], [64, 128, 256, 512]
_ANY = {"lr": _RATE, "gamma": _GAMMAS, "hidden": _WIDTHS}
SPACES: dict[str, dict[str, Any]] = {
    "PPO": _ANY
    | {
        "rollout_steps": [32, 64, 128, 256],
        "epochs": [3, 5, 10],
        "minibatch_size": _BATCHES,
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "entropy": [0.0, 0.001, 0.01, 0.05],
    },
    "DQN": _ANY
    | {
        "batch_size": _BATCHES,
        "n_step": [1, 3, 5],
        "train_every": [2, 4, 8],
        "target_every": [30, 100, 500],
    },
    "SAC": _ANY | {"batch_size": _BATCHES, "n_step": [1, 3, 5], "tau": (0.002, 0.05)},
    "QMIX": _ANY | {"batch_size": _BATCHES, "td_lambda": [0.0, 0.3, 0.6, 0.9]},
    "AlphaZero": {
        "lr": (3e-4, 1e-2),
        "simulations": [8, 16, 32],
        "width": [64, 128, 256],
        "updates": [8, 16, 32],
        "td_lambda": [0.5, 0.8, 1.0],
    },
    "BC": {"lr": _RATE, "hidden": _WIDTHS, "batch_size": _BATCHES},
    "IQL": {"lr": _RATE, "hidden": _WIDTHS, "expectile": [0.6, 0.7, 0.9], "beta": (1.0, 10.0)},
    "MMD": {"lr": (1e-3, 2e-2), "hidden": _WIDTHS, "magnet": (0.1, 1.0)},
    "Algorithm": {"lr": _RATE},
}
_JOURNAL = "study.log"
_FIRST_SEED = 1000  # of the trials, so that the confirmation's are fresh


class Tuning:
    """One trial has `config` as it is. The others change all but its `held` keys."""

    def __init__(
        self,
        config: dict[str, Any],
        held: Sequence[str],
        tried: Mapping[str, Any],
        out: Path,
        episodes: int,
        opponent: str | None,
    ) -> None:
        self._config = config = config | {"steps": whole_number("steps", config["steps"], 1)}
        self._out, self._opponent = out.expanduser(), opponent or config.get("eval_opponent")
        self._episodes = whole_number("episodes", episodes, 1)
        if "env" not in config:
            raise UsageError("Name an environment, as in: everyturn tune CartPole-v1")
        for key in config.keys() & {"seed", "out", "overwrite"}:
            raise UsageError(f"tune sets {key} for each run, so leave it out of the settings.")
        for key in tried.keys() & {"seed", "out", "overwrite", "env", "env_args", "steps"}:
            raise UsageError(f"--try cannot vary {key}, which is no setting of how a run learns.")
        kind = class_of(imported("algorithm", config.get("algo", "ppo")))
        space = next(SPACES[x.__name__] for x in kind.__mro__ if x.__name__ in SPACES)
        held = [*held, *["gamma"] * (config.get("discount_by") == "time")]
        self._space = {key: each for key, each in space.items() if key not in held} | dict(tried)
        for key, values in tried.items():
            if not (isinstance(values, list) and values):
                raise UsageError(f"--try takes a list, as in {key}=[1, 2], not {values!r:.60}.")
        try:
            require("tomli_w", "tune").dumps(config | dict(tried))
        except TypeError:
            raise UsageError("tune writes a TOML file, which cannot hold None.") from None
        for each in [{}, *({key: x} for key, values in tried.items() for x in values)]:
            trainer_arguments(self._settings(each))  # a mistake should show now

    def _settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {
            x: y for x, y in (self._config | dict(changes)).items() if x not in ("env", "steps")
        }

    def _study(self) -> Any:
        optuna = require("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = optuna.storages.journal
        storage = journal.JournalStorage(journal.JournalFileBackend(str(self._out / _JOURNAL)))
        return optuna.create_study(
            storage=storage, study_name="tune", direction="maximize", load_if_exists=True
        )

    def _trainer(self, changes: Mapping[str, Any], **own: Any) -> Trainer:
        algorithm, settings = trainer_arguments(self._settings(changes))
        settings = {"budget": self._config["steps"]} | settings | own
        return Trainer(findable(self._config["env"]), algorithm, **settings)

    def _changes(self, trial: Any) -> dict[str, Any]:
        """The study's file holds only numbers, since a setting could name code to import."""
        drawn = ((key, self._space[key], each) for key, each in trial.params.items())
        return {key: float(f"{x:.3g}") if type(y) is tuple else y[x] for key, y, x in drawn}

    def _rival(self, self_play: bool = False) -> Any:
        return player_named(self._opponent) if self._opponent else "random" if self_play else None

    def _trial(self, trial: Any, plain: bool, deadline: float) -> float | None:
        """Its score, or None if the time ran out. The `plain` one always runs whole."""
        for key, values in () if plain else self._space.items():
            if isinstance(values, tuple):
                trial.suggest_float(key, *values, log=True)
            else:
                trial.suggest_categorical(key, range(len(values)))
        steps, deadline = self._config["steps"], math.inf if plain else deadline
        with self._trainer(self._changes(trial), seed=_FIRST_SEED + trial.number) as trainer:
            row = trainer.train(steps, lambda *_: time.time() > deadline)
            if row["env_steps"] < steps and time.time() > deadline:
                return None
            trial.set_user_attr("self_play", self_play := plays_itself(trainer))
            opponent = self._rival(self_play)
            report = trainer.evaluate(self._episodes, opponent, seed=_FIRST_SEED)
            return float(report["return"]) if _keeps_bounds(report) else -math.inf

    def _search(self, job: int, end: float, spare: float, confirming: int, most: float) -> None:
        """Leave time before `end` for `confirming` runs in a row, but at most `spare` seconds."""
        study = self._study()
        plain = job == 0 and all(each.params for each in _finished(study))
        while plain or len(study.trials) < most:
            seconds = [each.duration.total_seconds() for each in _finished(study)]
            deadline = end - min(spare, confirming * fmean(seconds or [0]))
            if not plain and time.time() > deadline:
                return
            trial = study.ask()
            try:
                score = self._trial(trial, plain, deadline)
            except Exception as error:
                study.tell(trial, state=_state("FAIL"))
                if plain or not isinstance(error, UsageError):  # as when it diverges
                    raise
                warnings.warn(f"Trial {trial.number} failed. {error}", stacklevel=1)
                continue
            plain = False
            study.tell(trial, score, _state("FAIL" if score is None else "COMPLETE"))
            if score is not None:
                changes = self._changes(trial).items()
                listed = " ".join(f"{key}={json_text(each)}" for key, each in changes)
                result = f"return {number(score)}" if score > -math.inf else "breaks a constraint"
                say(f"Trial {trial.number}: {result}  {listed or 'the defaults'}")

    def _confirm(self, folder: Path, changes: Mapping[str, Any], seed: int) -> None:
        """A run that an earlier call finished is kept."""
        if not (folder / INDEX).exists():
            with self._trainer(changes, seed=seed) as trainer:
                trainer.train(self._config["steps"])
                trainer.save(folder)

    def run(self, minutes: float, jobs: int, trials: int | None, seeds: int) -> None:
        jobs, seeds = whole_number("jobs", jobs, 1), whole_number("seeds", seeds, 2)
        if not 0 < minutes < math.inf or jobs > 256 or seeds > _FIRST_SEED:
            raise UsageError("tune takes minutes above 0, up to 256 jobs, and up to 1,000 seeds.")
        out, end = self._out, time.time() + 60 * minutes
        others = out.exists() and any(out.iterdir()) and not (out / _JOURNAL).exists()
        if others or not empty_or_marked(out / _JOURNAL, b'"op_code"'):
            raise UsageError(f"{out} holds other files than a study. Give --out another folder.")
        with self._trainer({}) as trainer:  # so that a mistake leaves no study behind
            if self._opponent:
                trainer.evaluate(1, self._rival())
        out.mkdir(parents=True, exist_ok=True)
        study = self._study()
        task = json_text(
            [sorted(self._config.items()), self._space, self._episodes, self._opponent]
        )
        if study.user_attrs.get("task", task) != task and any(
            each.params or each.value is not None for each in study.trials
        ):
            raise UsageError(f"{out} holds a study of other settings. Give --out another folder.")
        study.set_user_attr("task", task)
        most = math.inf if trials is None else whole_number("trials", trials, 1)
        limits = end, 30 * minutes, math.ceil(2 * seeds / jobs), most
        _each(self._search, [(job, *limits) for job in range(jobs)], jobs)
        best = max(done := _finished(study), key=lambda each: each.value)
        changes = self._changes(best)
        say(f"The best of {len(done)} trials is number {best.number}.")
        if not changes:
            say("It has the defaults, so there is nothing to confirm.")
        elif not self._holds_up(best, seeds, jobs):
            say("On fresh seeds it scored below the defaults, so the config keeps those.")
            changes = {}
        write_text(out / "best.toml", require("tomli_w", "tune").dumps(self._config | changes))
        say(f"Wrote {out / 'best.toml'}")

    def _holds_up(self, best: Any, seeds: int, jobs: int) -> bool:
        """Whether its mean on fresh seeds reaches that of the defaults. Constraints go first."""
        out, changes = self._out, self._changes(best)
        opponent = self._rival(best.user_attrs["self_play"])
        say(f"Confirming it on {seeds} fresh seeds.")
        sides = {"defaults": {}, f"trial-{best.number}": changes}
        runs = {name: [out / name / f"seed-{k}" for k in range(seeds)] for name in sides}
        _each(self._confirm, [(runs[x][k], sides[x], k) for x in sides for k in range(seeds)], jobs)
        given = self._config | {"algorithm": self._config.get("algo")}
        needed = {"teams", *code_needed(runs["defaults"][0])}
        options = with_imports({key: each for key, each in given.items() if key in needed})
        arena = Arena(self._config["env"], runs, options, opponent, inherit=True)
        say(table := compared(arena, self._episodes, 0))
        table.save(out / "confirmation.md")
        defaults, tuned = ((_keeps_bounds(x), x["difference"] or 0) for x in table.values())
        return tuned >= defaults


def _keeps_bounds(report: Mapping[str, Any]) -> bool:
    return all(each["kept"] for each in report.get("constraints", {}).values())


def _state(name: str) -> Any:
    return require("optuna", "tune").trial.TrialState[name]


def _finished(study: Any) -> list[Any]:
    return list(study.get_trials(False, [_state("COMPLETE")]))


def _each(function: Callable[..., None], calls: Iterable[Sequence[Any]], jobs: int) -> None:
    if jobs == 1:
        for arguments in calls:
            function(*arguments)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(function, *zip(*calls, strict=True)))
