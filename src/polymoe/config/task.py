"""One task: where its records are, and how a record becomes an example."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, ValidationInfo, model_validator

from polymoe.config.section import Section, beside_config

_HUB_NAME = re.compile(r"[\w-]+(/[\w-]+)?")


class HubSource(Section):
    hub: str
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


def _read_source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict | HubSource):
        return HubSource.model_validate(value)
    if not isinstance(value, str | Path):
        raise ValueError(f"found {value!r}. Give a file, a hub data set's name, or {{hub: NAME, split: SPLIT}}.")
    path = beside_config(value, info)
    if isinstance(value, str) and _HUB_NAME.fullmatch(value) and not path.exists():
        return HubSource(hub=value)
    return path


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"found {name!r}, which is no text encoding. Give one such as cp1252 or utf-16.") from None
    # The same encoding, but a byte-order mark is skipped.
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _delimiter(text: str) -> str:
    # Outside double quotes, YAML leaves \t as two characters.
    text = text.replace("\\t", "\t")
    if len(text) != 1 or text in '"\r\n':
        raise ValueError(f"found {text!r}. Give the one character between cells, such as ';'.")
    return text


Source = Annotated[Path | HubSource, BeforeValidator(_read_source)]


class TaskConfig(Section):
    train: Source
    eval: Source | None = None
    holdout: float = Field(0.05, ge=0, lt=1)
    weight: PositiveFloat = 1.0

    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "text"] | None = None
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8-sig"
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    columns: list[str] | None = Field(None, min_length=1)

    prompt: str | None = None
    response: str | None = None
    chat: bool = True
    text: str | None = None
    messages: str | None = None
    role_key: str = "role"
    content_key: str = "content"
    roles: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_kind_of_example(self) -> Self:
        if (self.prompt is None) != (self.response is None):
            raise ValueError("found only one of 'prompt' and 'response'. Give both.")
        kinds = [key for key in ("prompt", "text", "messages") if getattr(self, key) is not None]
        if len(kinds) > 1:
            raise ValueError(f"found both {kinds[0]!r} and {kinds[1]!r}. A task has one kind of example: keep one.")
        return self
