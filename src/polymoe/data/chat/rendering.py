"""Runs the tokenizer's chat template, and gives it tools, calls and reasoning in the form that it takes."""

from datetime import datetime
from functools import cached_property, lru_cache
from inspect import signature
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from polymoe.data.chat import rendering
from polymoe.data.chat.messages import REASONING, REASONING_KEYS, Chat, Message
from polymoe.data.codec import restore_escapes
from polymoe.data.records import as_json
from polymoe.errors import UserError

ASKED, ASKED_AGAIN, ANSWERED, ANSWERED_AGAIN, THOUGHT = "ZqAsked", "ZqAgain", "ZqAnswered", "ZqMore", "ZqThought"
TOOL, FUNCTION, VALUE, RETURNED = "ZqTool", "ZqFunction", "ZqValue", "ZqReturned"
ARGUMENTS = {"key": VALUE}

QUESTION: Message = {"role": "user", "content": ASKED}
NEXT_QUESTION: Message = {"role": "user", "content": ASKED_AGAIN}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": FUNCTION, "arguments": ARGUMENTS}}],
}
RESULT: Message = {"role": "tool", "content": RETURNED}
WITH_REASONING: Message = {REASONING: THOUGHT}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}
]


def after(text: str, *words: str) -> str:
    """What follows the last of the words. Empty if there is none."""
    ends = [text.rfind(word) + len(word) for word in words if word in text]
    return text[max(ends) :] if ends else ""


if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would change the tokens from one day to the next. transformers passes no
# functions to a template, so a macro put before it takes the place of `strftime_now`.
_DATE = datetime(2025, 1, 1)
_DATE_FIELDS = {"%-d": "1"} | {f"%{code}": _DATE.strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTxXyYzZ"}


class _CallForm(NamedTuple):
    needs_ids: bool = False
    null_content: bool = False
    arguments_as_text: bool = False


class Renderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._options = {*signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self._options -= {"documents"}

    @property
    def source(self) -> str:
        return str(self._tokenizer.chat_template)

    def check_variables(self, chat: Chat) -> None:
        if taken := self._options.intersection(chat.variables):
            raise UserError(f"{chat.place}: 'chat_template_kwargs' may not set {min(taken)!r}. Remove that key.")

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """With `prompt`, the text ends with the generation prompt."""
        has_calls = any("tool_calls" in message for message in chat.messages)
        form = self._call_form if has_calls else None
        tools = _bare(chat.tools) if chat.tools and self._takes_bare_tools else chat.tools
        try:
            return self._apply(chat, _written_for(chat.messages, form or _CallForm()), tools, prompt)
        except Exception as error:  # A template is a program, and fails in any way on messages it does not expect.
            raise UserError(
                f"{chat.place}: the tokenizer's chat template refuses this conversation ({error}). "
                "Change the messages to suit it, or use another tokenizer."
            ) from None

    def attempt(self, chat: Chat, *, prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(chat, prompt=prompt)
        except UserError:
            return ""

    @cached_property
    def renders_tools(self) -> bool:
        return rendering.TOOL in self.attempt(Chat("", [rendering.QUESTION], rendering.TOOLS), prompt=True)

    @property
    def renders_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def calls_by_name_only(self) -> bool:
        """A template that never looks at arguments is for a model that writes none at inference."""
        text = self._try(_written_for([rendering.QUESTION, rendering.CALL], _CallForm()), None)
        return "arguments" not in self.source and rendering.FUNCTION in text and rendering.VALUE not in text

    @cached_property
    def _takes_bare_tools(self) -> bool:
        nested, bare = (self._try([rendering.QUESTION], tools) for tools in (rendering.TOOLS, _bare(rendering.TOOLS)))
        return rendering.TOOL not in nested and rendering.TOOL in bare

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """The first in which a call's name and arguments come out, the latter encoded once, and then its result."""
        tools = _bare(rendering.TOOLS) if self._takes_bare_tools else rendering.TOOLS
        forms = [_CallForm(*choices) for choices in product((False, True), repeat=3)]
        texts = {form: self._try(_written_for([rendering.QUESTION, rendering.CALL], form), tools) for form in forms}
        working = [form for form in forms if rendering.FUNCTION in texts[form]]
        python, twice = str(rendering.ARGUMENTS), as_json(as_json(rendering.ARGUMENTS))

        def faults(form: _CallForm) -> tuple[bool, ...]:
            answered = self._try(_written_for([rendering.QUESTION, rendering.CALL, rendering.RESULT], form), tools)
            text = texts[form]
            return rendering.VALUE not in text, twice in text, python in text, rendering.RETURNED not in answered

        best = min(working, key=faults, default=None)
        return best if best and (rendering.VALUE in texts[best] or self.calls_by_name_only) else None

    def _try(self, messages: list[Message], tools: Any) -> str:
        try:
            return self._apply(Chat("", []), messages, tools, prompt=False)
        except Exception:
            return ""

    def _apply(self, chat: Chat, messages: list[Message], tools: Any, prompt: bool) -> str:
        template = _with_fixed_clock(self._tokenizer.get_chat_template(tools=tools))
        text = self._tokenizer.apply_chat_template(
            messages, tools, chat_template=template, add_generation_prompt=prompt, tokenize=False, **chat.variables
        )
        return restore_escapes(str(text))


@lru_cache
def _with_fixed_clock(template: str) -> str:
    fields = "".join(f"|replace('{field}', '{text}')" for field, text in _DATE_FIELDS.items() if field in template)
    return "{% macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro %}\n" + template


def _bare(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [tool.get("function", tool) for tool in tools]


def _written_for(messages: list[Message], form: _CallForm) -> list[Message]:
    written, unanswered = [], list[str]()
    for number, message in enumerate(messages):
        if REASONING in message:
            message = message | dict.fromkeys(REASONING_KEYS, message[REASONING])
        if calls := message.get("tool_calls"):
            # Templates match a result to its call by id. Some take only nine letters and digits.
            if form.needs_ids or len(calls) > 1:
                calls = [{"id": f"c{number:05}{index:03}"} | call for index, call in enumerate(calls)]
            unanswered = [call["id"] for call in calls if "id" in call]
            if form.arguments_as_text:
                calls = [_with_text_arguments(call) for call in calls]
            message = message | {"tool_calls": calls}
            if form.null_content and not message["content"]:
                message["content"] = None
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0)} | message
        written.append(message)
    return written


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
