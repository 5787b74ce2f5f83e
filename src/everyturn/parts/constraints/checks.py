"""Episodes of the served policy, in copies of the environment that training does not see."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import require_an_end
from everyturn.core.envs.ids import factory_of
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.players import SetPlayer, Style
from everyturn.core.training.env_calls import EnvCalls
from everyturn.core.training.metrics import Metrics
from everyturn.errors import noted
from everyturn.parts.evaluation.bounds import Bound, Totals
from everyturn.parts.evaluation.entrants import Single
from everyturn.parts.evaluation.matches import opened
from everyturn.parts.evaluation.seating import Seating

FEWEST, _MOST = 8, 512  # episodes in a check
_WHERE = "This was in a check of the constraints, which plays new copies of the environment."


class Checks:
    def __init__(self, env: Any, builder: PolicyBuilder, metrics: Metrics, calls: EnvCalls) -> None:
        self._builder, self._metrics, self._calls = builder, metrics, calls
        settings: Any = builder.settings
        factory = factory_of(env, settings.env_args)
        self._factory = dataclasses.replace(factory, copies=settings.num_envs)
        self._copies = 0  # that play at once, at most

    @contextmanager
    def _opened(self, purpose: str, copies: int) -> Iterator[Collector]:
        builder, now = self._builder, self._metrics.env_steps
        seed = int(seed_for(builder.settings.seed, f"{purpose} {now}").generate_state(1)[0])
        player = SetPlayer(builder.policy_set, Style(scratch=builder.scratch_finder()))
        seating = Seating(Single(player, "The policy"), None, player.teams)
        with (
            noted(_WHERE),
            opened(seating, self._factory, seed, copies, numbers=True) as (found, _),
        ):
            for call in self._calls.made():
                found.call(call)
            yield found

    def try_once(self, bounds: Sequence[Bound]) -> None:
        """Take one step, so that a missing key shows before a whole rollout is spent."""
        if not self._copies:
            with self._opened("trial", 1) as collector:
                Totals(bounds, 1).add(collector.sample(1), range(1), collector.size)
                self._copies = _MOST if collector.envs.frames else FEWEST

    def length(self) -> float:
        """That of training's episodes, or of a stretch that stands for one while none has ended."""
        return self._metrics._lengths.mean() or max(self._metrics.env_steps / 128, 1000)

    def play(self, bounds: Sequence[Bound], steps: float, purpose: str) -> Totals:
        """About so many steps, as the episodes that begin first.

        A mean over steps needs no end, so it does not wait for one that is long overdue.
        """
        count = min(FEWEST * max(round(steps / self.length() / FEWEST), 1), _MOST)
        totals, left, whole = (
            Totals(bounds, count),
            {*range(count)},
            any(x.per_episode for x in bounds),
        )
        with self._opened(purpose, min(self._copies, count)) as collector:
            patience = math.inf if whole else 10 if self._metrics.episodes else 1
            ticks = patience * self.length() * math.ceil(count / collector.size)
            while left and ticks > 0:
                rollout, ticks = collector.sample(8), ticks - 8
                totals.add(rollout, range(count), collector.size)
                left -= {each.number for each in rollout._results}
                if whole:
                    require_an_end(rollout)
        return totals
