"""Opens a model, a run or an export for a conversation, and has it answer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import shorten

import torch

from polymoe.config import Config, HubSource, TaskConfig, load_config
from polymoe.data.chat import Reply
from polymoe.data.task_source import TaskSource
from polymoe.errors import UserError, brief, suggest
from polymoe.models.generation import Sampler, end_tokens
from polymoe.models.language_model import LanguageModel
from polymoe.run.chat.conversation import Conversation
from polymoe.run.forecast.fixed_weights import load_within_memory
from polymoe.run.forecast.out_of_memory import naming_full_memory
from polymoe.run.session import open_session
from polymoe.store.folder import RunFolder

_ANSWER_TOKENS, _REASONED_ANSWER_TOKENS = 1024, 8192
_SETTINGS = ("train.device", "train.precision", "train.backend", "train.seed")
_MODEL_SETTINGS = ("model.quantize", "model.tokenizer")  # a run has its own
_TASK = "chat"

Note = Callable[[str], None]


class Assistant:
    def __init__(
        self, model: LanguageModel, conversation: Conversation, max_new_tokens: int | None, note: Note
    ) -> None:
        self.conversation, self._device, self._note = conversation, model.device, note
        self._ends = conversation.end_tokens | end_tokens(model)
        self._vocab_size = model.module.config.get_text_config().vocab_size
        self._sampler = Sampler(model, self._ends)
        usual = _REASONED_ANSWER_TOKENS if conversation.may_reason else _ANSWER_TOKENS
        self._max_new_tokens = max_new_tokens or model.module.generation_config.max_new_tokens or usual

    def answer(
        self, message: str, place: str, show: Callable[[Reply], None], is_stopped: Callable[[], bool] = lambda: False
    ) -> str | None:
        """`show` gets each new piece of text. Returns a note for the user if the answer was cut or not kept."""
        prompt, forgotten = self.conversation.ask(message, place, self._max_new_tokens)
        if (largest := max(prompt.tokens)) >= self._vocab_size:
            raise UserError(
                f"{place}: has the token {largest}, but the model's vocab_size is {self._vocab_size}. Use the model's "
                "own tokenizer."
            )
        if forgotten:
            oldest = f"{forgotten} oldest exchanges are" if forgotten > 1 else "oldest exchange is"
            self._note(f"The model's context is full, so the {oldest} forgotten.")
        context, stream = self.conversation.context, self.conversation.stream(prompt)
        budget = min(self._max_new_tokens, context - len(prompt.tokens)) if context else self._max_new_tokens

        def is_finished(tokens: list[int]) -> bool:
            if tokens[-1] in self._ends:
                return True
            show(stream.advance(tokens))
            return is_stopped()

        with naming_full_memory("answering", self._device, lambda _: "Have a shorter conversation."):
            written = self._sampler.write(prompt.tokens, budget, is_finished)
        tokens = written[:-1] if written[-1] in self._ends else written
        rest, reply = stream.finish(tokens)
        show(rest)
        if (reply.answer or not is_stopped()) and not self.conversation.remember(message, reply, tokens):
            return "The chat template cannot hold this answer, so the exchange is left out of the history."
        if len(tokens) < budget:
            return None
        cause = "--max-new-tokens allows more" if budget == self._max_new_tokens else "The model's context is full"
        part = "reasoning" if reply.reasoning and not reply.answer else "answer"
        return f"The {part} was cut at {budget:,} tokens. {cause}."


def open_assistant(
    source: str,
    overrides: Sequence[str],
    note: Note,
    *,
    system: str | None = None,
    task: str | None = None,
    think: bool | None = None,
    best: bool = False,
    max_new_tokens: int | None = None,
) -> Assistant:
    """`note` is told how the model is asked, where that is not plain from the arguments."""
    folder = RunFolder(Path(source))
    run = folder.path if folder.is_run() else None
    if best and run is None:
        raise UserError(
            f"--best: {source} is not a run folder, so it has no checkpoints to choose from. Drop the flag."
        )
    config = _config(source, overrides, is_run=run is not None)
    with open_session(config, run, best) as session:
        tasks = {} if run is None else load_config(folder.config).tasks
        name = _choose_task(task, tasks, list(session.spec.experts_by_task))
        trained = tasks.get(name)
        own_system = None if trained is None else trained.system
        conversation = Conversation(session.spec, trained, own_system if system is None else system, task is not None)
        if think is not None and not conversation.switch_reasoning(think) and conversation.may_reason != think:
            flag = "--think" if think else "--no-think"
            raise UserError(f"{flag}: the model has no chat template with a switch for reasoning. Drop the flag.")
        model = load_within_memory(session, [name])

    def way_of(task: TaskConfig) -> tuple[object, ...]:
        return system is None and task.system, task.chat, not conversation.has_turns and task.prompt

    if task is None and len(set(map(way_of, tasks.values()))) > 1:
        note(f"The model is asked as in the task {name!r}. --task chooses among {', '.join(tasks)}.")
    if own_system and system is None:
        note(f"The system prompt is that of training: {shorten(own_system, 200)}")
    if think is None and trained and _switch_reasoning_as_trained(conversation, trained, name, config.cache):
        note(f"Reasoning is switched {'on' if conversation.may_reason else 'off'}, as it was in training.")
    if not conversation.has_turns:
        cause = f"The task {name!r} uses" if session.spec.tokenizer.chat_template else "The model has"
        note(f"{cause} no chat template, so each line is continued on its own, without history.")
    if "seed" in config.train.model_fields_set:
        torch.manual_seed(config.train.seed)
    else:
        torch.seed()
    model.module.eval()
    return Assistant(model, conversation, max_new_tokens, note)


def _switch_reasoning_as_trained(conversation: Conversation, task: TaskConfig, name: str, cache: Path) -> bool:
    """Records set the template's switch, so the task's first ones are read. Returns whether that changed anything."""
    before = conversation.may_reason
    if conversation.has_turns and task.train is not None and not isinstance(task.train, HubSource):
        with suppress(UserError):  # a run can be used without its data
            first = [raw for raw in TaskSource(task, name, "train", cache).first if not raw.is_empty]
            chats = [raw for raw in first if not isinstance(raw.content, str)]
            if chats and any(map(conversation.lets_reason, chats)) != before:
                conversation.switch_reasoning(not before)
    return conversation.may_reason != before


def _config(source: str, overrides: Sequence[str], is_run: bool) -> Config:
    """A config needs a task, whose records nothing here reads."""
    if not Path(source).is_dir() and (Path(source).exists() or source.startswith((".", "/"))):
        found = "is a file" if Path(source).exists() else "does not exist"
        raise UserError(f"{source}: {found}. Give a hub name, or the folder of a model, a run or an export.")
    allowed = _SETTINGS if is_run else _SETTINGS + _MODEL_SETTINGS
    for override in overrides:
        if override.partition("=")[0] not in allowed:
            raise UserError(
                f"{brief(override)}: not a setting for a chat with this model. Give KEY=VALUE for one of "
                f"{', '.join(allowed)}. Messages come from standard input."
            )
    return load_config({"model": {"path": source}, "tasks": {_TASK: {"train": "chat.jsonl"}}}, overrides)


def _choose_task(asked: str | None, tasks: Mapping[str, TaskConfig], with_experts: Sequence[str]) -> str:
    """By default it is the trained task that is most like a plain chat."""
    known = with_experts or list(tasks)
    if asked is not None and asked not in known:
        fix = suggest(asked, known) if known else "Only a run, or a model with experts_by_task, has any. Use --system."
        raise UserError(f"--task: the model has no task {asked!r}. {fix}")
    if asked is None and len(with_experts) > 1:
        raise UserError(f"--task: the model has other experts for each of {', '.join(with_experts)}. Choose one.")
    if asked is not None or with_experts:
        return asked or with_experts[0]

    def distance(name: str) -> tuple[bool, ...]:
        task = tasks[name]
        return task.is_watched, task.text is not None, not task.chat, task.system is not None

    return min(tasks, key=distance, default=_TASK)
