"""Playing whole episodes into a dataset."""

import functools
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from everyturn.datasets.parquet import Dataset, write_chunks
from everyturn.envs.ids import EnvSource, factory_of
from everyturn.episodes.records import ChunkRecord
from everyturn.errors import whole_number
from everyturn.experience.columns import LOGP, STATE_OUT
from everyturn.experience.log import Log
from everyturn.sampling.actors import Actor, Choice, PolicyMapping
from everyturn.sampling.collector import Collector
from everyturn.sampling.rollout import ActorLog
from everyturn.sampling.runner import mapping_of, require_an_end
from everyturn.spaces.layout import Array
from everyturn.storage.files import FilePath


def record(
    env: EnvSource,
    out: FilePath,
    episodes: int = 100,
    *,
    policy: Any = None,
    explore: bool | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    late_rewards: bool = False,
) -> Dataset:
    """Play `episodes` episodes, write them to the new folder `out`, and return the dataset.

    The dataset stores the actions that the environment received. `policy` is a loaded policy or a
    function `(agent_id, obs) -> action`. With `None`, each action is drawn uniformly from the legal
    ones. A loaded policy acts [as it is served](serving.md#greedy-or-stochastic), unless `explore`
    says whether to sample.
    """
    mapping = (
        policy.seated(explore) if hasattr(policy, "seated") else mapping_of(policy, explore=explore)
    )
    played = play(factory_of(env, env_args), mapping, episodes, seed, late_rewards)
    env_id, args = (env, env_args or {}) if isinstance(env, str) else (None, {})
    with closing(played):
        return write_chunks(played, out, env_id, args, keep_partial=True)


def play(
    factory: Callable[[], Any],
    mapping: PolicyMapping,
    episodes: int,
    seed: int,
    late_rewards: bool = False,
) -> Generator[ChunkRecord, None, None]:
    """Whole episodes, in the order in which they end."""
    episodes = whole_number("episodes", episodes, 1)
    seeds = np.random.SeedSequence(whole_number("seed", seed))
    noting = functools.cache(_Noting)

    def noted(agent: Any, spaces: Any) -> Actor:
        return noting(mapping(agent, spaces))

    running: dict[str, ChunkRecord] = {}
    collector = Collector(factory, lambda *_: noted, 1, seeds, late_rewards=late_rewards)
    with closing(collector):
        left = episodes
        while left:
            rollout = collector.sample(128)
            require_an_end(rollout)
            actors = (each.actor for each in collector.writers.values())
            rollout._parts = list(map(_as_sent, rollout._parts, actors))
            numbers = {each.eps_id: each.number for each in rollout._results}
            for chunk in rollout._records():
                whole = _joined(running.pop(chunk.id_), chunk) if chunk.id_ in running else chunk
                if chunk.id_ not in numbers:
                    running[chunk.id_] = whole
                elif numbers[chunk.id_] < episodes:
                    left -= 1
                    yield whole


def _joined(whole: ChunkRecord, later: ChunkRecord) -> ChunkRecord:
    known = {agent.id_: agent.rows for agent in whole.agents}
    for agent in later.agents:
        if agent.id_ in known:
            known[agent.id_].extend(agent.rows)
        else:
            whole.agents.append(agent)
    if whole.clock and later.clock:
        whole.clock = whole.clock[0], *later.clock[1:]
    whole.end, whole.uncredited = later.end, whole.uncredited + later.uncredited
    return whole


class _Noting(Actor):
    """Also logs what the environment got. The actor's views go on reading what it sampled."""

    def __init__(self, actor: Actor) -> None:
        super().__init__(actor.name, actor.spaces)
        self._actor, self.sampled, self.outputs = actor, actor.sampled, actor.outputs
        self.history, self.views = actor.history, actor.views
        self.greedy = not getattr(actor, "explore", True)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        sampled, sent, extras = self._actor.act(log, rows, rng)
        return Choice(
            sampled, sent, {**extras, **{f"sent {i}": each for i, each in enumerate(sent)}}
        )


def _as_sent(part: ActorLog, actor: Any) -> ActorLog:
    log, spaces = part.log.sharing(), actor.spaces
    blanks = enumerate(spaces.actions.zeros(log.size))
    log.action_layout = spaces.actions
    log.actions = [log.extras.pop(f"sent {i}", blank) for i, blank in blanks]
    log.extras.pop(STATE_OUT, None)
    if actor.greedy and LOGP in log.extras:  # its actions were certain
        log.extras[LOGP] = np.zeros_like(log.extras[LOGP])
    return part._replace(log=log)
