"""The learners that share a run's updates, as one of them sees the others.

Each sees every new step, so connectors and `prepare` find the same statistics everywhere. They
divide the rows of each update, of `Steps.map` and of a replay buffer.
"""

import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from everyturn.core.experience.log import Log
from everyturn.core.models.batches import CPU
from everyturn.core.spaces.layout import Array

_WORTH_SPREADING = 64  # rows for each learner


class Peers:
    """This is learner `rank` of `size`.

    A failed exchange raises nothing. It sets `failure`, and the learner ends its round alone, so
    that its replay buffers are whole when the round is repeated.
    """

    def __init__(self, rank: int = 0, size: int = 1, device: torch.device = CPU) -> None:
        self.rank, self.size, self._device = rank, size, device
        self.failure: str | None = None
        self.repeating = False  # whether this learner has stored the round's steps before
        self.seeds = np.random.default_rng(0)  # which must be the same in all learners
        self._joined = False

    def join(self, store: Any, seconds: float) -> None:
        """An exchange fails after `seconds`."""
        self.leave()
        self.failure, self._joined = None, self.size > 1
        # A failed attempt leaves this count raised, and a new learner would look for another name.
        dist.distributed_c10d._world.group_count = 0
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        place = {"store": store, "rank": self.rank, "world_size": self.size}
        self._exchange(dist.init_process_group, backend, timeout=timedelta(0, seconds), **place)

    def leave(self) -> None:
        """This closes the connections, which frees those who wait for this learner."""
        if self._joined and dist.is_initialized():
            dist.destroy_process_group()
        self._joined = False

    def _exchange(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> bool:
        if self._joined:
            try:
                collective(*arguments, **options)
                return True
            except RuntimeError as error:
                self.failure = str(error)
            self.leave()
        return False

    def add_up(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the learners."""
        self._exchange(dist.all_reduce, tensor)

    def totals(self, numbers: Sequence[float]) -> Sequence[float]:
        if not self._joined:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        return tensor.tolist() if self._exchange(dist.all_reduce, tensor) else numbers

    def agree_on(self, text: str) -> bool:
        digest = zlib.crc32(text.encode())
        digests = self.totals([digest * (rank == self.rank) for rank in range(self.size)])
        return not self._joined or len(set(digests)) == 1

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """Give `tensors` the values that they have in the first learner."""
        for tensor in tensors:
            flat = tensor.detach().flatten().contiguous()
            # As bytes, since Gloo lacks some dtypes.
            if len(flat) and self._exchange(dist.broadcast, flat.view(torch.uint8), 0):
                tensor.detach().copy_(flat.view_as(tensor))

    def spread(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`function(rows)`, of which each learner computes a part."""
        if self._joined and len(rows) >= _WORTH_SPREADING * self.size:
            count = self.part_of(len(rows))
            places = torch.arange(count, device=rows.device) + self.rank * count
            mine = function(rows[places % len(rows)])
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            if self._exchange(dist.all_gather, parts, mine):
                return torch.cat(parts)[: len(rows)]
        return function(rows)

    def part_of(self, count: int) -> int:
        return -(-count // self.size)

    def keeps(self, log: Log, rows: Array, stretch: int | None) -> Array:
        """Which of `rows` [N] belong in this learner's replay buffer.

        An episode moves on to the next learner after each `stretch` of ticks, or with None never.
        """
        codes, places = np.unique(log.rows["episode"][rows], return_inverse=True)
        firsts = np.array([zlib.crc32(str(each).encode()) for each in log.ids.values[codes]])
        moves = log.tick[rows] // stretch if stretch else 0
        return (firsts[places] + moves) % self.size == self.rank

    def reseed(self, alike: bool) -> None:
        """Seed the global generators: `alike` in all learners for connectors, apart for updates."""
        if self.size > 1:
            seed = int(self.seeds.integers(2**31)) + self.rank * (not alike)
            for generator in (random.seed, np.random.seed, torch.manual_seed):
                generator(seed)

    def set_apart(self, rng: np.random.Generator) -> None:
        """Move a copy of the first learner's generator to a stream of this one's own."""
        if self.rank:
            rng.bit_generator.state = rng.bit_generator.jumped(self.rank).state  # type: ignore[attr-defined]


ALONE = Peers()
