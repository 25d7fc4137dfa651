"""A YAML file or a dict, plus `key=value` overrides, to a checked `Config`."""

import copy
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from polymoe.config.schema import Config
from polymoe.config.section import UnknownKeyError
from polymoe.config.yaml_text import parse_yaml
from polymoe.errors import UserError

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config

MAX_CONFIG_BYTES = 1 << 20


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Paths are relative to the config file, also in overrides; in a dict, to the working directory."""
    if isinstance(source, Config):
        source = source.model_dump(mode="json")
    if isinstance(source, Mapping):
        values, folder, name = copy.deepcopy(dict(source)), Path.cwd(), "config"
    else:
        values, folder, name = _read_file(Path(source)), Path(source).absolute().parent, str(source)
    for override in overrides:
        _apply_override(values, override)
    try:
        return Config.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        raise UserError(f"{name}: {_describe(error)}") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path}: larger than 1 MiB, the limit for a config. Is this a data file?")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: cannot read the config ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save the config as UTF-8.") from None
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path}: found {reprlib.repr(values)}. A config is a mapping with 'model' and 'tasks'.")
    return values


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UserError(f"{override!r} is not an override. Write key=value, such as train.lr=1e-4.")
    *parents, last = key.split(".")
    for parent in parents:
        section = values.get(parent) or {}
        if not isinstance(section, dict):
            raise UserError(f"{override}: {parent!r} is a value, not a section. Override it whole.")
        # A copy, since a YAML anchor may share this section with another.
        values[parent] = values = dict(section)
    values[last] = parse_yaml(text, override)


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
        message = f"found {reprlib.repr(problem['input'])}. This is a section: give it keys, or leave it out."
    else:
        message = f"found {reprlib.repr(problem['input'])}. {problem['msg']}."
    return f"{'.'.join(place)}: {message}"
