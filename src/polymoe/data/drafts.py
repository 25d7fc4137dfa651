"""A record to the text of its example, as the task's settings describe it."""

import hashlib
import re
from typing import Any, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data import records
from polymoe.data.chat import Chat
from polymoe.data.messages import read_messages, read_tools
from polymoe.data.records import Record, as_json, listing, plain_name, too_long, utf8
from polymoe.data.template import Template, cell_text
from polymoe.errors import UserError

# Beside any other column, `text` may well be a prompt whose answer lies in that column.
_METADATA = {"id", "url", "title", "source", "date", "timestamp", "language", "meta", "metadata"}
_DOUBLE_BRACES = re.compile(r"\{\{([^{}]*)\}\}")


class Pair(NamedTuple):
    prompt: str
    response: str


class Draft(NamedTuple):
    """`group` is a hash of the cells that were used, and `size` their length."""

    place: str
    content: str | Pair | Chat
    group: int
    size: int


class Drafter:
    """One per source, since a task that names no column takes them from the source's first record."""

    def __init__(self, task: TaskConfig, key: str) -> None:
        self._task, self._key = task, key
        self._messages = task.messages
        names = [name for name in ("prompt", "response", "text") if getattr(task, name) is not None]
        self._templates = [Template(getattr(task, name), f"{key}.{name}") for name in names]
        used = {column for template in self._templates for column in template.columns}
        self.columns = sorted(used, key=plain_name) if task.messages is None else [task.messages]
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

    @property
    def has_messages(self) -> bool:
        """If the task names no column, this is known after the first draft."""
        return self._messages is not None

    def check(self, record: Record) -> None:
        """Refuses a fixed prompt or response that was meant as a column, such as "question" or "{{ question }}"."""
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

    def draft(self, record: Record) -> Draft:
        if not self.columns:
            self._infer_kind(record)
        content: str | Pair | Chat
        used: Any
        if self._messages is not None:
            content = Chat(record.place, read_messages(record, self._messages, self._task), read_tools(record))
            used = [[sorted(message.items()) for message in content.messages], content.tools]
        else:
            cells = {column: cell_text(record, column) for column in self.columns}
            texts = [template.fill(cells) for template in self._templates]
            content, used = Pair(*texts) if len(texts) == 2 else texts[0], list(cells.values())
            # Without this, fixed words around an empty answer or document would be trained on.
            last = self._templates[-1].columns
            if last and not any(cells[column].strip() for column in last):
                content = ""
        text = as_json(used)
        size = len(text) if self._messages is not None else sum(map(len, used))
        if size > records.MAX_RECORD_CHARS:
            raise too_long(record.place)
        digest = hashlib.blake2b(utf8(text, record.place), digest_size=8).digest()
        return Draft(record.place, content, int.from_bytes(digest), size)

    def _infer_kind(self, record: Record) -> None:
        columns = {plain_name(column) for column in record.values}
        if "messages" in columns and "text" not in columns:
            self._messages, self.columns = "messages", ["messages"]
        elif columns - _METADATA == {"text"}:
            self._templates, self.columns = [Template("{text}", self._key)], ["text"]
        else:
            raise UserError(
                f"{self._key}: cannot tell what to train on; {record.place} has the columns {listing(record.values)}. "
                "Give 'prompt' and 'response', or 'text', as templates such as \"{column}\"; or a 'messages' column."
            )
