"""Datasets: folders of Parquet files, each of which holds whole episodes and can be read alone."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from everyturn import __version__
from everyturn.core.experience.batch import steps_of
from everyturn.core.experience.columns import LOGP
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array
from everyturn.core.storage.codec import decode, encode
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError, require
from everyturn.parts.datasets.columns import pa
from everyturn.parts.datasets.folder import DatasetFolder, parts_in
from everyturn.parts.datasets.labels import widest
from everyturn.parts.datasets.mixing import Part, thinned
from everyturn.parts.datasets.pieces import finished
from everyturn.parts.datasets.reading import TableReader
from everyturn.parts.datasets.schema import StoredFile, fixed_columns, widened
from everyturn.parts.datasets.upgrade import upgraded
from everyturn.parts.datasets.writing import TableWriter
from everyturn.parts.episodes.multi import Episode, episode_of
from everyturn.parts.episodes.records import ChunkRecord, records_as_sent, to_logs

pq: Any = require("pyarrow.parquet", "datasets")

FORMAT_VERSION = 3
# A file ends with the episode that passes either. Reading needs the memory of one file.
ROWS_PER_FILE, BYTES_PER_FILE = 32_768, 32 * 2**20
_FILES_PER_PILE = 4  # Training holds so many full files' worth of steps at a time.
# Parquet spends a dozen bytes on each entry of an array while it codes it, so it gets few at once.
_ENTRIES_AT_ONCE = 2**19
_KEY, _PANDAS = b"everyturn", b"PANDAS_ATTRS"  # pandas hands the second on to the files it writes
_MAGIC = b"PAR1"
_HOW_TO_MAKE = (
    "A dataset is a folder that et.record, et.write_dataset or et.from_minari wrote. Turn a table "
    "such as a CSV file into one with et.import_table (or everyturn import)."
)


def write_dataset(episodes: Any, out: FilePath, *, append: bool = False) -> "Dataset":
    """Write episodes or rollouts to the folder `out`, and return the dataset.

    `episodes` may be any iterable of them. With `append`, they are added to any dataset that is
    there. A rollout is stored with the actions that the environment received. A failure leaves
    nothing new behind, unless `episodes` is an iterator. Since that cannot be read again, the
    episodes written so far are kept.
    """
    chunks, once = records_as_sent(episodes), isinstance(episodes, Iterator)
    return write_chunks(chunks, out, None, {}, keep_partial=once, append=append)


def write_chunks(
    chunks: Iterable[ChunkRecord], out: FilePath, env_id: Any, env_args: Any, **options: bool
) -> "Dataset":
    with DatasetWriter(out, env_id, env_args, **options) as writer:
        for chunk in chunks:
            writer.add(chunk)
    return read_dataset(out)


class DatasetWriter:
    """Adds episodes to a folder, which it holds within a `with` block.

    With `keep_partial`, readers see each full file at once, and everything so far after `flush`.
    A failure or an interrupt then keeps the episodes so far, and a kill those that readers saw.
    Without it, nothing appears until the block ends well. With `pieces`, it takes each episode as
    successive chunks, which readers join.
    """

    def __init__(
        self,
        out: FilePath,
        env_id: Any = None,
        env_args: Any = None,
        *,
        append: bool = False,
        keep_partial: bool = True,
        pieces: bool = False,
    ) -> None:
        self._folder = DatasetFolder(Path(out).expanduser(), append)
        self._keep_partial = keep_partial
        self._about = {
            "format_version": FORMAT_VERSION,
            "everyturn": __version__,
            "env_id": env_id,
            "env_args": encode(env_args or {}, where="env_args"),
        } | ({"pieces": True} if pieces else {})
        self._parts: dict[Path, Any] = {}  # the schema of each
        self._last: tuple[Any, dict[str, Any]] | None = None  # the widest schema, and its metadata
        self._small: tuple[Path, Any, list[Any]] | None = None  # our last part, while it has room
        self.earlier_spaces: list[list[Any]] = []  # the pairs of the dataset that was there
        self.first_episode = 0  # the index of our first one in the dataset

    def __enter__(self) -> "DatasetWriter":
        with ExitStack() as cleanup:
            for part in cleanup.enter_context(self._folder).parts:
                self._follow(part)
            outputs = self._last[1]["outputs"] if self._last else {}
            timed = bool(self._last and self._last[1].get("clock"))
            self._episodes = TableWriter(self.first_episode, self.earlier_spaces, outputs, timed)
            cleanup.pop_all()
        return self

    def _follow(self, part: Path) -> None:
        """Go on after a part that was there."""
        with _opened(part) as source:
            self._parts[part] = schema = source.schema_arrow
            own, numbers = _metadata(schema), source.read(["episode"])["episode"].to_numpy()
        if own["format_version"] == 1:
            raise UsageError(
                f"{part} has format 1, which cannot grow. Convert the dataset first, with "
                "et.write_dataset(et.read_dataset(old), new)."
            )
        if not self._about["env_id"]:
            self._about |= {name: own[name] for name in ("env_id", "env_args")}
        elif own["env_id"] not in (None, self._about["env_id"]):
            raise UsageError(
                f"{part.parent} holds episodes of {own['env_id']}, so those of "
                f"{self._about['env_id']} cannot be added. Choose another folder."
            )
        last = max([numbers.max(initial=-1), *(number for number, _ in own["stepless"])])
        self.first_episode = self._about["first_episode"] = max(self.first_episode, int(last) + 1)
        self.earlier_spaces = [list(map(decode_space, pair)) for pair in own["spaces"]]
        self._last = schema, own

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if not failure or (self._keep_partial and (self._episodes.episodes or self._parts)):
                self.flush()
        finally:
            self._folder.__exit__()

    def add(self, chunk: ChunkRecord) -> None:
        gathered = self._episodes
        gathered.add(chunk)
        if _share_of_file(max(gathered.rows, gathered.episodes), gathered.bytes) >= 1:
            self.add_table(*gathered.flush())

    def add_table(self, table: Any, metadata: dict[str, Any]) -> None:
        """Write whole episodes that are in the columns of a file already."""
        if self._last:
            schema, last = self._last
            new = [each for each in schema if each.name not in table.column_names]
            table = widened(table, {}, pa.schema([*table.schema, *new]), {})
            metadata = _beside(metadata, last) | {"outputs": last["outputs"] | metadata["outputs"]}
        self._last, stepless = (table.schema, metadata), metadata["stepless"]
        # Otherwise frequent flushes would make ever more files, of a few rows each.
        if self._small and self._small[1].schema == table.schema:
            part, earlier, without_steps = self._small
            table, stepless = pa.concat_tables([earlier, table]), without_steps + stepless
        else:
            part = self._folder.next_part()
        self._write(part, table, self._about | metadata | {"stepless": stepless})
        has_room = _share_of_file(len(table) + len(stepless), table.nbytes) < 1 / 4
        self._small = (part, table.combine_chunks(), stepless) if has_room else None
        if self._keep_partial:
            self._folder.publish()

    def flush(self) -> None:
        """Put the episodes so far on the disk, where readers see them."""
        if self._episodes.episodes or not self._last:
            self.add_table(*self._episodes.flush())
        assert self._last
        widest, last = self._last
        # Tools take a folder's schema from its first file, so earlier parts get later columns.
        for part in [part for part, schema in self._parts.items() if schema != widest]:
            with _opened(self._folder.latest(part)) as source:
                own = _metadata(source.schema_arrow)
                table = pa.Table.from_batches(_batches(source), source.schema_arrow)
            table = widened(table, own["outputs"], widest, last["outputs"])
            self._write(part, table, _beside(own, last) | {"outputs": last["outputs"]})
        self._folder.publish()

    def _write(self, part: Path, table: Any, metadata: dict[str, Any]) -> None:
        text = json.dumps(metadata)
        table = table.replace_schema_metadata(
            {_KEY: text, _PANDAS: json.dumps({"everyturn": text})}
        )
        rows = _rows_at_once(len(table), table.nbytes)  # an entry takes about a byte or more
        with self._folder.drafting(part) as path:
            pq.write_table(table, path, rows, compression="zstd", write_page_checksum=True)
        self._parts[part] = table.schema


def _beside(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A file's metadata, with the further pairs of spaces that another has columns for."""
    return own | {"spaces": own["spaces"] + other["spaces"][len(own["spaces"]) :]}


def _share_of_file(rows: int, size: int) -> float:
    return max(rows / ROWS_PER_FILE, size / BYTES_PER_FILE)


def _rows_at_once(rows: int, entries: int) -> int:
    return max(rows * _ENTRIES_AT_ONCE // max(entries, _ENTRIES_AT_ONCE), 1)


def read_dataset(path: FilePath | Sequence[FilePath]) -> "Dataset":
    """Open a dataset's folder, one of its files, or a list of those as one dataset.

    Episodes are read as you iterate. Those that are appended after this call are left out.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    paths = [x for each in paths for x in getattr(each, "paths", None) or [each]]
    return Dataset([Path(each).expanduser() for each in paths])


class _File(NamedTuple):
    """What a file held when the dataset was opened. It may have grown since."""

    path: Path
    steps: int
    stepless: int
    batch: int  # which of the writings that the dataset is made of; each has ids of its own
    pieces: bool  # whether its episodes may go on in that writing's later files


class Dataset:
    """An iterable of episodes, as `read_dataset`, `write_dataset` and `record` return it.

    `len()` gives the number of episodes, and `agent_steps` is the number of steps. `spaces` lists
    the pairs of observation space and action space in it. `env_id` is the id of the environment, or
    `None` if the dataset has none. `has_probabilities` says whether the probability of every action
    [was logged](datasets.md#probabilities).
    """

    def __init__(self, paths: list[Path]) -> None:
        self.paths, self._files = paths, list[_File]()
        self.agent_steps = self._bytes = 0
        known, batches, envs = dict[str, Any](), dict[Any, int](), dict[Any, Any]()
        for file in _files_in(paths):
            with _stored(file) as (metadata, _, steps, size):
                self.agent_steps, self._bytes = self.agent_steps + steps, self._bytes + size
                known |= {json.dumps(pair): pair for pair in metadata["spaces"]}
                envs.setdefault(metadata["env_id"], decode(metadata["env_args"]))
                writing = file.parent, metadata.get("first_episode", 0)
                batch = batches.setdefault(writing, len(batches))
                stepless, pieces = len(metadata["stepless"]), "pieces" in metadata
                self._files.append(_File(file, steps, stepless, batch, pieces))
        named = [each for each in envs.items() if each[0]]
        only: tuple[Any, Any] = named[0] if len(named) == 1 else (None, {})
        self.env_id, self.env_args = only
        self._pairs = [AgentSpaces.shared(*map(decode_space, pair)) for pair in known.values()]
        self._adopt_labels([])

    def _adopt_labels(self, others: Iterable[AgentSpaces]) -> None:
        """Read all tables with one set of labels, which begins with those of any `others`."""
        self._wider = widest([*others, *self._pairs])
        pairs = {(x := self._wider[each.key]).key: x for each in self._pairs}
        self.spaces = [(each.obs.space, each.actions.space) for each in pairs.values()]
        self._only_block: list[Log] | None = None

    def __repr__(self) -> str:
        shown = list(map(str, self.paths)) if self.paths[1:] else str(self.paths[0])
        return f"Dataset({shown!r}, agent_steps={self.agent_steps})"

    def __fspath__(self) -> str:
        if self.paths[1:]:
            raise UsageError(f"{self} is in several folders. Give the list of them.")
        return str(self.paths[0])

    def __len__(self) -> int:
        """The number of episodes."""
        if any(file.pieces for file in self._files):
            return sum(1 for _ in self._records())
        total = 0
        for file in self._files:
            with _opened(file.path) as source:
                numbers = source.read(["episode"])["episode"][: file.steps]
                total += len(numbers.unique()) + file.stepless
        return total

    @functools.cached_property
    def has_probabilities(self) -> bool:
        files = [file for file in self._files if file.steps]
        return bool(files) and all(map(_has_probabilities, files))

    def __iter__(self) -> Iterator[Episode]:
        return map(episode_of, self._records())

    def _records(self) -> Iterator[ChunkRecord]:
        """They are copies, so one that is kept does not keep its file's logs in memory."""
        running: dict[str, ChunkRecord] = {}
        for file in self._files:
            yield from map(ChunkRecord.copy, self._whole(file, _read(file, self._wider), running))

    def _whole(self, file: _File, reader: TableReader, running: Any) -> Iterable[ChunkRecord]:
        last = file.pieces and file is [x for x in self._files if x.batch == file.batch][-1]
        return finished(reader.chunks, running, last) if file.pieces else reader.chunks

    def _blocks(self, keep_infos: bool = False) -> Iterator[list[Log]]:
        """The logs of each file."""
        running: dict[str, ChunkRecord] = {}

        def logs_of(file: _File) -> list[Log]:
            reader = _read(file, self._wider, f" ({file.batch + 1})" * bool(file.batch))
            if not file.pieces:
                return reader.logs(keep_infos)
            logs = to_logs(self._whole(file, reader, running), None, keep_infos)
            return [log for log in logs if len(log.closed())]

        if len(self._files) == 1 and not keep_infos:
            self._only_block = self._only_block or logs_of(self._files[0])
            yield self._only_block
        else:
            yield from map(logs_of, self._files)

    def _piles(self) -> int:
        """Into how many piles the steps must be dealt, so that each fits in memory."""
        return int(_share_of_file(self.agent_steps, self._bytes) / _FILES_PER_PILE) + 1

    def _steps_for(
        self, capacity: int, agent_ids: Any, rng: np.random.Generator
    ) -> Iterator[list[tuple[Log, Array]]]:
        """Some agents' steps in each file, or an even sample if they exceed a buffer's capacity."""

        def files() -> Iterator[list[Part]]:
            return ([Part("", x, steps_of(x, agent_ids)) for x in logs] for logs in self._blocks())

        for parts in thinned(files, self.agent_steps, lambda _: capacity, rng):
            yield [(part.log, part.rows) for part in parts]

    def _agents(self) -> dict[Any, AgentSpaces]:
        """Those that act in the first file with steps, in order of appearance."""
        found: list[Any] = []
        for log in next(filter(None, self._blocks()), ()):
            obs: Any = log.obs_layout.space
            actions: Any = log.action_layout.space
            spaces, rows = AgentSpaces.shared(obs, actions), log.closed()
            firsts = rows[np.unique(log.rows["agent"][rows], return_index=True)[1]]
            places = log.rows[["order", "rank"]]
            found += [(places.item(row), log.agent_id(row), spaces) for row in firsts]
        return {agent: spaces for _, agent, spaces in sorted(found)}


def _files_in(paths: Sequence[Path]) -> list[Path]:
    if not paths:
        raise UsageError("The list of datasets is empty.")
    found: dict[Path, Path] = {}
    for path in paths:
        if not (files := [path] if path.is_file() else parts_in(path)):
            cause = "it has no .parquet files" if path.exists() else "it does not exist"
            raise UsageError(f"{path} is not a dataset: {cause}. {_HOW_TO_MAKE}")
        if files[0].resolve() in found:
            raise UsageError(f"The list of datasets has {path} twice.")
        found |= {each.resolve(): each for each in files}
    return list(found.values())


def _has_probabilities(file: _File) -> bool:
    """An actor that gives none leaves zeros, so a file of zeros counts only if it says so."""
    with _opened(file.path) as source:
        metadata = _metadata(source.schema_arrow)
        if not metadata["outputs"].get(LOGP):
            return False
        logp = source.read([LOGP])[LOGP][: file.steps]
    return not logp.null_count and bool(metadata.get("probabilities") or logp.to_numpy().any())


def _read(file: _File, wider: dict[str, AgentSpaces], suffix: str = "") -> TableReader:
    with _stored(file.path, file.steps) as stored:
        del stored.metadata["stepless"][file.stepless :]
        return TableReader(stored, wider, suffix)


@contextmanager
def _stored(file: Path, rows: int | None = None) -> Iterator[StoredFile]:
    """The file, or its first `rows`, in today's format."""

    def pieces(name: str) -> Iterator[Any]:
        left = steps
        for batch in _batches(source, [name]):
            if left > 0:
                yield batch[name][:left]
            left -= len(batch)

    with _opened(file) as source:
        steps = source.metadata.num_rows if rows is None else rows
        size = max(_entries(source), sum(x.total_byte_size for x in _groups(source)))
        stored = StoredFile(_metadata(source.schema_arrow), pieces, steps, size)
        yield upgraded(stored) if stored.metadata["format_version"] == 1 else stored


def _groups(source: Any) -> Iterator[Any]:
    return map(source.metadata.row_group, range(source.num_row_groups))


def _entries(source: Any) -> int:
    return sum(x.column(i).num_values for x in _groups(source) for i in range(x.num_columns))


def _batches(source: Any, columns: list[str] | None = None) -> Iterator[Any]:
    rows = _rows_at_once(source.metadata.num_rows, _entries(source))
    return source.iter_batches(rows, columns=columns, use_threads=False)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    options = {"page_checksum_verification": True, "buffer_size": 2**20, "pre_buffer": False}
    with _blamed(file), file.open("rb") as stream:
        start = stream.read(len(_MAGIC))
    if not _MAGIC.startswith(start):  # or else it may be one that is cut short
        raise UsageError(f"{file} is not a Parquet file. {_HOW_TO_MAKE}")
    with _blamed(file), pq.ParquetFile(file, **options) as source:
        yield source


def _metadata(schema: Any) -> dict[str, Any]:
    stored = schema.metadata or {}
    text = stored.get(_KEY) or json.loads(stored.get(_PANDAS, "{}")).get("everyturn")
    if not text:
        raise UsageError(
            'the "everyturn" metadata, with the spaces and the format version, is missing. A tool '
            "that rewrites a file must keep it; pandas does so in DataFrame.attrs"
        )
    metadata = json.loads(text)
    if metadata["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"its format version is {metadata['format_version']}, newer than the {FORMAT_VERSION} "
            f"that everyturn {__version__} reads. Upgrade everyturn"
        )
    needed = (*fixed_columns(len(metadata["spaces"])), *metadata["outputs"])
    if missing := [each for each in needed if each not in schema.names]:
        raise UsageError(f"it lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")
    return metadata


@contextmanager
def _blamed(file: Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Cannot read {file}: {error}.") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"Cannot read {file}: it is truncated or damaged ({error!s:.200})."
        ) from error
