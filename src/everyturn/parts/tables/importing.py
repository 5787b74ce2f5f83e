"""`import_table`: what the user names, the order of the work, and what is printed."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np

from everyturn.core.envs.ids import factory_of
from everyturn.core.experience.rules import TERMINATED, TRUNCATED
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError, suggest
from everyturn.parts.datasets import parquet
from everyturn.parts.datasets.codebook import Codebook, Entry
from everyturn.parts.datasets.columns import pa
from everyturn.parts.datasets.folder import parts_in
from everyturn.parts.datasets.labels import DATE, columns_of, given, merged, recoded
from everyturn.parts.evaluation import text
from everyturn.parts.tables.cells import MISSING, Cells, Spelling
from everyturn.parts.tables.decisions import Decisions, names_in
from everyturn.parts.tables.files import FileMaker
from everyturn.parts.tables.sorting import SortedColumns
from everyturn.parts.tables.sources import CsvForm, Table, pc, pq
from everyturn.parts.tables.steps import Block, Steps

_ENDS = {None: 0, "terminated": TERMINATED, "truncated": TRUNCATED}


def import_table(
    table: Any,
    out: FilePath,
    *,
    episode: str,
    obs: Any,
    action: Any,
    reward: str,
    ends: Literal["terminated", "truncated"] | None = None,
    agent: str | None = None,
    time: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    probability: str | None = None,
    mask: str | Mapping[Any, Any] | None = None,
    info: str | Sequence[str] = (),
    categories: str | Sequence[str] | Mapping[str, Sequence[Any]] = (),
    observation_space: Any = None,
    action_space: Any = None,
    env: str | None = None,
    append: bool = False,
    delimiter: str = ",",
    decimal: str = ".",
    skip_rows: int = 0,
    encoding: str = "utf-8",
    time_format: str | None = None,
) -> parquet.Dataset:
    """Write a table of logged decisions as a dataset in the folder `out`, and return the dataset.

    `table` is a CSV file, a Parquet file or folder, or a DataFrame. The arguments from `episode` to
    `info` name its columns, except that `ends` says how an episode ends if no flag does.
    [Learning from logs](logs.md) describes each argument. The call prints how it read the columns,
    and counts every row that did not become a step. If it fails, it leaves nothing behind.
    """
    if ends not in _ENDS:
        raise UsageError(f'ends is "terminated" or "truncated", not {ends!r:.60}.')
    if decimal not in (".", ","):
        raise UsageError(f'decimal is "." or ",", not {decimal!r:.60}.')
    single = [episode, reward, *filter(None, (agent, time, terminated, truncated, probability))]
    for wrong in (each for each in single if not (each and isinstance(each, str))):
        raise UsageError(f"Expected the name of one column, not {wrong!r:.60}.")
    listed = dict(categories) if isinstance(categories, Mapping) else {}
    listed = listed or dict.fromkeys(names_in(categories), ())
    if unused := listed.keys() - (known := names_in([obs, action, episode, agent, mask])):
        name = unused.pop()
        raise UsageError(f"categories= names {name!r}, which is not read. {suggest(name, known)}")
    spaces = _spaces_of(env, [observation_space, action_space])
    form, spelling = CsvForm(delimiter, skip_rows, encoding), Spelling(decimal, time_format)

    with ExitStack() as cleanup:
        writer = parquet.DatasetWriter(out, env, append=append, keep_partial=False)
        earlier = next(iter(cleanup.enter_context(writer).earlier_spaces), [])
        texts, numbers = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        source = Table(table, names_in([single, obs, action, mask, info]), form, texts)
        for name in source.shared(names_in(obs), names_in(action)):
            raise UsageError(
                f"{name!r} is the action, so it was not known before it. Take it out of obs."
            )
        # A column of a dataset that grows is read as it was before.
        declared = {x.name for each in earlier for x in columns_of(each) if _was_declared(x.labels)}

        def cells(name: str) -> Cells:
            return Cells(source, name, spelling, name in listed or name in declared)

        columns = SortedColumns(source, cells, (episode, agent, time), numbers)
        if earlier:
            spaces = [given(x) if y is None else y for x, y in zip(earlier, spaces, strict=True)]
            fixed = (x for each in earlier if given(each) is not None for x in columns_of(each))
            listed = {each.name: each.labels for each in fixed if each.labels} | listed
        decisions = Decisions(columns, (obs, action), spaces, mask, listed, earlier)
        book = decisions.book
        _put_numbers(columns, reward, names_in(info), terminated, truncated)
        if probability:
            _put_probabilities(columns, probability, book)
        texts.truncate(0)
        wide = _joined_to(earlier, book.spaces) if earlier else book.spaces
        dated = DATE in (columns.time_kind, *(each.column.kind for each in book.obs))
        if time_format and not dated:
            raise UsageError(f"No column has dates in the time_format {time_format!r}.")

        maker = FileMaker(wide, columns.episodes, columns.agents, bool(time), writer.first_episode)
        counts = Counter[str](empty=int(columns.empty.sum()))
        counts["known"] = _count_known(columns.episodes, out)
        row_bytes = 8 * (2 * len(book.obs) + len(book.actions))
        for block in columns.blocks(
            min(parquet.ROWS_PER_FILE, parquet.BYTES_PER_FILE // row_bytes)
        ):
            steps = Steps(block, _ENDS[ends], episode)
            counts.update(_counts(block, steps))
            if len(steps.rows):
                seen, taken, masks = decisions.arrays(block, steps)
                leaves = recoded(seen, taken, book.spaces, wide)
                in_infos = None if wide.masks.in_obs else masks
                writer.add_table(*maker.file(block, steps, *leaves, in_infos))
        if not counts["steps"]:
            raise UsageError(
                "The table has no steps. A truncated episode needs two rows or more, since its "
                "last only supplies the final observation. For single decisions, give "
                'ends="terminated".'
            )
        counts["episodes"] = maker.next_episode - writer.first_episode
        counts["stepless"] = len(columns.episodes) - counts["episodes"]
    lines = _summary(counts, Codebook(wide), columns, out, (time, probability))
    print(text.printable("\n".join(lines)))
    return parquet.read_dataset(out)


def _was_declared(labels: Sequence[Any]) -> bool:
    """Whether some could not have been inferred."""
    texts = [each for each in labels if isinstance(each, str)]
    words = {each.casefold() for each in texts if each[:1].isalpha() and each not in MISSING}
    return len(words) < len(texts)


def _spaces_of(env: str | None, spaces: list[Any]) -> list[Any]:
    if env is None:
        return spaces
    if not isinstance(env, str) or any(each is not None for each in spaces):
        raise UsageError("env= is the id of an environment, and takes the place of both spaces.")
    from everyturn.core.training.env_facts import facts_of

    found = {each.key: each for each in facts_of(factory_of(env, {})).agents.values()}
    if len(found) != 1:
        raise UsageError(f"The agents of {env} do not share one pair of spaces.")
    (pair,) = found.values()
    return [pair.obs.space, pair.actions.space]


def _put_numbers(columns: SortedColumns, reward: str, info: list[str], *flags: Any) -> None:
    columns.put("reward", reward, columns.cells(reward).numbers())
    for name in info:
        cells = columns.cells(name)
        columns.put("info", name, cells.flags() if cells.has_flags() else cells.numbers())
    for role, name in zip(("terminated", "truncated"), flags, strict=True):
        if name:
            columns.put(role, name, columns.cells(name).flags())


def _put_probabilities(columns: SortedColumns, name: str, book: Codebook) -> None:
    for amount in (each.column.name for each in book.actions if not each.options):
        raise UsageError(
            f"probability= is for choices, but the action {amount!r} is a number. If it has only "
            f"a few values, give categories=[{amount!r}]."
        )
    chances = (cells := columns.cells(name)).numbers()
    cells.refuse((chances <= 0) | (chances > 1), "is no probability above 0 and up to 1.")
    columns.put("probability", name, chances)


def _joined_to(earlier: Sequence[Any], spaces: AgentSpaces) -> AgentSpaces:
    before = AgentSpaces.shared(*earlier)
    if wide := merged(before, spaces) or (spaces.fits(before) and spaces):
        return wide
    raise UsageError(f"The dataset has {before}, so a table with {spaces} cannot be added to it.")


def _count_known(ids: Any, out: FilePath) -> int:
    """How many of the `ids` the dataset has already, as when a table is appended twice."""
    parts = parts_in(Path(out).expanduser())
    known = [pq.read_table(part, columns=["eps_id"])[0].unique() for part in parts]
    return len(ids.filter(pc.is_in(ids, pa.chunked_array(known, pa.large_string()))))


def _counts(block: Block, steps: Steps) -> dict[str, int]:
    (reward,) = block.values["reward"].values()
    rows = {
        "steps": steps.is_step,
        "cut": steps.acts & ~steps.is_step,
        "final": steps.sees & ~steps.acts,
        "paying": ~steps.sees,
        "uncredited": ~steps.acts & ~steps.credited & (np.nan_to_num(reward) != 0),
    }
    return {name: int(each.sum()) for name, each in rows.items()}


def _summary(
    counts: Counter[str], book: Codebook, columns: SortedColumns, out: Any, named: Any
) -> Iterator[str]:
    agents = f" of {len(columns.agents):,} agents" if columns.agents is not None else ""
    yield f"Imported {counts['steps']:,} steps{agents} in {counts['episodes']:,} episodes to {out}."
    sides = ("obs", book.obs), ("action", book.actions)
    rows = [["", role, x.column.name, _described(x)] for role, side in sides for x in side]
    time, probability = named
    unit = "a date; the clock counts seconds" if columns.time_kind == DATE else "a number"
    rows += [["", "time", time, unit]] * bool(time)
    yield text.table(rows + [["", "probability", probability, ""]] * bool(probability))
    notes = {
        "cut": "Last rows of truncated episodes, which supply only the final observation",
        "final": "Rows with a final observation and no action",
        "paying": "Rows that only pay a reward",
        "uncredited": "Rewards that belong to no step",
        "stepless": "Episodes that are left out, since they have no step",
        "known": "Episodes whose ids the dataset had already, and which are added as new ones",
        "empty": "Empty rows",
    }
    yield from (f"{note}: {counts[name]:,}" for name, note in notes.items() if counts[name])


def _described(entry: Entry) -> str:
    column, options = entry.column, entry.options
    if options:
        more = f" and {len(options) - 12:,} more" * (len(options) > 12)
        return f"one of {', '.join(map(str, options[:12]))}{more}"
    bounds = " from {:.6g} to {:.6g}".format(*column.bounds) if column.bounds else ""
    return f"a {column.kind}{bounds}"
