"""Each task's loss and other scores on its eval examples: before, during and after training, and for `polymoe eval`."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from polymoe.config import Config, TrainConfig
from polymoe.data import Sample, Task, TokenStore
from polymoe.data.prompts import eval_prompts
from polymoe.data.token_store import json_digest
from polymoe.evaluation.evaluate import evaluate
from polymoe.evidence.changes import ExampleScores, TaskExamples
from polymoe.models.language_model import LanguageModel
from polymoe.ranks.failures import on_first_rank
from polymoe.run.evaluate.predictions import LOSS_KEYS, SHORTFALL_KEYS, Predictor, Scorer, write_predictions
from polymoe.run.model_spec import ModelSpec
from polymoe.run.train.batches import eval_microbatches
from polymoe.run.train.loss import TaskLosses, hidden_states, score_targets

# Examples are packed this many at a time, so that an eval set may exceed memory.
_WINDOW = 2048


# `loss`, the mean over targets or None; `examples`; `tokens`, which counts targets; and the scores of generation.
TaskScore = dict[str, Any]
Scores = dict[str, TaskScore]
# Each example's summed loss, and its number of targets.
_Losses = list[tuple[float, int]]


class Evaluation(NamedTuple):
    """`before.examples[task]["loss"].change_to(after.examples[task]["loss"])` has a paired interval."""

    scores: Scores
    examples: TaskExamples


class TaskEvaluator:
    """Evaluates every task's loss, and the answers of those that have a `generate` section."""

    def __init__(self, config: Config, spec: ModelSpec, tasks: Sequence[Task], run_code: bool = True) -> None:
        self._config, self._tasks = config, tasks
        self._generating: dict[int, tuple[Predictor, Scorer]] = {}
        for task_id, task in enumerate(tasks):
            source = config.tasks[task.name]
            if (settings := source.generate) is not None and len(task.eval):
                prompts = eval_prompts(task.name, source, task.eval, spec.tokenizer, spec.stop_tokens)
                scorer = Scorer(settings, f"tasks.{task.name}.generate", run_code)
                self._generating[task_id] = Predictor(prompts, settings, spec), scorer
        self.generates = bool(self._generating)

    def evaluate(self, model: LanguageModel, settings: TrainConfig, predictions: Path) -> Evaluation:
        """All ranks call this together, and each gets the whole result. Rank 0 writes the predictions file."""
        losses, scores, examples = _task_losses(model, self._tasks, settings), Scores(), TaskExamples()
        for task in self._tasks:
            sums_N, targets_N = np.array(losses[task.name], np.float64).reshape(-1, 2).T
            scores[task.name] = _score(losses[task.name]) | _shortfall(task.eval)
            examples[task.name] = {"loss": ExampleScores(self._digests[task.name], sums_N, targets_N.astype(np.int32))}
        for name, (generated, correct) in self._score_answers(model, predictions).items():
            scores[name] |= generated
            if correct:
                examples[name]["exact_match"] = ExampleScores(self._answers_digest(name), np.array(correct))
        return Evaluation(scores, examples)

    def _score_answers(self, model: LanguageModel, predictions: Path) -> dict[str, tuple[TaskScore, list[bool]]]:
        """Returns each generating task's scores, and which of its answers match exactly."""
        if not self.generates:
            return {}
        answered = [(*parts, parts[0].generate(model, task_id)) for task_id, parts in self._generating.items()]

        def score() -> dict[str, tuple[TaskScore, list[bool]]]:
            lines = (
                predictor.line(prompt, reply) | {"reference": prompt.reference} | scorer.judge(prompt, reply.answer)
                for predictor, scorer, replies in answered
                for prompt, reply in zip(predictor.prompts, replies, strict=True)
            )
            write_predictions(predictions, lines)  # first, so that they outlast a faulty metric
            found = {}
            for predictor, scorer, replies in answered:
                prompts, texts = predictor.prompts, [reply.answer for reply in replies]
                found[predictor.task] = scorer.scores(prompts, texts), scorer.correct(prompts, texts)
            return found

        return on_first_rank(model.parallel.mesh.world, "scoring the predictions", score)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {task.name: _tokens_digest(task.eval) for task in self._tasks}

    def _answers_digest(self, task: str) -> str:
        """Answers that were cut or judged by other rules do not compare."""
        settings = self._config.tasks[task].generate
        assert settings is not None
        return json_digest([self._digests[task], settings.max_new_tokens, settings.stop, settings.answer_pattern])


class RunScores:
    """The scores with which a run began, and those of its weights as they are now, if they have been evaluated."""

    def __init__(self) -> None:
        self.first: Scores | None = None
        self.current: Scores | None = None

    def add(self, scores: Scores) -> None:
        self.first, self.current = self.first or scores, scores

    def outdate(self) -> None:
        self.current = None

    def forget(self, tasks: Sequence[str]) -> None:
        """These tasks have other eval examples by now, so their earlier scores do not compare."""
        if tasks and self.first:
            self.first, self.current = self.first | {name: {"loss": None} for name in tasks}, None

    def before_and_after(self, trained: Collection[str]) -> dict[str, Any]:
        """Returns each task's part of the run's summary."""
        assert self.first is not None
        assert self.current is not None
        return {
            name: _before_and_after(self.first[name], score) | ({} if name in trained else {"trained": False})
            for name, score in self.current.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"scores_before": self.first, "scores": self.current}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.first, self.current = state["scores_before"], state["scores"]


def _tokens_digest(store: TokenStore) -> str:
    """Unlike the store's fingerprint, it leaves out the source's other records."""
    digest = hashlib.sha256(store.lengths.tobytes())
    for example in store:
        digest.update(example.tokens.tobytes() + example.labels.tobytes() + example.is_target.tobytes())
    return digest.hexdigest()


def _task_losses(model: LanguageModel, tasks: Sequence[Task], settings: TrainConfig) -> dict[str, _Losses]:
    """Examples go by their numbers, counted through all tasks, and their tokens stay on disk."""
    starts = list(accumulate((len(task.eval) for task in tasks), initial=0))

    def predict(numbers: list[int]) -> _Losses:
        owners = [bisect_right(starts, number) - 1 for number in numbers]
        samples = [Sample(t, n, tasks[t].eval[n - starts[t]]) for t, n in zip(owners, numbers, strict=True)]
        return _example_losses(model, samples, settings)

    def metric(losses: _Losses, _: list[int]) -> dict[str, _Losses]:
        return {task.name: losses[a:b] for task, (a, b) in zip(tasks, pairwise(starts), strict=True)}

    return evaluate(predict, range(starts[-1]), metric, batch_size=_WINDOW, model=model.module)


def _example_losses(model: LanguageModel, samples: list[Sample], settings: TrainConfig) -> _Losses:
    sums = []
    for batch in eval_microbatches(samples, model, settings):
        ids, scored = batch.example_ids.unique(), batch.scored_in(model.own_tokens)
        losses, on_device = TaskLosses(len(ids), model.device), scored.to(model.device)
        by_example = replace(on_device, task_ids=torch.searchsorted(ids, scored.example_ids)).to(model.device)
        score_targets(model, hidden_states(model, on_device), by_example, losses)
        sums.append((ids.tolist(), losses))
    over_ranks = model.parallel.mesh.tensor.sum
    by_id = {id_: loss for ids, losses in sums for id_, loss in zip(ids, losses.read(over_ranks), strict=True)}
    return [by_id[sample.example_id] for sample in samples]


def _score(losses: _Losses) -> TaskScore:
    total, targets = sum(loss for loss, _ in losses), sum(targets for _, targets in losses)
    return {"loss": total / targets if targets else None, "examples": len(losses), "tokens": targets}


def _shortfall(store: TokenStore) -> TaskScore:
    """Counts what a score does not cover, if anything."""
    counts = store.num_truncated, store.num_dropped
    return dict(zip(SHORTFALL_KEYS, counts, strict=True)) if any(counts) else {}


def generation_scores(score: TaskScore) -> dict[str, float | None]:
    """A score that is not finite comes back from a checkpoint as None."""
    return {name: value for name, value in score.items() if name not in LOSS_KEYS}


def eval_metrics(scores: Scores, trained: Collection[str]) -> dict[str, float]:
    """`eval/loss` chooses the best checkpoint, so it leaves out watched tasks. It weighs the others equally: by
    targets, one task with long answers would decide."""
    losses = {name: score["loss"] for name, score in scores.items() if score["loss"] is not None}
    counted = [loss for name, loss in losses.items() if name in trained]
    return (
        ({"eval/loss": sum(counted) / len(counted)} if counted else {})
        | {f"eval/loss/{name}": loss for name, loss in losses.items()}
        | {f"eval/{key}/{name}": score[key] for name, score in scores.items() for key in generation_scores(score)}
    )


def _before_and_after(before: TaskScore, after: TaskScore) -> dict[str, Any]:
    """A resumed run may have scores that it did not start with."""
    scores = {name: {"before": before.get(name), "after": value} for name, value in generation_scores(after).items()}
    shortfall = {key: after[key] for key in SHORTFALL_KEYS if key in after}
    return {"before": before["loss"], "after": after["loss"]} | shortfall | ({"scores": scores} if scores else {})
