"""`{column}` substitution, and nothing more."""

import math
import re
from decimal import Decimal

from polymoe.data.records import Record, as_json, utf8
from polymoe.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Template:
    def __init__(self, text: str, key: str) -> None:
        utf8(text, key)
        self._text = text
        self.columns: list[str] = []
        for part in _PART.finditer(text):
            if part[0] in ("{{", "}}"):
                continue
            if not (part[1] or "").strip():
                raise UserError(
                    f"{key}: found {part[0]!r} at character {part.start() + 1}. "
                    "Write {column} for a column, and {{ or }} for a brace."
                )
            self.columns.append(part[1])

    def fill(self, cells: dict[str, str]) -> str:
        return _PART.sub(lambda part: part[0][0] if part[1] is None else cells[part[1]], self._text)


def cell_text(record: Record, column: str) -> str:
    value = record.cell(column)
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bytes) or (isinstance(value, float) and math.isnan(value)):
        found = "null" if value is None else "binary data" if isinstance(value, bytes) else "NaN"
        raise UserError(f"{record.place}: found {found} in column {column!r}. Put text there, or remove the record.")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return as_json(value) if isinstance(value, bool | list | dict | Decimal) else str(value)
