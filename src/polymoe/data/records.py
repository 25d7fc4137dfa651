"""What every reader yields, how its columns are looked up, and how its values are read from and written as JSON.

In that JSON, numbers stay as written, a repeated key is a mistake, and no depth can choke a later step.
"""

import hashlib
import json
import reprlib
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from polymoe.config.yaml_text import WrittenFloat
from polymoe.errors import UserError, suggest

MAX_RECORD_CHARS = 8_000_000
_MAX_JSON_DEPTH = 100
BYTE_ORDER_MARK = "\ufeff"

_TOO_DEEP = f"nested too deeply: the limit is {_MAX_JSON_DEPTH} levels"
# Dates and times, which Parquet can hold, become their usual text.
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class Record(NamedTuple):
    """`place` starts an error message, such as "train.csv, line 7"."""

    place: str
    values: dict[str, Any]

    def cell(self, column: str) -> Any:
        if column in self.values:
            return self.values[column]
        matches = [name for name in self.values if plain_name(name) == plain_name(column)]
        if len(matches) > 1:
            raise UserError(f"{self.place}: {column!r} could mean any of {listing(matches)}. Spell it as one of them.")
        if not matches:
            raise UserError(f"{self.place}: {missing_column(column, self.values)}")
        return self.values[matches[0]]


def plain_name(column: str) -> str:
    # A table that was converted to JSON or Parquet may have kept its byte-order mark in the first name.
    return " ".join(column.lstrip(BYTE_ORDER_MARK).split()).casefold()


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def listing(names: Iterable[str], limit: int = 20) -> str:
    shown = [reprlib.repr(name) for name in names]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit)) or "nothing"


def missing_column(column: str, found: Iterable[str]) -> str:
    found = list(found)
    fix = suggest(column, found, "Use one of those in the task, or add the column.")
    return f"no column {column!r}; found {listing(found)}. {fix}"


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a record is past the limit of {MAX_RECORD_CHARS:,} characters. Split it into several.")


def utf8(text: str, place: str) -> bytes:
    """Refuses what JSON can hold but a tokenizer cannot."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: found {text[error.start]!r}, which is half of a character. Complete or remove it."
        ) from None


def short_hash(content: bytes) -> int:
    """In 64 bits. The holdout goes by these, so another function would move it."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def as_json(value: Any) -> str:
    """Like `json.dumps`, which cannot be told to leave numbers as they were written."""
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        return "{" + ", ".join([f"{encode_basestring(str(key))}: {as_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f")
    return repr(value) if isinstance(value, WrittenFloat) else _ENCODER.encode(value)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {repeated(key for key, _ in pairs)[0]!r} appears twice")
    return values


def _float(text: str) -> float:
    return number if repr(number := float(text)) == text else WrittenFloat(text)


def _int(text: str) -> float:
    return WrittenFloat(text) if text == "-0" else int(text)


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeated_keys, parse_float=_float, parse_int=_int, parse_constant=WrittenFloat
)


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Raises a `ValueError` for `not_json` to describe."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(_MAX_JSON_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, (dict, list))]):
            return value, end
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    raise ValueError(_TOO_DEEP)


def decode(text: str) -> Any:
    text = text.strip()
    value, end = decode_at(text, 0)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r})."
    return f"not valid JSON ({error})."
