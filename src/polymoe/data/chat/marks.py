"""Finds every text of a conversation in its rendering at once, by rendering it with a numbered mark around each."""

import re
from typing import Literal, NamedTuple

from polymoe.data.chat.messages import REASONING, Message

# Letters and digits pass unchanged through JSON, trimming and whatever checks a function's name.
_MARK = re.compile(r"Zq7x(\d+)([ab])Zq")
# Templates look at the tags that a user's text starts and ends with, so marks go inside those.
_TAGS = re.compile(r"(?:\s*<[^<>\s]*>)*\s*")
_TAGS_REVERSED = re.compile(r"(?:\s*>[^<>\s]*<)*\s*")

Kind = Literal["text", "reasoning", "call"]


class Piece(NamedTuple):
    """A message's text, its reasoning, or the name in one of its calls."""

    message: int
    kind: Kind
    trailing: str  # what the text has after its second mark


class Found(NamedTuple):
    """`start` and `end` are places in the text without marks, or None if the template left that mark out."""

    piece: Piece
    start: int | None
    end: int | None


def add_marks(messages: list[Message], first: int = 0) -> tuple[list[Message], list[Piece]]:
    """Marks the messages from `first` on. Blank texts get no marks, since templates test for those."""
    marked, pieces = messages[:first], list[Piece]()

    def mark(text: str, index: int, kind: Kind, inside_tags: bool = False) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if start >= end:
            return text
        if inside_tags:
            lead, trail = _length(_TAGS, text), _length(_TAGS_REVERSED, text[::-1])
            start, end = (lead, len(text) - trail) if lead + trail < len(text) else (start, end)
        pieces.append(Piece(index, kind, text[end:]))
        number = len(pieces) - 1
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
    return marked, pieces


def read_marks(text: str, pieces: list[Piece]) -> tuple[str, list[Found]]:
    """The text without marks, and where each piece first appears. A result's header may repeat a call's name."""
    places: dict[tuple[int, str], int] = {}
    removed = 0
    for mark in _MARK.finditer(text):
        places.setdefault((int(mark[1]), mark[2]), mark.start() - removed)
        removed += len(mark[0])
    found = [Found(piece, places.get((number, "a")), places.get((number, "b"))) for number, piece in enumerate(pieces)]
    return _MARK.sub("", text), found


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
