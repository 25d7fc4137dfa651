"""Checks that what a record holds reaches the text. Templates leave out what they have no place for, silently."""

import logging
from collections.abc import Hashable, Iterator

from polymoe.data.chat.messages import REASONING, Chat, Message
from polymoe.data.chat.rendering import Renderer
from polymoe.data.chat.spans import MessagePart, PartLocation, add_marks, read_marks
from polymoe.data.chat.turn_format import TurnFormat
from polymoe.errors import UserError

_OTHER_MODEL = "or use a model whose template has a place for it"

logger = logging.getLogger(__name__)


class OmissionCheck:
    """Marks cost a rendering. So where one chat came through whole, others of its shape need only hold their texts."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer, self._has_warned = renderer, False
        self._whole_prompts: set[Hashable] = set()
        self._whole_answers: set[Hashable] = set()

    def calls(self, chat: Chat) -> None:
        index = next((index for index, message in enumerate(chat.messages) if "tool_calls" in message), None)
        if index is None:
            return
        place = f"{chat.place}, message {index + 1}"
        if not self._renderer.renders_calls:
            raise UserError(
                f"{place}: the chat template leaves out tool calls, or their arguments. Write the call into the "
                f"content in the model's own format, with 'special_tokens: keep', {_OTHER_MODEL}."
            )
        if self._renderer.calls_by_name_only and not self._has_warned:
            logger.warning("%s: the chat template calls tools by name only, so no arguments are trained.", place)
            self._has_warned = True

    def tools(self, chat: Chat, text: str) -> None:
        for tool in chat.tools or ():
            function = tool.get("function")
            name = str(function.get("name", "")) if isinstance(function, dict) else ""
            if not self._renderer.renders_tools or (name.isascii() and name not in text):
                raise UserError(
                    f"{chat.place}: the chat template leaves out the 'tools'. Describe them in the system message "
                    f"and remove that column, {_OTHER_MODEL}."
                )

    def is_known_whole(self, asked: Chat, prompt: str) -> bool:
        """That never holds for a prompt with a turn of the assistant's, which must be located anyway."""
        return _shape(asked, asked.messages) in self._whole_prompts and _holds(prompt, asked.messages)

    def history(self, asked: Chat, locations: list[PartLocation], turns: TurnFormat, knows_reasoning: bool) -> set[int]:
        """Returns the turns that have lost their reasoning by design."""
        unseen = set()
        for part, start, end in locations:
            message = asked.messages[part.message]
            if start is not None and end is not None:
                continue
            if part.kind == "reasoning":
                by_design = knows_reasoning
            else:
                # Reasoning in tags at the start of the text, or a text beside a call, which gpt-oss takes as reasoning.
                is_preamble = "tool_calls" in message and turns.renders_text_with_calls
                by_design = part.kind == "text" and (end is not None or is_preamble)
            if message["role"] != "assistant" or not by_design:
                raise omission_error(asked, part)
            unseen.add(part.message)
        if all(message["role"] != "assistant" for message in asked.messages):
            self._whole_prompts.add(_shape(asked, asked.messages))
        return unseen

    def last_turn(self, answered: Chat, index: int, turn: str, turns: TurnFormat) -> None:
        """`turn` is the rendering of the messages from `index` on."""
        answers = answered.messages[index:]
        shape = _shape(answered, answers)
        if shape in self._whole_answers and _holds(turn, answers):
            return
        messages, parts = add_marks(answered.messages, index)
        _, locations = read_marks(self._renderer.render(answered._replace(messages=messages)), parts)
        for part, start, end in locations:
            if start is None or end is None:
                raise omission_error(answered, part, in_part=end is not None)
        if REASONING in answers[-1] and not turns.lets_reason:
            raise UserError(
                f"{answered.place}, message {index + 1}: has reasoning, but the chat template's generation prompt "
                "rules that out. Remove the reasoning, or the record's 'chat_template_kwargs' that switch it off."
            )
        self._whole_answers.add(shape)


def omission_error(chat: Chat, part: MessagePart, in_part: bool = False) -> UserError:
    message = chat.messages[part.message]
    role, calls = message["role"], message.get("tool_calls", ())
    if part.kind == "reasoning":
        lost, fix = "this turn's reasoning", "Write it into the content in the model's own format, remove it"
    elif part.kind == "call" and len(calls) > 1:
        lost, fix = f"a tool call of the {len(calls)} in this turn", "Give each call a turn of its own"
    elif part.kind == "call":
        lost, fix = "this turn's tool call", "Remove the turn's text if it has one"
    elif role == "assistant" and in_part:
        lost, fix = "the start of this turn's text, which it takes for reasoning", "Remove that part"
    elif calls:
        lost, fix = "the text beside this turn's tool call", "Remove the text"
    elif role == "developer":
        lost, fix = "this developer message", "Set the task's 'roles' to {developer: system}"
    else:
        fix = "Move it to the start or into the user's message" if role == "system" else "Give it another role"
        lost = f"this {role} message"
    return UserError(
        f"{chat.place}, message {part.message + 1}: the chat template leaves out {lost}. {fix}, {_OTHER_MODEL}."
    )


def _shape(chat: Chat, messages: list[Message]) -> Hashable:
    parts = ((m["role"], not m["content"].strip(), REASONING in m, len(m.get("tool_calls", ()))) for m in messages)
    return bool(chat.tools), str(chat.variables), *parts


def _holds(text: str, messages: list[Message]) -> bool:
    return all(part.strip() in text for message in messages for part in _texts(message))


def _texts(message: Message) -> Iterator[str]:
    yield message["content"]
    yield message.get(REASONING, "")
    yield from (call["function"]["name"] for call in message.get("tool_calls", ()))
