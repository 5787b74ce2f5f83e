"""The connector behind the setting `observe_id`."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from everyturn.core.connectors.base import Connector
from everyturn.core.experience.batch import Arrays
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError

AGENT_ONE_HOT, AGENT_INDEX = "agent_one_hot", "agent_index"
MOST_ONE_HOT_IDS = 128


class ObserveId(Connector):
    """Adds the column `agent_one_hot` [N, len(agents)], or if `compact` `agent_index` [N].

    The rows grow with the agents too, so one-hot vectors cost the square of their number.
    """

    lists = ("env_to_module",)

    def __init__(self, agents: Sequence[Hashable], compact: bool = False) -> None:
        if len(agents) < 2:
            raise UsageError(
                "observe_id needs an environment that declares two or more agents "
                f"(possible_agents). This one has {list(agents)}."
            )
        self.compact = compact
        self._places = {agent: place for place, agent in enumerate(agents)}
        # A stored policy knows an id of the user's own class by its text, and a stored replay
        # buffer by its `repr`.
        self._reprs = {repr(x): i for x, i in self._places.items() if not isinstance(x, str)}

    def __call__(self, batch: Arrays) -> Arrays:
        if AGENT_ONE_HOT in batch:  # a graph takes it as an input
            if self.compact:
                batch = dict(batch)
                batch[AGENT_INDEX] = batch.pop(AGENT_ONE_HOT).argmax(axis=1)
            return batch
        places = self.places_of(batch["agent_id"])
        if self.compact:
            return batch | {AGENT_INDEX: places}
        one_hot = np.zeros((len(places), len(self._places)), np.float32)
        one_hot[np.arange(len(places)), places] = 1
        return batch | {AGENT_ONE_HOT: one_hot}

    def places_of(self, agents: Iterable[Hashable]) -> Array:
        return np.array([self._place(agent) for agent in agents], np.int64)

    def _place(self, agent: Hashable) -> int:
        place = self._places.get(agent if agent in self._places else str(agent))
        if place is None and (place := self._reprs.get(str(agent))) is None:
            raise UsageError(
                f"The policy has observe_id, and knows the agents {list(self._places)!s:.200}, but "
                f"not {agent!r}. Give a loaded policy one of them, as in act(obs, agent_id=...)."
            )
        return place

    def get_state(self) -> dict[str, int]:
        return self._reprs

    def set_state(self, state: dict[str, int]) -> None:
        self._reprs = state
