"""Finds the leading tokens that tasks have in common, such as a system prompt, and their length in each example."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from polymoe.evidence.sums import Array

# Of each task, so many examples are looked at.
SAMPLE_SIZE = 256
# An opening is what this share of a task's examples begin with, so a few odd records do not shorten it.
_MOST = 0.8
# Fewer examples have an opening of their own, such as a second system prompt, if they share so many more tokens.
# Questions that merely start with the same words do not.
_BRANCH_TOKENS = 8
_BRANCH_SHARE = 1 / 32
_BRANCH_EXAMPLES = 4


class Text(NamedTuple):
    """Both have an entry for each token, of an example or of a microbatch."""

    tokens: Array
    predicts_target: Array

    @property
    def is_document(self) -> bool:
        """All of it is trained on, as is a chat that is given as text."""
        return bool(self.predicts_target[:1].any())

    def prompt(self) -> Array:
        """Only these tokens can be prefix. Answers that begin alike are what their tasks teach."""
        has_answer = self.predicts_target.any() and not self.is_document
        return self.tokens[: self.predicts_target.argmax()] if has_answer else self.tokens


class CommonPrefix:
    """Holds each task's openings, as far as another task has them too."""

    def __init__(self, openings: Sequence[Sequence[Array]]) -> None:
        self._openings = openings

    @classmethod
    def find(cls, samples: Sequence[Sequence[Text]]) -> Self | None:
        """Takes some examples of each task. Returns None if none of them has a prefix."""
        openings = list(map(_task_openings, samples))

        def shared(task: int, opening: Array) -> Array:
            others = (other for number, of_task in enumerate(openings) if number != task for other in of_task)
            return opening[: max((_common_length(opening, other) for other in others), default=0)]

        prefix = cls([[shared(task, opening) for opening in of_task] for task, of_task in enumerate(openings)])
        return (
            prefix if any(prefix.length(task, text) for task, texts in enumerate(samples) for text in texts) else None
        )

    def length(self, task: int, example: Text) -> int:
        tokens = example.prompt()
        length = max((_common_length(opening, tokens) for opening in self._openings[task]), default=0)
        if not example.is_document:
            return length
        # The last common token predicts one of the document's own, and one that both tasks have whole is all their own.
        return max(length - 1, 0) if length < len(tokens) else 0


def _task_openings(examples: Sequence[Text]) -> list[Array]:
    """A prompt counts once, however many answers it has."""
    prompts = (example.prompt() for example in examples)
    ordered = [np.frombuffer(data, np.int32) for data in sorted({p.astype(np.int32).tobytes() for p in prompts})]
    return list(_openings(ordered, max(_BRANCH_EXAMPLES, _BRANCH_SHARE * len(ordered)))) if ordered else []


def _openings(ordered: Sequence[Array], least: float) -> Iterator[Array]:
    """Whatever most of the sorted prompts begin with, the middle one does."""
    middle = ordered[len(ordered) // 2]
    lengths = [_common_length(middle, prompt) for prompt in ordered]
    length = sorted(lengths, reverse=True)[int(np.ceil(_MOST * len(ordered))) - 1]
    yield middle[:length]
    branches = defaultdict(list)
    for prompt, shared in zip(ordered, lengths, strict=True):
        branches[prompt[: min(shared, length) + _BRANCH_TOKENS].tobytes()].append(prompt)
    for branch in branches.values():
        if len(branch) >= least:
            yield from _openings(branch, least)


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
