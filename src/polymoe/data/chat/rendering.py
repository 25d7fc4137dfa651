"""Runs the tokenizer's chat template, and gives it tools, calls and reasoning in the form that it takes."""

from datetime import datetime
from functools import cached_property, lru_cache
from inspect import signature
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from polymoe.data.chat import probes
from polymoe.data.chat.messages import REASONING, REASONING_KEYS, Chat, Message
from polymoe.data.codec import restore_escapes
from polymoe.data.records import as_json
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would change the tokens from one day to the next. transformers passes no
# functions to a template, so a macro put before it takes the place of `strftime_now`.
_DATE = datetime(2025, 1, 1)
_DATE_FIELDS = {"%-d": "1"} | {f"%{code}": _DATE.strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTxXyYzZ"}


class _CallForm(NamedTuple):
    needs_ids: bool = False
    without_content: bool = False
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
        """The result is empty if the template refuses."""
        try:
            return self.render(chat, prompt=prompt)
        except UserError:
            return ""

    @cached_property
    def renders_tools(self) -> bool:
        return probes.TOOL in self.attempt(Chat("", [probes.QUESTION], probes.TOOLS), prompt=True)

    @property
    def renders_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def calls_by_name_only(self) -> bool:
        """A template that never looks at arguments is for a model that writes none at inference."""
        text = self._try(_written_for([probes.QUESTION, probes.CALL], _CallForm()), None)
        return "arguments" not in self.source and probes.FUNCTION in text and probes.VALUE not in text

    @cached_property
    def _takes_bare_tools(self) -> bool:
        nested, bare = (self._try([probes.QUESTION], tools) for tools in (probes.TOOLS, _bare(probes.TOOLS)))
        return probes.TOOL not in nested and probes.TOOL in bare

    @cached_property
    def _call_form(self) -> _CallForm | None:
        """It is the first form that shows a call's name, its arguments encoded once, and then its result."""
        tools = _bare(probes.TOOLS) if self._takes_bare_tools else probes.TOOLS
        forms = [_CallForm(*choices) for choices in product((False, True), repeat=3)]
        texts = {form: self._try(_written_for([probes.QUESTION, probes.CALL], form), tools) for form in forms}
        working = [form for form in forms if probes.FUNCTION in texts[form]]
        python, twice = str(probes.ARGUMENTS), as_json(as_json(probes.ARGUMENTS))

        def faults(form: _CallForm) -> tuple[bool, ...]:
            answered = self._try(_written_for([probes.QUESTION, probes.CALL, probes.RESULT], form), tools)
            text = texts[form]
            return probes.VALUE not in text, twice in text, python in text, probes.RETURNED not in answered

        best = min(working, key=faults, default=None)
        return best if best and (probes.VALUE in texts[best] or self.calls_by_name_only) else None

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
            if form.without_content and not message["content"]:
                del message["content"]  # not None, which only some releases of transformers pass to the template
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0)} | message
        written.append(message)
    return written


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
