"""Where each of the assistant's turns starts and stops in a rendering. Only the template's own words are searched."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from polymoe.data.chat.marks import Found, Piece
from polymoe.data.chat.messages import TOOL_ROLES, Chat, Message, is_answer
from polymoe.data.chat.turn_format import TurnFormat, shared_length
from polymoe.errors import UserError


class Span(NamedTuple):
    """The characters from `start` to `end` are targets, and the model stops at `end`."""

    start: int
    end: int
    stop: str


class _Placed(NamedTuple):
    piece: Piece
    start: int
    end: int


def first_messages(messages: list[Message], turns: TurnFormat) -> list[int]:
    """For each message, the first of its turn. Some templates join the answers that follow each other."""
    firsts: list[int] = []
    for index, message in enumerate(messages):
        is_joined = index and is_answer(messages[index - 1]) and is_answer(message) and turns.joins_answers
        firsts.append(firsts[-1] if is_joined else index)
    return firsts


def assistant_spans(chat: Chat, text: str, found: list[Found], turns: TurnFormat) -> Iterator[tuple[int, Span | None]]:
    """Each stretch of the assistant's, with the first message of its turn.

    None stands for a text that the template has moved behind the result of its call. Inference has that in the prompt.
    """
    placed = [_Placed(piece, end if start is None else start, end) for piece, start, end in found if end is not None]
    placed.sort(key=lambda item: item.end)
    messages, firsts = chat.messages, first_messages(chat.messages, turns)
    runs = [(index, list(run)) for index, run in groupby(placed, lambda item: firsts[item.piece.message])]
    low, latest, trailing = 0, -1, ""
    for number, (index, run) in enumerate(runs):
        if messages[index]["role"] == "assistant":
            high = runs[number + 1][1][0].start if number + 1 < len(runs) else len(text)
            calls = any(item.piece.kind == "call" for item in run)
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
            low, trailing = run[-1].end, run[-1].piece.trailing
        latest = max(latest, *(item.piece.message for item in run))


def _start(text: str, low: int, high: int, role: str, trailing: str, after_blank: bool, turns: TurnFormat) -> int:
    """After as much of the generation prompt as stands between `low` and the turn's first text.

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
