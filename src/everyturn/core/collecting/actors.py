"""Who chooses the actions: the interface, and the random actor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces as gym_spaces

from everyturn.core.envs.tick import Agent, Envs
from everyturn.core.experience.columns import LOGP
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import View
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import (
    Array,
    Leaf,
    Space,
    leaf_name,
    require_few,
)
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError


class Choice(NamedTuple):
    """The actions of N agents, as one array [N, ...] per leaf."""

    sampled: list[Array]  # for the log
    sent: list[Array]  # for the environment
    extras: Mapping[str, Array]  # the model's other outputs


class Actor(ABC):
    """Acts for agents that share their spaces. The runner keeps one log for each actor."""

    history = 0  # how many earlier steps of an agent it reads
    views: Mapping[str, View] = {}
    transient = False  # whether its log may be dropped while none of its agents is playing
    outputs: Mapping[str, Space] = {}  # the extra columns that its views read

    def __init__(self, name: str, spaces: AgentSpaces) -> None:
        self.name, self.spaces = name, spaces
        self.sampled = spaces.actions  # the layout of `Choice.sampled`

    @property
    def remembers(self) -> bool:
        """Whether an action depends on the agent's earlier steps."""
        return bool(self.views)

    def playing_in(self, envs: Envs) -> "Actor":
        """The actor to ask in `envs`. One that searches gives a copy that looks ahead in them."""
        return self

    def compiled(self, log: Log, count: int) -> Any:
        """A `CompiledActor` for about `count` rows at a time, or None if it cannot have one."""
        return None

    @abstractmethod
    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        """Answer the observations at `rows`."""


# A mapping says who plays each agent of one episode. Each episode gets its mapping from its
# number: the k-th episode of environment i of n has number k * n + i.
PolicyMapping: TypeAlias = Callable[[Agent, AgentSpaces], Actor]
MappingForEpisode: TypeAlias = Callable[[int, np.random.Generator], PolicyMapping]


class PerSpaces:
    """A mapping that makes one actor for each pair of spaces."""

    def __init__(self, make: Callable[[AgentSpaces], Actor]) -> None:
        self._make = make
        self._actors: dict[str, Actor] = {}

    def __call__(self, agent: Agent, spaces: AgentSpaces) -> Actor:
        if spaces.key not in self._actors:
            self._actors[spaces.key] = self._make(spaces)
        return self._actors[spaces.key]


class RandomActor(Actor):
    """Uniform over the legal actions."""

    def __init__(self, name: str, spaces: AgentSpaces) -> None:
        super().__init__(name, spaces)
        require_few(spaces.masks.width, "The action space")
        later = dict.fromkeys(table.part for table in spaces.masks.tables)
        self._order = [*(i for i in range(len(spaces.actions.leaves)) if i not in later), *later]

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        count, masks, leaves = len(rows), self.spaces.masks, self.spaces.actions.leaves
        mask = log.read(MASK, rows) if MASK in log.extras else None
        log_prob, chosen = np.zeros(count), np.zeros((count, len(masks.entries.counts)), np.int64)
        columns: list[Any] = [None] * len(leaves)
        for i in self._order:
            leaf, entries = leaves[i], masks.entries.of_leaf[i]
            legal, applies = masks.given(mask, chosen)
            if leaf.counts is None or leaf.starts is None:
                columns[i], density = _undivided(leaf, count, rng)
                log_prob += density if applies is None else density * applies[:, entries].any(1)
                continue
            for entry, width in zip(entries, leaf.counts.tolist(), strict=True):
                start = masks.entries.starts[entry]
                allowed = np.ones((1, width)) if legal is None else legal[:, start : start + width]
                if applies is not None:
                    allowed = allowed & (applies[:, entry, None] | (np.arange(width) == 0))
                chosen[:, entry] = ((1 + rng.random((count, width))) * allowed).argmax(axis=1)
                log_prob -= np.log(allowed.sum(axis=1))
            values = chosen[:, entries.start : entries.stop] + leaf.starts
            columns[i] = values.reshape(count, *leaf.shape).astype(leaf.dtype)
        return Choice(columns, columns, {LOGP: log_prob.astype(np.float32)})


def _undivided(leaf: Leaf, count: int, rng: np.random.Generator) -> tuple[Array, Any]:
    """Draws for a leaf that takes no mask, and their log-density. Open sides are normal."""
    box, shape = leaf.space, (count, *leaf.shape)
    if not isinstance(box, gym_spaces.Box):
        raise UsageError(f"{leaf_name('actions', leaf.path)} is {box}, which cannot be sampled.")
    low, high = box.low.astype(float), box.high.astype(float)
    bounded = box.bounded_below & box.bounded_above
    whole = leaf.dtype.kind != "f"
    start, span = np.where(bounded, low, 0), np.where(bounded, high - low + whole, 1)
    noise = rng.standard_normal(shape)
    free = np.where(box.bounded_below, low + abs(noise), noise)
    free = np.where(box.bounded_above, high - abs(noise), free)
    halved = np.log(2) * (box.bounded_below | box.bounded_above)
    normal = halved - 0.5 * (noise**2 + np.log(2 * np.pi))
    values = np.where(bounded, start + span * rng.random(shape), free)
    density = np.where(bounded, -np.log(np.where(span > 0, span, 1)), normal)
    values = np.clip(np.floor(values) if whole else values, low, high)
    return values.astype(leaf.dtype), density.reshape(count, -1).sum(axis=1)
