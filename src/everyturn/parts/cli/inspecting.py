"""Descriptions of datasets, runs and environments."""

import json
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import Runner, mapping_of
from everyturn.core.connectors.pipelines import LISTS
from everyturn.core.envs.ids import UnknownEnvError, factory_of
from everyturn.core.experience import rules
from everyturn.core.spaces.changing import changing
from everyturn.core.spaces.layout import Layout, Leaf, dotted, leaf_name
from everyturn.core.spaces.masks import MASK
from everyturn.core.storage.checkpoints import INDEX, damage_reported, read_checkpoint
from everyturn.errors import UsageError
from everyturn.parts.adapters.arrays import ArrayEnvs
from everyturn.parts.datasets.labels import columns_of
from everyturn.parts.episodes.records import ChunkRecord
from everyturn.parts.episodes.row_dicts import to_rows
from everyturn.parts.evaluation.text import number, table

_MOST_AGENTS, _MOST_TICKS, _TRIAL_STEPS = 12, 40, 1000
_MOST_NUMBERS, _LONGEST_SPACE = 32, 160  # of one array, and in characters


def is_run(target: str) -> bool:
    """Or a folder of seeds."""
    return Path(target, INDEX).exists() or any(Path(target).glob(f"seed-*/{INDEX}"))


def describe(target: str, episode: int, env_args: Mapping[str, Any]) -> Iterator[str]:
    path = Path(target)
    if is_run(target):
        yield from _run(path) if (path / INDEX).exists() else _seeds(path)
    elif path.exists():
        yield from _dataset(path, episode)
    else:
        try:
            yield from _environment(target, env_args)
        except UnknownEnvError as error:
            raise UsageError(f"{error} There is no run or dataset at {target} either.") from None


def _spaces(obs: Any, actions: Any) -> str:
    roots = ("obs", Layout(obs)), ("actions", Layout(actions))
    rows = [["", leaf_name(root, x.path), _space(x)] for root, each in roots for x in each.leaves]
    labelled = (each for each in (*columns_of(obs), *columns_of(actions)) if each.labels)
    return table(rows + [["", f"labels of {x.name}", f"{x.labels!r:.300}"] for x in labelled])


def _space(leaf: Leaf) -> str:
    """In full, or without its bounds if they are too many."""
    text = " ".join(str(leaf.space).split())
    brief = f"{type(leaf.space).__name__}({leaf.shape}, {leaf.dtype})"
    return brief if leaf.numeric and len(text) > _LONGEST_SPACE else text


def _value(value: Any) -> str:
    """Each number with all its digits. An array that is too large shows its dtype and shape."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {_value(part)}' for key, part in value.items())}}}"
    if isinstance(value, np.ndarray) and value.size > _MOST_NUMBERS:
        return f"<{value.dtype} {'x'.join(map(str, value.shape))}>"
    if isinstance(value, tuple):
        return f"({', '.join(map(_value, value))})"
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return f"[{' '.join(map(_value, value))}]"
    return repr(str(value)) if isinstance(value, str) else str(value)


def _some(agents: Any) -> str:
    names = list(map(str, agents))
    return ", ".join(names[:_MOST_AGENTS]) + f" and {len(names) - _MOST_AGENTS:,} more" * (
        len(names) > _MOST_AGENTS
    )


def _dataset(path: Path, shown: int) -> Iterator[str]:
    from everyturn.parts.datasets.parquet import read_dataset

    dataset, chosen, count = read_dataset(path), None, 0
    steps, returns = Counter[Any](), defaultdict[Any, list[float]](list)
    for count, chunk in enumerate(dataset._records(), 1):
        chosen = chunk if count == shown + 1 else chosen
        for member in chunk.agents:
            if (agent := member.agent) in steps or len(steps) < _MOST_AGENTS:
                own, others = member.rows, [x for _, to, x in chunk.uncredited if to == agent]
                steps[agent] += own.steps
                returns[agent].append(own.log.rewards[own.first : own.head].sum() + sum(others))
    if chosen is None and (count or shown):
        raise UsageError(
            f"{path} has {count:,} episodes, numbered from 0, so none is number {shown}."
        )
    yield f"Dataset {path}: {count:,} episodes, {dataset.agent_steps:,} steps"
    yield f"Environment: {dataset.env_id or 'not named'}"
    yield from (f"Spaces:\n{_spaces(*pair)}" for pair in dataset.spaces)
    rows = [
        [
            agent,
            len(each),
            steps[agent],
            *(number(float(f(each))) for f in (np.mean, np.min, np.max)),
        ]
        for agent, each in returns.items()
    ]
    yield "\n" + table([["agent", "episodes", "steps", "mean return", "lowest", "highest"], *rows])
    if (rest := dataset.agent_steps - steps.total()) > 0:
        yield f"Other agents have {rest:,} steps."
    if chosen is not None:
        yield f"\nEpisode {shown} ({chosen.id_}):\n{_timeline(chosen)}"


def _timeline(chunk: ChunkRecord) -> str:
    """A row for each tick, and in it what happened to each agent, in order."""
    members = {each.agent: each.rows for each in chunk.agents[:_MOST_AGENTS]}
    events: dict[int, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for tick, agent, reward in chunk.uncredited:
        events[tick][agent].append(f"paid {number(reward)} (no step)")
    for agent, own in members.items():
        for row in to_rows(own)[own.first - 1 :]:
            tick, later = row["tick"], row.get("payments", [])
            for seen, obs, *_ in [*row.get("earlier", ()), (tick, row["obs"])]:
                if not chunk.clock or seen >= chunk.clock[0]:
                    events[seen][agent].append(f"observes {_value(obs)}")
            if "actions" in row:
                action = f"acts {_value(row['actions'])}"
                events[row.get("acted", tick + 1)][agent].insert(0, action)
            for delay, reward, *_ in [(0, later[0][2] if later else row["rewards"]), *later]:
                if reward:
                    events[tick + 1 + delay][agent].append(f"paid {number(reward)}")
        if own.done:
            end = "terminated" if own.status == rules.TERMINATED else "truncated"
            events[own.when("ended", own.head)][agent].append(end)
    rows: Any = [[tick, *(", ".join(events[tick][x]) for x in members)] for tick in sorted(events)]
    if len(rows) > _MOST_TICKS:
        rows[_MOST_TICKS - 5 : -5] = [["..."] + [""] * len(members)]
    return table([["tick", *members], *rows])


_NORMALIZING = ("normalize_obs", "normalize_rewards")


def _seeds(folder: Path) -> Iterator[str]:
    from everyturn.core.training.metrics import read_metrics
    from everyturn.parts.evaluation.mixtures import runs_in

    runs, keys = runs_in(folder), ("env_steps", "episodes", "return")
    last = {run.name: deque(chain([{}], read_metrics(run)), 1)[0] for run in runs}
    rows = [[name, *(number(row.get(key)) for key in keys)] for name, row in last.items()]
    yield f"{folder} has {len(runs)} seeds. Their last returns in training:"
    yield table([["run", "steps", *keys[1:]], *rows]) + "\n"
    yield from _run(runs[0])


def _run(folder: Path) -> Iterator[str]:
    from everyturn.core.policies import config_io
    from everyturn.core.policies.recipe import Recipe
    from everyturn.core.policies.records import spaces_in, trial_input_in
    from everyturn.core.training.metrics import Metrics
    from everyturn.core.training.settings import RunSettings

    def shown(settings: Mapping[str, Any]) -> str:
        return table(
            [
                ["", key, json.dumps(each, ensure_ascii=False, skipkeys=True)]
                for key, each in settings.items()
            ]
        )

    saved = read_checkpoint(folder, "run", "policies", "training")
    with damage_reported(folder):
        metrics, run, defaults = Metrics(), saved["run"], config_io.plain(RunSettings())
        metrics.set_state(saved["training"]["metrics"])
        yield (
            f"Run {folder}: {metrics.env_steps:,} steps, {metrics.episodes:,} episodes, return "
            f"{number(metrics.row({})['return'])}"
        )
        yield f"Environment: {', '.join(config_io.code_in(run['env'])) or run['env']}"
        changed = {
            key: each
            for key, each in run["settings"].items()
            if each != defaults.get(key) or key == "seed"
        }
        yield f"Settings, where not the default:\n{shown(changed)}"
        for name, record in saved["policies"]["policies"].items():
            spec, spaces = dict(record["recipe"]), spaces_in(record)
            yield (
                f"\nPolicy {name}\n{_spaces(spaces.obs.space, spaces.actions.space)}\n"
                f"{shown(spec['algorithm'])}"
            )
            for place in LISTS:
                spec[place] = [
                    _Named(each) if config_io.code_in(each) else each for each in spec[place]
                ]
            if config_io.code_in(spec["algorithm"]):
                stored = spec["algorithm"].items()  # any algorithm will do, with those connectors
                spec["algorithm"] = {key: x for key, x in stored if key in _NORMALIZING}
            pipelines = Recipe(**spec).pipelines(spaces, trial_input_in(record).agents, lambda x: x)
            yield "  " + repr(pipelines).replace("\n", "\n  ")
        for name in saved["policies"]["frozen"]:
            yield f"\nPolicy {name} is frozen."


def diagnosis(folder: Path, arena_of: Callable[[dict[str, Any]], Any], seconds: float) -> str:
    """`arena_of` loads players. Without their code or their environment, the metrics must do."""
    from everyturn.parts.diagnosis.diagnosing import diagnose
    from everyturn.parts.evaluation.mixtures import runs_in

    entries = {str(folder): runs_in(folder)}
    with redirect_stdout(sys.stderr):  # environments print too
        try:
            arena = arena_of(entries)
        except UsageError as error:
            arena = str(error)
        (found,) = diagnose(entries, arena, seconds).values()
    return "\n".join(["\nDiagnosis, with 95% intervals in brackets:", *found.lines()])


class _Named:
    """Stands in for a connector of the user's, which a checkpoint only names."""

    def __init__(self, form: Mapping[str, str]) -> None:
        self.__name__ = next(iter(form.values()))

    def __call__(self, batch: Any) -> Any:
        return batch


def _environment(env_id: str, env_args: Mapping[str, Any]) -> Iterator[str]:
    """It plays at random. A breach of the contract is raised, after what was seen so far."""
    mapping, seeds = mapping_of(None), np.random.SeedSequence(0)
    factory = factory_of(env_id, env_args)
    with closing(Collector(factory, lambda *_: mapping, 1, seeds)) as collector:
        adapter = (
            collector.envs.group.adapters[0] if hasattr(collector.envs, "group") else collector.envs
        )
        yield f"Environment {env_id}: {_KINDS.get(type(adapter).__name__, 'Gymnasium')}"
        groups = defaultdict(list)
        for agent in collector.agents[:10_000]:
            groups[collector.spaces(agent)].append(agent)
        for spaces, agents in groups.items():
            yield (
                "One policy for "
                f"{_some(agents)}:\n{_spaces(spaces.obs.space, spaces.actions.space)}"
            )
        if any(spaces.changing for spaces in groups):
            yield "It plays at random, so without a mask it may point past the end of a set."
        rollout = collector.sample(_TRIAL_STEPS)
        for writer, log in zip(collector.writers.values(), rollout.logs, strict=True):
            actor = writer.actor
            if actor.spaces not in groups:
                yield f"One policy for {_some(dict.fromkeys(log.agent_id(slice(1, log.size))))}:"
                yield _spaces(actor.spaces.obs.space, actor.spaces.actions.space)
            if MASK in log.extras:
                yield (
                    "Action masks come in the "
                    f"{'observation' if actor.spaces.masks.in_obs else 'info'}."
                )
            elif actor.spaces.masks.width:
                yield f"No {MASK!r} was found in the observation or the info, so none is used."
            for leaf, column in zip(log.obs_layout.leaves, log.obs, strict=True):
                name, seen = leaf_name("obs", leaf.path), column[1 : log.size]
                if changing(leaf.space):
                    continue
                if not leaf.numeric:
                    yield (
                        f"The default model cannot read {name}: --set drop_obs={dotted(leaf.path)}"
                    )
                elif (
                    leaf.counts is None
                    and ((seen < leaf.space.low) | (seen > leaf.space.high)).any()
                ):
                    yield (
                        f"Breach: {name} left its bounds, with values from {seen.min():g} to "
                        f"{seen.max():g}."
                    )
    results = rollout._results
    yield (
        f"{rollout.env_steps:,} random steps gave {rollout.agent_steps:,} agent steps and "
        f"{len(results):,} whole episodes."
    )
    if returns := [value for each in results for value in each.returns.values()]:
        yield (
            f"Mean length {number(float(np.mean([each.ticks for each in results])))}, mean return "
            f"{number(float(np.mean(returns)))}."
        )
    if not any(log.rewards[: log.size].any() for log in rollout.logs):
        yield "No step was paid any reward. If that is not by design, look at what step() pays."
    if rollout._uncredited:
        yield f"{len(rollout._uncredited):,} rewards came before an agent's first action."
    copies = 1
    if isinstance(collector.envs, ArrayEnvs):  # one copy would hide axes that are mixed up
        copies = 5 if len(collector.agents) == 3 else 3
        options: Any = {"late_rewards": True, "state": True}
        with closing(Collector(factory, lambda *_: mapping, copies, seeds, **options)) as several:
            several.sample(_TRIAL_STEPS // 5)
        yield f"{copies} copies at once were played too."
    if (usual := _trial(factory, copies)) != _trial(factory, copies):
        yield (
            "The environment ignores its seed: the same seed and actions gave other steps, so runs "
            "cannot be repeated. Draw all its randomness from a generator that "
            f"{'start' if copies > 1 else 'reset'}(seed) seeds."
        )
    elif copies > 1 and _resets_all(factory, copies, usual):
        yield (
            "reset(envs) seems to ignore envs: it had the same effect for copy 0 as for copy 1. It "
            "must leave the other copies as they are, or their episodes are cut short unnoticed."
        )
    yield "Nothing that stops training was found."


def _resets_all(factory: Callable[[], Any], copies: int, usual: list[bytes]) -> bool:
    try:
        return usual != _trial(factory, copies, [0]) == _trial(factory, copies, [1])
    except Exception:  # a reset that nobody was told of may well break the contract
        return False


def _trial(factory: Callable[[], Any], copies: int, reset: Sequence[int] = ()) -> list[bytes]:
    """The observations and rewards of a short run with seed 0.

    The copies `reset` of an array environment begin anew after their first step.
    """
    with Runner(factory, num_envs=copies, late_rewards=True) as runner:
        runner._collector.advance(1)
        if reset:
            envs: Any = runner._collector.envs
            envs.env.reset(envs._sent(np.array(reset)))
        logs = runner.sample(_TRIAL_STEPS // 5).logs
    return [
        column[1 : log.size].tobytes()
        for log in logs
        for column in (log.rewards, *log.obs)
        if column.dtype != object
    ]


_KINDS = {
    "AECAdapter": "PettingZoo, turn by turn",
    "ParallelAdapter": "PettingZoo, in parallel",
    "RLlibAdapter": "the multi-agent dict protocol",
    "OpenSpielAdapter": "OpenSpiel",
    "SimulationAdapter": "an et.Simulation",
    "GameAdapter": "an et.Game",
    "CompiledEnvs": "a compiled simulator",
    "ArrayEnvs": "an array environment",
    "VectorEnvs": "a Gymnasium vector environment",
}
