"""CSV and TSV rows to records. Every cell stays the text that it is."""

import re
import reprlib
from collections.abc import Generator, Iterable, Iterator, Sequence

from polymoe.config import TaskConfig
from polymoe.data.readers.data_file import DataFile
from polymoe.data.readers.dialect import Row, TableFormat, find_table_format, read_rows
from polymoe.data.readers.text import ReaderSettingError
from polymoe.data.records import Record, listing, plain_name, repeated
from polymoe.errors import UserError

_ENCLOSED = re.compile(r'"(?:[^"]|"")*+"')

_TOTAL = re.compile(r"(grand )?totals?:?")
_AMOUNT = re.compile(r"[\d\s.,'%$€£¥+-]+")


def read_delimited(path: DataFile, task: TaskConfig, wanted: Sequence[str], *, is_csv: bool) -> Generator[Record]:
    if (table := find_table_format(path, task, wanted, is_csv=is_csv)) is None:
        return
    names = _column_names(path, table.header, wanted, is_setting=task.columns is not None)
    rows: Iterable[Row] = (row for row in read_rows(path, task.encoding, table.dialect) if row.line > table.header.line)
    if table.titles:
        rows = _without_titles(rows, table, len(names))
    if not table.dialect.quoted and task.format is None:
        rows = _refusing_quoted_cells(path, rows, len(names))
    plain_names = list(map(plain_name, names))
    for index, row in enumerate(_without_total(rows, len(names))):
        place = f"{path}, line {row.line}"
        _require_fit(place, row, names, table)
        # Joined files repeat the header too, and `columns` may. In a table of one column, that could be data.
        may_be_header = len(names) > 1 or (index == 0 and task.columns is not None)
        if not (may_be_header and _is_header(place, row, plain_names)):
            yield Record(place, dict(zip(names, row.cells, strict=False)))


def _column_names(path: DataFile, header: Row, wanted: Sequence[str], *, is_setting: bool) -> list[str]:
    names = list(header.cells)
    while names and not names[-1].strip():
        names.pop()
    used = {plain_name(column) for column in wanted or header.filled}
    for name in repeated(names):
        if plain_name(name) in used:
            place = f"{path}, 'columns'" if is_setting else f"{path}, line {header.line}"
            raise UserError(f"{place}: the column {name!r} appears twice. Rename one.")
    return names


def _without_titles(rows: Iterable[Row], table: TableFormat, columns: int) -> Iterator[Row]:
    """Files that were joined end to end repeat their titles. One that could be a record must have the header below."""
    titles, header = [title.filled for title in table.titles], list(map(plain_name, table.header.filled))
    held: list[Row] = []
    for row in rows:
        if row.filled in titles:
            held += [row] if row.fits(columns) else []
            continue
        if held and list(map(plain_name, row.filled)) != header:
            yield from held
        held = []
        yield row
    yield from held


def _without_total(rows: Iterable[Row], columns: int) -> Iterator[Row]:
    """Leaves out a last row such as "Total, 1200", if it has too few cells to be a record."""
    held = None
    for row in rows:
        if held is not None:
            yield held
        label, *amounts = row.filled
        is_total = len(row.cells) < columns and amounts and _TOTAL.fullmatch(plain_name(label))
        held = row if is_total and all(map(_AMOUNT.fullmatch, amounts)) else None
        if held is None:
            yield row


def _require_fit(place: str, row: Row, names: list[str], table: TableFormat) -> None:
    if not row.fits(len(names)) or _hides_a_cut(row, table):
        if len(row.cells) < len(names):
            fix = "Add the missing cells, remove the row if it is a note,"
        else:
            fix = "Put quotes around a cell that holds the delimiter," if table.dialect.quoted else "Repair the row,"
        raise ReaderSettingError(
            f"{place}: found {len(row.cells)} cells ({listing(row.cells, 4)}) for the {len(names)} columns "
            f"{listing(names)}, split at {table.dialect.delimiter!r}. {fix} or set 'delimiter'."
        )


def _hides_a_cut(row: Row, table: TableFormat) -> bool:
    """Whether a row that seems only to end with a spare delimiter may instead have been cut at a comma in its text."""
    if len(row.cells) <= len(table.header.cells) or not table.dialect.quoted:
        return False
    is_list = len(table.header.cells) == 1 and table.header.line > 0
    return is_list or any(cell.startswith(" ") for cell in row.filled[1:])


def _is_header(place: str, row: Row, names: list[str]) -> bool:
    if plain_name(row.cells[0]) not in names:
        return False
    found = list(map(plain_name, row.cells[: len(names)]))
    if found != names and sorted(found) == sorted(names):
        raise UserError(
            f"{place}: found the header {listing(found)}, but the columns are {listing(names)}. Give them one order."
        )
    return found == names


def _refusing_quoted_cells(path: DataFile, rows: Iterable[Row], columns: int) -> Iterator[Row]:
    """Passes the rows on, unless their quotes look like a program's and not an author's."""
    around_comma, has_bare_marks = None, False
    for index, row in enumerate(rows):
        enclosed = [cell for cell in row.cells if _ENCLOSED.fullmatch(cell)]
        if not row.fits(columns):
            suspects = [cell for cell in row.cells if cell.startswith('"') and cell.count('"') % 2]
        elif index == 0 and len(enclosed) == len(row.cells):
            suspects = enclosed
        else:
            suspects = [cell for cell in enclosed if '""' in cell[1:-1]]
        if suspects:
            raise _quoted_cell_error(path, row.line, suspects[0])
        # Excel encloses every cell that has a comma. One such cell without quotes shows that it was not at work.
        if not has_bare_marks:
            has_bare_marks = any("," in cell or '"' in cell for cell in row.cells if cell not in enclosed)
            around_comma = around_comma or next(((row.line, cell) for cell in enclosed if "," in cell), None)
        yield row
    if around_comma and not has_bare_marks:
        raise _quoted_cell_error(path, *around_comma)


def _quoted_cell_error(path: DataFile, line: int, cell: str) -> UserError:
    return ReaderSettingError(
        f"{path}, line {line}: the cell {reprlib.repr(cell)} is quoted as in CSV. To remove such quotes, set "
        "'format: csv' and 'delimiter: \"\\t\"'; to keep them as text, set 'format: tsv'."
    )
