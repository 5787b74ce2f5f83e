"""How long each round of sampling is, and which weights it acts with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from everyturn.core import seams
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.source import Source
from everyturn.core.learning.learner import Round
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.training.interrupts import Interrupts
from everyturn.core.training.learners import Learners
from everyturn.core.training.metrics import Metrics
from everyturn.core.training.settings import RunSettings
from everyturn.core.training.sources import LocalSource


class Rounds:
    """With overlap, a round begins before the update on the last one, so it lags by one update.

    No round begins past the goal of `train`. `earlier_states` are those of the policies before the
    latest update, with which the next call, or a resumed run, begins.
    """

    def __init__(self, builder: PolicyBuilder, settings: RunSettings) -> None:
        self._builder, self._budget = builder, settings.budget or 0
        asked = all(each.overlap for each in builder.data.values())
        self.overlap = asked if settings.overlap is None else settings.overlap
        on_policy = not all(each._replays for each in builder.data.values())
        # A round trip to another process costs more than a few steps, unless they search.
        remote = settings.workers or settings.learners
        self._least = 32 if remote and not (on_policy or builder.searches) else 1
        self.earlier_states: dict[str, Any] = {}
        self._begun: Source | None = None  # the source that has a round in flight
        self._ticks = 0
        self._call = 0, 0  # the first and the last step of the latest call of `train`
        self._quiet: seams.QuietRounds | None = None

    def take_quiet(
        self,
        source: Source,
        learners: Learners,
        metrics: Metrics,
        due: int,
        goal: int,
        interrupts: Interrupts,
    ) -> None:
        """Take the rounds that can do without the trainer, and that end before the step `due`.

        An ordinary round must follow, whose steps may have been taken already.
        """
        if not (isinstance(source, LocalSource) and source.lends and len(learners) == 1):
            return
        (learner,), ticks = learners.values(), self._usual_ticks(source)
        done = metrics.env_steps
        now = Round(done, ticks * source.size, ticks, False, goal, self._span(done, goal))
        until = min(due - 1, goal - 2 * now.new_steps)
        if now.env_steps + 2 * now.new_steps > until or not learner.only_stores_steps():
            return
        if not source.collector.is_lending():
            return
        if not (self._quiet and self._quiet.collector is source.collector):
            self._quiet = seams.QuietRounds(source.collector, learner)
        try:
            self._quiet.run(now, until, interrupts.allowed)
        finally:
            quiet, name = self._quiet, learner.policy.name
            metrics.count_quiet(name, quiet.steps, quiet.agent_steps, source.size)
            quiet.steps = quiet.agent_steps = 0

    def sample(
        self, source: Source, done: int, goal: int, interrupts: Interrupts
    ) -> tuple[Sequence[Rollout], Round]:
        """The next round of a run that has `done` steps."""
        if self._begun is not source and self.earlier_states:
            with self._as_before(), interrupts.allowed():
                self._begin(source, done, goal)
        with interrupts.allowed():
            if self._begun is not source:
                self._begin(source, done, goal)
            self._begun, rollouts = None, source.finish()
            new = sum(rollout.env_steps for rollout in rollouts)
            now = Round(
                done + new, new, self._ticks, done + new >= goal, goal, self._span(done, goal)
            )
            if self.overlap and not now.last:
                self._begin(source, now.env_steps, goal)
        if self.overlap:
            self.earlier_states = {
                name: x.get_state() for name, x in self._builder.policies.items()
            }
        return rollouts, now

    def _span(self, done: int, goal: int) -> tuple[int, int] | None:
        """That of the budget. A call that begins after it has its own, so that it still learns."""
        if goal != self._call[1]:
            self._call = done, goal
        if not self._budget:
            return None
        return self._call if self._call[0] >= self._budget else (0, max(goal, self._budget))

    def _usual_ticks(self, source: Source) -> int:
        return max(min([x._ticks(source.size) for x in self._builder.data.values()]), self._least)

    def _begin(self, source: Source, done: int, goal: int) -> None:
        usual, left = self._usual_ticks(source), -((done - goal) // source.size)
        self._ticks = usual if 2 * left >= 3 * usual else left  # a short remainder joins the last
        source.begin(self._ticks, goal - done)
        self._begun = source

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        policies = self._builder.policies
        present = {name: policies[name].get_state() for name in self.earlier_states}
        try:
            for name, state in self.earlier_states.items():
                policies[name].set_state(state)
            yield
        finally:
            for name, state in present.items():
                policies[name].set_state(state)
