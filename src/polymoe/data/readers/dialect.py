"""Finds a table's dialect and header from its first rows, and reads it as rows of cells."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

from polymoe.config import TaskConfig
from polymoe.data import records
from polymoe.data.readers.data_file import DataFile
from polymoe.data.readers.text import ReaderSettingError, open_text
from polymoe.data.records import missing_column, plain_name, too_long
from polymoe.errors import UserError

_MAX_TITLE_ROWS = 10

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?\1* *\n?', re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    space_after_delimiter: bool = False


class Row(NamedTuple):
    line: int
    cells: list[str]
    follows_empty_row: bool = False

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as it does in a sentence."""
        return {cell[0] for cell in self.cells[1:] if cell.strip()} == {" "}

    def fits(self, columns: int) -> bool:
        return len(self.cells) >= columns and not any(map(str.strip, self.cells[columns:]))


class TableFormat(NamedTuple):
    dialect: Dialect
    # Where the task's `columns` stand in for a header, its line is the one before the data.
    header: Row
    titles: Sequence[Row] = ()


class BrokenRowError(UserError):
    """The row cannot be parsed in this dialect, though it may be in another."""


def find_table_format(path: DataFile, task: TaskConfig, wanted: Sequence[str], *, is_csv: bool) -> TableFormat | None:
    """Returns None if the file has no rows."""
    with open_text(path, task.encoding) as file:
        hint = _EXCEL_HINT.fullmatch(next(iter(file), (1, ""))[1])
    delimiter = task.delimiter or (hint[1] if hint else None)
    head = _FileHead(path, task.encoding, skipped_lines=int(hint is not None))
    dialects = [] if is_csv else [Dialect(delimiter or "\t", quoted=False)]
    # The name .tsv settles less than the setting does: a header may show that the file is really CSV.
    if is_csv or (task.format is None and task.columns is None):
        dialects += [Dialect(candidate) for candidate in delimiter or _DELIMITERS]
    if task.columns is not None:
        return TableFormat(_by_width(head, dialects, len(task.columns)), Row(head.skipped_lines, task.columns))

    dialects += [d._replace(space_after_delimiter=True) for d in dialects if d.quoted and not d.delimiter.isspace()]
    candidates = (table for dialect in dialects for table in _headers(dialect, head.readable_rows(dialect), wanted))
    # A lone name is the weakest sign: it may be a title, or be followed by another dialect's delimiter.
    found = min(candidates, key=lambda it: (len(it.header.filled) == 1, len(it.header.cells) == 1), default=None)
    if found is not None or (first := next(head.rows(dialects[0]), None)) is None:
        return found
    if wanted:
        raise _no_header(head, dialects, first, wanted)
    return TableFormat(dialects[0], first)


def read_rows(path: DataFile, encoding: str, dialect: Dialect) -> Generator[Row]:
    """Yields the rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARS))
    line, size, follows_empty_row = 1, 0, False

    def lines() -> Iterator[str]:
        nonlocal size
        for _, text in file:
            if (size := size + len(text)) > records.MAX_RECORD_CHARS:
                raise BrokenRowError(f"{too_long(f'{path}, line {line}')} If a quote is left open there, close it.")
            yield text

    with open_text(path, encoding) as file:
        reader = csv.reader(
            lines(),
            delimiter=dialect.delimiter,
            quotechar='"' if dialect.quoted else None,
            skipinitialspace=dialect.space_after_delimiter,
            strict=True,
        )
        try:
            for cells in reader:
                is_empty = not any(map(str.strip, cells))
                if not is_empty:
                    yield Row(line, cells, follows_empty_row)
                line, size, follows_empty_row = reader.line_num + 1, 0, is_empty
        except csv.Error as error:
            raise BrokenRowError(
                f"{path}, line {line}: not valid CSV ({error}). Close the quoted cell, and double the quotes inside it."
            ) from None


class _FileHead(NamedTuple):
    """This is as much of the file as titles, a header and one more row can take."""

    path: DataFile
    encoding: str
    skipped_lines: int

    def rows(self, dialect: Dialect) -> Iterator[Row]:
        with closing(read_rows(self.path, self.encoding, dialect)) as rows:
            yield from islice((row for row in rows if row.line > self.skipped_lines), _MAX_TITLE_ROWS + 2)

    def readable_rows(self, dialect: Dialect) -> list[Row]:
        rows: list[Row] = []
        with suppress(BrokenRowError):
            rows.extend(self.rows(dialect))
        return rows


def _by_width(head: _FileHead, dialects: list[Dialect], columns: int) -> Dialect:
    """Without a header, the dialect is the one that gives each row a cell for each column."""
    tables = {dialect: head.readable_rows(dialect) for dialect in dialects if columns > 1}
    fitting = [dialect for dialect, rows in tables.items() if rows and all(row.fits(columns) for row in rows)]
    if len(fitting) > 1:
        both = " and at ".join(repr(dialect.delimiter) for dialect in fitting)
        raise ReaderSettingError(
            f"{head.path}: the first rows split into the {columns} columns both at {both}. Set 'delimiter'."
        )
    return (fitting or dialects)[0]


def _headers(dialect: Dialect, rows: list[Row], wanted: Sequence[str]) -> Iterator[TableFormat]:
    """Yields the rows that name the task's columns and have only titles above them."""
    candidates = [index for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]) if _names_columns(row, wanted)]
    for index in candidates:
        row = rows[index]
        # Some programs write an empty row after every row, which sets nothing apart.
        is_set_apart = row.follows_empty_row and not any(r.follows_empty_row for r in rows[index + 1 : index + 2])
        if (is_set_apart and index == candidates[0]) or not any(_may_be_data(above, row) for above in rows[:index]):
            spaced = dialect.space_after_delimiter or (row.is_spaced and dialect.delimiter != "\t")
            yield TableFormat(dialect._replace(space_after_delimiter=spaced), row, rows[:index])


def _names_columns(row: Row, wanted: Sequence[str]) -> bool:
    """A task that names no column will use `text` or `messages`."""
    if len(row.cells) == 1 and row.cells[0].endswith("\t"):  # a delimiter, though it passes for a space
        return False
    return not _absent(wanted, row) if wanted else len(_absent(["text", "messages"], row)) < 2


def _may_be_data(row: Row, header: Row) -> bool:
    width = len(header.filled)
    is_sentence = row.is_spaced and not header.is_spaced
    return width <= len(row.filled) <= len(header.cells) and not is_sentence


def _absent(columns: Sequence[str], row: Row) -> list[str]:
    names = set(map(plain_name, row.cells))
    return [column for column in columns if plain_name(column) not in names]


def _no_header(head: _FileHead, dialects: list[Dialect], first: Row, wanted: Sequence[str]) -> UserError:
    """Blames the row that comes nearest to being the header."""
    rows = [first, *(row for dialect in dialects for row in head.readable_rows(dialect) if _absent(wanted, row))]
    row = min(rows, key=lambda row: len(_absent(wanted, row)))
    message = f"{head.path}, line {row.line}: {missing_column(_absent(wanted, row)[0], row.cells)}"
    if len(_absent(wanted, row)) < len(wanted):
        return UserError(message)
    return ReaderSettingError(
        f"{message} If that line is a title, remove it; if the file has no header, set 'columns'; "
        f"if cells do not end at {dialects[0].delimiter!r}, set 'delimiter'."
    )
