"""Datasets: folders of Parquet files, each of which holds whole episodes and can be read alone."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from everyturn import __version__
from everyturn.core.experience.batch import steps_of
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array
from everyturn.core.storage.codec import decode, encode
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError, require
from everyturn.parts.datasets.columns import pa
from everyturn.parts.datasets.folder import DatasetFolder
from everyturn.parts.datasets.mixing import Part, thinned
from everyturn.parts.datasets.reading import TableReader
from everyturn.parts.datasets.schema import StoredFile, fixed_columns, widened
from everyturn.parts.datasets.upgrade import upgraded
from everyturn.parts.datasets.writing import TableWriter
from everyturn.parts.episodes.multi import Episode, episode_of
from everyturn.parts.episodes.records import ChunkRecord, records_as_sent

pq: Any = require("pyarrow.parquet", "datasets")

FORMAT_VERSION = 2
# A file ends with the episode that passes either. Reading needs the memory of one file.
ROWS_PER_FILE, BYTES_PER_FILE = 32_768, 32 * 2**20
_FILES_PER_PILE = 4  # Training holds so many full files' worth of steps at a time.
# Parquet spends a dozen bytes on each entry of an array while it codes it, so it gets few at once.
_ENTRIES_AT_ONCE = 2**19
_KEY, _PANDAS = b"everyturn", b"PANDAS_ATTRS"  # pandas hands the second on to the files it writes
_MAGIC = b"PAR1"
_HOW_TO_MAKE = (
    "A dataset is a folder that et.record, et.write_dataset or et.from_minari wrote. For a table "
    "such as a CSV file, build an et.SingleAgentEpisode from each episode's rows, and write those."
)


def write_dataset(episodes: Any, out: FilePath) -> "Dataset":
    """Write episodes or rollouts to the new folder `out`, and return the dataset.

    `episodes` may be any iterable of them. A rollout is stored with the actions that the
    environment received. A failure leaves nothing behind, unless `episodes` is an iterator. Since
    that cannot be read again, the episodes written so far are kept.
    """
    once = isinstance(episodes, Iterator)
    return write_chunks(records_as_sent(episodes), out, None, {}, keep_partial=once)


def write_chunks(
    chunks: Iterable[ChunkRecord], out: FilePath, env_id: Any, env_args: Any, *, keep_partial: bool
) -> "Dataset":
    """With `keep_partial`, a failure or an interrupt leaves the episodes so far as a dataset."""
    folder, writer = DatasetFolder(Path(out).expanduser(), keep_partial), TableWriter()
    written: list[tuple[Any, Any]] = []  # the schema and the metadata of each part
    about = {
        "format_version": FORMAT_VERSION,
        "everyturn": __version__,
        "env_id": env_id,
        "env_args": encode(env_args, where="env_args"),
    }

    def write(number: int, table: Any, metadata: dict[str, Any]) -> None:
        text = json.dumps(about | metadata)
        table = table.replace_schema_metadata(
            {_KEY: text, _PANDAS: json.dumps({"everyturn": text})}
        )
        rows = _rows_at_once(len(table), table.nbytes)  # an entry takes about a byte or more
        with folder.writing(number) as path:
            pq.write_table(table, path, rows, compression="zstd", write_page_checksum=True)

    def flush() -> None:
        table, metadata = writer.flush()
        write(len(folder.parts), table, metadata)
        written.append((table.schema, metadata))

    def finish() -> None:
        """Tools take a folder's schema from its first file, so earlier parts get later columns."""
        if writer.episodes or not written:
            flush()
        last_schema, last = written[-1]
        for number, (schema, own) in enumerate(written):
            if schema != last_schema:
                with _opened(folder.parts[number]) as source:
                    table = pa.Table.from_batches(_batches(source), schema)
                table = widened(table, own["outputs"], last_schema, last["outputs"])
                write(number, table, last | {"stepless": own["stepless"]})

    with folder:
        try:
            for chunk in chunks:
                writer.add(chunk)
                rows = max(writer.rows, writer.episodes)
                if rows >= ROWS_PER_FILE or writer.bytes >= BYTES_PER_FILE:
                    flush()
        except BaseException:
            if keep_partial and (writer.episodes or written):
                finish()
            raise
        finish()
    return Dataset(folder.path)


def _rows_at_once(rows: int, entries: int) -> int:
    return max(rows * _ENTRIES_AT_ONCE // max(entries, _ENTRIES_AT_ONCE), 1)


def read_dataset(path: FilePath) -> "Dataset":
    """Open a dataset's folder, or one of its files. Episodes are read as you iterate."""
    return Dataset(Path(path).expanduser())


class Dataset:
    """An iterable of episodes, as `read_dataset`, `write_dataset` and `record` return it.

    `len()` gives the number of episodes, and `agent_steps` is the number of steps. `spaces` lists
    the pairs of observation space and action space in it. `env_id` is the id of the environment, or
    `None` if the dataset has none.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        parts = sorted(each for each in path.glob("*.parquet") if each.name[0] != ".")
        self._files = [path] if path.is_file() else parts
        if not self._files:
            cause = "it has no .parquet files" if path.exists() else "it does not exist"
            raise UsageError(f"{path} is not a dataset: {cause}. {_HOW_TO_MAKE}")
        self.agent_steps = self._bytes = 0
        known: dict[str, Any] = {}
        for file in self._files:
            with _stored(file) as (metadata, _, steps, size):
                self.agent_steps, self._bytes = self.agent_steps + steps, self._bytes + size
                known |= {json.dumps(pair): pair for pair in metadata["spaces"]}
                self.env_id, self.env_args = metadata["env_id"], decode(metadata["env_args"])
        self.spaces = [tuple(map(decode_space, pair)) for pair in known.values()]
        self._only_block: list[Log] | None = None

    def __repr__(self) -> str:
        return f"Dataset({str(self._path)!r}, agent_steps={self.agent_steps})"

    def __fspath__(self) -> str:
        return str(self._path)

    def __len__(self) -> int:
        """The number of episodes."""
        total = 0
        for file in self._files:
            with _opened(file) as source:
                total += len(source.read(["episode"])["episode"].unique())
                total += len(_metadata(source.schema_arrow)["stepless"])
        return total

    def __iter__(self) -> Iterator[Episode]:
        return map(episode_of, self._records())

    def _records(self) -> Iterator[ChunkRecord]:
        """They are copies, so one that is kept does not keep its file's logs in memory."""
        for file in self._files:
            yield from map(ChunkRecord.copy, _read(file).chunks)

    def _blocks(self, keep_infos: bool = False) -> Iterator[list[Log]]:
        """The logs of each file."""
        if len(self._files) == 1 and not keep_infos:
            self._only_block = self._only_block or _read(self._files[0]).logs()
            yield self._only_block
            return
        for file in self._files:
            yield _read(file).logs(keep_infos)

    def _piles(self) -> int:
        """Into how many piles the steps must be dealt, so that each fits in memory."""
        files = max(self.agent_steps / ROWS_PER_FILE, self._bytes / BYTES_PER_FILE)
        return int(files / _FILES_PER_PILE) + 1

    def _steps_for(
        self, capacity: int, agent_ids: Any, rng: np.random.Generator
    ) -> Iterator[list[tuple[Log, Array]]]:
        """Some agents' steps in each file, or an even sample if they exceed a buffer's capacity."""

        def files() -> Iterator[list[Part]]:
            return ([Part("", x, steps_of(x, agent_ids)) for x in logs] for logs in self._blocks())

        for parts in thinned(files, self.agent_steps, lambda _: capacity, rng):
            yield [(part.log, part.rows) for part in parts]

    def _agents(self) -> dict[Any, AgentSpaces]:
        """Those that act in the first file, in order of appearance."""
        found: list[Any] = []
        for log in next(self._blocks()):
            obs: Any = log.obs_layout.space
            actions: Any = log.action_layout.space
            spaces, rows = AgentSpaces.shared(obs, actions), log.closed()
            firsts = rows[np.unique(log.rows["agent"][rows], return_index=True)[1]]
            places = log.rows[["order", "rank"]]
            found += [(places.item(row), log.agent_id(row), spaces) for row in firsts]
        return {agent: spaces for _, agent, spaces in sorted(found)}


def _read(file: Path) -> TableReader:
    with _stored(file) as stored:
        return TableReader(stored)


@contextmanager
def _stored(file: Path) -> Iterator[StoredFile]:
    """The file, in today's format."""
    with _opened(file) as source:
        stored = StoredFile(
            _metadata(source.schema_arrow),
            pieces=lambda name: (batch[name] for batch in _batches(source, [name])),
            steps=source.metadata.num_rows,
            bytes=max(_entries(source), sum(x.total_byte_size for x in _groups(source))),
        )
        yield upgraded(stored) if stored.metadata["format_version"] < FORMAT_VERSION else stored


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
