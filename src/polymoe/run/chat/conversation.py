"""A conversation's history, and its tokens as a task's examples would have them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from polymoe.config import TaskConfig
from polymoe.data.chat import Reply
from polymoe.data.chat.messages import REASONING, Message
from polymoe.data.encode import Encoder
from polymoe.data.examples import ColumnTemplate, ExampleBuilder, RawExample
from polymoe.data.prompts import Prompt, Prompts, make_prompt
from polymoe.data.records import Record, utf8
from polymoe.errors import UserError
from polymoe.run.chat.streaming import ReplyStream
from polymoe.run.model_spec import ModelSpec

_KEY = "chat"
_SWITCHES = ("enable_thinking", "thinking")


class Conversation:
    """Without a chat template there are no turns, so each message is asked alone.

    Args:
        trained: the run's task in whose way the model is asked.
        system: the system prompt, or nothing.
        fills_prompt: whether each message goes into that task's `prompt` although there are turns.
    """

    def __init__(
        self, spec: ModelSpec, trained: TaskConfig | None = None, system: str | None = None, fills_prompt: bool = False
    ) -> None:
        self.has_turns = bool(spec.tokenizer.chat_template) and (trained is None or trained.chat)
        self.context = spec.context
        self._history: list[Message] = []
        self._variables: dict[str, bool] = {}
        # Without turns, a task's prompt has the format that a chat template would supply.
        prompt = (trained and (fills_prompt or not self.has_turns) and trained.prompt) or ""
        prompt = prompt if len(set(ColumnTemplate(prompt, _KEY).columns)) == 1 else "{text}"
        self._template = ColumnTemplate(prompt, _KEY)
        layout: Any = {"messages": "messages"} if self.has_turns else {"prompt": prompt, "response": "", "chat": False}
        utf8(system or "", "--system")
        task = TaskConfig(train=Path(), system=system or None, special_tokens="text", **layout)
        self._builder = ExampleBuilder(task, _KEY, is_answered=False)
        self._encoder = Encoder(spec.tokenizer, task, _KEY, stop_tokens=spec.stop_tokens)
        # A template that refuses a system prompt says so here, before the weights load.
        first = self._prompt("Hello", "--system" if system else _KEY, [])
        self.end_tokens = Prompts(_KEY, [first], self._encoder).end_tokens
        self.may_reason = _may_reason(first)

    def switch_reasoning(self, is_on: bool) -> bool:
        """Returns whether the template has such a switch."""
        prompts = []
        for value in (not is_on, is_on):
            self._variables = dict.fromkeys(_SWITCHES, value)
            prompts.append(self._prompt("Hello", _KEY, []))
        self.may_reason = _may_reason(prompts[1])
        return prompts[0].tokens != prompts[1].tokens

    def lets_reason(self, example: RawExample) -> bool:
        """Tells whether training asks for this example's answer with a prompt that allows reasoning."""
        return _may_reason(make_prompt(self._encoder, Record(example.place, {}), example, is_answered=True))

    def ask(self, message: str, place: str, max_new_tokens: int) -> tuple[Prompt, int]:
        """Returns the prompt, and how many of the oldest exchanges were forgotten to leave room for an answer."""
        for forgotten in range(len(self._history) // 2 + 1):
            prompt = self._prompt(message, place, history := self._history[2 * forgotten :])
            if not self.context or len(prompt.tokens) + min(max_new_tokens, self.context // 4) <= self.context:
                break
        if self.context and len(prompt.tokens) >= self.context:
            raise UserError(
                f"{place}: the prompt has {len(prompt.tokens):,} tokens, which fill the model's context of "
                f"{self.context:,}. Shorten the message."
            )
        self._history = history
        return prompt, forgotten

    def stream(self, prompt: Prompt) -> ReplyStream:
        return ReplyStream(
            self._encoder.chat_codec if self.has_turns else self._encoder.text_codec, prompt.reply_format
        )

    def remember(self, message: str, reply: Reply, tokens: Sequence[int]) -> bool:
        """Returns False if the template refuses the answer, as some do if it is empty or has stray reasoning tags.

        The template decides whether earlier reasoning is shown again.
        """
        if not self.has_turns:
            return True
        answer = {"role": "assistant", "content": reply.answer}
        if reply.reasoning and self.may_reason:
            answer[REASONING] = reply.reasoning
        elif reply.reasoning:  # to this template, the tags around it are text
            answer["content"] = self._encoder.chat_codec.plain(self._encoder.chat_codec.decode(tokens))
        try:
            self._prompt("Hello", _KEY, exchange := [self._question(message), answer])
        except UserError:
            return False
        self._history += exchange
        return True

    def clear(self) -> None:
        self._history = []

    def _prompt(self, message: str, place: str, history: list[Message]) -> Prompt:
        chat = {"messages": [*history, self._question(message)], "chat_template_kwargs": self._variables}
        record = Record(place, chat if self.has_turns else {self._template.columns[0]: message})
        return make_prompt(self._encoder, record, self._builder.build(record), is_answered=False)

    def _question(self, message: str) -> Message:
        return {"role": "user", "content": self._template.fill({self._template.columns[0]: message})}


def _may_reason(prompt: Prompt) -> bool:
    return prompt.reply_format is not None and bool(prompt.reply_format.after_reasoning)
