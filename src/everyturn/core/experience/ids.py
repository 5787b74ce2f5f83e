"""Integer codes for the ids of episodes and agents."""

from collections.abc import Hashable, Iterable

import numpy as np

from everyturn.core.spaces.layout import Array


class Ids:
    """`values[code]` is an id. A code never changes, so logs can share one table. 0 is None."""

    def __init__(self, values: Iterable[Hashable] = ()) -> None:
        self._codes: dict[Hashable, int] = {None: 0}
        self.values = np.empty(16, object)
        self._translated: tuple[Ids | None, Array] = None, np.zeros(0, np.int32)
        for value in values:
            self.code(value)

    def __len__(self) -> int:
        return len(self._codes)

    def listed(self) -> list[Hashable]:
        return list(self._codes)

    def code(self, value: Hashable) -> int:
        code = self._codes.get(value)
        if code is None:
            code = self._codes[value] = len(self._codes)
            if code == len(self.values):
                self.values = np.concatenate([self.values, np.empty(code, object)])
            self.values[code] = value
        return code

    def translation(self, other: "Ids") -> Array:
        """[len(other)]: the code here for each code there."""
        latest, codes = self._translated
        if latest is not other or len(codes) < len(other._codes):
            known = codes if latest is other else codes[:0]
            new = np.fromiter(map(self.code, other.values[len(known) : len(other)]), np.int32)
            self._translated = other, (codes := np.concatenate([known, new]))
        return codes

    def absorb(self, other: "Ids", codes: Array) -> Array:
        """The codes here for `codes` there. Only those ids are added."""
        translated = np.zeros(len(other), np.int32)
        translated[codes] = 1
        used = translated.nonzero()[0]
        translated[used] = np.fromiter(map(self.code, other.values[used]), np.int32, len(used))
        return translated[codes]
