"""The collector of a training run, which takes shortcuts where it has a single log.

Each gives the same steps as the plain collector does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from everyturn.core import seams
from everyturn.core.collecting.collector import MOST_IDLE_TICKS, Collector
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.writer import LogWriter
from everyturn.core.envs.tick import Actions, Agent, ContractError, Tick
from everyturn.core.experience.columns import INFOS
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK

_MOST_ROWS_LENT = 512


class Seats(NamedTuple):
    """The collector's own records, which compiled code keeps as the collector would."""

    slots: Array  # of `rules.SLOT`
    clocks: Array  # of `rules.EPISODE`
    begun: Array  # [E]: how many episodes each environment has begun
    agents: list[Agent]
    code_of: Callable[[int], int]  # names the new episode with that `order`
    writer: int
    patience: int
    most_idle: int
    keeps_state: bool
    keeps_numbers: bool  # of each info, as a record


class Played(NamedTuple):
    """N episodes that ended during a compiled rollout, and the rewards that found no step."""

    episodes: Array  # [N] of `rules.EPISODE`
    slots: Array  # [N, A] of `rules.SLOT`
    numbers: list[dict[str, float]]
    # An episode's order and code, the slot, the tick, whether its agent has joined and whether the
    # reward came too late for it, and the reward.
    unpaid: list[tuple[int, int, int, int, int, int, float]]


class QuickCollector(Collector):
    """`compile` and `threads` are the trainer's settings.

    `same_mapping` declares that the matchmaker gives every episode one mapping, and
    `only_numbers` that nothing else is read of the infos that are kept.
    """

    def __init__(
        self,
        *given: Any,
        compile: bool | None,
        threads: int,
        same_mapping: bool,
        only_numbers: bool,
        **named: Any,
    ) -> None:
        super().__init__(*given, **named)
        self._compile, self._threads, frames = compile, threads, self.envs.frames
        has_state = frames and "global_state" in (frames.records.dtype.names or ())
        self.envs.only_numbers = only_numbers
        needs_python = not only_numbers or self._hooks or (self._state and not has_state)
        needs_python = needs_python or self.envs.has_clock
        self._whole_rollouts = bool(frames and same_mapping and not needs_python)
        self._rollouts: seams.CompiledRollouts | None = None
        self._seats: Seats | None = None
        self._lender: LogWriter | None = None

    def lend(self) -> Rollout:
        """`cut`, for a reader that is done with the rollout before the next `advance`.

        The log is not copied then, which matters where a round has only a few steps.
        """
        if len(self.writers) != 1:
            return self.cut()
        (self._lender,) = self.writers.values()
        return self._rollout([self._lender.lend()])

    def is_lending(self) -> bool:
        return self._lender is not None

    def advance(self, steps: int) -> None:
        if writer := self._lender:
            self._lender = None
            writer.take_back()
            if writer.log.size > _MOST_ROWS_LENT:
                self._cut_logs()
        for writer in self.writers.values():
            writer.refresh()
        super().advance(steps)

    def run_ahead(self, steps: int, checking: bool) -> bool:
        """Take the steps of the next `advance` now. `checking` is for `LogWriter.refresh`.

        Returns whether they only added rows to the log, within what may be lent.
        """
        (writer,), ids, self._running = self.writers.values(), len(self._ids), False
        writer.refresh(checking)
        try:
            self._owed += steps * self.size
            self._take_steps()
        except ContractError as error:
            raise self._placed(error) from None
        self._running, self._owed = True, self._owed - steps * self.size
        same = len(self.writers) == 1 and len(self._ids) == ids and not self._resting
        plain = not (self._uncredited or self.results) and self._env_steps == steps * self.size
        return same and plain and writer.log.size <= _MOST_ROWS_LENT

    def keep_up(self) -> None:
        """The steps of `run_ahead` have been learned from, so they are part of no rollout."""
        self._owed, self._env_steps = self._owed + self._env_steps, 0

    def _take_steps(self) -> None:
        if self._compile is False:
            return super()._take_steps()
        answered: list[Actions] = []  # by the call that wrote the last tick
        while self._owed > 0 and not (self._whole_rollouts and self._took_rollout()):
            playing = self._playing()
            tick = self.envs.step(playing, answered or self._act())
            answers = self._owed > len(playing) and not self._whole_rollouts
            if (taken := self._taken(tick, answers)) is None:
                self._settle(tick, False)
            answered = taken or []
            self._count(len(playing))
        return None

    def _taken(self, tick: Tick, answers: bool) -> list[Actions] | None:
        """Write a usual tick in one call, or return None. With `answers`, that may also act."""
        if len(self.writers) != 1 or len(tick.observations) != 1 or self._resting or self._state:
            return None
        if self.envs.has_clock or tick.times is not None:
            return None
        ((number, writer),), (seen,) = self.writers.items(), tick.observations
        if not writer.compiled or tick.joined or tick.unplaced or tick.last_infos:
            return None
        log, count = writer.log, len(seen.places)
        given = seen.infos is not None, seen.masks is not None
        same_columns = given == (INFOS in log.extras, MASK in log.extras)
        if not same_columns or tick.rewards.size != len(self._slots):
            return None
        log.reserve(count, 0 if self.envs.single_agent else len(self._slots))
        writer.store(slice(log.size, log.size + count), seen)
        sent = writer.compiled.take(log, tick, self._seats_of(number), answers)
        if sent is True:
            self._due[number] = seen.places
            return []
        return None if sent is False else [(writer.actor.spaces, seen.places, sent)]

    def _took_rollout(self) -> bool:
        """Take all steps that are owed in one call, if one compiled actor plays every agent."""
        (number, writer), *others = self.writers.items()
        if others or not writer.compiled:
            return False
        if not (self._rollouts and self._rollouts.actor is writer.compiled):
            actors = {self._mappings[0](agent, self.spaces(agent)) for agent in self.agents}
            if self._numbers.keys() != actors or not (frames := self.envs.frames):
                self._whole_rollouts = False
                return False
            seats = self._seats_of(number)
            self._rollouts = seams.CompiledRollouts(frames, writer.compiled, seats, self._threads)
        ticks, due = self._owed // self.size, self._due.pop(number)
        self._due[number] = self._rollouts.play(writer.log, due, ticks, self._take_played)
        self._count(self._owed)
        return True

    def _seats_of(self, writer: int) -> Seats:
        if not (self._seats and self._seats.writer == writer and self._seats.slots is self._slots):
            self._seats = Seats(
                self._slots,
                self._clocks,
                self._begun,
                self.agents,
                self._code_of,
                writer,
                self._patience,
                MOST_IDLE_TICKS,
                bool(self._state),
                INFOS in self.writers[writer].log.extras,
            )
        return self._seats

    def _take_played(self, played: Played) -> None:
        for order, code, slot, now, joined, late, reward in played.unpaid:
            if not joined:
                self._without_slot[order].pay(self.agents[slot], reward)
            self._note_uncredited(code, self.agents[slot], reward, now, bool(late))
        self.results.add(self._ended_with(played.episodes, played.slots, played.numbers))
