"""Transcripts to tokens and targets."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from polymoe.data.chat.spans import Span
from polymoe.data.chat.template import Transcript
from polymoe.data.codec import TextCodec, Tokens
from polymoe.data.store import Example


def chat_examples(transcripts: list[Transcript], codec: TextCodec) -> Iterator[tuple[Example, int]]:
    """Each with the length of its prompt. That is tokenised alone, as at inference."""
    texts = [transcript.prompt for transcript in transcripts]
    prompts = codec.tokenize(texts)
    answers = codec.tokenize_after(texts, [transcript.written + transcript.rest for transcript in transcripts])
    ids, added = codec.added.ids, set(codec.added.ids.values())
    for transcript, prompt, answer in zip(transcripts, prompts, answers, strict=True):
        tokens, last = prompt.ids + answer, len(prompt.ids) - 1
        for _ in range(transcript.written.count(transcript.stop)):
            last = tokens.index(ids[transcript.stop], last + 1)
        turns = [*_in_tokens(transcript.earlier, prompt, added), Span(len(prompt.ids), last, transcript.stop)]

        is_target, ends = np.zeros(len(tokens), bool), dict[int, int]()
        for start, end, stop in turns:
            ends.pop(start, None)  # a turn that the next one continues has no stop
            is_target[start : end + 1], ends[end] = True, ids[stop]
        yield Example(np.array(tokens), is_target, ends), len(prompt.ids)


def _in_tokens(spans: list[Span], tokens: Tokens, added: set[int]) -> Iterator[Span]:
    """A token across an edge is the turn's, unless it is an added one that has taken in some white space."""
    offsets = tokens.encoding.offsets if spans else []

    def token_at(place: int, unless_added: bool) -> int:
        index = bisect_right(offsets, place, key=itemgetter(1))
        is_across = index < len(offsets) and offsets[index][0] < place
        return index + (is_across and (tokens.ids[index] in added) == unless_added)

    return (Span(token_at(span.start, True), token_at(span.end, False), span.stop) for span in spans)
