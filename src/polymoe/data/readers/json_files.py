"""JSON Lines and JSON arrays, one record at a time."""

import json
import re
import reprlib
from collections.abc import Generator
from typing import Any

from polymoe.data import records
from polymoe.data.readers.data_file import DataFile
from polymoe.data.readers.text import ReaderSettingError, TextFile, open_text
from polymoe.data.records import BYTE_ORDER_MARK, Record, decode, decode_at, not_json, too_long
from polymoe.errors import UserError

_SPACE = re.compile(rf"[\s{BYTE_ORDER_MARK}]*")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+')


def read_jsonl(path: DataFile, encoding: str) -> Generator[Record]:
    fix = "Each line holds one JSON object; for an array or indented objects, set 'format: json'."
    with open_text(path, encoding) as file:
        for number, line in file:
            if line.strip():
                place = f"{path}, line {number}"
                try:
                    value = decode(line)
                except ValueError as error:
                    raise ReaderSettingError(f"{place}: {not_json(error)} {fix}") from None
                yield _record(place, value, fix, ReaderSettingError)


def read_json(path: DataFile, encoding: str) -> Generator[Record]:
    """Reads an array of objects, or objects one after another, as in JSON Lines saved under a .json name."""
    with open_text(path, encoding) as file:
        cursor = _Cursor(file, path)
        if not cursor.skip("["):
            while not cursor.at_end():
                yield cursor.record()
            return
        if not cursor.skip("]"):
            yield cursor.record()
            while cursor.skip(","):
                yield cursor.record()
            if not cursor.skip("]"):
                raise cursor.unexpected("',' or ']'")
        if not cursor.at_end():
            raise cursor.unexpected("the end of the file")


class _Cursor:
    """A window on the file that reaches at least one whole record ahead."""

    def __init__(self, file: TextFile, path: DataFile) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line, self._has_more = "", 0, 1, True

    def at_end(self) -> bool:
        while True:
            if self._has_more and len(self._text) - self._position <= records.MAX_RECORD_CHARS:
                more = self._file.read(records.MAX_RECORD_CHARS + 1)
                self._text, self._position, self._has_more = self._text[self._position :] + more, 0, bool(more)
            space = _SPACE.match(self._text, self._position)
            if space is None or not space[0]:
                return self._position == len(self._text)
            self._advance(space.end())

    def skip(self, mark: str) -> bool:
        found = not self.at_end() and self._text[self._position] == mark
        self._position += found
        return found

    def record(self) -> Record:
        self.at_end()
        place, limit = f"{self._path}, line {self._line}", self._position + records.MAX_RECORD_CHARS
        try:
            value, end = decode_at(self._text, self._position)
        except json.JSONDecodeError as error:
            if error.pos >= limit or (len(self._text) > limit and _OPEN_STRING.fullmatch(self._text, error.pos)):
                raise too_long(place) from None
            self._advance(error.pos)
            raise UserError(f"{self._path}, line {self._line}: {not_json(error)} Repair the file there.") from None
        except ValueError as error:
            raise UserError(f"{place}: {not_json(error)} Repair that record.") from None
        if end > limit:
            raise too_long(place)
        self._advance(end)
        return _record(place, value, "Each record is a JSON object of named columns.")

    def unexpected(self, expected: str) -> UserError:
        rest = self._text[self._position : self._position + 20]
        found = repr(rest) if rest else "the end of the file"
        return UserError(f"{self._path}, line {self._line}: found {found} where {expected} belongs. Repair the JSON.")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position


def _record(place: str, value: Any, fix: str, error: type[UserError] = UserError) -> Record:
    if not isinstance(value, dict):
        raise error(f"{place}: found {reprlib.repr(value)}, not an object. {fix}")
    return Record(place, value)
