"""Writes reference/config.md from the schema: `make docs`.

A key's meaning is the docstring below it. Where its default is no plain value, that ends with "Default: ...".
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from polymoe.config import Config, yaml_text
from polymoe.config.section import Section
from polymoe.config.tune import TuneConfig

PAGE = Path(__file__).parent / "reference/config.md"

_INTRODUCTION = """\
<!-- Written by `make docs` from the schema in src/polymoe/config. Make changes there. -->

# Config reference

A config is one YAML file. Only the keys marked as required must be given, and `NAME` is a name that you choose.
[Syntax](#syntax) has the rules for writing values and overrides.
"""
_SYNTAX = f"""\
## Syntax

- Paths are relative to the config file, also in overrides.
- Unknown and repeated keys are errors, and numbers must be finite.
- A section with nothing under it, such as a bare `lora:`, takes its defaults. `null` turns an optional one off.
- Names and text stay as typed, so a task or column may be called `no`, `007` or `3.10`. Only `true` and `false` are
  switches, and `1e-4` is a number where a number belongs.
- Put a template in quotes, as in `prompt: "{{question}}"`. YAML would read its braces as a mapping, and ` #` as a
  comment. So after an unquoted `prompt`, `response`, `text`, `stop`, `answer_pattern` or `delimiter`, a comment must
  start with `#` and a space, and needs two spaces before it if it names a `{{column}}`.
- An override's value is YAML, as in `train.lr=3e-4` or `'model.lora={{rank: 16}}'`. A template without quotes of its
  own is taken as typed, as in `'tasks.tickets.prompt=Q: {{question}}'`, and `null` still unsets it.
- A config is one UTF-8 document of at most {yaml_text.MAX_CHARS >> 20} MiB, {yaml_text.MAX_DEPTH} levels and \
{yaml_text.MAX_VALUES:,} values, with its aliases expanded. The last
  two limits also hold for a dict and for overrides.
"""
_TYPES = {"integer": "integer", "number": "number", "string": "text", "boolean": "true or false"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Key(NamedTuple):
    name: str
    type: str
    default: str
    meaning: str
    section: type[Section] | None  # of the keys below it
    prefix: str  # of those keys


def keys_of(section: type[Section], prefix: str = "") -> Iterator[Key]:
    schemas = section.model_json_schema(mode="validation")["properties"]
    for name, field in section.model_fields.items():
        path = prefix + name
        meaning, _, default = _docstrings(section)[name].partition(" Default: ")
        # The schema leaves `tune` unchecked, for `polymoe tune`.
        inner, kind = (
            (TuneConfig, "section") if path == "tune" else (_section_in(field.annotation), _type(schemas[name]))
        )
        below = f"{path}.NAME." if get_origin(field.annotation) is dict else f"{path}."
        yield Key(path, kind, default.removesuffix(".") or _default(field), meaning, inner, below)


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[Key]:
    for key in keys_of(section, prefix):
        yield key
        if key.section is not None:
            yield from all_keys(key.section, key.prefix)


def reference() -> str:
    parts, first_with = [_INTRODUCTION, _table(Config, "")], dict[type[Section], str]()
    for key in all_keys():
        if key.section is not None:
            first = first_with.setdefault(key.section, key.name)
            same = f"It has the keys of [`{first}`](#{first.replace('.', '').lower()}).\n"
            parts.append(f"{'###' if '.' in key.name else '##'} `{key.name}`\n")
            parts.append(_table(key.section, key.prefix) if first == key.name else same)
    return "\n".join([*parts, _SYNTAX])


def _table(section: type[Section], prefix: str) -> str:
    rows = [f"| `{key.name}` | {key.type} | {key.default} | {key.meaning} |\n" for key in keys_of(section, prefix)]
    return "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows).replace("|  |", "| |")


@cache
def _docstrings(section: type[Section]) -> dict[str, str]:
    """pydantic can read these too, but would parse the source each time that the command starts."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {
        key.target.id: " ".join(text.value.value.split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    if missing := section.model_fields.keys() - found.keys():
        raise ValueError(f"{section.__name__}.{min(missing)} has no meaning. Put a docstring below it.")
    return found


def _section_in(annotation: Any) -> type[Section] | None:
    if get_origin(annotation) is None:
        return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _type(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_type(kind) for kind in schema["anyOf"] if kind.get("type") != "null")
    if "$ref" in schema:
        return "section"
    if "const" in schema:
        return f"`{schema['const']}`"
    if "enum" in schema:
        return " / ".join(f"`{value}`" for value in schema["enum"])
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])}: {_type(schema['prefixItems'][0])}"
    if schema["type"] in ("array", "object"):
        kind, items = (
            ("list", schema["items"]) if "items" in schema else ("mapping", schema.get("additionalProperties"))
        )
        size = "non-empty " if schema.keys() & {"minItems", "minProperties"} else ""
        return size + kind + (f" of {_type(items)}" if isinstance(items, dict) and items else "")
    if schema.get("format") == "path":
        return "path"
    bounds = ", ".join(f"{sign} {schema[name]}" for name, sign in _BOUNDS.items() if name in schema)
    return f"{_TYPES[schema['type']]} {bounds}".rstrip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None or field.default_factory or isinstance(field.default, Section):
        return ""
    text = yaml.safe_dump([to_jsonable_python(field.default)], default_flow_style=True)
    return f"`{text.strip()[1:-1].removesuffix('.0')}`"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
