"""One task: where its records are, and how a record becomes an example."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationInfo, model_validator

from polymoe.config.section import NonEmptyText, Section, as_list, beside_config
from polymoe.errors import brief

_HUB_NAME = re.compile(r"[\w-]+(/[\w-]+)?")


class HubSource(Section):
    hub: str
    """The name of a data set on the Hugging Face hub."""
    subset: str | None = None
    """Which of its configurations."""
    split: str | None = None
    """It may be a slice, as in `"train[:1%]"`. Default: `train`; under `eval`, `validation` or else `test`."""
    revision: str | None = None
    """A branch, tag or commit."""


def _read_source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, dict | HubSource):
        return HubSource.model_validate(value)
    if isinstance(value, list | tuple) and value and all(isinstance(item, str | Path) and item for item in value):
        return [beside_config(item, info) for item in value]
    if not (isinstance(value, str | Path) and value):
        raise ValueError(
            f"found {brief(value)}. Give a file, a folder, a pattern or a list of those; or a hub data set's name, or "
            "{hub: NAME, split: SPLIT}."
        )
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


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"found {text!r}, which is no regular expression ({error}). Correct it.") from None
    return text


def name_in_file(text: str, info: ValidationInfo) -> str:
    """Only its place is settled here. Loading a config runs no code."""
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"found {text!r}. Give a Python file and a function or class in it, such as mine.py:score.")
    return f"{beside_config(file, info)}:{name}"


Source = Annotated[Path | list[Path] | HubSource, BeforeValidator(_read_source)]


class GenerateConfig(Section):
    max_new_tokens: PositiveInt = 256
    """The longest answer."""
    stop: Annotated[list[NonEmptyText], BeforeValidator(as_list)] = Field(default_factory=list)
    """An answer ends before any of these. One text needs no brackets."""
    batch_size: PositiveInt = 16
    """Prompts that a rank decodes together. Lower it to save memory."""
    answer_pattern: Annotated[NonEmptyText, AfterValidator(_pattern)] | None = None
    """A Python regular expression. A text's answer is the last match, or that match's first group."""
    metric: Annotated[str, AfterValidator(name_in_file)] | None = None
    """`FILE.py:FUNCTION` for [your own metric](../guides/evaluate.md#use-your-own-metric). Training, `eval` and `prune`
    execute that file. Without an `answer_pattern`, it replaces exact match."""


class TaskConfig(Section):
    train: Source | None = None
    """The training records: a [file, folder, pattern or list](data.md#sources), a hub data set's name, or a section
    that names one. Without them, the task is [only watched](../guides/evaluate.md#watch-a-task)."""
    eval: Source | None = None
    """The records for evaluation, given like `train`. Default: held out."""
    holdout: float = Field(0.05, ge=0, lt=1)
    """Without `eval`, the share of the distinct records that is [held out](data.md#the-holdout)."""
    max_examples: PositiveInt | None = None
    """Trains on a [sample](data.md#a-part-of-a-source) of this many examples, and holds out in proportion. It limits a
    watched task's eval examples. Default: all."""
    weight: PositiveFloat = 1.0
    """The task's relative share of sampled examples. With `train.epochs`, it multiplies how often each is seen."""
    target: dict[NonEmptyText, float] | None = Field(None, min_length=1)
    """Eval scores at which the task [leaves training](task-balancing.md#goals), such as `{loss: 0.5}`."""

    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"] | None = None
    """The files' [format](data.md#formats). Default: by extension."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8-sig"
    """Any that Python knows, such as `cp1252` or `utf-16`. It is never guessed. The default is UTF-8, with or without a
    byte-order mark."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """The one character between cells. Default: [from the file](data.md#tables)."""
    columns: list[str] | None = Field(None, min_length=1)
    """Column names for a CSV or TSV file that has no header."""

    prompt: str | None = None
    """A [template](data.md#from-record-to-example) for what the model is given. It needs `response`."""
    response: str | None = None
    """A template for the answer. The loss is on this part."""
    system: NonEmptyText | None = None
    """A [system prompt](chats.md#the-system-prompt) for each example that has none of its own. It is no template."""
    chat: bool = True
    """Whether a prompt and response go through the tokenizer's chat template, where it has one."""
    text: str | None = None
    """A template for a document. The loss is on all of it."""
    messages: str | None = None
    """The column that holds a conversation. The loss is on the assistant's turns."""
    role_key: str = "role"
    """The key of a message's role."""
    content_key: str = "content"
    """The key of a message's text."""
    roles: dict[str, str] = Field(default_factory=dict)
    """Maps the data's role names to `system`, `developer`, `user`, `assistant`, `tool` or `ipython`."""
    special_tokens: Literal["keep", "text"] | None = None
    """What the [name of a special token](chats.md#special-tokens) in a cell becomes: that token, or plain text.
    Default: text in a chat; elsewhere such a cell is refused."""

    generate: GenerateConfig | None = None
    """Also scores [generated answers](generation.md). A bare `generate:` takes the defaults."""

    @property
    def is_watched(self) -> bool:
        return self.train is None

    @model_validator(mode="after")
    def _trained_or_watched(self) -> Self:
        if self.is_watched and self.eval is None:
            raise ValueError("has no records. Give 'train', or only 'eval' to watch the task without training it.")
        if self.is_watched and (key := "target" if self.target else "weight" if self.weight != 1 else None):
            raise ValueError(f"has a {key!r}, but without 'train' it is only watched. Add that, or remove the key.")
        return self

    @model_validator(mode="after")
    def _one_kind_of_example(self) -> Self:
        if (self.prompt is None) != (self.response is None):
            raise ValueError("found only one of 'prompt' and 'response'. Give both.")
        kinds = [key for key in ("prompt", "text", "messages") if getattr(self, key) is not None]
        if len(kinds) > 1:
            raise ValueError(f"found both {kinds[0]!r} and {kinds[1]!r}. A task has one kind of example: keep one.")
        if self.system is not None and self.text is not None:
            raise ValueError("found both 'system' and 'text', but a document has no system prompt. Put it into 'text'.")
        return self
