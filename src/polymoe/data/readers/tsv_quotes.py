"""TSV has no quoting, but spreadsheets write it anyway, and reading it as text would keep their quotes."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from polymoe.data.readers.rows import Row
from polymoe.errors import UserError

_ENCLOSED = re.compile(r'"(?:[^"]|"")*+"')


def refusing_quoted_cells(path: Path, rows: Iterable[Row], columns: int) -> Iterator[Row]:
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
            raise _refusal(path, row.line, suspects[0])
        # Excel encloses every cell that has a comma. One such cell without quotes shows that it was not at work.
        if not has_bare_marks:
            has_bare_marks = any("," in cell or '"' in cell for cell in row.cells if cell not in enclosed)
            around_comma = around_comma or next(((row.line, cell) for cell in enclosed if "," in cell), None)
        yield row
    if around_comma and not has_bare_marks:
        raise _refusal(path, *around_comma)


def _refusal(path: Path, line: int, cell: str) -> UserError:
    return UserError(
        f"{path}, line {line}: the cell {reprlib.repr(cell)} is quoted as in CSV. To remove such quotes, set "
        "'format: csv' and 'delimiter: \"\\t\"'; to keep them as text, set 'format: tsv'."
    )
