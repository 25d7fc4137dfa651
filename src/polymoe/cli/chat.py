"""The input and output of `polymoe chat`, on a terminal or through pipes. Standard output has only the answers."""

import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from polymoe.data.chat import Reply
from polymoe.errors import UserError
from polymoe.run.chat.assistant import Assistant, open_assistant

# A terminal would obey these, also one at the end of a pipe.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CLEAR = "/clear"


def chat(source: str, overrides: Sequence[str], **options: Any) -> None:
    if sys.stdin is None or sys.stdout is None:
        raise UserError("chat: standard input or output is closed. Run it in a terminal, or give it pipes.")
    assistant = open_assistant(source, overrides, _note, **options)
    if sys.stdin.isatty():
        _talk(assistant)
        return
    for number, line in enumerate(sys.stdin.buffer, start=1):
        place = f"standard input, line {number}"
        if (message := _message(line, place)).strip():
            _answer(assistant, message, place, lambda piece: _write(sys.stdout, piece.answer))


def _talk(assistant: Assistant) -> None:
    if sys.stdout.isatty():
        with suppress(ImportError):  # Windows has its own editing of lines
            import readline  # noqa: F401
    _note(f"Ctrl-C stops an answer, {_CLEAR} forgets the conversation, and Ctrl-D leaves.")
    while True:
        try:
            message = _message(_typed(), "your message")
        except KeyboardInterrupt:
            _note("")
            continue
        except EOFError:
            _note("")
            return
        except UserError as error:
            _note(f"error: {error}")
            continue
        if message.strip() == _CLEAR:
            assistant.conversation.clear()
        elif message.strip():
            try:
                with _stopping_at_ctrl_c() as is_stopped:
                    _answer(assistant, message, "your message", _WithReasoning().show, is_stopped)
            except UserError as error:  # loading has taken too long to end over one message
                _note(f"error: {error}")
            _note("")


def _typed() -> bytes:
    """`input` edits a line only if it may write its prompt to standard output."""
    if not sys.stdout.isatty():
        _write(sys.stderr, "> ")
        if not (line := sys.stdin.buffer.readline()):
            raise EOFError
        return line
    try:
        return input("> ").encode(sys.stdin.encoding, "surrogateescape")
    except UnicodeDecodeError as error:
        return error.object


def _message(line: bytes, place: str) -> str:
    try:
        text = line.decode(sys.stdin.encoding)
    except UnicodeDecodeError as error:
        found = f"the byte {line[error.start]:#04x}"
    else:
        if "\0" not in text:
            return text.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
        found = "a zero byte, as UTF-16 has"
    raise UserError(f"{place}: found {found}, so this is not {sys.stdin.encoding} text. Convert it to that.")


def _answer(
    assistant: Assistant,
    message: str,
    place: str,
    show: Callable[[Reply], None],
    is_stopped: Callable[[], bool] = lambda: False,
) -> None:
    cut = assistant.answer(message, place, show, is_stopped)
    _write(sys.stdout, "\n")
    if cut is not None:
        _note(cut)


class _WithReasoning:
    """Shows one reply, whose reasoning goes to standard error."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def show(self, piece: Reply) -> None:
        if piece.reasoning:
            _write(sys.stderr, piece.reasoning if self._is_reasoning else f"Reasoning: {piece.reasoning}")
            self._is_reasoning = True
        if piece.answer and self._is_reasoning:
            _write(sys.stderr, "\n\n")
            self._is_reasoning = False
        _write(sys.stdout, piece.answer)


@contextmanager
def _stopping_at_ctrl_c() -> Iterator[Callable[[], bool]]:
    """The answer stops between two tokens, which leaves the cache whole. A second Ctrl-C ends the command."""
    is_stopped = False

    def stop(*_: object) -> None:
        nonlocal is_stopped
        is_stopped = True
        signal.signal(signal.SIGINT, before)

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, stop)
    try:
        yield lambda: is_stopped
    finally:
        signal.signal(signal.SIGINT, before)


def _note(text: str) -> None:
    _write(sys.stderr, f"{text}\n")


def _write(stream: IO[str], text: str) -> None:
    stream.write(_CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text))
    stream.flush()
