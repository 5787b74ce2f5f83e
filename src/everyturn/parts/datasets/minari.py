"""Single-agent episodes to and from Minari. Nothing here uses the network."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from everyturn.core.envs.ids import factory_of, names_user_code
from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import signature
from everyturn.core.spaces.layout import Layout, children, leaf_name, objects, tree_map
from everyturn.errors import UsageError, require
from everyturn.parts.datasets.parquet import Dataset, read_dataset, write_chunks
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord, records_as_sent
from everyturn.parts.episodes.spans import Declared, Span


def from_minari(source: Any, out: str | os.PathLike[str]) -> Dataset:
    """Copy a Minari dataset to a new dataset in the folder `out`, and return the new dataset.

    `source` is the id of a local Minari dataset, its folder, or a `MinariDataset`.
    """
    data = _load(source) if isinstance(source, str | os.PathLike) else source
    if not hasattr(data, "iterate_episodes"):
        raise UsageError(
            f"source must be a Minari dataset, its id or its folder, not {data!r:.100}."
        )
    spec, env_id, args = data.env_spec, None, {}
    if spec is not None and not spec.additional_wrappers:
        env_id, args = spec.id, {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
        args.pop("render_mode", None)
    return write_chunks(_chunks_of(data), out, env_id, args, keep_partial=False)


def _load(source: str | os.PathLike[str]) -> Any:
    minari = require("minari", "minari")
    home = minari.storage.get_dataset_path(os.fspath(source))
    places = [Path(source) / "data", Path(source), home / "data"]
    folder = next((place for place in places if (place / "metadata.json").is_file()), None)
    if folder is None:
        raise UsageError(
            f"There is no Minari dataset {os.fspath(source)!r}, here or at {home}. To fetch a "
            "published one, run: minari download ID"
        )
    try:
        stored = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= stored.keys():
            raise ValueError(
                "it stores no spaces, so Minari would run the environment that it names. If you "
                "trust it, pass the result of minari.load_dataset()"
            )
        return minari.MinariDataset(folder)
    except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
        raise UsageError(f"Cannot read the Minari dataset in {folder}: {error}") from error


def _chunks_of(data: Any) -> Iterator[ChunkRecord]:
    done = 0
    try:
        for episode in data.iterate_episodes():
            yield _chunk_of(episode, data)
            done += 1
    except (OSError, ValueError, LookupError) as error:
        raise UsageError(
            f"Cannot read the Minari dataset {data.id!r} at episode "
            f"{data.episode_indices[done]}: {error}"
        ) from error


def _chunk_of(episode: Any, data: Any) -> ChunkRecord:
    declared = Declared(data.observation_space, data.action_space)
    spaces, steps = (
        AgentSpaces.shared(data.observation_space, data.action_space),
        len(episode.rewards),
    )
    log = Log(spaces.obs, spaces.actions, steps + 2)
    log.size, span = log.capacity, Span(log, range(1, log.capacity), (), spaces, declared)
    for name, layout, columns, count in (
        ("observations", spaces.obs, log.obs, steps + 1),
        ("actions", spaces.actions, log.actions, steps),
    ):
        parts = layout.split(getattr(episode, name))
        for leaf, column, part in zip(layout.leaves, columns, parts, strict=True):
            _require_length(leaf_name(name, leaf.path), part, count, steps)
            column[1 : count + 1] = leaf.column(part).reshape(count, *leaf.shape)
    for name in ("terminations", "truncations"):
        _require_length(name, getattr(episode, name), steps, steps)
    if episode.infos:
        infos = [_info_at(episode.infos, t, steps) for t in range(steps + 1)]
        log.write_extra(INFOS, slice(1, None), objects(infos))
    rules.write_steps(log.rows, 1, np.array(episode.rewards, float).reshape(steps))
    terminated = bool(episode.terminations[-1:].any())
    log.status[span.head] = rules.TERMINATED if terminated else rules.TRUNCATED
    agent = AgentRecord(span, declared, f"{data.id}-{episode.id}")
    return ChunkRecord(agent.id_, [agent], (terminated, not terminated))


def _require_length(name: str, values: Any, wanted: int, steps: int) -> None:
    if len(values) != wanted:
        raise ValueError(f"it has {len(values)} {name}, but its {steps} rewards need {wanted}")


def _info_at(infos: Mapping[str, Any], t: int, steps: int) -> dict[str, Any]:
    """Some datasets have no entry for the reset."""
    info: dict[str, Any] = {}
    for key, values in infos.items():
        if isinstance(values, Mapping):
            info[key] = _info_at(values, t, steps)
        elif bool(np.iterable(values)) and len(values) - steps in ((0, 1) if t else (1,)):
            value = values[t - steps - 1]
            info[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return info


def to_minari(episodes: Any, dataset_id: str) -> Any:
    """Write single-agent episodes as a new local Minari dataset, and return that dataset.

    `episodes` is a dataset's folder, or anything that `write_dataset` takes.
    """
    minari = require("minari", "minari")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(
            f"{dataset_id!r} is not a Minari id, such as 'cartpole/expert-v0' or 'expert-v0'."
        ) from None
    source = read_dataset(episodes) if isinstance(episodes, str | os.PathLike) else episodes
    stream = (x for x in records_as_sent(source) if x.clock or x.agents[0].rows.steps)
    first = next(stream, None)
    if first is None:
        raise UsageError("There are no steps to write, and Minari has no empty episodes.")
    obs, actions = _layouts_of(first)
    spec = _spec_of(source) if isinstance(source, Dataset) else None
    home = minari.storage.get_dataset_path(dataset_id)
    if home.exists():  # checked last, since a failure below removes this folder
        raise UsageError(f"The Minari dataset {dataset_id!r} exists, at {home}. Choose another id.")

    def buffers() -> Iterator[Any]:
        for chunk in itertools.chain([first], stream):
            if signature(*(x.space for x in _layouts_of(chunk))) != signature(
                obs.space, actions.space
            ):
                raise UsageError(f"Episode {chunk.id_!r} has other spaces than the first one.")
            yield minari.data_collector.EpisodeBuffer(**_fields_of(chunk))

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="minari.utils")  # each optional field has one
            written = minari.create_dataset_from_buffers(
                dataset_id,
                buffers(),
                observation_space=obs.space,
                action_space=actions.space,
                jpeg_encoding=False,
            )
        if spec:
            written.storage.update_metadata({"env_spec": spec})
    except BaseException as error:
        shutil.rmtree(home, ignore_errors=True)  # or it would block the id
        if isinstance(error, OSError):
            raise UsageError(f"Cannot write the Minari dataset {home}: {error}.") from error
        raise
    return minari.load_dataset(dataset_id)


def _layouts_of(chunk: ChunkRecord) -> tuple[Layout, Layout]:
    if chunk.clock:
        raise UsageError(
            "Minari holds single-agent episodes only. For one agent's part, pass "
            "(episode.agent_episodes[agent] for episode in dataset)."
        )
    layouts = Layout(chunk.agents[0].declared.obs), Layout(chunk.agents[0].declared.actions)
    for name, layout in zip(("obs", "actions"), layouts, strict=True):
        for leaf in layout.leaves:
            if not (leaf.numeric or isinstance(leaf.space, gymnasium.spaces.Text)):
                raise UsageError(
                    f"The space of {leaf_name(name, leaf.path)} is {leaf.space}. Minari needs Box, "
                    "Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of those."
                )
        if not _plain_keys(layout.space):
            raise UsageError(f"Minari needs Dict keys that are text without '/': {layout.space}.")
    return layouts


def _plain_keys(space: Any) -> bool:
    keyed = isinstance(space, gymnasium.spaces.Dict)
    return all(
        (not keyed or _is_name(key)) and _plain_keys(part) for key, part in children(space) or ()
    )


def _is_name(key: Any) -> bool:
    """Whether HDF5 can name a group so."""
    return isinstance(key, str) and "/" not in key and key not in ("", ".")


def _fields_of(chunk: ChunkRecord) -> dict[str, Any]:
    rows, terminated = chunk.agents[0].packed(), chunk.end[0]
    log, seen = rows.log, np.arange(rows.first, rows.head + 1)

    def listed(name: str, at: Any) -> Any:
        return tree_map(lambda x: x.tolist() if x.dtype.hasobject else x, log.read(name, at))

    last = seen[1:] == rows.head
    return {
        "observations": listed("obs", seen),
        "actions": listed("actions", seen[:-1]),
        "rewards": log.rewards[seen[:-1]],
        "terminations": last & terminated,
        "truncations": last & (not terminated),
        "infos": _stacked(rows.items(INFOS, slice(rows.first, rows.head + 1))),
    }


def _stacked(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The entries that are numbers of one shape, or text, at every step. Minari holds no others."""
    stacked: dict[str, Any] = {}
    for key in filter(_is_name, infos[0]):
        values: list[Any] = [info.get(key) for info in infos]
        if all(isinstance(value, Mapping) for value in values):
            stacked[key] = _stacked(values)
        elif all(isinstance(value, str) for value in values):
            stacked[key] = values
        else:
            with contextlib.suppress(ValueError):  # ragged
                column = np.array(values)
                if column.size and column.dtype.kind in "biuf":
                    stacked[key] = column
    return stacked


def _spec_of(dataset: Dataset) -> str | None:
    """The JSON from which Minari makes the dataset's environment again, if there can be any.

    It describes what everyturn makes of the id and the arguments, which may include wrappers.
    """
    if not dataset.env_id or names_user_code(dataset.env_id):
        return None
    try:
        with contextlib.closing(factory_of(dataset.env_id, dataset.env_args)()) as env:
            spec = _whole_spec(env)
        for wrapper in (each for each in spec.additional_wrappers if each.kwargs is None):
            raise TypeError(f"its wrapper {wrapper.name} does not record its arguments")
        limit, args = json.loads(json.dumps([spec.max_episode_steps, spec.kwargs], default=_listed))
        return dataclasses.replace(
            spec,
            entry_point=_import_path(spec.entry_point),
            vector_entry_point=None
            if callable(spec.vector_entry_point)
            else spec.vector_entry_point,
            max_episode_steps=limit,
            kwargs=args,
        ).to_json()
    except Exception as error:  # the steps are of use without the environment
        warnings.warn(
            f"The Minari dataset will not name its environment {dataset.env_id!r}: {error}",
            stacklevel=3,
        )
        return None


def _whole_spec(env: Any) -> Any:
    """Gymnasium's own puts a time limit below all wrappers, where it would count skipped frames."""
    if not (isinstance(env, gymnasium.Env) and env.spec):
        raise TypeError("Gymnasium cannot make it")
    if not (isinstance(env, TimeLimit) and env.spec.additional_wrappers):
        return env.spec
    inner: Any = env.env.spec
    limit = env.wrapper_spec(max_episode_steps=int(env.spec.max_episode_steps or 0))
    return dataclasses.replace(inner, additional_wrappers=(*inner.additional_wrappers, limit))


def _listed(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON cannot hold the argument {value!r:.60}")
    return value.tolist()


def _import_path(entry_point: Any) -> Any:
    if not callable(entry_point):
        return entry_point
    module, name = entry_point.__module__, getattr(entry_point, "__qualname__", "")
    if not name.isidentifier():  # a lambda, a partial, or something defined in a function
        raise TypeError(f"its entry point {entry_point!r:.60} cannot be imported by name")
    return f"{module}:{name}"
