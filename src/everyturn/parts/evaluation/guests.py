"""A player from outside a run, whom its matchmaker may seat."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Teams
from everyturn.core.policies import config_io
from everyturn.core.policies.players import seated
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError
from everyturn.parts.evaluation.entrants import Entrant, entrant_of
from everyturn.parts.evaluation.mixtures import label_of, members_of, resolved, restored, stored

_STORED = "$player"


class Guest:
    """`source` is any player, an entrant, or a `record`.

    That is a copy of its policies, or only its name if it needs code of the user's.
    """

    def __init__(self, source: Any) -> None:
        if isinstance(source, Mapping) and _STORED in source:
            self._label, self.record = source["label"], source
        else:
            self._label = label_of(source)
            self.record = config_io.code_named(self._label)
            if not isinstance(source, Entrant):
                source = resolved(source)
                rules = any(callable(each.player) for each in members_of(source))
                if not (rules or config_io.code_in(copy := stored(source))):
                    self.record = {_STORED: copy, "label": self._label}
        self._source = restored(self.record[_STORED]) if _STORED in self.record else source
        self.reads_info = self.entrant().reads_info

    @staticmethod
    def of(source: Any) -> "Guest":
        return source if isinstance(source, Guest) else Guest(source)

    def __repr__(self) -> str:
        return str(self._label)

    def entrant(self) -> Entrant:
        return self._source if isinstance(self._source, Entrant) else entrant_of(self._source)

    @generators_restored()
    def require_fit(
        self,
        name: str,
        factory: Callable[[], Any],
        teams: Teams,
        is_frozen: Callable[[Agent], bool] = lambda agent: False,
        processes: int = 0,
    ) -> None:
        """Let each of its members make some moves in every seat that no frozen policy has."""
        entrant, seed = self.entrant(), np.random.SeedSequence(0)
        collector = Collector(
            factory, lambda *_: mapping, 1, seed, late_rewards=False, processes=min(processes, 1)
        )
        with closing(collector):
            try:
                if agents := collector.agents:
                    entrant.require_known(teams, agents)
                for each in entrant.trials():
                    own = each.dealer(name, teams)((0,))
                    mapping = seated({True: mapping_of("random")}, is_frozen, own)
                    for agent in agents:
                        mapping(agent, collector.spaces(agent))
                    if not collector.envs.arriving:
                        collector.restart(0)
                        collector.sample(min(2 * len(agents) or 32, 32))
            except UsageError as error:
                raise UsageError(f"The player {name!r} does not fit the game. {error}") from error
