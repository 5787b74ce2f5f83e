"""A first look at an environment, which leaves training as it was."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.tick import Agent
from everyturn.evaluation.generators import generators_restored
from everyturn.sampling.collector import Collector
from everyturn.sampling.runner import mapping_of
from everyturn.search.making import simulator_of
from everyturn.search.simulator import GameSpec
from everyturn.spaces.agent import AgentSpaces

_MOST_DECLARED = 10_000  # the others are met when they appear


def declared(collector: Collector) -> dict[Agent, AgentSpaces]:
    return {agent: collector.spaces(agent) for agent in collector.agents[:_MOST_DECLARED]}


class Survey(NamedTuple):
    """What a look at one environment shows."""

    agents: dict[Agent, AgentSpaces]  # those declared, or else those of the first steps
    declared: bool
    state_width: int
    size: int  # above 1 for a vector environment
    game: GameSpec | None


@generators_restored()
def survey(factory: Callable[[], Any], state: bool = False, search: bool = False) -> Survey:
    met: dict[Agent, AgentSpaces] = {}
    random = mapping_of(None)

    def mapping(agent: Agent, spaces: AgentSpaces) -> Any:
        return random(agent, met.setdefault(agent, spaces))

    collector = Collector(factory, lambda *_: mapping, 1, np.random.SeedSequence(0), state=state)
    try:
        game = simulator_of(collector.envs).spec if search else None
        if state or not collector.agents:
            collector.advance(0)
        for _ in range(0 if collector.agents else 32):
            if not collector.results:
                collector.advance(1)
        width = collector.ticks.state.shape[1] if collector.ticks else 0
        agents = declared(collector) or met
        return Survey(agents, bool(collector.agents), width, collector.size, game)
    finally:
        collector.close()
