"""JSON in which numbers stay as written, a repeated key is a mistake, and no depth can choke a later step."""

import json
from typing import Any

from polymoe.config.written_float import WrittenFloat
from polymoe.data.records import repeated

MAX_JSON_DEPTH = 100

_TOO_DEEP = f"nested too deeply: the limit is {MAX_JSON_DEPTH} levels"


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
    for _ in range(MAX_JSON_DEPTH + 1):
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
