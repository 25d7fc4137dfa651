"""Picks the reader for a task's `train` or `eval` setting, or for a file of unlabelled prompts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from polymoe.config import HubSource, TaskConfig
from polymoe.data.readers.arrow import hub_digest, load_hub, read_hub, read_parquet
from polymoe.data.readers.delimited import read_delimited
from polymoe.data.readers.json_files import read_json, read_jsonl
from polymoe.data.readers.text import ReaderSettingError, read_documents
from polymoe.data.records import Record, plain_name
from polymoe.errors import UserError, suggest
from polymoe.store.files import file_digest

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}
_MISSING_FIX = "Check the path, which is relative to the config file; for a hub data set, write {hub: NAME}."

_READER_KEYS = ("format", "encoding", "delimiter", "columns")


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[], Iterator[Record]]
    # The digest names the content and its format, never its location.
    digest: Callable[[], str]


def open_source(location: Path | HubSource, task: TaskConfig, key: str, wanted: Sequence[str]) -> Source:
    """`key` is the setting, such as "tasks.math.eval". `wanted` are the columns by which a header row is known."""
    if isinstance(location, HubSource):
        dataset = load_hub(location, key, splits=["validation", "test"] if key.endswith(".eval") else ["train"])
        name = f"{location.hub} ({dataset.split})"
        return Source(name, lambda: read_hub(dataset, name), lambda: hub_digest(dataset))

    _check_file(location, key)
    file_format = task.format or _FORMATS.get(location.suffix.lower())
    if file_format is None:
        raise ReaderSettingError(
            f"{key}: cannot tell the format of {location} from its name. Unpack it if it is compressed, "
            f"or set 'format' to one of {', '.join(dict.fromkeys(_FORMATS.values()))}."
        )
    readers: dict[str, Callable[[], Iterator[Record]]] = {
        "jsonl": lambda: read_jsonl(location, task.encoding),
        "json": lambda: read_json(location, task.encoding),
        "csv": lambda: read_delimited(location, task, wanted, is_csv=True),
        "tsv": lambda: read_delimited(location, task, wanted, is_csv=False),
        "parquet": lambda: read_parquet(location),
        "text": lambda: read_documents(location, task.encoding),
    }
    return Source(str(location), readers[file_format], lambda: f"{file_format}:{file_digest(location)}")


def read_prompts_file(path: Path, task: TaskConfig, wanted: Sequence[str]) -> Iterator[Record]:
    """`wanted` are the prompt's columns."""
    if any(isinstance(file, Path) and file.suffix.lower() == path.suffix.lower() for file in (task.train, task.eval)):
        yield from _read(path, _with_fitting_columns(path, task, wanted), wanted)
        return
    defaults = {key: TaskConfig.model_fields[key].default for key in _READER_KEYS}
    try:
        yield from _read(path, task.model_copy(update=defaults), wanted)
    except ReaderSettingError as error:
        raise UserError(f"{error} A task's settings apply only to prompts with the extension of its files.") from None


def _check_file(path: Path, key: str) -> None:
    try:
        if path.is_file():
            path.open("rb").close()
            return
        if path.exists():
            raise UserError(f"{key}: {path} is a folder or a pipe. Give one regular file.")
        others = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise UserError(f"{key}: cannot read {path} ({error.strerror}). Check the path and its permissions.") from None
    raise UserError(f"{key}: {path} does not exist. {suggest(path.name, others, _MISSING_FIX)}")


def _with_fitting_columns(path: Path, task: TaskConfig, wanted: Sequence[str]) -> TaskConfig:
    """Where the task's file has no header, this one may have one, or the same cells, or only the prompt's."""
    if task.columns is None or not wanted:
        return task
    for settings in (task.model_copy(update={"columns": None}), task):
        with suppress(UserError):
            next(_read(path, settings, wanted), None)
            return settings
    used = [column for column in task.columns if plain_name(column) in map(plain_name, wanted)]
    return task.model_copy(update={"columns": used or task.columns})


def _read(path: Path, settings: TaskConfig, wanted: Sequence[str]) -> Iterator[Record]:
    return open_source(path, settings, "PROMPTS", wanted).records()
