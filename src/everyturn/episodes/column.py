"""One kind of an agent's data, read and written by index."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from everyturn.episodes.chain import MISSING, OBSERVED
from everyturn.episodes.getters import Style, same, select, unstack
from everyturn.experience import rules
from everyturn.spaces.layout import copied

if TYPE_CHECKING:
    from everyturn.episodes.single import SingleAgentEpisode


class Column:
    """The observations, infos, actions, rewards or one output of an episode, as a sequence."""

    __slots__ = ("_episode", "_key", "_name")

    def __init__(self, episode: "SingleAgentEpisode", name: str, key: str | None = None) -> None:
        self._episode, self._name, self._key = episode, name, key

    @property
    def lookback(self) -> int:
        return self._episode._chain.first - 1

    def __len__(self) -> int:
        chain = self._episode._chain
        return max(len(chain.status) - chain.first - (self._name not in OBSERVED), 0)

    def __iter__(self) -> Iterator[Any]:
        chain = self._episode._chain
        return (chain.value(self._name, chain.first + i, self._key) for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        """Columns are equal if their items and lookback are. A list is compared with the items."""
        if not isinstance(other, Column):
            return same(list(self), other) if isinstance(other, list) else NotImplemented
        mine, theirs = (
            each.items(slice(-each.lookback, None), True, False)[0] for each in (self, other)
        )
        return self.lookback == other.lookback and same(mine, theirs)

    def __repr__(self) -> str:
        return f"{self._key or self._name}({list(self)}, lookback={self.lookback})"

    def get(
        self,
        indices: Any = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
    ) -> Any:
        items, single = self.items(indices, neg_index_as_lookback, fill is not None)
        return self.styled(items, single, fill, one_hot_discrete)

    def items(
        self, indices: Any, from_start: bool, pad: bool, open_step: bool = False
    ) -> tuple[list[Any], bool]:
        """The items, MISSING outside the data, and whether an int was asked for."""
        chain, key = self._episode._chain, self._key
        first, length, values = chain.first, len(self), getattr(chain, self._name)
        if open_step and self._name not in OBSERVED and chain.state == rules.OPEN:
            length += 1
        places, single = select(indices, length, first - 1, from_start, pad, self._where)
        if single and not pad:
            items = [values[first + places[0]]]
        elif isinstance(places, range) and places.step == 1 and not pad:
            items = values[first + places.start : first + max(places.stop, places.start)]
        else:
            items = [values[first + at] if -first < at < length else MISSING for at in places]
        if key is not None:
            items = [item if item is MISSING else item[key] for item in items]
        return items, single

    def styled(self, items: list[Any], single: bool, fill: Any, one_hot: bool) -> Any:
        episode, chain = self._episode, self._episode._chain
        if fill is None and not (one_hot or episode.is_numpy):
            return items[0] if single else items
        space = {"obs": episode.observation_space, "actions": episode.action_space}.get(self._name)
        episode._require(space is not None or not one_hot, "one_hot_discrete needs the space")

        def example() -> Any:
            stored = (
                chain.head > 1
                or chain.state == rules.OPEN
                or (chain.head and self._name in OBSERVED)
            )
            return chain.value(self._name, 1, self._key) if stored else MISSING

        return Style(space, fill, one_hot, episode.is_numpy and self._name != "infos").apply(
            items, single, example
        )

    def set(
        self, new_data: Any, *, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        self.commit(self.plan(new_data, at_indices, neg_index_as_lookback))

    def plan(self, new_data: Any, indices: Any, from_start: bool) -> list[tuple[int, Any]]:
        """The checked rows and values that `set` would write."""
        episode = self._episode
        positions, single = select(
            indices, len(self), self.lookback, from_start, False, self._where
        )
        listed = isinstance(new_data, list) or (
            isinstance(new_data, tuple) and not episode.is_numpy
        )
        items = [new_data] if single else list(new_data) if listed else unstack(new_data)
        if len(items) != len(positions):
            raise IndexError(
                f"{self._where()}: got {len(items)} items for {len(positions)} places."
            )
        convert = episode._reward if self._name == "rewards" else copied
        return [
            (episode._chain.first + place, convert(item))
            for place, item in zip(positions, items, strict=True)
        ]

    def commit(self, plan: list[tuple[int, Any]]) -> None:
        chain = self._episode._chain
        for row, value in plan:
            getattr(chain, self._name)[row] = (
                value if self._key is None else chain.outputs[row] | {self._key: value}
            )
            if self._name == "rewards":
                chain.delayed[row] = None  # the new reward has no parts to discount

    def __getitem__(self, indices: Any) -> Any:
        return self.get(indices)

    def __setitem__(self, indices: Any, new_data: Any) -> None:
        self.set(new_data, at_indices=indices)

    def _where(self) -> str:
        return f"{self._episode._where()}, {self._key or self._name}"
