"""Has the model answer prompts on all ranks, scores the answers, and writes the predictions file."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from polymoe.config import GenerateConfig
from polymoe.config.yaml_text import WrittenFloat
from polymoe.data.chat import Reply
from polymoe.data.prompts import Prompt, Prompts
from polymoe.data.records import as_json
from polymoe.errors import UserError
from polymoe.evaluation.evaluate import evaluate
from polymoe.models.generation import end_tokens, generate, position_limit
from polymoe.models.language_model import LanguageModel
from polymoe.run.forecast.out_of_memory import naming_full_memory
from polymoe.run.model_spec import ModelSpec
from polymoe.run.user_code import check_callable, load_callable
from polymoe.store.files import atomic, make_folder
from polymoe.store.ownership import is_predictions

SHORTFALL_KEYS = ("examples_truncated", "examples_dropped")
# What comes with a task's loss. A metric's scores go beside them.
LOSS_KEYS = ("loss", "examples", "tokens", *SHORTFALL_KEYS)


def find_answer(text: str, pattern: str | None) -> str | None:
    """Returns the last match, since a model may name other values on its way. Of a pattern with groups, the first that
    took part."""
    if pattern is None:
        return text.strip()
    if not (matches := list(re.finditer(pattern, text))):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


class Scorer:
    """Scores one task's answers. Creating it runs the metric's file, or without `run_code` only parses it."""

    def __init__(self, settings: GenerateConfig, key: str, run_code: bool = True) -> None:
        self._pattern, self._key = settings.answer_pattern, f"{key}.metric"
        self._metric = load_callable(settings.metric, self._key) if settings.metric and run_code else None
        if settings.metric and not run_code:
            check_callable(settings.metric, self._key)
        self._matches_exactly = settings.metric is None or self._pattern is not None

    def judge(self, prompt: Prompt, text: str) -> dict[str, Any]:
        """A reference in which the pattern finds nothing is taken to be the bare answer."""
        assert prompt.reference is not None
        if not self._matches_exactly:
            return {}
        answer, expected = (find_answer(whole, self._pattern) for whole in (text, prompt.reference))
        expected = prompt.reference.strip() if expected is None else expected
        return {"answer": answer, "expected": expected, "correct": answer == expected}

    def correct(self, prompts: Sequence[Prompt], texts: list[str]) -> list[bool]:
        """The list is empty if the user's metric replaces exact match."""
        pairs = zip(prompts, texts, strict=True) if self._matches_exactly else ()
        return [self.judge(prompt, text)["correct"] for prompt, text in pairs]

    def scores(self, prompts: Sequence[Prompt], texts: list[str]) -> dict[str, float]:
        scores = {}
        if correct := self.correct(prompts, texts):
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


# Prompts are sorted by length this many batches at a time, which saves padding.
_SORTED_BATCHES = 64


class Predictor:
    """Answers one task's prompts, which it checks against the model before the weights load."""

    def __init__(self, prompts: Prompts, settings: GenerateConfig, spec: ModelSpec) -> None:
        self.task, self.prompts, self._reply = prompts.task, prompts.items, prompts.reply
        self._settings, self._tokenizer = settings, spec.tokenizer
        special = {token.content: id_ for id_, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        self._stop_tokens = prompts.end_tokens | {special[stop] for stop in settings.stop if stop in special}
        self._stop_texts = [stop for stop in settings.stop if stop not in special]

        limit, vocab_size = position_limit(spec.architecture), spec.vocab_size
        for record, tokens, *_ in self.prompts:
            if limit and len(tokens) >= limit:
                raise UserError(f"{record.place}: {len(tokens)} tokens fill the model's {limit} positions. Shorten it.")
            if max(tokens) >= vocab_size:
                raise UserError(
                    f"{record.place}: has the token {max(tokens)}, but the model's vocab_size is {vocab_size}. Use the "
                    "model's own tokenizer."
                )

    def generate(self, model: LanguageModel, task_id: int) -> list[Reply]:
        """All ranks call this together, and each gets all the answers."""
        ends, settings = self._stop_tokens | end_tokens(model), self._settings
        # A character may take four tokens, and a text's first token may decode without its space.
        tail = 4 * max(map(len, self._stop_texts), default=0) + 2

        kinds = list({prompt.reply_format: prompt for prompt in self.prompts}.values())

        def is_finished(tokens: list[int]) -> bool:
            """A stop text counts only in the answer, not in the reasoning or the template's own words."""
            if tokens[-1] in ends:
                return True
            found = [stop for stop in self._stop_texts if stop in self._decode(tokens[-tail:])]
            return any(all(stop in self._reply(kind, tokens).answer for kind in kinds) for stop in found)

        def predict(prompts: list[list[int]]) -> list[list[int]]:
            sizes = {"max_new_tokens": settings.max_new_tokens, "batch_size": settings.batch_size}
            written = generate(model, prompts, task=task_id, is_finished=is_finished, **sizes)
            return [tokens[:-1] if tokens[-1] in ends else tokens for tokens in written]

        dataset, window = [prompt.tokens for prompt in self.prompts], _SORTED_BATCHES * settings.batch_size
        with naming_full_memory("generating", model.device, lambda _: self._smaller_batches()):
            result = evaluate(predict, dataset, lambda all_, _: {"all": all_}, batch_size=window, model=model.module)
        replies = map(self._reply, self.prompts, result["all"])
        return [reply._replace(answer=self._cut(reply.answer)) for reply in replies]

    def line(self, prompt: Prompt, reply: Reply) -> dict[str, Any]:
        reasoning = {"reasoning": reply.reasoning} if reply.reasoning else {}
        return {"task": self.task, "example": prompt.record.values, "prediction": reply.answer} | reasoning

    def _smaller_batches(self) -> str:
        """Shorter answers would change the scores, which a run that they steer does not accept."""
        key, size = f"tasks.{self.task}.generate", min(self._settings.batch_size, len(self.prompts))
        if size > 1:
            return f"Set {key}.batch_size={size // 2}."
        return f"Free some memory, or lower {key}.max_new_tokens. If eval scores steer a run, that takes a new one."

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _cut(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._stop_texts if stop in text), default=None)]


def write_predictions(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    make_folder(path.parent)
    with (
        atomic(path, is_predictions) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file,
    ):
        for line in lines:
            # A table may hold NaN, which JSON cannot.
            strict = json.loads(as_json(line), parse_constant=lambda _: None, parse_float=WrittenFloat)
            file.write(as_json(strict) + "\n")
