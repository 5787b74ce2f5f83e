"""The trainer: samples, learns, reports and saves."""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, Self

import numpy as np

from everyturn.core import seams
from everyturn.core.collecting.source import Source
from everyturn.core.envs.atari import default_views
from everyturn.core.envs.ids import EnvSource, factory_of, indexed
from everyturn.core.envs.making import require_size
from everyturn.core.envs.methods import MethodCall
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.matches import logged
from everyturn.core.policies.players import HasPolicies, SetPlayer, Style
from everyturn.core.storage.checkpoints import damage_reported
from everyturn.core.storage.files import FilePath
from everyturn.core.training import runs
from everyturn.core.training.env_calls import EnvCalls
from everyturn.core.training.env_facts import declared, facts_of, require_members
from everyturn.core.training.generators import generators_restored
from everyturn.core.training.interrupts import Interrupts
from everyturn.core.training.learners import Learners, usable
from everyturn.core.training.metrics import Metrics
from everyturn.core.training.rounds import Rounds
from everyturn.core.training.saving import LoadedCheckpoint, Saver
from everyturn.core.training.scores import Score
from everyturn.core.training.settings import RunSettings, path_of
from everyturn.core.training.sources import LocalSource
from everyturn.core.training.stored_weights import require_known_policies
from everyturn.errors import UsageError, noted, suggest, whole_number

Callback = Callable[["Trainer", dict[str, Any]], bool | None]


class Trainer(HasPolicies):
    """Trains policies on an [environment](environments.md).

    `env` is an id or a function that makes an environment. `algorithm` is one algorithm for all
    agents, or a dict by policy name of algorithms and frozen policies. A frozen policy is "random",
    a run folder, a loaded policy or a function `(agent_id, obs) -> action`.

    The other arguments are the trainer's [settings](settings.md#trainer). A trainer is
    a context manager, and closes when its `with` block ends.
    """

    def __init__(
        self,
        env: EnvSource | None,
        algorithm: Algorithm | Mapping[str, Any] | str = "ppo",
        **settings: Any,
    ) -> None:
        chosen = RunSettings(**settings)
        self._open(env, algorithm, chosen, chosen.model_fields_set)

    __init__.__signature__ = RunSettings._as_keywords_of(__init__)  # type: ignore[attr-defined]

    @classmethod
    def load(cls, folder: FilePath, *, forget_calls: bool = False, **settings: Any) -> Self:
        """Resume a run from its checkpoint, with new episodes.

        `settings` replace the stored settings, including the algorithm's, such as `lr`. `None`
        turns a setting off, and `env_args` are merged into the stored ones. With `out=folder`, the
        run continues in that folder.

        A checkpoint stores no code, so pass your own code again: `env=`, `model=`, connectors,
        `hooks=`, `eval_env=`, `assign=`, `teams=`, the class of your `algorithm=`, and
        `algorithm={name: function}` for frozen functions. For the same reason, repeat the run's
        [calls of `call_envs`](monitoring.md#a-curriculum) before you train, or give
        `forget_calls=True` to go on without them.
        """
        with closing(LoadedCheckpoint(path_of(folder), settings)) as loaded:
            with damage_reported(loaded.path):
                env, algorithm, stored = runs.resumed(loaded.saved, settings, loaded.path)
            trainer, chosen = cls.__new__(cls), RunSettings(**stored)
            given = runs.changed(loaded.saved["run"], chosen, settings)
            trainer._open(env, algorithm, chosen, given, loaded)
        if forget_calls:
            trainer._calls.forget()
        return trainer

    def _open(
        self,
        env: EnvSource | None,
        algorithm: Any,
        settings: RunSettings,
        given: Collection[str],
        loaded: LoadedCheckpoint | None = None,
    ) -> None:
        """`given` names the settings that the user chose now. `loaded` has stored the others."""
        self._builder = builder = PolicyBuilder(algorithm, settings, usable(settings, given))
        self._policy_set = policy_set = builder.policy_set
        self._offline = bool(runs.offline_name(builder))
        runs.check(env, builder, settings)
        runs.require_effects(builder, settings, given, loaded is not None)
        if loaded and "algorithm" not in given:  # its network refuses what would be idle
            algorithms = builder.algorithms.items()
            builder.algorithms = {name: each._as_if_given(given) for name, each in algorithms}
        if env is None and settings.dataset and not loaded:
            env, settings = seams.env_of_dataset(settings)
        if settings.views is None and not loaded:
            settings = settings.model_copy(update={"views": default_views(env, settings.env_args)})
        start = None
        if not loaded:
            builder.suit(settings.budget)
            if start := settings.start_from and seams.StartingRuns(settings):
                for name, each in builder.algorithms.items():
                    builder.algorithms[name] = start.like(name if builder.named else None, each)
                steps = start.anchor_steps(builder.algorithms.values())
                settings = settings.model_copy(update={"anchor_steps": steps})
        num_envs = settings.num_envs or max(x.num_envs for x in builder.data.values())
        self._settings = builder.settings = settings.model_copy(update={"num_envs": num_envs})
        make_env = functools.partial(_new_env, env, settings.env_args)
        kind: Callable[..., Learners] = seams.RemoteLearners if settings.learners else Learners
        self._learners = kind(builder, self._settings, start, make_env)
        self._metrics, self._rounds = Metrics(), Rounds(builder, self._settings)
        self._env, self._starts = env, 0
        self._calls = EnvCalls(self._metrics.note_change)
        self._score = Score(self._settings, self._metrics)
        self._lagrangian: seams.Lagrangian | None = None
        if settings.constraints:
            self._lagrangian = seams.Lagrangian(env, builder, self._metrics, self._calls)
        self._saver = Saver(
            env,
            self._settings,
            builder,
            self._learners,
            self._metrics,
            self._calls,
            self._rounds,
            self._score,
            self._lagrangian,
        )
        self._source: Source | None = None
        self._sampling = ExitStack()
        self._release = functools.partial(_release, self._sampling, self._learners, self._saver)
        weakref.finalize(self, self._release)
        try:
            if settings.eval_every and not settings.eval_env:
                self._factory()
            if loaded:
                self._saver.restore(loaded)
            if builder.matches:
                builder.matches.require_fit(self._factory(), settings.processes)
            self._meet_agents(settings.num_envs if "num_envs" in given else None)
            if policy_set.teams.given and env is not None:
                require_members(policy_set.teams, policy_set.agents, self._factory())
            if start:
                start.require_policies(builder)
            self._learners.catch_up()
            if loaded:
                require_known_policies(builder, loaded.saved)
                self._saver.restore_learners(loaded)
            else:
                self._learners.fill_buffers(self._dataset_source)
            if builder.matches:
                builder.matches.begin(self._metrics.env_steps)
            unusual = settings.eval_opponent or settings.eval_simulations
            elsewhere = (settings.eval_env or settings.eval_env_args) and builder.policies
            if settings.eval_every and (unusual or elsewhere):
                with noted(
                    "This was in a trial evaluation, with the settings that begin with eval_."
                ):
                    self._evaluate_as_set(1)  # a mistake should show now
            if settings.out:
                self._saver.open(settings.out, loaded)
        except BaseException:
            self._release()
            raise

    def _meet_agents(self, num_envs: int | None) -> None:
        """`num_envs` is what the user asked for, if anything."""
        builder, settings = self._builder, self._settings
        if self._offline:
            seated = any(x.joint or "agent" in x.columns for x in builder.data.values())
            if seated or not builder.policies:
                source = self._dataset_source()
                builder.state_width = source.state_width() if builder.central else 0
                builder.declare(source.agents, complete=seated)
            if self._env is not None:
                look = facts_of(self._factory())
                self._dataset_source().require_fit(look.agents)
                builder.settle_sampling(look.must_mix)
            return
        if builder.searches and settings.processes:
            raise UsageError(
                "Search copies the games of its own process, so it takes no processes=. To use "
                "more cores, give workers=."
            )
        if builder.central or builder.searches or settings.workers:
            look = facts_of(self._factory(), builder.central, builder.searches)
            builder.state_width, builder.game = look.state_width, look.game
            if settings.workers:
                builder.settle_sampling(look.must_mix)
                require_size(look.size if look.size > 1 else num_envs, num_envs)
                builder.declare(look.agents, look.declared)
                self._worker_envs = look.size if look.size > 1 else settings.num_envs or 1
                return
        collector = self._start_sampling().collector
        builder.settle_sampling(collector.envs.must_mix)
        require_size(collector.per_tick, num_envs)
        builder.declare(declared(collector), True)
        if collector.envs.arriving:
            if settings.eval_every and not settings.eval_env:
                raise UsageError("A Remote cannot be evaluated, so eval_every needs an eval_env.")
            if settings.constraints:
                raise UsageError("A Remote takes no constraints, whose checks play new episodes.")
            if not (collector.agents or settings.assign or settings.teams or builder.named):
                builder.declare({"agent": collector.spaces("agent")})  # all have one policy
        if not self._policy_set.agents:
            collector.advance(0)

    def _factory(self) -> Callable[[], Any]:
        if self._env is None:
            raise UsageError("This run has no environment. Give one as env= (or --env).")
        factory = factory_of(self._env, self._settings.env_args)
        return indexed(factory, num_workers=self._settings.workers)

    def _seed(self) -> np.random.SeedSequence:
        """A run that goes on must not play its first episodes again."""
        self._starts += 1
        return np.random.SeedSequence(
            [self._settings.seed, self._metrics.env_steps, self._starts - 1]
        )

    def _dataset_source(self) -> "seams.DatasetSource":
        return seams.DatasetSource(self._settings.dataset, self._builder, self._seed())

    def _start_sampling(self) -> Any:
        if self._offline:
            self._source = self._dataset_source()
        elif self._settings.workers:
            self._source = seams.ClusterSource(
                self._factory(), self._builder, self._seed(), self._worker_envs
            )
        else:
            at_once = not (self._rounds.overlap or self._settings.learners)
            self._source = LocalSource(self._factory(), self._builder, self._seed(), at_once)
        source, self._source = self._sampling.enter_context(closing(self._source)), None
        self._calls.repeat(source)
        self._source = source
        return source

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training environment, and return the list of the results.

        If `name` is an attribute, the list holds its values. An environment that later replaces one
        of them receives the same calls. See [a curriculum](monitoring.md#a-curriculum).
        """
        if self._offline:
            raise UsageError("This run learns from a dataset, so it has no environments to call.")
        if not isinstance(name, str):
            raise UsageError(f"call_envs takes the name of a method, not {name!r:.60}.")
        return self._calls.make(self._running_source(), MethodCall(name, args, kwargs))

    def _running_source(self) -> Any:
        if not self._source:
            self._learners.abandon()
        return self._source or self._start_sampling()

    @property
    def pipelines(self) -> "PipelinesByPolicy":
        """The connectors of every policy. Print it to see them."""
        return PipelinesByPolicy(
            {name: each.pipelines for name, each in self._policy_set.policies.items()}
        )

    def policy(self, name: str | None = None, *, seed: int | None = None) -> "seams.ServedPolicy":
        """Return the live policy, which follows further training.

        It has the methods of a [loaded policy](api.md#policies). `name` picks one of several
        policies, and `seed` seeds its exploration.
        """
        policies = self._policy_set.policies
        if name is None and len(policies) != 1:
            raise UsageError(f"The run has the policies {list(policies)}. Pick one with name=.")
        if name is not None and name not in policies:
            raise UsageError(f"The run has no trained policy {name!r}. {suggest(name, policies)}")
        return seams.ServedPolicy(policies[name or next(iter(policies))], seed, self._settings.out)

    def train(
        self, steps: int, callback: Callback | None = None, *, progress: bool = False
    ) -> dict[str, Any]:
        """Train for `steps` more environment steps, and return the latest [metrics](metrics.md).

        Steps are summed over environments, and rounded up to a whole step of every environment.
        With overlap, a rollout that was in flight at an early stop is used whole.
        `callback(trainer, metrics)` receives each row of metrics before it is written. It may add
        to the row, and it stops training by returning `True`. `progress=True` shows
        [a progress bar](monitoring.md#progress), in a terminal or a notebook.
        """
        metrics, settings, saver = self._metrics, self._settings, self._saver
        if not (callback is None or callable(callback)):
            raise UsageError(f"callback is one function (trainer, metrics), not {callback!r:.60}.")
        saver.goal = metrics.env_steps + whole_number("steps", steps)
        row = self._row()
        if not steps:
            return row
        self._calls.require_made_again()
        if lagrangian := self._lagrangian:
            lagrangian.begin()
        self._learners.get_ready()
        with (
            self._closing_failed_source(),
            Interrupts(bool(saver.folder)) as interrupts,
            saver.training(),
            self._learners.on_this_machine(metrics.env_steps),
            closing(seams.Progress(self, steps)) if progress else nullcontext() as bar,
        ):
            reported, every, stop = metrics.env_steps, settings.eval_every, False
            while not stop:
                report = reported + settings.report_every
                due = min(report, (reported // every + 1) * every) if every else report
                stop = self._round(interrupts, due)
                saver.round_done()
                if bar:
                    bar.show()
                evaluate = every and (stop or metrics.env_steps // every > reported // every)
                check = lagrangian and lagrangian.check_is_due()
                if stop or evaluate or check or metrics.env_steps >= report:
                    reported, row = metrics.env_steps, self._row()
                    try:
                        with interrupts.allowed():
                            if evaluate:
                                row["evaluation"] = self._evaluate_as_set(settings.eval_episodes)
                            if lagrangian:
                                row["constraints"] = lagrangian.check(stop)
                            if bar:
                                bar.add_to(row, stop)
                            stop |= bool(callback and callback(self, row))
                            if lagrangian and stop:
                                row["constraints"] = lagrangian.check(stop)
                    finally:
                        stop |= self._score.reached(score := self._score.of(row, stop))
                        saver.add_row(logged(row), score, stop)
                    self._score.require_in(row)
                saver.checkpoint_if_due()
        self._score.warn_if_unseen()
        return row

    @contextmanager
    def _closing_failed_source(self) -> Iterator[None]:
        """Closing an environment that failed may hang, so it comes after saving."""
        try:
            yield
        finally:
            if not self._source:
                self._sampling.close()

    def _round(self, interrupts: Interrupts, due: int) -> bool:
        """Sample and learn once or more, but not past the round that reaches the step `due`.

        Returns whether that reached the goal.
        """
        metrics, builder, goal = self._metrics, self._builder, self._saver.goal
        if not (source := self._source):
            with interrupts.allowed():
                source = self._running_source()
        began = time.perf_counter()
        try:
            if not (lagrangian := self._lagrangian):
                self._rounds.take_quiet(source, self._learners, metrics, due, goal, interrupts)
            rollouts, now = self._rounds.sample(source, metrics.env_steps, goal, interrupts)
            now = now._replace(prices=lagrangian.prices) if lagrangian else now
            with self._learners.all_or_nothing() if self._saver.folder else nullcontext():
                rollouts = self._learners.learn(rollouts, now)
        except BaseException:
            self._source = None  # its episodes in progress may not be whole
            raise
        finally:
            for faults in filter(None, (source.faults(), self._learners.faults())):
                metrics.faults.update(faults)
        if abandoned := source.abandoned():
            self._learners.abandon(abandoned)
        metrics.count(rollouts, builder, source.size)
        if lagrangian:
            lagrangian.count(self._learners.tallies)
        if builder.matches:
            builder.matches.record(each for one in rollouts for each in one._results)
            builder.matches.keep_up(metrics.env_steps)
        metrics.seconds += time.perf_counter() - began
        return metrics.env_steps >= goal

    def _row(self) -> dict[str, Any]:
        builder = self._builder
        idle: dict[str, Any] = {
            name: {} for name in [*builder.algorithms, *self._policy_set.frozen] if builder.named
        }
        own = any(type(x).metrics is not Algorithm.metrics for x in builder.algorithms.values())
        with generators_restored() if own else nullcontext():  # its `metrics` may draw
            found = idle | self._learners.metrics()
        if self._source:
            steps = self._metrics.env_steps
            more = self._source.metrics(self._learners, steps, steps >= self._saver.goal)
            found |= {name: found[name] | each for name, each in more.items()}
        row = self._metrics.row(found)
        row |= {"constraints": self._lagrangian.report()} if self._lagrangian else {}
        return row | {"league": builder.matches.metrics()} if builder.matches else row

    def evaluate(
        self,
        episodes: int = 100,
        opponent: Any = None,
        *,
        explore: bool | None = None,
        seed: int | None = None,
        win: Any = None,
        exploitability: bool = False,
        simulations: int | None = None,
        env: EnvSource | None = None,
        env_args: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Play new episodes without learning, and return a [report](metrics.md#reports).

        With an `opponent`, the trained policies play each team in turn. The opponent is any
        [player](judging.md#players), and `win` says [what a win is](judging.md#what-a-win-is).

        Each trained policy, the opponent and frozen runs included, acts [as it is
        served](serving.md#greedy-or-stochastic). With `explore=True` they all sample, and with
        `False` they are all greedy. With `simulations`, an evaluated AlphaZero policy
        [searches](games.md) before each move. `exploitability=True` adds the exploitability of a
        small game to the report.

        `env` is [another environment](monitoring.md#evaluate-on-other-data) with the same spaces.
        Without it, `env_args` are merged into those of training. By default `seed` is 0, whatever
        the run's seed, so that all runs are compared on the same episodes.
        """
        settings = self._settings
        if not isinstance(env_args or {}, Mapping):
            raise UsageError(f"env_args is a dict of arguments, not {env_args!r:.60}.")
        style = Style(explore, simulations)
        # The agents of another environment must not get new policies.
        player = SetPlayer(self._policy_set, style) if env or env_args else self._player(style)
        if env is None:
            own = factory_of(self._factory())
            env, env_args = own.env, {**own.args, **(env_args or {})}
        factory = dataclasses.replace(factory_of(env, env_args), copies=settings.num_envs)
        return seams.evaluate_set(
            player,
            factory,
            episodes,
            opponent,
            win=win,
            seed=seed or 0,
            exploitability=exploitability,
            hooks=settings.hooks,
        )

    def _player(self, style: Style) -> SetPlayer:
        return SetPlayer(self._policy_set, style._replace(scratch=self._builder.scratch_finder()))

    def _evaluate_as_set(self, episodes: int) -> dict[str, Any]:
        settings = self._settings
        return self.evaluate(
            episodes,
            settings.eval_opponent,
            seed=settings.eval_seed,
            simulations=settings.eval_simulations,
            env=settings.eval_env,
            env_args=settings.eval_env_args,
        )

    def save(self, folder: FilePath, *, overwrite: bool = False) -> None:
        """Write a checkpoint and the metrics so far to `folder`.

        If [another run](formats.md#what-a-run-replaces) is there, it moves to
        `folder/earlier-run-N`. With `overwrite=True`, it is deleted.
        """
        self._saver.save(path_of(folder), overwrite)

    def close(self) -> None:
        """Shut down the environments, workers and learners, and release the run folder."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._saver.finish()
            self._learners.keep_buffers()
        finally:
            self._source = None
            self._release()


def _new_env(env: Any, args: Mapping[str, Any]) -> Any:
    return factory_of(env, args)()


def _release(sampling: ExitStack, learners: Learners, saver: Saver) -> None:
    with closing(saver), closing(learners):
        sampling.close()


class PipelinesByPolicy(dict[str, Any]):
    """The connectors of each policy, by its name."""

    def __repr__(self) -> str:
        return "\n".join(
            f"{name}\n  " + repr(each).replace("\n", "\n  ") for name, each in self.items()
        )
