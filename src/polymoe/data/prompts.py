"""Records to prompts for generation: a task's eval examples without their responses, or a file of unlabelled ones."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from polymoe.config import TaskConfig
from polymoe.data.chat import Chat, Reply, ReplyFormat, is_answer
from polymoe.data.encode import Encoder
from polymoe.data.examples import Draft, Drafter, cell_text
from polymoe.data.readers import open_source, read_prompts_file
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


class Prompts:
    """One task's, and the way back from what a model writes after them."""

    def __init__(
        self, name: str, task: TaskConfig, tokenizer: "PreTrainedTokenizerBase", stop_tokens: Collection[int]
    ) -> None:
        self.task, self.items = name, list[Prompt]()
        self._encoder = Encoder(tokenizer, task, f"tasks.{name}", stop_tokens=stop_tokens)
        self._stop_tokens = {*stop_tokens, tokenizer.eos_token_id} - {None}

    @property
    def end_tokens(self) -> set[int]:
        if all(prompt.reply_format is None for prompt in self.items):
            return self._stop_tokens
        return self._stop_tokens | {self._encoder.template.added.ids[name] for name in self._encoder.template.stops}

    def reply(self, prompt: Prompt, tokens: Sequence[int]) -> Reply:
        """Without special tokens."""
        if prompt.reply_format is None:
            return Reply(self._encoder.text_codec.plain(self._encoder.text_codec.decode(tokens)))
        codec = self._encoder.chat_codec
        return Reply(*map(codec.plain, prompt.reply_format.read(codec.decode(tokens))))

    def prompt(self, record: Record, draft: Draft, *, is_answered: bool) -> Prompt:
        """What asks for the draft's last answer, or if it is not answered, for what comes next."""
        self._encoder.check(draft)
        content, reply_format = self._encoder.content(draft), None
        if isinstance(content, Chat):
            codec = self._encoder.chat_codec
            text, reference, reply_format = self._last_turn(content) if is_answered else self._next_turn(content)
            tokens = codec.tokenize([text])[0].ids
        else:
            codec = self._encoder.text_codec
            text, reference = (content, "") if isinstance(content, str) else content
            tokens = next(codec.tokenize_whole([text]))
        if not tokens:
            raise UserError(f"{record.place}: the prompt is empty, so there is nothing to continue. Fill or remove it.")
        return Prompt(record, tokens, codec.plain(reference) if is_answered else None, reply_format)

    def _last_turn(self, chat: Chat) -> tuple[str, str, ReplyFormat]:
        transcript, answer = self._encoder.template.transcribe(chat), [*filter(is_answer, chat.messages)][-1]
        # The turn is read as a prediction is, which leaves out its reasoning and keeps its calls.
        written = transcript.reply_format.read(transcript.written.removesuffix(transcript.stop)).answer
        reference = answer["content"] if answer["content"].strip() == written.strip() else written
        return transcript.prompt, reference, transcript.reply_format

    def _next_turn(self, chat: Chat) -> tuple[str, str, ReplyFormat]:
        """An answer at the end is written anew."""
        ends_with_answer = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        text, reply_format = self._encoder.template.prompt(chat.until(-1) if ends_with_answer else chat)
        return text, "", reply_format


def eval_prompts(
    name: str,
    task: TaskConfig,
    examples: TokenStore,
    tokenizer: "PreTrainedTokenizerBase",
    stop_tokens: Collection[int] = (),
) -> Prompts:
    """One for each of the task's eval `examples`. In a conversation, the last assistant turn is the reference."""
    key, side = f"tasks.{name}", "train" if task.eval is None else "eval"
    drafter, prompts = Drafter(task, key), Prompts(name, task, tokenizer, stop_tokens)
    source = open_source(getattr(task, side), task, f"{key}.{side}", drafter.columns)
    numbers = examples.record_numbers()
    wanted = set(numbers)
    for number, record in enumerate(islice(source.records(), numbers[-1] + 1)):
        # The first record settles the layout.
        if number in wanted or not number:
            draft = drafter.draft(record)
            if isinstance(draft.content, str) and draft.content:
                raise UserError(f"{key}.generate: the task has documents, which have no answer to score. Remove it.")
            if number in wanted:
                prompts.items.append(prompts.prompt(record, draft, is_answered=True))
    return prompts


def read_prompts(
    path: Path,
    tasks: Mapping[str, TaskConfig],
    name: str | None,
    tokenizer: "PreTrainedTokenizerBase",
    by_task: bool,
    stop_tokens: Collection[int] = (),
) -> Prompts:
    """Every record of the file, written as the named task writes its prompts, or else the task that fits the file.

    With `by_task`, the model treats tasks differently even if their prompts are the same.
    """
    if name is not None and name not in tasks:
        raise UserError(f"--task: the config has no task {name!r}. {suggest(name, tasks)}")
    fitting, errors = [], []
    for candidate in tasks if name is None else [name]:
        try:
            prompts = Prompts(candidate, tasks[candidate], tokenizer, stop_tokens)
            fitting.append(_Unlabelled(path, tasks[candidate], prompts))
        except UserError as error:
            errors.append(str(error))
    if not fitting:
        hint = " The file fits none of the tasks; --task NAME shows what another lacks." if len(set(errors)) > 1 else ""
        raise UserError(errors[0] + hint)
    if len(fitting) > 1:
        fitting = [each for each in fitting if each.is_in_own_layout()] or fitting
    if any(by_task or other.style != fitting[0].style for other in fitting[1:]):
        names = ", ".join(other.prompts.task for other in fitting)
        raise UserError(f"{path}: fits the prompts of several tasks ({names}). Choose one with --task NAME.")
    return fitting[0].read()


class _Unlabelled:
    """A file as one task would read it. Creating it checks the first record."""

    def __init__(self, path: Path, task: TaskConfig, prompts: Prompts) -> None:
        self.prompts, self._path, self._task = prompts, path, task
        self.style = task.model_dump(exclude={"train", "eval", "holdout", "weight", "response"})
        self._drafter = Drafter(task, f"tasks.{prompts.task}", is_answered=False)
        self._columns = self._drafter.columns
        first = next(self._records(), None)
        if first is None:
            raise UserError(f"{path}: holds no records. Add some prompts.")
        self._prompt(first)
        self._layout = self._drafter.layout(first)

    def is_in_own_layout(self) -> bool:
        """A task that names no column reads any known layout, but a file in another than its own is hardly for it."""
        if self._columns or not isinstance(self._task.train, Path):
            return True
        with suppress(UserError):  # predicting needs no training data
            own = next(open_source(self._task.train, self._task, "", ()).records(), None)
            return own is None or self._drafter.layout(own) == self._layout
        return True

    def read(self) -> Prompts:
        items = self.prompts.items = [self._prompt(record) for record in self._records()]
        if len(items) == 1 and self._is_document(only := items[0].record) and "\n" in cell_text(only, "text"):
            logger.warning("%s holds one prompt of several lines. Blank lines separate prompts.", self._path)
        return self.prompts

    def _records(self) -> Iterator[Record]:
        return read_prompts_file(self._path, self._task, self._columns)

    def _is_document(self, record: Record) -> bool:
        """Those of a text file fill a prompt that has one column, whatever its name."""
        return self._task.prompt is not None and list(record.values) == ["text"] and len(self._columns) == 1

    def _prompt(self, record: Record) -> Prompt:
        named = (
            record._replace(values={self._columns[0]: record.values["text"]}) if self._is_document(record) else record
        )
        return self.prompts.prompt(record, self._drafter.draft(named), is_answered=False)
