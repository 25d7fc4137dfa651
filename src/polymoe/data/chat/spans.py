"""Where the assistant's turns start and stop in a rendering, found by rendering it with a mark around each text."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from polymoe.data.chat.messages import REASONING, TOOL_ROLES, Chat, Message, is_answer
from polymoe.data.chat.turn_format import TurnFormat, shared_length
from polymoe.errors import UserError

# Letters and digits pass unchanged through JSON, trimming and whatever checks a function's name.
_MARK = re.compile(r"Zq7x(\d+)([ab])Zq")
# Templates look at the tags that a user's text starts and ends with, so marks go inside those.
_TAGS = re.compile(r"(?:\s*<[^<>\s]*>)*\s*")
_TAGS_REVERSED = re.compile(r"(?:\s*>[^<>\s]*<)*\s*")

_PartKind = Literal["text", "reasoning", "call"]


class MessagePart(NamedTuple):
    """A message's text, its reasoning, or the name in one of its calls."""

    message: int
    kind: _PartKind
    trailing: str  # what the text has after its second mark


class PartLocation(NamedTuple):
    """`start` and `end` are places in the text without marks, or None if the template left that mark out."""

    part: MessagePart
    start: int | None
    end: int | None


class Span(NamedTuple):
    """The characters from `start` to `end` are targets, and the model stops at `end`."""

    start: int
    end: int
    stop: str


class _RenderedPart(NamedTuple):
    part: MessagePart
    start: int
    end: int


def add_marks(messages: list[Message], first: int = 0) -> tuple[list[Message], list[MessagePart]]:
    """Marks the messages from `first` on. Blank texts get no marks, since templates test for those."""
    marked, parts = messages[:first], list[MessagePart]()

    def mark(text: str, index: int, kind: _PartKind, inside_tags: bool = False) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if start >= end:
            return text
        if inside_tags:
            lead, trail = _length(_TAGS, text), _length(_TAGS_REVERSED, text[::-1])
            start, end = (lead, len(text) - trail) if lead + trail < len(text) else (start, end)
        parts.append(MessagePart(index, kind, text[end:]))
        number = len(parts) - 1
        return f"{text[:start]}Zq7x{number}aZq{text[start:end]}Zq7x{number}bZq{text[end:]}"

    for index, message in enumerate(messages[first:], first):
        message = message | {"content": mark(message["content"], index, "text", message["role"] == "user")}
        if REASONING in message:
            message[REASONING] = mark(message[REASONING], index, "reasoning")
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark(call["function"]["name"], index, "call")}}
                for call in message["tool_calls"]
            ]
        marked.append(message)
    return marked, parts


def read_marks(text: str, parts: list[MessagePart]) -> tuple[str, list[PartLocation]]:
    """Returns the text without marks, and where each part first appears. A result's header may repeat a call's name."""
    places: dict[tuple[int, str], int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        places.setdefault((int(mark[1]), mark[2]), mark.start() - removed)
        removed += len(mark[0])
    locations = [
        PartLocation(part, places.get((number, "a")), places.get((number, "b"))) for number, part in enumerate(parts)
    ]
    return _MARK.sub("", text), locations


def first_messages(messages: list[Message], turns: TurnFormat) -> list[int]:
    """For each message, the first of its turn. Some templates join the answers that follow each other."""
    firsts: list[int] = []
    for index, message in enumerate(messages):
        is_joined = index and is_answer(messages[index - 1]) and is_answer(message) and turns.joins_answers
        firsts.append(firsts[-1] if is_joined else index)
    return firsts


def assistant_spans(
    chat: Chat, text: str, locations: list[PartLocation], turns: TurnFormat
) -> Iterator[tuple[int, Span | None]]:
    """Yields each stretch of the assistant's, with the first message of its turn.

    None stands for a text that the template has moved behind the result of its call. Inference has that in the prompt.
    """
    placed = [
        _RenderedPart(part, end if start is None else start, end) for part, start, end in locations if end is not None
    ]
    placed.sort(key=lambda item: item.end)
    messages, firsts = chat.messages, first_messages(chat.messages, turns)
    runs = [(index, list(run)) for index, run in groupby(placed, lambda item: firsts[item.part.message])]
    low, latest, trailing = 0, -1, ""
    for number, (index, run) in enumerate(runs):
        if messages[index]["role"] == "assistant":
            high = runs[number + 1][1][0].start if number + 1 < len(runs) else len(text)
            calls = any(item.part.kind == "call" for item in run)
            ending = turns.call_ending if calls else turns.text_ending
            if (end := _end(text, run[-1].end, high, calls, turns)) is None:
                raise UserError(
                    f"{chat.place}, message {index + 1}: the chat template does not show where this tool call ends. "
                    "Put the call's result after it, or use another template."
                )
            role, after_blank = messages[index - 1]["role"] if index else "", latest < index - 1
            if number and messages[runs[number - 1][0]]["role"] == "assistant" and not after_blank:
                role = "assistant"
            start = _start(text, low, run[0].start, role, trailing, after_blank, turns)
            yield index, None if index <= latest else Span(start, end, ending.stop)
            rest = ending.stop + ending.after_stop
            low, trailing = end + shared_length(rest, text[end : end + len(rest)]) * ending.is_rendered, ""
        else:
            low, trailing = run[-1].end, run[-1].part.trailing
        latest = max(latest, *(item.part.message for item in run))


def _start(text: str, low: int, high: int, role: str, trailing: str, after_blank: bool, turns: TurnFormat) -> int:
    """A turn starts after as much of the generation prompt as stands between `low` and the turn's first text.

    `role` and `trailing` are those of the message before. Blank messages have no marks, but have their headers.
    """
    opening, is_asked = turns.opening(role), role in ("user", *TOOL_ROLES)
    find = text.rfind if after_blank else text.find
    if text.startswith(trailing + opening.shared, low):
        low += len(trailing)
    candidates = [(opening.shared, opening)] * is_asked + [(turns.header, turns.after_user)] * bool(turns.header)
    for words, whole in candidates:
        if (at := find(words, low, high)) >= 0:
            start = at + len(words)
            return start + shared_length(whole.prompt[len(whole.shared) :], text[start:high])
    if is_asked and (length := shared_length(opening.shared, text[low:high])):
        return low + length
    return low if role == "assistant" else high


def _end(text: str, low: int, high: int, calls: bool, turns: TurnFormat) -> int | None:
    """A call that no result follows may end as a text does."""
    endings = (turns.call_ending, turns.text_ending) if calls else (turns.text_ending,)
    for ending in endings:
        if ending.landmark and (at := text.find(ending.landmark, low, high)) >= 0:
            return at + ending.offset
    closing = endings[0].closing
    if (closing or not calls) and (at := text.find(closing, low, high)) >= 0:
        return at + len(closing)
    return None if calls else low


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
