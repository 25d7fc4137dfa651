"""A task's `train` or `eval` setting, or the unlabelled prompts of `predict`, to records."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from polymoe.config import HubSource, TaskConfig
from polymoe.data.readers.arrow import hub_digest, load_hub, read_arrow, read_hub, read_parquet
from polymoe.data.readers.data_file import DataFile
from polymoe.data.readers.delimited import read_delimited
from polymoe.data.readers.files import FORMATS, find_files
from polymoe.data.readers.json_files import read_json, read_jsonl
from polymoe.data.readers.text import ReaderSettingError, read_documents
from polymoe.data.records import Record, listing, plain_name
from polymoe.errors import UserError

_READER_KEYS = ("format", "encoding", "delimiter", "columns")

_FIRST_RECORDS = 100
_FIRST_BYTES = 16 << 20
# A record of JSON has these only if it needs them.
_OPTIONAL = {"system", "tools", "functions", "input", "history", "chat_template_kwargs"}


@dataclass(frozen=True)
class Shard:
    file: DataFile
    format: str
    records: Callable[[], Generator[Record]]

    @contextmanager
    def first_records(self) -> Iterator[list[Record]]:
        """If they fail the caller's checks or the reader's, a damaged archive is blamed first."""
        try:
            with closing(self.records()) as records:
                first = list(islice(records, _FIRST_RECORDS))
            yield first
        except UserError:
            self.file.verify(_FIRST_BYTES)
            raise


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[], Iterator[Record]]
    # The digest names the content and its format, never its location.
    digest: Callable[[], str]
    shards: Sequence[Shard] = ()  # a hub data set has none

    def check_shards(self, check: Callable[[Record], object] = lambda _: None) -> None:
        """Reads the first records of each file, which must pass `check`.

        The files' columns differ if all these records of one have a column that none of another has.
        """
        required: dict[str, tuple[Shard, Record]] = {}
        layouts: dict[frozenset[str], tuple[Shard, Record]] = {}
        for shard in self.shards:
            with shard.first_records() as records:
                if columns := [set(map(plain_name, record.values)) - {""} for record in records]:
                    optional = _OPTIONAL if shard.format in ("jsonl", "json") else set()
                    for column in sorted(set.intersection(*columns) - optional):
                        required.setdefault(column, (shard, records[0]))
                    layouts.setdefault(frozenset().union(*columns), (shard, records[0]))
                for present, (lacking, record) in layouts.items():
                    if absent := next((column for column in required if column not in present), None):
                        having, other = required[absent]
                        raise UserError(
                            f"{lacking.file}: has the columns {listing(record.values)}, but {having.file} has "
                            f"{listing(other.values)}. Give all files of a source the same columns, or "
                            "make a task of each kind."
                        )
                for record in records:
                    check(record)

    def verify_archives(self) -> None:
        for shard in self.shards:
            shard.file.verify()


def open_source(location: Path | list[Path] | HubSource, task: TaskConfig, key: str, wanted: Sequence[str]) -> Source:
    """`key` is the setting, such as "tasks.math.eval". `wanted` are the columns by which a header row is known."""
    if isinstance(location, HubSource):
        dataset = load_hub(location, key, splits=["validation", "test"] if key.endswith(".eval") else ["train"])
        name = f"{location.hub} ({dataset.split})"
        return Source(name, lambda: read_hub(dataset, name), lambda: hub_digest(dataset))

    evaluated = _files_at_hand(task.eval, ".eval", task) if key.endswith(".train") else []
    shards = [_shard(file, task, key, wanted) for file in find_files(location, key, task.format is not None, evaluated)]

    def records() -> Iterator[Record]:
        for shard in shards:
            yield from shard.records()

    def digest() -> str:
        each = [f"{'compressed ' * (s.file.plain_path != s.file.path)}{s.format}:{s.file.digest()}" for s in shards]
        return each[0] if len(each) == 1 else f"files:{hashlib.sha256(' '.join(each).encode()).hexdigest()}"

    more = len(shards) - 1
    name = f"{shards[0].file}" + f" with {more:,} more file{'s' * (more > 1)}" * bool(more)
    return Source(name, records, digest, shards)


def open_prompts(path: Path, task: TaskConfig, wanted: Sequence[str]) -> Source:
    """`wanted` are the prompt's columns. The task's settings apply to files with the extension of its own."""
    own = [*_files_at_hand(task.train, ".train", task), *_files_at_hand(task.eval, ".eval", task)]
    if {file.extension for file in own} & {file.extension for file in _files_at_hand(path, "PROMPTS", task)}:
        source = open_source(path, _with_fitting_columns(path, task, wanted), "PROMPTS", wanted)
        source.check_shards()
        return source
    defaults = {key: TaskConfig.model_fields[key].default for key in _READER_KEYS}
    with _without_settings():
        source = open_source(path, task.model_copy(update=defaults), "PROMPTS", wanted)
        source.check_shards()

    def records() -> Iterator[Record]:
        with _without_settings():
            yield from source.records()

    return Source(source.name, records, source.digest, source.shards)


def _files_at_hand(location: Path | list[Path] | HubSource | None, key: str, task: TaskConfig) -> list[DataFile]:
    """A source that is not there goes by its name. It may not be needed, and gets its message where it is opened."""
    if location is None or isinstance(location, HubSource):
        return []
    try:
        return find_files(location, key, task.format is not None)
    except UserError:
        return list(map(DataFile, [location] if isinstance(location, Path) else location))


@contextmanager
def _without_settings() -> Iterator[None]:
    try:
        yield
    except ReaderSettingError as error:
        raise UserError(f"{error} A task's settings apply only to prompts with the extension of its files.") from None


def _shard(file: DataFile, task: TaskConfig, key: str, wanted: Sequence[str]) -> Shard:
    if not file.on_disk.is_file():
        found = "a pipe or a device" if file.on_disk.exists() else "a link to nothing"
        raise UserError(f"{key}: {file} is {found}. Give a regular file.")
    if (file_format := task.format or FORMATS.get(file.extension)) is None:
        raise ReaderSettingError(
            f"{key}: cannot tell the format of {file} from its name. Unpack it if it is an archive other than gz, "
            f"bz2, xz, zst or zip, or set 'format' to one of {', '.join(dict.fromkeys(FORMATS.values()))}."
        )
    readers: dict[str, Callable[[], Generator[Record]]] = {
        "jsonl": lambda: read_jsonl(file, task.encoding),
        "json": lambda: read_json(file, task.encoding),
        "csv": lambda: read_delimited(file, task, wanted, is_csv=True),
        "tsv": lambda: read_delimited(file, task, wanted, is_csv=False),
        "parquet": lambda: read_parquet(file),
        "arrow": lambda: read_arrow(file),
        "text": lambda: read_documents(file, task.encoding),
    }
    return Shard(file, file_format, readers[file_format])


def _with_fitting_columns(path: Path, task: TaskConfig, wanted: Sequence[str]) -> TaskConfig:
    """Where the task's file has no header, this one may have one, or the same cells, or only the prompt's."""
    if task.columns is None or not wanted:
        return task
    for settings in (task.model_copy(update={"columns": None}), task):
        with suppress(UserError):
            next(open_source(path, settings, "PROMPTS", wanted).records(), None)
            return settings
    used = [column for column in task.columns if plain_name(column) in map(plain_name, wanted)]
    return task.model_copy(update={"columns": used or task.columns})
