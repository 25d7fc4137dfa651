"""CSV and TSV. Every cell stays the text that it is."""

import csv
import re
import reprlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from polymoe.config import TaskConfig
from polymoe.data import records
from polymoe.data.readers.text import open_text
from polymoe.data.records import Record, listing, missing_column, plain_name, too_long
from polymoe.errors import UserError

MAX_TITLE_ROWS = 10

_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    space_after_delimiter: bool = False


class _Layout(NamedTuple):
    dialect: _Dialect
    # Line 0 where the task's `columns` stand in for a header.
    header: _Row


class _BrokenRowError(UserError):
    """The row cannot be parsed in this dialect, though it may be with another."""


def read_delimited(path: Path, task: TaskConfig, wanted: Sequence[str], *, quoted: bool) -> Iterator[Record]:
    delimiters = [task.delimiter] if task.delimiter else [",", ";", "\t", "|"] if quoted else ["\t"]
    dialects = [_Dialect(delimiter, quoted) for delimiter in delimiters]
    may_be_quoted = not quoted and task.format is None
    if may_be_quoted:
        dialects.append(_Dialect(delimiters[0], quoted=True))
    if task.columns is None:
        layout = _find_header(path, task.encoding, dialects, wanted)
    else:
        layout = _Layout(dialects[0], _Row(0, task.columns))
    if layout is None:
        return
    names = _column_names(path, layout.header, wanted)
    plain_names = [plain_name(name) for name in names]
    is_first = True
    for row in _rows(path, task.encoding, layout.dialect):
        if row.line <= layout.header.line:
            continue
        place = f"{path}, line {row.line}"
        fits = len(row.cells) >= len(names) and not _filled(row.cells[len(names) :])
        if may_be_quoted and not layout.dialect.quoted:
            _refuse_quoting(place, row.cells, is_first=is_first, fits=fits)
        if not fits:
            raise UserError(
                f"{place}: found {len(row.cells)} cells ({listing(row.cells, 4)}) for the {len(names)} columns "
                f"{listing(names)}, split at {layout.dialect.delimiter!r}. Repair the row, or set 'delimiter'."
            )
        # `columns` may repeat the header, and files that were joined end to end repeat it too.
        may_be_header = len(names) > 1 or (is_first and task.columns is not None)
        if not (may_be_header and all(map(_is_name, row.cells, plain_names))):
            yield Record(place, dict(zip(names, row.cells, strict=False)))
        is_first = False


def _rows(path: Path, encoding: str, dialect: _Dialect) -> Generator[_Row]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    with open_text(path, encoding, newline="") as file:
        reader = csv.reader(
            (text for _, text in file),
            delimiter=dialect.delimiter,
            quotechar='"' if dialect.quoted else None,
            skipinitialspace=dialect.space_after_delimiter,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                if sum(map(len, cells)) > records.MAX_RECORD_CHARS:
                    raise too_long(f"{path}, line {line}")
                if _filled(cells):
                    yield _Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise _BrokenRowError(
                f"{path}, line {line}: not valid CSV ({error}). Close the quoted cell, and double the quotes inside it."
            ) from None


def _find_header(path: Path, encoding: str, dialects: list[_Dialect], wanted: Sequence[str]) -> _Layout | None:
    """The header is the first row that names the task's columns, which also settles the dialect. None if empty."""
    known, matches = (wanted, all) if wanted else (["text", "messages"], any)
    for dialect in dialects:
        with suppress(_BrokenRowError), closing(_rows(path, encoding, dialect)) as rows:
            widest_above = 0
            for row in islice(rows, MAX_TITLE_ROWS + 1):
                names = {plain_name(cell) for cell in row.cells}
                # A title is narrower than the header. Rows as wide might be data, which must not be skipped.
                if matches(plain_name(column) in names for column in known) and widest_above < _filled(row.cells):
                    spaced = {cell[:1] for cell in row.cells[1:]} == {" "} and dialect.delimiter != "\t"
                    return _Layout(dialect._replace(space_after_delimiter=spaced), row)
                widest_above = max(widest_above, _filled(row.cells))

    with closing(_rows(path, encoding, dialects[0])) as rows:
        first = next(rows, None)
    if first is None:
        return None
    if not wanted:
        return _Layout(dialects[0], first)
    names = {plain_name(cell) for cell in first.cells}
    absent = next(column for column in known if plain_name(column) not in names)
    raise UserError(
        f"{path}, line {first.line}: {missing_column(absent, first.cells)} If that line is a title, remove it; "
        f"if the file has no header, set 'columns'; if cells do not end at {dialects[0].delimiter!r}, set 'delimiter'."
    )


def _column_names(path: Path, header: _Row, wanted: Sequence[str]) -> list[str]:
    names = list(header.cells)
    while names and not names[-1].strip():
        names.pop()
    used = {plain_name(column) for column in wanted or names}
    for name in names:
        if plain_name(name) in used and names.count(name) > 1:
            place = f"{path}, line {header.line}" if header.line else f"{path}, 'columns'"
            raise UserError(f"{place}: the column {name!r} appears twice. Rename one.")
    return names


def _refuse_quoting(place: str, cells: list[str], *, is_first: bool, fits: bool) -> None:
    """TSV has no quoting, but spreadsheets write it anyway, and reading it as text would keep their quotes."""
    enclosed = [cell for cell in cells if cell.startswith('"') and _QUOTED_CELL.fullmatch(cell)]
    suspects = enclosed if is_first and len(enclosed) == len(cells) else [c for c in enclosed if '""' in c[1:-1]]
    if not fits:
        suspects = [cell for cell in cells if cell.startswith('"') and cell.count('"') % 2]
    if suspects:
        raise UserError(
            f"{place}: the cell {reprlib.repr(suspects[0])} is quoted as in CSV. To remove such quotes, set "
            "'format: csv' and 'delimiter: \"\\t\"'; to keep them as text, set 'format: tsv'."
        )


def _is_name(cell: str, name: str) -> bool:
    return plain_name(cell.removeprefix("\ufeff")) == name


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
