"""Plays episodes without learning. Reports, tables, videos and games in the terminal all do."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.hooks import Hook
from everyturn.core.collecting.rollout import EpisodeResult, Rollout
from everyturn.core.collecting.runner import require_an_end
from everyturn.core.envs.tick import Agent, Envs
from everyturn.core.models.seeds import seed_for
from everyturn.core.training.generators import generators_restored
from everyturn.errors import whole_number
from everyturn.parts.evaluation.bounds import Totals
from everyturn.parts.evaluation.seating import Seating
from everyturn.parts.evaluation.seeding import Episodes, SeededByEpisode, Watcher


class Match(NamedTuple):
    """The episodes of an evaluation, in the order of their seeds."""

    outcomes: list[EpisodeResult]
    seating: Seating
    agents: list[Agent]  # those that the environment declares
    starts: list[int]  # checksums of the first observations
    one_seed: bool  # whether the environment takes one seed for all its copies


@contextmanager
def opened(
    seating: Seating,
    factory: Callable[[], Any],
    seed: int,
    copies: int = 1,
    hooks: Sequence[Hook] = (),
    watcher: Watcher | None = None,
    numbers: bool = False,
) -> Iterator[tuple[Collector, Episodes]]:
    """Environments with their players seated. Episode i depends on `seed` and i alone.

    With `numbers`, the logs keep those of each info.
    """
    whole = bool(watcher) or any(each.reads_info for each in seating.entrants)
    seed = whole_number("seed", seed)
    episodes = Episodes(seed_for(seed, "evaluate"), watcher)
    seeded = functools.cache(lambda actor: SeededByEpisode(actor, episodes))

    def matchmaker(number: int, rng: np.random.Generator) -> PolicyMapping:
        mapping = seating.mapping(number, seed)
        return lambda agent, spaces: seeded(mapping(agent, spaces))

    with generators_restored():
        collector = Collector(
            factory,
            matchmaker,
            copies,
            episodes.seeds,
            late_rewards=False,  # a return counts a late reward either way, and no step needs it
            keep_infos=whole or numbers,
            episode_seed=episodes.seed_of,
            hooks=hooks,
        )
        with closing(collector):
            episodes.num_envs, collector.envs.only_numbers = collector.size, not whole
            seating.meet(collector, factory)
            yield collector, episodes


def play_match(
    seating: Seating,
    factory: Callable[[], Any],
    episodes: int,
    seed: int,
    hooks: Sequence[Hook] = (),
    totals: Totals | None = None,
    look: Callable[[Rollout], None] = lambda rollout: None,
) -> Match:
    """The episodes that begin first. Taking those that end first would favour short ones.

    Their steps are added to `totals`. `look` sees each rollout, and may stop the match by raising.
    """
    count, found = whole_number("episodes", episodes, 1), dict[int, EpisodeResult]()
    copies = math.isqrt(min(count, 256))
    with opened(seating, factory, seed, copies, hooks, None, bool(totals)) as (collector, seen):
        # Environments that take seeds only when all are reset play in waves.
        wave, starts = collector.size if collector.envs.one_seed else count, []
        for first in range(0, count, wave):
            wanted = range(first, min(first + wave, count))
            collector.restart(first // wave)
            seen.starts.clear()
            while len(found) < wanted.stop:
                look(rollout := collector.sample(8))
                found |= {each.number: each for each in rollout._results if each.number in wanted}
                require_an_end(rollout)
                if totals:
                    totals.add(rollout, wanted, collector.size)
            starts += [seen.starts[number] for number in wanted]
        outcomes = [found[number] for number in range(count)]
        return Match(outcomes, seating, collector.agents, starts, _takes_one_seed(collector.envs))


def _takes_one_seed(envs: Envs) -> bool:
    """A vector environment that is made of sub-environments takes a seed for each."""
    return envs.one_seed and not hasattr(getattr(envs.objects[0], "unwrapped", None), "env_fns")


def play_first(
    collector: Collector, look: Callable[[bool], None], most: float = math.inf
) -> EpisodeResult | None:
    """Play the first episode, for `most` ticks at most, and leave all its rows in the logs.

    `look(over)` is called before each tick, and at the end.
    """

    def result() -> EpisodeResult | None:
        return next((each for each in collector.results if each.number == 0), None)

    def look_at_the_end() -> None:
        if result():
            collector.before_restart = None
            look(True)

    collector.before_restart, ticks = look_at_the_end, 0
    collector.advance(0)
    while not result() and (ticks := ticks + 1) <= most:
        look(False)
        collector.advance(1)
    return result()
