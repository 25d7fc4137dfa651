"""Keys without a value, and the record of what the user left out, by which a resumed run keeps its old defaults."""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from polymoe.config.section import Section

S = TypeVar("S", bound=Section)

# A key with nothing after it, such as `lora:` whose settings are all commented out.
BARE = object()


def filled(value: Any, kind: Any) -> Any:
    """Where the schema has a section, a bare key gets its defaults. Elsewhere it is null."""
    section = _section(kind)
    if value is BARE:
        return {} if section else None
    if isinstance(value, list):
        return [filled(item, None) for item in value]
    if not isinstance(value, dict):
        return value
    kinds = {key: field.annotation for key, field in section.model_fields.items()} if section else {}
    others = get_args(kind)[1] if get_origin(kind) is dict else None
    return {key: filled(item, kinds.get(key, others)) for key, item in value.items()}


@cache
def _section(kind: Any) -> type[Section] | None:
    """The one that `kind` is, perhaps optionally."""
    first, *others = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    return first if isinstance(first, type) and issubclass(first, Section) and set(others) <= {NoneType} else None


def leave_out_bare(values: dict[str, Any], checked: Section | dict[str, Any]) -> None:
    for key, item in _items(checked):
        if isinstance(item, Section | dict) and isinstance(values.get(key), dict):
            leave_out_bare(values[key], item)
        elif isinstance(checked, Section) and values.get(key) is BARE:
            checked.model_fields_set.discard(key)


def keeping_left_out(original: S, copy: S) -> S:
    """`copy` was read from a dump of `original`, which names every key. What has changed since counts as given."""
    _leave_out(original, copy)
    return copy


def _leave_out(original: Any, copy: Any) -> None:
    if type(original) is not type(copy) or not isinstance(copy, Section | dict):
        return
    before = dict(_items(original))
    for key, item in _items(copy):
        _leave_out(before.get(key), item)
        if isinstance(copy, Section) and key not in original.model_fields_set and item == before[key]:
            copy.model_fields_set.discard(key)


def _items(holder: Section | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return iter(holder if isinstance(holder, Section) else holder.items())
