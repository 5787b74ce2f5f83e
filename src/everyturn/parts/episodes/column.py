"""One kind of an agent's data, read and written by index."""

from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.spaces.layout import copied, tree_map
from everyturn.parts.episodes.agent_log import OBSERVED, AgentLog
from everyturn.parts.episodes.getters import MISSING, as_in_space, filler, select
from everyturn.parts.episodes.spans import OUTPUT
from everyturn.parts.episodes.values import same, stack, unstack


class Column:
    """The observations, infos, actions, rewards or one output of an episode, as a sequence."""

    __slots__ = ("_episode", "_name")

    def __init__(self, episode: Any, name: str) -> None:
        """`episode` is a `SingleAgentEpisode`."""
        self._episode, self._name = episode, name

    @property
    def lookback(self) -> int:
        return self._episode._rows.first - 1

    def __len__(self) -> int:
        rows = self._episode._rows
        return max(rows.head - rows.first + (self._name in OBSERVED), 0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items(None, False, False)[0])

    def __eq__(self, other: object) -> bool:
        """Columns are equal if their items and lookback are. A list is compared with the items."""
        if not isinstance(other, Column):
            return same(list(self), other) if isinstance(other, list) else NotImplemented
        mine, theirs = (x.items(slice(-x.lookback, None), True, False)[0] for x in (self, other))
        return self.lookback == other.lookback and same(mine, theirs)

    def __repr__(self) -> str:
        return f"{self._name.removeprefix(OUTPUT)}({list(self)}, lookback={self.lookback})"

    def get(
        self,
        indices: Any = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
    ) -> Any:
        episode, name, plain = self._episode, self._name, fill is None and not one_hot_discrete
        if plain and episode.is_numpy and episode._rows.spaces and name in ("obs", "actions"):
            places, single = self._select(indices, neg_index_as_lookback)
            rows = np.array(places, np.int64) + episode._rows.first
            return episode._rows.log.read(name, rows[0] if single else rows)
        items, single = self.items(indices, neg_index_as_lookback, fill is not None)
        return self.styled(items, single, fill, one_hot_discrete)

    def _select(self, indices: Any, from_start: bool) -> tuple[Any, bool]:
        return select(indices, len(self), self.lookback, from_start, False, self._where)

    def items(
        self, indices: Any, from_start: bool, pad: bool, open_step: bool = False
    ) -> tuple[list[Any], bool]:
        """The items, MISSING outside the data, and whether an int was asked for."""
        rows: AgentLog = self._episode._rows
        first, values = rows.first, rows.values(self._name)
        opened = open_step and self._name not in OBSERVED and rows.status == rules.OPEN
        length = len(self) + opened
        places, single = select(indices, length, first - 1, from_start, pad, self._where)
        if isinstance(places, range) and places.step == 1 and not pad:
            items = values[first + places.start : first + max(places.stop, places.start)].tolist()
        else:
            items = [values.item(first + at) if -first < at < length else MISSING for at in places]
        return items, single

    def styled(self, items: list[Any], single: bool, fill: Any, one_hot: bool) -> Any:
        """What a getter returns for `items`."""
        episode, name = self._episode, self._name
        numpy = episode.is_numpy and name != "infos"
        if fill is None and not (one_hot or numpy):
            return items[0] if single else items
        space = {"obs": episode.observation_space, "actions": episode.action_space}.get(name)
        episode._require(space is not None or not one_hot, "one_hot_discrete needs the space")
        stored = episode._rows.head if name in OBSERVED else episode._rows.acted
        like = episode._rows.values(name).item(1) if stored else MISSING  # for the shapes
        if space is not None and (one_hot or fill is not None or not items):
            like, *items = as_in_space(space, items, one_hot)
        if numpy and not items:
            return np.zeros(0) if like is MISSING else tree_map(lambda x: x[:0], stack([like]))
        number = isinstance(fill, Number | np.bool_)
        shaped = (space is not None and number) or (numpy and (number or not single))
        like = like if shaped else MISSING
        items = [filler(fill, like) if item is MISSING else item for item in items]
        if not numpy:
            return items[0] if single else items
        return tree_map(lambda leaf: leaf[0], stack(items)) if single else stack(items)

    def set(self, new_data: Any, **options: Any) -> None:
        self.commit(self.plan(new_data, **options))

    def plan(
        self, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> list[tuple[int, Any]]:
        """The checked rows and values that `set` would write."""
        episode, (places, single) = self._episode, self._select(at_indices, neg_index_as_lookback)
        listed = isinstance(new_data, list if episode.is_numpy else list | tuple)
        items = [new_data] if single else list(new_data) if listed else unstack(new_data)
        if len(items) != len(places):
            raise IndexError(f"{self._where()}: got {len(items)} items for {len(places)} places.")
        values = map(episode._reward if self._name == "rewards" else copied, items)
        return [(episode._rows.first + at, x) for at, x in zip(places, values, strict=True)]

    def commit(self, plan: list[tuple[int, Any]]) -> None:
        rows = self._episode._rows
        values = rows.values(self._name)
        for row, value in plan:
            values[row] = value
            if self._name == "rewards":
                rows.log.rows["payment"][row] = 0  # the new reward has no parts to discount

    def __getitem__(self, indices: Any) -> Any:
        return self.get(indices)

    def __setitem__(self, indices: Any, new_data: Any) -> None:
        self.set(new_data, at_indices=indices)

    def _where(self) -> str:
        return f"{self._episode._where()}, {self._name}"
