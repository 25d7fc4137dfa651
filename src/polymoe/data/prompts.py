"""Records to prompts for generation: a task's eval examples without their responses, or a file of unlabelled ones."""

import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat
from polymoe.data.drafts import Drafter, Pair
from polymoe.data.encode import Encoder
from polymoe.data.messages import is_answer
from polymoe.data.readers import open_source, read_prompts_file
from polymoe.data.records import Record
from polymoe.data.store import TokenStore
from polymoe.data.template import Template, cell_text
from polymoe.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    record: Record
    tokens: list[int]
    reference: str | None = None


class Prompts(NamedTuple):
    task: str
    items: list[Prompt]
    end_of_turn: str  # as the chat template writes it; empty without one


def eval_prompts(name: str, task: TaskConfig, examples: TokenStore, tokenizer: "PreTrainedTokenizerBase") -> Prompts:
    """One for each of the task's eval `examples`. In a conversation, the last assistant turn is the reference."""
    key, side = f"tasks.{name}", "train" if task.eval is None else "eval"
    drafter, encoder, groups = Drafter(task, key), _encoder(task, key, tokenizer), examples.groups()
    source = open_source(getattr(task, side), task, f"{key}.{side}", drafter.columns)
    drafts = ((record, drafter.draft(record)) for record in source.records())
    items = []
    # Identical records are kept or left out together, so these are the examples' own records, in their order.
    for record, draft in islice(((r, draft) for r, draft in drafts if draft.group in groups), len(examples)):
        content = draft.content
        if isinstance(content, str):
            raise UserError(f"{key}.generate: the task has documents, which have no answer to score. Remove it.")
        if isinstance(content, Pair):
            items.append(_prompt(record, encoder, content, content.response))
        else:
            last = max(index for index, message in enumerate(content.messages) if is_answer(message))
            asked = content._replace(messages=content.messages[:last])
            items.append(_prompt(record, encoder, asked, content.messages[last]["content"]))
    return Prompts(name, items, encoder.end_of_turn())


def read_prompts(
    path: Path, tasks: Mapping[str, TaskConfig], name: str | None, tokenizer: "PreTrainedTokenizerBase", by_task: bool
) -> Prompts:
    """Every record of the file, written as the named task writes its prompts, or else the task that fits the file.

    With `by_task`, the model treats tasks differently even if their prompts are the same.
    """
    if name is not None and name not in tasks:
        raise UserError(f"--task: the config has no task {name!r}. {suggest(name, tasks)}")
    fitting, errors = [], []
    for candidate in tasks if name is None else [name]:
        try:
            fitting.append(_Unlabelled(path, candidate, tasks[candidate], tokenizer))
        except UserError as error:
            errors.append(str(error))
    if not fitting:
        hint = " The file fits none of the tasks; --task NAME shows what another lacks." if len(set(errors)) > 1 else ""
        raise UserError(errors[0] + hint)
    if any(by_task or other.style != fitting[0].style for other in fitting[1:]):
        names = ", ".join(other.name for other in fitting)
        raise UserError(f"{path}: fits the prompts of several tasks ({names}). Choose one with --task NAME.")
    return fitting[0].read()


class _Unlabelled:
    """A file as one task would read it. Creating it checks the first record."""

    def __init__(self, path: Path, name: str, task: TaskConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.name, self._path, self._task, self._key = name, path, task, f"tasks.{name}"
        self.style = task.model_dump(exclude={"train", "eval", "holdout", "weight", "response"})
        self._encoder, self._drafter = _encoder(task, self._key, tokenizer), Drafter(task, self._key)
        self._template = None if task.prompt is None else Template(task.prompt, f"{self._key}.prompt")
        self._columns = self._drafter.columns if self._template is None else sorted(set(self._template.columns))
        first = next(self._records(), None)
        if first is None:
            raise UserError(f"{path}: holds no records. Add some prompts.")
        self._prompt(first)
        self._is_chat = not isinstance(self._content(first), str)

    def read(self) -> Prompts:
        items = [self._prompt(record) for record in self._records()]
        if len(items) == 1 and self._is_document(only := items[0].record) and "\n" in cell_text(only, "text"):
            logger.warning("%s holds one prompt of several lines. Blank lines separate prompts.", self._path)
        return Prompts(self.name, items, self._encoder.end_of_turn() if self._is_chat else "")

    def _records(self) -> Iterator[Record]:
        return read_prompts_file(self._path, self._task, self._columns)

    def _is_document(self, record: Record) -> bool:
        """Those of a text file fill a prompt that has one column, whatever its name."""
        return self._template is not None and list(record.values) == ["text"] and len(self._columns) == 1

    def _prompt(self, record: Record) -> Prompt:
        return _prompt(record, self._encoder, self._content(record))

    def _content(self, record: Record) -> str | Pair | Chat:
        if self._template is None:
            content = self._drafter.draft(record).content
            if isinstance(content, Chat) and content.messages and content.messages[-1]["role"] == "assistant":
                return content._replace(messages=content.messages[:-1])
            return content
        if self._is_document(record):
            record = record._replace(values={self._columns[0]: record.values["text"]})
        return Pair(self._template.fill({column: cell_text(record, column) for column in self._columns}), "")


def _encoder(task: TaskConfig, key: str, tokenizer: "PreTrainedTokenizerBase") -> Encoder:
    return Encoder(tokenizer, task, key)


def _prompt(record: Record, encoder: Encoder, content: str | Pair | Chat, reference: str | None = None) -> Prompt:
    if not (tokens := encoder.prompt(record.place, content)):
        raise UserError(f"{record.place}: the prompt is empty, so there is nothing to continue. Fill or remove it.")
    return Prompt(record, tokens, reference)
