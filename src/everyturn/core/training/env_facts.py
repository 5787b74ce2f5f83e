"""A first look at an environment, which leaves training as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from everyturn.core import seams
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Teams
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, suggest

_MOST_DECLARED = 10_000  # the others are met when they appear
_STEPS_TO_APPEAR = 2000


def declared(collector: Collector) -> dict[Agent, AgentSpaces]:
    return {agent: collector.spaces(agent) for agent in collector.agents[:_MOST_DECLARED]}


class EnvFacts(NamedTuple):
    """What a look at one environment shows."""

    agents: dict[Agent, AgentSpaces]  # those declared, or else those of the first steps
    declared: bool
    state_width: int
    size: int  # above 1 for a vector environment
    game: seams.GameSpec | None
    must_mix: bool | None


def _random_play(
    factory: Callable[[], Any], met: dict[Agent, Any], state: bool = False
) -> Collector:
    """One environment, whose agents are noted in `met` as they appear."""
    random = mapping_of(None)

    def mapping(agent: Agent, spaces: AgentSpaces) -> Any:
        met[agent] = spaces
        return random(agent, spaces)

    seed = np.random.SeedSequence(0)
    return Collector(factory, lambda *_: mapping, 1, seed, late_rewards=False, state=state)


@generators_restored()
def facts_of(factory: Callable[[], Any], state: bool = False, search: bool = False) -> EnvFacts:
    met: dict[Agent, AgentSpaces] = {}
    with closing(_random_play(factory, met, state=state)) as collector:
        game = seams.simulator_of(collector.envs).spec if search else None
        if state or not collector.agents:
            collector.advance(0)
        for _ in range(0 if collector.agents else 32):
            if not collector.results:
                collector.advance(1)
        width = collector.ticks.state.shape[1] if collector.ticks else 0
        agents = declared(collector) or met
        must_mix = collector.envs.must_mix
        return EnvFacts(agents, bool(collector.agents), width, collector.size, game, must_mix)


@generators_restored()
def require_members(teams: Teams, known: Sequence[Agent], factory: Callable[[], Any]) -> None:
    """Each listed id must be `known`, or else be declared or appear in some random play."""
    if not teams.unseen(known):
        return
    met: dict[Agent, Any] = {}
    with closing(_random_play(factory, met)) as collector:
        met |= dict.fromkeys(collector.agents)
        for _ in range(_STEPS_TO_APPEAR // 10):
            teams.among(met)  # a misspelt id leaves an agent out, and that shows sooner
            if not teams.unseen(met):
                return
            collector.sample(10)
    for agent in teams.unseen(met):
        raise UsageError(
            f"teams= names {agent!r}, but the environment neither declares that agent nor shows it "
            f"in {_STEPS_TO_APPEAR:,} random steps. If it comes only later, give teams= as a "
            f"function. {suggest(agent, met)}"
        )
