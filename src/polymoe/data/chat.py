"""Renders a conversation with the tokenizer's chat template, and finds the assistant's turns in the result.

Few templates mark those turns, and many trim content or render a turn differently once another follows. So a turn is
found by rendering the whole conversation again with that turn altered: the two texts differ only inside it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from polymoe.data.messages import Message, is_answer
from polymoe.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates print today's date, which would change the tokens from one day to the next. transformers passes no
# functions to a template, so a macro put before it takes the place of `strftime_now`.
_DATE = datetime(2025, 1, 1)
_DATE_FIELDS = "".join(f"|replace('%{code}', '{_DATE.strftime('%' + code)}')" for code in "aAbBcdeFHIjmMpSTxXyYzZ")
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format|replace('%-d', '1')" + _DATE_FIELDS + " }}{% endmacro %}\n"

_MARK = "\ue000\ue001"


class Chat(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", key: str) -> None:
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))

        question = Chat(key, [{"role": "user", "content": "?"}])
        asked, prompted = self.render(question), self.render(question, add_generation_prompt=True)
        answered = self.render(Chat(key, [*question.messages, {"role": "assistant", "content": _MARK}]))
        opening, _, self._closing = answered.rpartition(_MARK)
        end_token = self._special.search(self._closing)
        self._has_end_token = end_token is not None
        self.end_of_turn = end_token[0] if end_token else self._closing.strip()
        # Whatever follows the generation prompt is the model's to write, such as a reasoning block.
        self._header = prompted[_common_prefix(asked, prompted) :] if opening.startswith(prompted) else ""

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        tools: Any = chat.tools
        try:
            text = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_FIXED_CLOCK + self._tokenizer.get_chat_template(tools=tools),
            )
        except Exception as error:  # A template is a program, and fails in any way on messages it does not expect.
            raise UserError(
                f"{chat.place}: the tokenizer's chat template refuses this conversation ({error}). "
                "Change the messages to suit it, or use another tokenizer."
            ) from None
        return str(text)

    def assistant_spans(self, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
        """Each assistant turn's place in `text`, the rendered chat: after its header, through its end of turn."""
        end = 0
        for index, message in enumerate(chat.messages):
            if not is_answer(message) or not (message["content"].strip() or message.get("tool_calls")):
                continue
            messages = [*chat.messages[:index], _altered(message), *chat.messages[index + 1 :]]
            altered = self.render(chat._replace(messages=messages))
            if altered == text:
                continue
            first_change = _common_prefix(text, altered)
            header = text.rfind(self._header, end, first_change)
            start = first_change if header < 0 else header + len(self._header)
            if message.get("tool_calls"):
                end = self._end_of_calls(chat._replace(messages=chat.messages[: index + 1]), text, first_change)
            else:
                unchanged = _common_prefix(text[first_change:][::-1], altered[first_change:][::-1])
                end = self._end_of_turn(text, len(text) - unchanged)
            yield start, end

    def _end_of_turn(self, text: str, content_end: int) -> int:
        if self._has_end_token and (token := self._special.search(text, content_end)):
            return token.end()
        return content_end + _common_prefix(text[content_end : content_end + len(self._closing)], self._closing)

    def _end_of_calls(self, chat_so_far: Chat, text: str, inside: int) -> int:
        """Tool calls follow the content, may hold special tokens, and may end with a token of their own."""
        so_far = self.render(chat_so_far)
        tokens = self._special.findall(so_far)
        if self._has_end_token and tokens and (position := text.find(tokens[-1], inside)) >= 0:
            return position + len(tokens[-1])
        return len(so_far) if text.startswith(so_far) else self._end_of_turn(text, inside)


def _altered(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message | {"content": _MARK}
    # Some templates leave out the content of a turn that calls tools.
    return message | {"content": _MARK if message["content"] else "", "tool_calls": _renamed(message["tool_calls"])}


def _renamed(calls: Any) -> Any:
    if isinstance(calls, list):
        return [_renamed(call) for call in calls]
    if isinstance(calls, dict):
        return {key: _MARK if key == "name" else _renamed(value) for key, value in calls.items()}
    return calls


def _common_prefix(a: str, b: str) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda last: a[: last + 1] != b[: last + 1])
