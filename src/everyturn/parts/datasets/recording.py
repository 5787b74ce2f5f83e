"""Playing whole episodes into a dataset."""

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.runner import mapping_of, require_an_end
from everyturn.core.collecting.sent import noting, separated
from everyturn.core.envs.ids import EnvSource, factory_of
from everyturn.core.experience.columns import LOGP, STATE_OUT
from everyturn.core.storage.codec import encode
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError, whole_number
from everyturn.parts.datasets.parquet import Dataset, write_chunks
from everyturn.parts.datasets.pieces import joined
from everyturn.parts.episodes.records import ChunkRecord


def record(
    env: EnvSource,
    out: FilePath,
    episodes: int = 100,
    *,
    policy: Any = None,
    explore: bool | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    late_rewards: bool | int = True,
    state: bool = False,
    append: bool = False,
) -> Dataset:
    """Play `episodes` episodes, write them to the folder `out`, and return the dataset.

    The dataset stores the actions that the environment received. `policy` is a loaded policy or a
    function `(agent_id, obs) -> action`. With `None`, each action is drawn uniformly from the legal
    ones. A loaded policy acts [as it is served](serving.md#greedy-or-stochastic), unless `explore`
    says whether to sample. With `state=True`, each info also has the `global_state`, which a
    central critic or a mixer needs. With `append`, the episodes are added to any dataset in `out`.
    Give another `seed` then, or the same episodes are played again.

    The dataset names its environment if `env` is an id, and `env_args` are made of numbers, text,
    arrays, tuples, lists and dicts.
    """
    return record_mapping(
        env,
        out,
        episodes,
        mapping_of(policy, explore=explore),
        seed=seed,
        env_args=env_args,
        late_rewards=late_rewards,
        state=state,
        append=append,
    )


def record_mapping(
    env: EnvSource,
    out: FilePath,
    episodes: int,
    mapping: PolicyMapping,
    *,
    seed: int,
    env_args: Mapping[str, Any] | None,
    late_rewards: bool | int = True,
    state: bool = False,
    append: bool = False,
) -> Dataset:
    """`record`, where each agent may have another player."""
    played = play(factory_of(env, env_args), mapping, episodes, seed, late_rewards, state)
    named = isinstance(env, str) and _storable(env_args or {})
    env_id, args = (env, env_args or {}) if named else (None, {})
    with closing(played):
        return write_chunks(played, out, env_id, args, append=append)


def play(
    factory: Callable[[], Any],
    mapping: PolicyMapping,
    episodes: int,
    seed: int,
    late_rewards: bool | int = True,
    state: bool = False,
) -> Generator[ChunkRecord, None, None]:
    """Whole episodes, in the order in which they end."""
    episodes = whole_number("episodes", episodes, 1)
    seeds = np.random.SeedSequence(whole_number("seed", seed))
    running: dict[str, ChunkRecord] = {}
    collector = Collector(
        factory, noting(mapping), 1, seeds, late_rewards=late_rewards, state=state
    )
    with closing(collector):
        left = episodes
        while left:
            rollout = _for_dataset(collector.sample(128), collector.writers.values())
            require_an_end(rollout)
            numbers = {each.eps_id: each.number for each in rollout._results}
            for chunk in rollout._records():
                whole = joined(running.pop(chunk.id_), chunk) if chunk.id_ in running else chunk
                if chunk.id_ not in numbers:
                    running[chunk.id_] = whole
                elif numbers[chunk.id_] < episodes:
                    left -= 1
                    yield whole


def _for_dataset(rollout: Rollout, writers: Collection[Any]) -> Any:
    """With the actions that the environment got, and without the policies' memory."""
    sent: Any = separated(rollout, writers)._as_sent
    for part, writer in zip(sent._parts, writers, strict=True):
        extras = part.log.extras
        extras.pop(STATE_OUT, None)
        if not getattr(writer.actor.actor, "explore", True):  # its actions were certain
            extras[LOGP] = np.zeros_like(extras[LOGP])
        elif hasattr(writer.actor.actor, "function"):  # which may draw, with unknown odds
            del extras[LOGP]
    return sent


def _storable(args: Mapping[str, Any]) -> bool:
    try:
        encode(args)
    except UsageError:
        return False
    return True
