"""A CSV or TSV file as rows of cells, in a given dialect."""

import csv
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from polymoe.data import records
from polymoe.data.readers.text import open_text
from polymoe.data.records import too_long
from polymoe.errors import UserError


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


class BrokenRowError(UserError):
    """The row cannot be parsed in this dialect, though it may be in another."""


def read_rows(path: Path, encoding: str, dialect: Dialect) -> Generator[Row]:
    """The rows that are not empty, each with the line on which it starts."""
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
