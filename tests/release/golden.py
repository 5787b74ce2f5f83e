"""Golden values: plain data read through the public interface, stored and compared."""

import gzip
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import everyturn as et

SAMPLES = Path(__file__).parents[1] / "samples"
RELEASES = FIRST, SECOND = "release-0.1.0", "release-6df47aa"


class AtLeast(dict):
    """Columns or fields, to which a later version may add."""


def plain(value):
    if isinstance(value, Mapping):
        kind = AtLeast if isinstance(value, AtLeast) else dict
        return kind({str(key): plain(part) for key, part in value.items()})
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def store(folder, name, value):
    text = json.dumps(plain(value), separators=(",", ":"))
    (folder / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def stored(release, name):
    return json.loads(gzip.decompress((SAMPLES / release / f"{name}.json.gz").read_bytes()))


def differences(found, pinned, tolerance=1e-5, where=""):
    """A line for each place where the plain value `found` is not `pinned`."""
    if isinstance(pinned, dict) and isinstance(found, dict):
        added = set() if isinstance(found, AtLeast) else found.keys() - pinned.keys()
        for key in sorted(added | (pinned.keys() - found.keys())):
            yield f"{where}/{key} is {'new' if key in added else 'missing'}"
        for key in (key for key in pinned if key in found):
            yield from differences(found[key], pinned[key], tolerance, f"{where}/{key}")
    elif isinstance(pinned, list) and isinstance(found, list) and len(found) == len(pinned):
        for index, pair in enumerate(zip(found, pinned, strict=True)):
            yield from differences(*pair, tolerance, f"{where}/{index}")
    elif found != pinned and not (
        isinstance(pinned, float)
        and isinstance(found, int | float)
        and math.isclose(found, pinned, rel_tol=tolerance, abs_tol=tolerance)
    ):
        yield f"{where} is {found!r:.200}, and was {pinned!r:.200}"


def columns_of(batch, numbers):
    """`numbers` counts the episodes in the order met, since their ids are arbitrary."""
    episodes = [numbers.setdefault(each, len(numbers)) for each in batch["eps_id"]]
    dtypes = {name: str(each.dtype) for name, each in batch.items() if hasattr(each, "dtype")}
    return AtLeast(batch, eps_id=episodes, dtypes=AtLeast(dtypes))


def members_of(chunk):
    return chunk.agent_episodes if isinstance(chunk, et.MultiAgentEpisode) else {"agent": chunk}


def contents_of(chunk, numbers):
    """What the getters of a chunk show."""
    shown = {
        "episode": numbers.setdefault(chunk.id_, len(numbers)),
        "steps": [len(chunk), chunk.env_steps(), chunk.agent_steps()],
        "ends": [chunk.is_terminated, chunk.is_truncated],
        "return": chunk.get_return(),
    }
    if isinstance(chunk, et.SingleAgentEpisode):
        outputs = {key: chunk.get_extra_model_outputs(key) for key in chunk.extra_model_outputs}
        past = {"indices": slice(-2, 0), "neg_index_as_lookback": True}
        return shown | {
            "episode": None if chunk.multi_agent_episode_id else shown["episode"],
            "t": [chunk.t_started, chunk.t],
            "observations": chunk.get_observations(),
            "actions": chunk.get_actions(),
            "rewards": chunk.get_rewards(),
            "infos": chunk.get_infos(),
            "outputs": AtLeast(outputs),
            "lookback": [chunk.get_actions(**past), chunk.get_rewards(**past)],
        }
    return shown | {
        "env_t": [chunk.env_t_started, chunk.env_t],
        "paid": chunk.get_return(include_hanging_rewards=True),
        "to_act": sorted(chunk.get_agents_to_act()),
        "terminateds": chunk.get_terminateds(),
        "observers": [sorted(each) for each in chunk.get_observations(return_list=True)],
        "actions": chunk.get_actions(return_list=True),
        "rewards": chunk.get_rewards(return_list=True),
        "agents": {agent: contents_of(each, {}) for agent, each in members_of(chunk).items()},
    }
