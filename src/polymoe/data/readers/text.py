"""Files as lines of text, and plain text as documents."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import TextIO

from polymoe.data import records
from polymoe.data.readers.data_file import DataFile
from polymoe.data.records import BYTE_ORDER_MARK, Record, too_long
from polymoe.errors import UserError

_ENCODING_FIX = "Save the file as UTF-8, or set the task's 'encoding', such as cp1252, utf-16 or utf-16-le."


class ReaderSettingError(UserError):
    """The file may be sound, and need another of the task's `format`, `encoding`, `delimiter` or `columns`."""


class TextFile:
    """Counts the lines read, so that a decoding error can name its own."""

    def __init__(self, file: TextIO, path: DataFile) -> None:
        self._file, self._path = file, path
        self.line = 1

    def read(self, size: int) -> str:
        text = self._checked(self._file.read(size))
        self.line += text.count("\n")
        return text

    def __iter__(self) -> Iterator[tuple[int, str]]:
        while text := self._checked(self._file.readline(records.MAX_RECORD_CHARS + 1)):
            if len(text) > records.MAX_RECORD_CHARS:
                raise too_long(f"{self._path}, line {self.line}")
            # Files that were joined end to end have a byte-order mark at each seam.
            yield self.line, text.lstrip(BYTE_ORDER_MARK)
            self.line += 1

    def _checked(self, text: str) -> str:
        # UTF-16 without a byte-order mark is valid UTF-8, full of NULs.
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            raise ReaderSettingError(
                f"{self._path}, line {line}: found a NUL character, which is not text. {_ENCODING_FIX}"
            )
        return text


@contextmanager
def open_text(path: DataFile, encoding: str) -> Iterator[TextFile]:
    """All kinds of line end are read as a line feed."""
    try:
        with path.open() as stream, TextIOWrapper(stream, encoding) as file:
            text = TextFile(file, path)
            yield text
    except UnicodeError as error:
        line = text.line + (error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0)
        raise ReaderSettingError(
            f"{path}, line {line}: not {encoding.removesuffix('-sig')} text. {_ENCODING_FIX}"
        ) from None


def read_documents(path: DataFile, encoding: str) -> Generator[Record]:
    """Blank lines separate documents. Each is a record with the one column `text`."""
    lines: list[str] = []
    place, size = "", 0
    with open_text(path, encoding) as file:
        for number, line in file:
            if line.strip():
                if not lines:
                    place, size = f"{path}, line {number}", 0
                lines.append(line.removesuffix("\n"))
                size += len(line)
                if size > records.MAX_RECORD_CHARS:
                    raise UserError(f"{too_long(place)} Blank lines separate documents.")
            elif lines:
                yield Record(place, {"text": "\n".join(lines)})
                lines = []
    if lines:
        yield Record(place, {"text": "\n".join(lines)})
