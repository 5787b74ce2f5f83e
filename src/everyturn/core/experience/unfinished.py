"""Steps that wait for the end of their episode."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from everyturn.core.experience.log import Log


class Unfinished:
    """Logs by the episodes that they wait for, so that a round reads only those it delivers."""

    def __init__(self) -> None:
        self._logs: dict[str, dict[int, Log]] = {}  # each by its number of arrival
        self._arrived = 0
        self.steps = 0  # that wait

    def __len__(self) -> int:
        return len(self._logs)

    def __iter__(self) -> Iterator[Log]:
        """The waiting steps."""
        return iter(self._steps_of(self._logs.keys()))

    def __copy__(self) -> "Unfinished":
        other = Unfinished()
        other._logs = {episode: logs.copy() for episode, logs in self._logs.items()}
        other._arrived, other.steps = self._arrived, self.steps
        return other

    def finish(self, logs: Sequence[Log], ended: Collection[str]) -> list[Log]:
        """Take in `logs`, and give out every step of the episodes that have `ended`."""
        for log in logs:
            self._arrived += 1
            self.steps += len(rows := log.closed())
            for episode in log.ids.values[np.unique(log.rows["episode"][rows])]:
                self._logs.setdefault(episode, {})[self._arrived] = log
        over = self._logs.keys() & ended
        finished = self._steps_of(over)
        self.steps -= sum(len(log.closed()) for log in finished)
        for episode in over:
            del self._logs[episode]
        return finished

    def _steps_of(self, episodes: Collection[str]) -> list[Log]:
        """Logs that deliver the steps of `episodes` alone, oldest first."""
        logs = {number: log for each in episodes for number, log in self._logs[each].items()}
        found = []
        for _, log in sorted(logs.items()):
            rows = log.closed()
            chosen = np.fromiter(map(episodes.__contains__, log.eps_id(rows)), bool, len(rows))
            found.append(log if chosen.all() else log.delivering(rows[chosen]))
        return found
