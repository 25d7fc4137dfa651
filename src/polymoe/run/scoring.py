"""Scores for generated text: exact match, and a function from the user's file."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from polymoe.config import GenerateConfig
from polymoe.data.prompts import Prompt
from polymoe.errors import UserError
from polymoe.run.user_code import load_callable

SHORTFALL_KEYS = ("examples_truncated", "examples_dropped")
# What comes with a task's loss. A metric's scores go beside them.
LOSS_KEYS = ("loss", "examples", "tokens", *SHORTFALL_KEYS)


def find_answer(text: str, pattern: str | None) -> str | None:
    """The last match, since a model may name other values on its way. Of a pattern with groups, the first that took
    part."""
    if pattern is None:
        return text.strip()
    if not (matches := list(re.finditer(pattern, text))):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


class Scorer:
    """Creating it runs the metric's file, so only what is about to score may do that, never a loader."""

    def __init__(self, settings: GenerateConfig, key: str) -> None:
        self._pattern, self._key = settings.answer_pattern, f"{key}.metric"
        self._metric = None if settings.metric is None else load_callable(settings.metric, self._key)
        self._matches_exactly = settings.metric is None or self._pattern is not None

    def judge(self, prompt: Prompt, text: str) -> dict[str, Any]:
        """A reference in which the pattern finds nothing is taken to be the bare answer."""
        assert prompt.reference is not None
        if not self._matches_exactly:
            return {}
        answer, expected = (find_answer(whole, self._pattern) for whole in (text, prompt.reference))
        expected = prompt.reference.strip() if expected is None else expected
        return {"answer": answer, "expected": expected, "correct": answer == expected}

    def scores(self, prompts: Sequence[Prompt], texts: list[str]) -> dict[str, float]:
        scores = {}
        if self._matches_exactly:
            correct = [self.judge(prompt, text)["correct"] for prompt, text in zip(prompts, texts, strict=True)]
            scores["exact_match"] = sum(correct) / len(correct)
        if self._metric is not None:
            found = self._metric(list(texts), [dict(prompt.record.values) for prompt in prompts])
            scores |= self._checked(found, taken=[*LOSS_KEYS, *scores])
        return scores

    def _checked(self, found: Any, taken: list[str]) -> dict[str, float]:
        if not isinstance(found, Mapping):
            raise UserError(f"{self._key}: returned {reprlib.repr(found)}. Return a dict from names to numbers.")
        scores = {}
        for name, value in found.items():
            if not isinstance(name, str) or not name or "/" in name or name in taken:
                raise UserError(
                    f"{self._key}: returned the name {name!r}. Use one without '/', and none of {', '.join(taken)}."
                )
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(number, Real):
                raise UserError(f"{self._key}: returned {reprlib.repr(value)} for {name!r}. Return one number.")
            scores[name] = float(number)
        return scores
