"""Opens a file of unlabelled prompts, which has no settings of its own, with those of a task."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from polymoe.config import TaskConfig
from polymoe.data.readers.source import open_source
from polymoe.data.records import Record, plain_name
from polymoe.errors import UserError

_READER_KEYS = ("format", "encoding", "delimiter", "columns")


def read_prompts_file(path: Path, task: TaskConfig, wanted: Sequence[str]) -> Iterator[Record]:
    """`wanted` are the prompt's columns."""
    if any(isinstance(own, Path) and own.suffix.lower() == path.suffix.lower() for own in (task.train, task.eval)):
        yield from _read(path, _with_fitting_columns(path, task, wanted), wanted)
        return
    defaults = {key: TaskConfig.model_fields[key].default for key in _READER_KEYS}
    try:
        yield from _read(path, task.model_copy(update=defaults), wanted)
    except UserError as error:
        if not any(f"'{key}" in str(error) for key in _READER_KEYS):
            raise
        raise UserError(f"{error} A task's settings apply only to prompts with the extension of its files.") from None


def _with_fitting_columns(path: Path, task: TaskConfig, wanted: Sequence[str]) -> TaskConfig:
    """Where the task's own file has no header, this one may have one, or the same cells, or only the prompt's."""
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
