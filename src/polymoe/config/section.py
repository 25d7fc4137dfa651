"""What all config sections share: no unknown keys, and paths relative to the config file."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from polymoe.config.yaml_text import WrittenFloat
from polymoe.errors import suggest


class UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key. {suggest(key, known)}")
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_default=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise UnknownKeyError(str(key), list(cls.model_fields))
        return {} if values is None else values  # a section with all its keys commented out

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        types = _type_names(cls, str(info.field_name))
        is_text = bool(types & {"str", "Path"}) and "dict" not in types
        # pydantic would read `steps: true` as 1.
        if isinstance(value, bool) and "bool" not in types:
            fix = " Put text in quotes." if is_text else ""
            raise ValueError(f"found {str(value).lower()}, but this setting is not a switch.{fix}")
        if is_text:
            return list(map(_as_typed, value)) if isinstance(value, list) else _as_typed(value)
        return value


@cache
def _type_names(section: type[Section], key: str) -> set[str]:
    return set(re.findall(r"\w+", str(section.model_fields[key].annotation)))


def _as_typed(value: Any) -> Any:
    return str(value) if type(value) in (int, WrittenFloat) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def beside_config(path: str | Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    # Path.expanduser fails on a name such as ~old.csv, where this leaves it alone.
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111


NonEmptyText = Annotated[str, Field(min_length=1)]
ConfigPath = Annotated[Path, AfterValidator(beside_config)]
