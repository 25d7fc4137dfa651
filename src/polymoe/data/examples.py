"""A record to the text of its example, as the task's settings describe it."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data import records
from polymoe.data.chat.messages import Chat, Message, holds_messages, is_answer, read_chat, read_history, read_messages
from polymoe.data.records import Record, as_json, listing, plain_name, short_hash, too_long, utf8
from polymoe.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")

_MESSAGES = ("messages", "conversations", "conversation")
# Beside any other column, `text` may well be a prompt whose answer lies in that column.
_METADATA = {"id", "url", "title", "source", "date", "timestamp", "language", "meta", "metadata"}
_BRACES = re.compile(r"\{([^{}]*)\}")
_DOUBLE_BRACES = re.compile(r"\{\{([^{}]*)\}\}")
_Rewrite = Callable[[Any], Any]


class Pair(NamedTuple):
    prompt: str
    response: str


Content = str | Pair | Chat


class RawExample(NamedTuple):
    """An example before it is tokenised."""

    place: str
    content: Content
    cells: str  # those that were used, as JSON
    group: int  # a hash of them
    # This gives the content again, with the cells passed through a function. The task's templates stay as they are.
    rewritten: Callable[[_Rewrite], Content]

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to train on."""
        return not any(map(is_answer, self.content.messages)) if isinstance(self.content, Chat) else not self.content


class ColumnTemplate:
    """A task's `prompt`, `response` or `text`, in which `{column}` stands for a cell."""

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
        self.is_one_column = len(self.columns) == 1 and not self.fill({self.columns[0]: ""})

    def fill(self, cells: dict[str, str]) -> str:
        return _PART.sub(lambda part: part[0][0] if part[1] is None else cells[part[1]], self._text)


class ExampleBuilder:
    """Each source needs a new one, since a task that names no column takes its layout from the first record."""

    def __init__(self, task: TaskConfig, key: str, *, is_answered: bool = True) -> None:
        """Records that are not answered need no response."""
        self._task, self._key, self._is_answered = task, key, is_answered
        self._messages = task.messages
        utf8(task.system or "", f"{key}.system")
        names = [name for name in ("prompt", "response", "text") if getattr(task, name) is not None]
        self._templates = [ColumnTemplate(getattr(task, name), f"{key}.{name}") for name in names]
        self._read: Callable[[Record], RawExample] | None
        self._read = self._conversation if self._messages else self._filled if names else None
        used = {column for template in self._templates for column in template.columns}
        if self._templates and not used:
            raise UserError(
                f"{key}.{names[-1]}: found {getattr(task, names[-1])!r}, so every example would be the same. "
                'Put a column\'s name in braces, such as "{answer}".'
            )
        if task.response is not None and not self._templates[1].columns and task.response.isidentifier():
            raise UserError(
                f"{key}.response: found the bare word {task.response!r}, which every example would answer. "
                f'For a column, write "{{{task.response}}}".'
            )
        self._use(*self._templates)

    def check(self, record: Record) -> None:
        """Refuses a fixed text that was meant as a column, such as the prompt "question" or "{{ question }}"."""
        if self._task.system is not None:
            meant = {plain_name(word) for word in _BRACES.findall(self._task.system)} - {""}
            if column := next((column for column in record.values if plain_name(column) in meant), None):
                raise UserError(
                    f"{self._key}.system: found {{{column}}}, but this is no template, so the column would not be "
                    "filled in. Use the column in 'prompt', or remove the braces."
                )
        for name, template in zip(("prompt", "response"), self._templates, strict=False):
            if template.columns:
                continue
            text = getattr(self._task, name)
            meant = {plain_name(word) for word in [text, *_DOUBLE_BRACES.findall(text)]} - {""}
            if column := next((column for column in record.values if plain_name(column) in meant), None):
                raise UserError(
                    f"{self._key}.{name}: found {text!r}, which would be the same in every example. "
                    f'For the column, write "{{{column}}}".'
                )

    def build(self, record: Record) -> RawExample:
        if self._read is None:
            self._read = self._infer_layout(record)
            if self._task.system is not None and self.layout(record) == "text":
                raise UserError(
                    f"{self._key}.system: {record.place} is a document, which has no system prompt. Remove the key, "
                    'or write it into a template, as in text: "Notes: {text}".'
                )
        return self._read(record)

    def layout(self, record: Record) -> str:
        """Returns the column by which a task that names none would know the record's layout."""
        columns = {plain_name(column) for column in record.values}
        if "text" not in columns and (name := next((name for name in _MESSAGES if name in columns), None)):
            return name
        for name, answer in (("prompt", "completion"), ("instruction", "output")):
            if name in columns and (answer in columns or not self._is_answered):
                return name
        return "text" if columns - _METADATA == {"text"} else ""

    def _use(self, *templates: ColumnTemplate) -> None:
        self._templates = list(templates)
        if len(templates) == 2 and not self._is_answered:
            self._templates[1] = ColumnTemplate("", self._key)
        used = {column for template in self._templates for column in template.columns}
        self.columns = [self._messages] if self._messages else sorted(used, key=plain_name)

    def _infer_layout(self, record: Record) -> Callable[[Record], RawExample]:
        if (layout := self.layout(record)) in _MESSAGES:
            self._messages = layout
            self._use()
            return self._conversation
        if layout == "prompt":
            self._use(ColumnTemplate("{prompt}", self._key), ColumnTemplate("{completion}", self._key))
            return self._completion
        if layout == "instruction":
            return self._alpaca
        if layout == "text":
            self._use(ColumnTemplate("{text}", self._key))
            return self._filled
        raise UserError(
            f"{self._key}: cannot tell what to train on; {record.place} has the columns {listing(record.values)}. "
            "Give 'prompt' and 'response', or 'text', as templates such as \"{column}\"; or name a column of chats "
            "under 'messages'."
        )

    def _conversation(self, record: Record) -> RawExample:
        assert self._messages is not None
        return _of_chat(read_chat(record, read_messages(record, self._messages, self._task)))

    def _completion(self, record: Record) -> RawExample:
        return _with_context(record, self._filled(record), [])

    def _alpaca(self, record: Record) -> RawExample:
        has_input = any(plain_name(name) == "input" and value for name, value in record.values.items())
        prompt = "{instruction}\n{input}" if has_input else "{instruction}"
        self._use(ColumnTemplate(prompt, self._key), ColumnTemplate("{output}", self._key))
        return _with_context(record, self._filled(record), read_history(record))

    def _filled(self, record: Record) -> RawExample:
        if len(self._templates) == 2 and any(self._holds_messages(record, part) for part in self._templates):
            # As in TRL, the loss is only on the completion, though the prompt may have answers too.
            prompt, completion = map(partial(self._turns, record), self._templates, ("user", "assistant"))
            context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
            return _of_chat(read_chat(record, context + completion))
        templates, cells = self._templates, {column: cell_text(record, column) for column in self.columns}
        # Without this, fixed words around an empty answer or document would be trained on.
        is_empty = bool(last := templates[-1].columns) and not any(cells[column].strip() for column in last)

        def content(rewrite: _Rewrite) -> Content:
            texts = [template.fill({name: rewrite(cell) for name, cell in cells.items()}) for template in templates]
            return "" if is_empty else Pair(*texts) if len(texts) == 2 else texts[0]

        used = list(cells.values())
        return _raw_example(record.place, as_json(used), sum(map(len, used)), content)

    def _holds_messages(self, record: Record, template: ColumnTemplate) -> bool:
        """The template must be nothing but that column. Among other words, a list of messages is a text."""
        if not template.is_one_column:
            return False
        cell = record.cell(template.columns[0])
        # Beside a plain prompt, JSON text may well be the very answer to learn.
        is_response = template is self._templates[1] and not self._holds_messages(record, self._templates[0])
        return not (is_response and isinstance(cell, str)) and holds_messages(cell, self._task)

    def _turns(self, record: Record, template: ColumnTemplate, role: str) -> list[Message]:
        if self._holds_messages(record, template):
            return read_messages(record, template.columns[0], self._task)
        text = template.fill({column: cell_text(record, column) for column in template.columns})
        return [{"role": role, "content": text}] if text or role == "user" else []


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


def _with_context(record: Record, raw: RawExample, history: list[Message]) -> RawExample:
    """A pair becomes a chat if the record has earlier turns, a system text or tools."""
    if not isinstance(pair := raw.content, Pair):
        return raw
    turns = [{"role": "user", "content": pair.prompt}, {"role": "assistant", "content": pair.response}]
    chat = read_chat(record, history + turns)
    return raw if chat == Chat(record.place, turns) else _of_chat(chat)


def _of_chat(chat: Chat) -> RawExample:
    def content(rewrite: _Rewrite) -> Chat:
        return Chat(chat.place, rewrite(chat.messages), rewrite(chat.tools), rewrite(chat.variables))

    used = [[sorted(message.items()) for message in chat.messages], chat.tools, *filter(None, [chat.variables])]
    return _raw_example(chat.place, cells := as_json(used), len(cells), content)


def _raw_example(place: str, cells: str, size: int, content: Callable[[_Rewrite], Content]) -> RawExample:
    if size > records.MAX_RECORD_CHARS:
        raise too_long(place)
    group = short_hash(utf8(cells, place))
    return RawExample(place, content(lambda cell: cell), cells, group, content)
