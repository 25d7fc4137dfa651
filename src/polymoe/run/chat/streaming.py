"""Reads a reply while it is being written, and gives out only what later tokens will not change."""

from collections.abc import Sequence

from polymoe.data.chat import Reply, ReplyFormat
from polymoe.data.codec import TextCodec

# Any model may reason in these, whatever its template.
_OPENING, _CLOSING = "<think>", "</think>"
# The bytes of an unfinished character decode to this.
_UNFINISHED = "\ufffd"


class ReplyStream:
    """Without a `reply_format`, the tokens are plain text."""

    def __init__(self, codec: TextCodec, reply_format: ReplyFormat | None) -> None:
        self._codec, self._format, self._given = codec, reply_format, Reply("")
        self._markers: list[str] = []
        if (form := reply_format) is not None:
            self._markers = [form.header, form.before_reasoning, form.after_reasoning, form.after_answer]
            self._markers += [*form.before_answer, _OPENING, _CLOSING]

    def advance(self, tokens: Sequence[int]) -> Reply:
        """Takes all tokens so far, and returns the new text of the answer and of the reasoning."""
        text = self._codec.decode(tokens).rstrip(_UNFINISHED)
        while held := max((_begun(marker, text) for marker in self._markers), default=0):
            text = text[:-held]
        reply = self._read(text)
        if self._format is not None and reply.answer.lstrip().startswith(_OPENING):
            reply = Reply("", reply.answer.lstrip().removeprefix(_OPENING).strip())
        # What surrounds white space decides whether it belongs to the answer.
        return self._unseen(reply._replace(answer=reply.answer.rstrip()))

    def finish(self, tokens: Sequence[int]) -> tuple[Reply, Reply]:
        """Returns the last new text, and the whole reply."""
        reply = self._read(self._codec.decode(tokens))
        rest = self._unseen(reply)
        # A model that breaks its format can turn what seemed to be the answer into something else.
        return (rest if self._given.answer == reply.answer else rest._replace(answer=f"\n{reply.answer}")), reply

    def _read(self, text: str) -> Reply:
        return Reply(*map(self._codec.plain, Reply(text) if self._format is None else self._format.read(text)))

    def _unseen(self, reply: Reply) -> Reply:
        pairs = zip(self._given, reply, strict=True)
        new = Reply(*(now[len(given) :] if now.startswith(given) else "" for given, now in pairs))
        self._given = Reply(self._given.answer + new.answer, self._given.reasoning + new.reasoning)
        return new


def _begun(marker: str, text: str) -> int:
    """Returns how much of the marker, short of all, the text ends with."""
    return next((length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length])), 0)
