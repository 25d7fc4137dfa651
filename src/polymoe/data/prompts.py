"""Records to prompts for generation: a task's eval examples without their responses, or a file of unlabelled ones."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat, ChatTemplate, Reply, ReplyFormat, is_answer
from polymoe.data.encode import Encoder
from polymoe.data.examples import ExampleBuilder, RawExample, cell_text
from polymoe.data.readers import open_prompts, open_source
from polymoe.data.records import Record
from polymoe.data.token_store import TokenStore
from polymoe.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class Prompt(NamedTuple):
    record: Record
    tokens: list[int]
    reference: str | None
    reply_format: ReplyFormat | None  # of a chat


class Prompts(NamedTuple):
    """One task's prompts, and the way back from what a model writes after them."""

    task: str
    items: list[Prompt]
    encoder: Encoder

    @property
    def end_tokens(self) -> set[int]:
        if all(prompt.reply_format is None for prompt in self.items):
            return self.encoder.stop_tokens
        template = self.encoder.template
        return self.encoder.stop_tokens | {template.added.ids[name] for name in template.stops}

    def reply(self, prompt: Prompt, tokens: Sequence[int]) -> Reply:
        """The reply has no special tokens."""
        if prompt.reply_format is None:
            return Reply(self.encoder.text_codec.plain(self.encoder.text_codec.decode(tokens)))
        codec = self.encoder.chat_codec
        return Reply(*map(codec.plain, prompt.reply_format.read(codec.decode(tokens))))


def eval_prompts(
    name: str,
    task: TaskConfig,
    examples: TokenStore,
    tokenizer: "PreTrainedTokenizerBase",
    stop_tokens: Collection[int] = (),
) -> Prompts:
    """Each of the task's eval `examples` gets a prompt. In a chat, the last assistant turn is the reference."""
    key, side = f"tasks.{name}", "train" if task.eval is None else "eval"
    builder, encoder = ExampleBuilder(task, key), Encoder(tokenizer, task, key, stop_tokens=stop_tokens)
    source = open_source(getattr(task, side), task, f"{key}.{side}", builder.columns)
    wanted, items = set(examples.kept_rows.tolist()), []  # without documents, each row is one record
    for number, record in enumerate(islice(source.records(), max(wanted) + 1)):
        # The first record settles the layout.
        if number in wanted or not number:
            raw = builder.build(record)
            if isinstance(raw.content, str) and raw.content:
                raise UserError(f"{key}.generate: the task has documents, which have no answer to score. Remove it.")
            if number in wanted:
                items.append(make_prompt(encoder, record, raw, is_answered=True))
    return Prompts(name, items, encoder)


def read_prompts(
    path: Path,
    tasks: Mapping[str, TaskConfig],
    name: str | None,
    tokenizer: "PreTrainedTokenizerBase",
    by_task: bool,
    stop_tokens: Collection[int] = (),
) -> Prompts:
    """Every record of the file is written as the named task writes its prompts, or else the task that fits the file.

    With `by_task`, the model treats tasks differently even if their prompts are the same.
    """
    if name is not None and name not in tasks:
        raise UserError(f"--task: the config has no task {name!r}. {suggest(name, tasks)}")
    fitting, errors = [], []
    for candidate in tasks if name is None else [name]:
        try:
            encoder = Encoder(tokenizer, tasks[candidate], f"tasks.{candidate}", stop_tokens=stop_tokens)
            fitting.append(_PromptsFile(path, candidate, tasks[candidate], encoder))
        except UserError as error:
            errors.append(str(error))
    if not fitting:
        hint = " The file fits none of the tasks; --task NAME shows what another lacks." if len(set(errors)) > 1 else ""
        raise UserError(errors[0] + hint)
    if len(fitting) > 1:
        fitting = [each for each in fitting if each.has_training_layout()] or fitting
    if any(by_task or other.style != fitting[0].style for other in fitting[1:]):
        names = ", ".join(other.name for other in fitting)
        raise UserError(f"{path}: fits the prompts of several tasks ({names}). Choose one with --task NAME.")
    return fitting[0].read()


def make_prompt(encoder: Encoder, record: Record, raw: RawExample, *, is_answered: bool) -> Prompt:
    """The prompt asks for the example's last answer, or if it is not answered, for what comes next."""
    encoder.check(raw)
    content, reply_format = encoder.content(raw), None
    if isinstance(content, Chat):
        codec = encoder.chat_codec
        text, reference, reply_format = (_last_turn if is_answered else _next_turn)(encoder.template, content)
        tokens = codec.tokenize([text])[0].ids
    else:
        codec = encoder.text_codec
        text, reference = (content, "") if isinstance(content, str) else content
        tokens = next(codec.tokenize_whole([text]))
    if not tokens:
        raise UserError(f"{record.place}: the prompt is empty, so there is nothing to continue. Fill or remove it.")
    return Prompt(record, tokens, codec.plain(reference) if is_answered else None, reply_format)


def _last_turn(template: ChatTemplate, chat: Chat) -> tuple[str, str, ReplyFormat]:
    transcript, answer = template.transcribe(chat), [*filter(is_answer, chat.messages)][-1]
    # The turn is read as a prediction is, which leaves out its reasoning and keeps its calls.
    written = transcript.reply_format.read(transcript.written.removesuffix(transcript.stop)).answer
    reference = answer["content"] if answer["content"].strip() == written.strip() else written
    return transcript.prompt, reference, transcript.reply_format


def _next_turn(template: ChatTemplate, chat: Chat) -> tuple[str, str, ReplyFormat]:
    """An answer at the end is written anew."""
    ends_with_answer = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
    text, reply_format = template.prompt(chat.until(-1) if ends_with_answer else chat)
    return text, "", reply_format


class _PromptsFile:
    """A file as one task would read it. Creating it checks the first record."""

    def __init__(self, path: Path, name: str, task: TaskConfig, encoder: Encoder) -> None:
        self._path, self.name, self._task, self._encoder = path, name, task, encoder
        self.style = task.model_dump(exclude={"train", "eval", "holdout", "weight", "max_examples", "response"})
        self._builder = ExampleBuilder(task, f"tasks.{name}", is_answered=False)
        self._columns = self._builder.columns
        self._source = open_prompts(path, task, self._columns)
        first = next(self._source.records(), None)
        if first is None:
            raise UserError(f"{path}: holds no records. Add some prompts.")
        self._prompt_for(first)
        self._layout = self._builder.layout(first)

    def has_training_layout(self) -> bool:
        """A task that names no column reads any known layout, but a file unlike its data is hardly meant for it."""
        if self._columns or not isinstance(self._task.train, Path | list):
            return True
        with suppress(UserError):  # predicting needs no training data
            trained = next(open_source(self._task.train, self._task, f"tasks.{self.name}.train", ()).records(), None)
            return trained is None or self._builder.layout(trained) == self._layout
        return True

    def read(self) -> Prompts:
        self._source.verify_archives()
        items = [self._prompt_for(record) for record in self._source.records()]
        if len(items) == 1 and self._is_document(only := items[0].record) and "\n" in cell_text(only, "text"):
            logger.warning("%s holds one prompt of several lines. Blank lines separate prompts.", self._path)
        return Prompts(self.name, items, self._encoder)

    def _is_document(self, record: Record) -> bool:
        """The documents of a text file fill a prompt that has one column, whatever its name."""
        return self._task.prompt is not None and list(record.values) == ["text"] and len(self._columns) == 1

    def _prompt_for(self, record: Record) -> Prompt:
        values = {self._columns[0]: record.values["text"]} if self._is_document(record) else record.values
        raw = self._builder.build(Record(record.place, values))
        return make_prompt(self._encoder, record, raw, is_answered=False)
