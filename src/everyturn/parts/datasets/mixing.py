"""Drawing evenly from all files of a dataset that need not fit in memory."""

import hashlib
import itertools
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.log import Log, renewed_ids
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError

_PILES_PER_FILE = 64  # at most, so that the number of pieces is linear in the dataset's size
_LEAST_EPISODES = 32  # in one draw of whole ones, so that batches mix even long episodes
_STRETCHES_PER_BUFFER = 32  # at least, so that a few long episodes cannot fill it


class Part(NamedTuple):
    """The steps `rows` [N] of a `log`, for one policy."""

    policy: str
    log: Log
    rows: Array
    history: int = 0  # how many earlier steps the policy reads
    whole: bool = False  # whether it must get each episode in one piece


class Shuffler:
    """Passes over some `files` in random order, without end. Each pass draws every step once.

    It deals the steps at random into `piles` in a temporary file, so that each pile is a sample of
    the whole dataset. It then holds one pile at a time, and shuffles that.
    """

    def __init__(self, files: Iterable[list[Part]], piles: int, rng: np.random.Generator) -> None:
        self._rng, self._file = rng, tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[int, list[int]] = defaultdict(list)  # of each pile's pieces
        self._salt = rng.bit_generator.state["state"]["state"]
        self._waiting: list[int] = []  # the piles that this pass has yet to read
        self._pile: list[Part] = []
        self._queue = np.zeros((3, 0), np.int64)  # each step's unit, its part and its row
        try:
            for number, part in enumerate(itertools.chain.from_iterable(files)):
                self._deal(part, number, piles)
        except BaseException:
            self.close()
            raise

    def _deal(self, part: Part, number: int, piles: int) -> None:
        # A stretch of steps brings its history and its next observation, so those add a quarter.
        units = _shuffled_units(part, 4 * (part.history + 1), self._rng)
        chosen = self._rng.choice(piles, min(piles, _PILES_PER_FILE), replace=False)
        if part.whole:  # an episode's steps go to one pile, whichever policies they are for
            texts = (f"{self._salt} {each}".encode() for each in part.log.ids.listed())
            hashes = np.array([int.from_bytes(hashlib.sha256(x).digest()[:4]) for x in texts])
            units = hashes[part.log.rows["episode"][part.rows]] % piles
            chosen, units = np.unique(units, return_inverse=True)
        for place, pile in enumerate(chosen.tolist()):
            if len(rows := part.rows[units % len(chosen) == place]):
                piece = excerpt(part._replace(rows=rows))
                piece.log.rows["order"] += number << 32  # each file counts its episodes from 0
                self._offsets[pile].append(self._file.tell())
                self._write(piece)

    def _write(self, piece: Part) -> None:
        try:
            pickle.dump(piece, self._file, pickle.HIGHEST_PROTOCOL)  # no other process can open it
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"Cannot shuffle the dataset in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "folder that has room for the dataset without compression."
            ) from error

    def draw(self, count: int) -> list[Part]:
        """The next steps: `count`, or fewer at the end of a pile, or more to hold whole episodes.

        Each log delivers just its `rows`. The list is empty only if there are no steps at all.
        """
        if not self._offsets:
            return []
        if not self._queue.size:
            self._take_pile()
        units = self._queue[0]
        least = _LEAST_EPISODES if any(part.whole for part in self._pile) else 1
        end = units.searchsorted(max(units[:count][-1], units[0] + least - 1), "right")
        (_, owners, rows), self._queue = self._queue[:, :end], self._queue[:, end:]
        parts = (x._replace(rows=rows[owners == i]) for i, x in enumerate(self._pile))
        return [excerpt(part) for part in parts if len(part.rows)]

    def _take_pile(self) -> None:
        self._waiting = self._waiting or self._rng.permutation(list(self._offsets)).tolist()
        offsets = self._offsets[self._waiting.pop()]
        if len(self._offsets) > 1 or not self._pile:
            self._pile = []  # frees its memory first
            self._pile = _merged(map(self._read, offsets))
        queue, count, episodes = [], 0, dict[Any, int]()
        for number, part in enumerate(self._pile):
            if part.whole:
                ids = part.log.eps_id(part.rows)
                new = [each for each in dict.fromkeys(ids) if each not in episodes]
                episodes.update(zip(new, itertools.count(count), strict=False))
                units, count = np.array([episodes[each] for each in ids]), count + len(new)
            else:
                units = count + _units(part, 1)
                count = int(units.max()) + 1
            queue.append(np.stack([units, np.full_like(units, number), part.rows]))
        steps = np.hstack(queue)
        steps[0] = self._rng.permutation(count)[steps[0]]
        self._queue = steps[:, steps[0].argsort(kind="stable")]

    def _read(self, offset: int) -> Part:
        self._file.seek(offset)
        return pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which `_write` has reported
            self._file.close()


def thinned(
    files: Callable[[], Iterable[list[Part]]],
    steps: int,
    room: Callable[[str], int],
    rng: np.random.Generator,
) -> Iterator[list[Part]]:
    """`files()`, with the same share of each left out if a policy has no `room` for all its steps.

    They have at most `steps` steps. Episodes stay in one piece unless they are long.
    """
    totals, seen, taken = Counter[str](), Counter[str](), Counter[str]()

    def share_of(part: Part) -> Part:
        name, capacity = part.policy, room(part.policy)
        if steps > capacity and not totals:
            for each in itertools.chain.from_iterable(files()):
                totals[each.policy] += len(each.rows)
        if totals[name] <= capacity:
            return part
        seen[name] += len(part.rows)
        due = seen[name] * capacity // totals[name] - taken[name]
        units = _shuffled_units(part, -(-capacity // _STRETCHES_PER_BUFFER), rng)
        sizes = np.bincount(units)
        rows = part.rows[(sizes.cumsum() - sizes < due)[units]]
        taken[name] += len(rows)
        return part._replace(rows=rows)

    return ([x for x in map(share_of, parts) if len(x.rows)] for parts in files())


def _units(part: Part, stretch: int) -> Array:
    """[N]: for each step, a number from 0 that is shared by the steps that must stay together.

    Those are a `stretch` of one agent's steps, or the whole episode if the policy needs that.
    """
    steps = part.log.rows[part.rows]
    keys = np.stack([steps["t"] // stretch, steps["agent"], steps["episode"]][2 * part.whole :])
    order, units = np.lexsort(keys), np.zeros(len(steps), np.int64)
    units[order[1:]] = np.diff(keys[:, order]).any(axis=0).cumsum()
    return units


def _shuffled_units(part: Part, stretch: int, rng: np.random.Generator) -> Array:
    units = _units(part, stretch)
    return rng.permutation(units.max(initial=0) + 1)[units]


def excerpt(part: Part) -> Part:
    """A copy with a log that delivers just `part.rows`, and holds only what they need."""
    source = part.log
    kept = np.flatnonzero(source.needed_by(part.rows, part.history))
    log = Log(source.obs_layout, source.action_layout, len(kept) + 1, source.ids)
    places = np.zeros(source.size, np.int64)
    places[kept] = log.append(len(kept))
    log.paste(source, kept, places)
    renewed_ids(source.ids, [log])
    log.status[log.closed()] = rules.HISTORY
    log.status[places[part.rows]] = rules.CLOSED
    return part._replace(log=log, rows=places[part.rows])


def _merged(pieces: Iterable[Part]) -> list[Part]:
    """One part for all pieces that have the same policy and columns."""
    groups: dict[Any, list[Part]] = defaultdict(list)
    for piece in pieces:
        log = piece.log
        columns = frozenset((name, x.dtype, x.shape[1:]) for name, x in log.extras.items())
        groups[piece.policy, columns, log.ticks and log.ticks.state.shape[1]].append(piece)
    return list(map(_joined, groups.values()))


def _joined(pieces: Sequence[Part]) -> Part:
    first, size = pieces[0].log, 1 + sum(piece.log.size - 1 for piece in pieces)
    log = Log(first.obs_layout, first.action_layout, size)
    for piece in pieces:
        places = np.append(0, log.append(piece.log.size - 1))
        log.paste(piece.log, np.arange(1, piece.log.size), places)
    return pieces[0]._replace(log=log, rows=log.closed())
