"""The trainer: samples, learns, reports and saves."""

import importlib
import math
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import numpy as np

from everyturn.algorithms.bc import BC
from everyturn.algorithms.learner import Round
from everyturn.algorithms.settings import Algorithm
from everyturn.envs.ids import EnvSource, factory_of
from everyturn.errors import UsageError, whole_number
from everyturn.files import FilePath
from everyturn.training import evaluation, runs
from everyturn.training.checkpoints import damage_reported, read_checkpoint, write_checkpoint
from everyturn.training.folders import BEST, RunFolder
from everyturn.training.interrupts import Interrupts
from everyturn.training.learners import Learners, usable
from everyturn.training.metrics import Metrics, read_metrics
from everyturn.training.roster import Roster
from everyturn.training.settings import RunSettings
from everyturn.training.sources import DatasetSource, LocalSource, Source, declared, probe

Callback = Callable[["Trainer", dict[str, Any]], bool | None]


class Trainer:
    """Trains policies on `env`, which is an id or a function that makes an environment.

    `algorithm` is one for all agents, or a dict by policy name of algorithms and frozen policies:
    "random", a run folder, a loaded policy or a function `(agent_id, obs) -> action`.
    The manual's reference lists the `settings`.
    """

    def __init__(
        self,
        env: EnvSource | None,
        algorithm: Algorithm | Mapping[str, Any] | str = "ppo",
        **settings: Any,
    ) -> None:
        self._open(env, algorithm, RunSettings(**settings))

    @classmethod
    def load(cls, folder: FilePath, **settings: Any) -> Self:
        """Go on from a checkpoint, with new episodes. `settings` replace the stored ones,
        those of the algorithms too.

        Pass again whatever was your own code: `env=`, `model=`, connectors, `assign=`, and
        `algorithm={name: function}`. With `out=folder`, the run goes on in its folder.
        """
        folder = Path(folder).expanduser()
        with ExitStack() as stack:
            if (
                folder.is_dir()
                and settings.get("out")
                and runs.same_folder(settings["out"], folder)
            ):
                stack.enter_context(closing(RunFolder(folder)))  # lock it before reading
            saved = read_checkpoint(folder, "run", "policies", "training", "replay")
            with damage_reported(folder):
                env, algorithm, stored = runs.resumed(saved, settings)
            trainer = cls.__new__(cls)
            trainer._open(env, algorithm, RunSettings(**stored), saved, folder)
        return trainer

    def _open(
        self,
        env: EnvSource | None,
        algorithm: Any,
        settings: RunSettings,
        saved: Mapping[str, Any] | None = None,
        origin: Path | None = None,
    ) -> None:
        self._team = roster = Roster(algorithm, settings, usable(settings, saved is not None))
        algorithms = roster.algorithms.values()
        self._cloning = any(isinstance(each, BC) for each in algorithms)
        runs.check(env, list(algorithms), settings)
        if env is None and settings.dataset and not saved:
            env, settings = runs.env_of_dataset(settings)
        num_envs = settings.num_envs or max(each._num_envs() for each in algorithms)
        self._settings = roster.settings = settings.model_copy(update={"num_envs": num_envs})
        self._env, self._origin = env, origin and origin.resolve()
        self._learners, self._metrics = Learners(roster), Metrics()
        self._goal, self._best, self._starts = 0, -math.inf, 0
        self._on_round: Callable[[Metrics], None] | None = None
        self._source: Source | None = None
        self._folder: RunFolder | None = None
        self._cleanup = ExitStack()
        self._sampling = self._cleanup.enter_context(ExitStack())
        weakref.finalize(self, self._cleanup.close)
        try:
            if saved and origin:
                self._restore(saved, origin)
            self._meet_agents()
            self._learners.catch_up()
            if not saved:
                self._learners.head_start(self._dataset_source)
            if roster.pool:
                roster.pool.keep_up(roster.policies, self._metrics.env_steps)
            if settings.eval_every and settings.eval_opponent:  # a mistake should show now
                self.evaluate(1, settings.eval_opponent)
            if settings.out:
                self._open_folder(settings.out, origin)
        except BaseException:
            self.close()
            raise

    def _restore(self, saved: Mapping[str, Any], origin: Path) -> None:
        with damage_reported(origin):
            training = saved["training"]
            self._team.adopt(saved["policies"]["policies"])
            self._learners.set_state(training["learners"], saved.get("replay", {}))
            self._metrics.set_state(training["metrics"])
            self._goal, self._best = training["goal"], training["best"]
            if self._team.pool and training["league"]:
                self._team.pool.set_state(training["league"])
        for row in read_metrics(origin, self._metrics.env_steps):
            self._metrics.keep(row)

    def _meet_agents(self) -> None:
        roster, settings = self._team, self._settings
        if self._cloning:
            if not roster.policies:
                roster.declare(self._dataset_source().agents)
            if self._env is not None:
                runs.require_fit(
                    self._dataset_source().agents, probe(self._factory()).agents, settings.dataset
                )
            return
        if roster.central or settings.workers:
            look = probe(self._factory(), roster.central)
            roster.state_width = look.state_width
            if settings.workers:
                roster.declare(look.agents, look.declared)
                self._worker_envs = look.size if look.size > 1 else settings.num_envs
                return
        sampler = self._start_sampling().sampler
        roster.declare(declared(sampler.driver), True)
        if not roster.agents:
            sampler.advance(0)

    def _factory(self) -> Callable[[], Any]:
        if self._env is None:
            raise UsageError("This run has no environment. Give one as env= (or --env).")
        return factory_of(self._env, self._settings.env_args)

    def _seed(self) -> np.random.SeedSequence:
        """A run that goes on must not play its first episodes again."""
        self._starts += 1
        return np.random.SeedSequence(
            [self._settings.seed, self._metrics.env_steps, self._starts - 1]
        )

    def _dataset_source(self) -> DatasetSource:
        from everyturn.datasets.parquet import read_dataset

        source = DatasetSource(read_dataset(self._settings.dataset or ""), self._team, self._seed())
        spaces = {name: policy.spaces for name, policy in self._team.policies.items()}
        runs.require_fit(source.agents, spaces, self._settings.dataset)
        return source

    def _start_sampling(self) -> Any:
        if self._cloning:
            self._source = self._dataset_source()
        elif self._settings.workers:
            # Imported by name, since the cluster is a later layer.
            kind = importlib.import_module("everyturn.cluster.source").ClusterSource
            self._source = kind(self._factory(), self._team, self._seed(), self._worker_envs)
        else:
            self._source = LocalSource(self._factory(), self._team, self._seed())
        return self._sampling.enter_context(closing(self._source))

    def _open_folder(self, out: Path, origin: Path | None) -> None:
        self._folder = folder = self._cleanup.enter_context(closing(RunFolder(out)))
        if not (origin and runs.same_folder(out, origin)):
            if folder.has_run and not self._settings.overwrite:
                raise UsageError(
                    f"{out} already holds a run. Resume it, choose another folder, or replace it "
                    "with overwrite=True (--overwrite)."
                )
            folder.clear()
        if self._settings.tensorboard:
            folder.open_board(self._metrics.env_steps)
        self._checkpoint()
        folder.begin(self._run(), read_metrics(origin, self._metrics.env_steps) if origin else ())

    @property
    def pipelines(self) -> "Pipelines":
        """Print it to see every connector of every policy."""
        return Pipelines({name: each.pipelines for name, each in self._team.policies.items()})

    def train(self, steps: int, callback: Callback | None = None) -> dict[str, Any]:
        """Take `steps` more environment steps, summed over environments. Returns the metrics.

        `callback(trainer, metrics)` sees each row of metrics before it is written. It may add to
        the row, and stops training by returning True.
        """
        metrics, settings = self._metrics, self._settings
        self._goal = metrics.env_steps + whole_number("steps", steps)
        row = self._row()
        if not steps:
            return row
        self._checkpoint()  # records the goal
        source = self._source or self._start_sampling()
        with (
            Interrupts(bool(self._folder)) as interrupts,
            self._learners.tuned(steps, metrics.env_steps),
        ):
            reported = evaluated = metrics.env_steps
            stop = False
            while not stop:
                stop = self._round(source, interrupts)
                if stop or metrics.env_steps - reported >= settings.report_every:
                    reported, row = metrics.env_steps, self._row()
                    every = settings.eval_every
                    if every and (stop or reported // every > evaluated // every):
                        evaluated = reported
                        row["evaluation"] = self.evaluate(
                            settings.eval_episodes, settings.eval_opponent
                        )
                    stop |= bool(callback and callback(self, row))
                    self._write(row, stop)
                if self._folder and time.monotonic() > self._checkpoint_due:
                    self._checkpoint()
            self._checkpoint()
        return row

    def _round(self, source: Source, interrupts: Interrupts) -> bool:
        """Sample and learn once. Returns whether that reached the goal."""
        metrics, roster, began = self._metrics, self._team, time.perf_counter()
        usual = max(self._learners.ticks(source.size), source.least_ticks)
        left = -((metrics.env_steps - self._goal) // source.size)
        ticks = usual if 2 * left >= 3 * usual else left  # a short remainder joins the last round
        try:
            interrupts.held = False
            interrupts.check()
            rollouts = source.sample(ticks, self._goal - metrics.env_steps)
            interrupts.held = True
        except BaseException:
            # The learners are whole, but the episodes in progress may not be.
            interrupts.held, self._source = True, None
            metrics.faults.update(source.faults())
            try:
                self._checkpoint()
            finally:
                self._sampling.close()
            raise
        before = metrics.env_steps
        for rollout in rollouts:
            metrics.count(rollout, roster.policies, roster.frozen)
        now = Round(
            metrics.env_steps, metrics.env_steps - before, ticks, metrics.env_steps >= self._goal
        )
        self._learners.learn(rollouts, now)
        if roster.pool:
            roster.pool.score((each for one in rollouts for each in one._outcomes), roster.policies)
            roster.pool.keep_up(roster.policies, metrics.env_steps)
        if faults := source.faults():
            metrics.faults.update(faults)
        metrics.seconds += time.perf_counter() - began
        if self._on_round:
            self._on_round(metrics)
        return now.last

    def _row(self) -> dict[str, Any]:
        roster = self._team
        idle: dict[str, Any] = {
            name: {} for name in [*roster.algorithms, *roster.frozen] if roster.named
        }
        row = self._metrics.row(idle | self._learners.metrics())
        return row | {"league": roster.pool.metrics()} if roster.pool else row

    def _write(self, row: dict[str, Any], last: bool) -> None:
        self._metrics.keep(row)
        if not self._folder:
            return
        self._folder.add(row)
        # An evaluation is worth a save each time. The training return is noisy, and comes often.
        if self._settings.eval_every:
            score = row.get("evaluation", {}).get("return")
        else:
            score = row["return"] if last or time.monotonic() > self._best_due else None
        if score is not None and score > self._best:
            self._best = score
            self._best_due = time.monotonic() + self._settings.checkpoint_seconds / 10
            write_checkpoint(self._folder.path / BEST, self._sections(buffers=False))

    _best_due = _checkpoint_due = 0.0

    def _checkpoint(self) -> None:
        if self._folder:
            began = time.monotonic()
            self._folder.save(self._sections(self._settings.save_buffer))
            cost = time.monotonic() - began  # of a large replay buffer, mostly
            self._checkpoint_due = began + cost + max(self._settings.checkpoint_seconds, 4 * cost)

    def evaluate(
        self,
        episodes: int = 100,
        opponent: Any = None,
        *,
        explore: bool | None = None,
        seed: int | None = None,
        exploitability: bool = False,
    ) -> dict[str, Any]:
        """Play new episodes without learning, from each seat in turn if there is an `opponent`.

        That is "random", "mcts" or "mcts:SIMULATIONS" (OpenSpiel), a run folder, a loaded policy,
        or a function. Policies act greedily, except against another trained one, where that would
        repeat the same few games; `explore` overrides this.
        """
        seed = self._settings.seed if seed is None else seed
        return evaluation.evaluate(
            self._team, self._factory(), episodes, opponent, explore, seed, exploitability
        )

    def save(self, folder: FilePath) -> None:
        """Write a checkpoint and the metrics so far. An earlier checkpoint there is replaced."""
        if self._folder and runs.same_folder(folder, self._folder.path):
            return self._checkpoint()
        with closing(RunFolder(Path(folder).expanduser())) as target:
            target.save(self._sections(self._settings.save_buffer))
            if not (self._origin and runs.same_folder(folder, self._origin)):
                target.clear()
            return target.begin(self._run(), self._metrics.rows)

    def _run(self) -> dict[str, Any]:
        return runs.described(self._env, self._team, self._settings)

    def _sections(self, buffers: bool) -> dict[str, Any]:
        self._learners.catch_up()
        pool = self._team.pool
        training = {
            "learners": self._learners.get_state(),
            "metrics": self._metrics.get_state(),
            "league": pool.get_state() if pool else None,
            "goal": self._goal,
            "best": self._best,
        }
        self._learners.require_finite()
        sections = {"run": self._run(), "policies": self._team.record(), "training": training}
        return sections | {"replay": self._learners.buffers()} if buffers else sections

    def close(self) -> None:
        """End the environments and workers, and free the run folder."""
        self._source = self._folder = None
        self._cleanup.close()
        self._cleanup.enter_context(self._sampling)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pipelines(dict[str, Any]):
    """The connectors of each policy, by its name."""

    def __repr__(self) -> str:
        return "\n".join(
            f"{name}\n  " + repr(each).replace("\n", "\n  ") for name, each in self.items()
        )
