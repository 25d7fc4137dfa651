"""A YAML file or a dict, plus `key=value` overrides, to a checked `Config`."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import ValidationError

from polymoe.config.schema import Config
from polymoe.config.section import Section, UnknownKeyError
from polymoe.config.yaml_text import MAX_CHARS, check_limits, parse_yaml
from polymoe.errors import UserError, brief

S = TypeVar("S", bound=Section)

# This stands for a key with nothing after it, such as `lora:` whose settings are all commented out.
_BARE = object()

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config

# YAML would read the braces and colons of a template as a mapping, and a pattern's first star as an alias. The shell
# has taken their quotes.
_BARE_TEXT = re.compile(
    r"tasks\.[^=]+\.(prompt|response|system|text|generate\.answer_pattern)=(?!\s*([\"'|>]|(~|null|Null|NULL|)\s*\Z))"
    r"|tasks\.[^=]+\.(train|eval)=\*"
)


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Paths are relative to the config file, also in overrides; in a dict, to the working directory.

    Each section's `model_fields_set` has the keys that the user gave a value.
    """
    if isinstance(source, Config):
        # The default of `steps` depends on `epochs`, which an override may set.
        left_out = None if "steps" in source.train.model_fields_set else {"train": {"steps"}}
        return keeping_left_out(source, load_config(source.model_dump(mode="json", exclude=left_out), overrides))
    if isinstance(source, Mapping):
        values, folder, name = dict(source), Path.cwd(), "config"
    else:
        values, folder, name = _read_file(Path(source)), Path(source).absolute().parent, str(source)
    for override in overrides:
        _apply_override(values, override)
    _check_size(values, name)
    config = checked(Config, _filled(values, Config), folder, f"{name}: ")
    _leave_out_bare(values, config)
    return config


def checked(schema: type[S], values: Any, folder: Path, prefix: str) -> S:
    try:
        return schema.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        raise UserError(prefix + _describe(error)) from None


def keeping_left_out(original: Any, copy: S) -> S:
    """`copy` was read from a dump of `original`, which names every key. What has changed since counts as given."""
    if type(original) is type(copy) and isinstance(copy, Section | dict):
        before = dict(original)
        for key, item in dict(copy).items():
            keeping_left_out(before.get(key), item)
            if isinstance(copy, Section) and key not in original.model_fields_set and item == before[key]:
                copy.model_fields_set.discard(key)
    return copy


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CHARS + 1)
        if len(data) > MAX_CHARS:
            raise UserError(f"{path}: larger than 1 MiB, the limit for a config. Is this a data file?")
        text = data.decode("utf-8-sig")
    except IsADirectoryError:
        fix = "A model goes into its model.path, and a run after --checkpoint."
        raise UserError(f"{path}: is a folder. Give a config's YAML file. {fix}") from None
    except OSError as error:
        raise UserError(f"{path}: cannot read the config ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the config as UTF-8.") from None
    values = parse_yaml(text, str(path), _BARE)
    if not isinstance(values, dict):
        found = "nothing" if values is None else brief(values)
        raise UserError(f"{path}: found {found}. A config is a mapping with 'model' and 'tasks'.")
    return values


def _check_size(values: Mapping[str, Any], name: str) -> None:
    """The parser has seen neither a dict nor the keys of overrides."""
    pending: list[tuple[Any, int]] = [(values, 1)]
    for value, depth in pending:
        check_limits(name, depth, len(pending))
        if isinstance(value, Mapping | list | tuple):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value)]


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals) or "://" in key:
        raise UserError(f"{override!r} is not an override. Write key=value, such as train.lr=1e-4.")
    section, last = locate(values, key, override)
    section[last] = text if _BARE_TEXT.match(override) else parse_yaml(text, override, _BARE)


def locate(values: dict[str, Any], key: str, place: str) -> tuple[dict[str, Any], str]:
    """Returns the section that holds a dotted key, made if need be, and the key's name there. Names may have dots."""
    while key not in values and "." in key:
        names = [name for name in values if isinstance(name, str) and key.startswith(f"{name}.")]
        parent = max(names, key=len, default=key.partition(".")[0])
        section = {} if values.get(parent) is _BARE else values.get(parent) or {}
        if not isinstance(section, dict):
            raise UserError(f"{place}: {parent!r} is a value, not a section. Override it whole.")
        # A copy, since this section may be the caller's, or shared by a YAML anchor.
        values[parent] = values = dict(section)
        key = key[len(parent) + 1 :]
    return values, key


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"] if part != "[key]"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        place.append(cause.key)
    if cause is not None:
        message = str(cause)
    elif problem["type"] == "missing":
        message = "missing. Add this key."
    elif problem["type"] == "string_type" and isinstance(problem["input"], dict):
        message = 'found a mapping where text belongs. Put a template in quotes, such as "{question}".'
    elif problem["type"] == "model_type":
        message = f"found {brief(problem['input'])}. This is a section: give it keys, or leave it out."
    else:
        message = f"found {brief(problem['input'])}. {problem['msg']}."
    return f"{'.'.join(place)}: {message}" if place else message


def _filled(value: Any, kind: Any) -> Any:
    """Where the schema has a section, a bare key gets its defaults. Elsewhere it is null."""
    section = _section(kind)
    if value is _BARE:
        return {} if section else None
    if isinstance(value, list):
        return [_filled(item, None) for item in value]
    if not isinstance(value, dict):
        return value
    kinds = {key: field.annotation for key, field in section.model_fields.items()} if section else {}
    others = get_args(kind)[1] if get_origin(kind) is dict else None
    return {key: _filled(item, kinds.get(key, others)) for key, item in value.items()}


@cache
def _section(kind: Any) -> type[Section] | None:
    """Returns the section that `kind` is, perhaps optionally."""
    first, *others = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    return first if isinstance(first, type) and issubclass(first, Section) and set(others) <= {NoneType} else None


def _leave_out_bare(values: dict[str, Any], checked: Section | dict[str, Any]) -> None:
    for key, item in dict(checked).items():
        if isinstance(item, Section | dict) and isinstance(values.get(key), dict):
            _leave_out_bare(values[key], item)
        elif isinstance(checked, Section) and values.get(key) is _BARE:
            checked.model_fields_set.discard(key)
