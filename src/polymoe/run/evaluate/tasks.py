"""Each task's loss and other scores on its eval examples: before, during and after training, and for `polymoe eval`."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from polymoe.config import TrainConfig
from polymoe.data import Sample, Task, TokenStore
from polymoe.evaluation.evaluate import evaluate
from polymoe.models.language_model import LanguageModel
from polymoe.run.evaluate.predictions import LOSS_KEYS, SHORTFALL_KEYS, Exam
from polymoe.run.train.batches import packed
from polymoe.run.train.loss import TaskLosses, hidden_states, score_targets

# Examples are packed this many at a time, so that an eval set may exceed memory.
_WINDOW = 2048


# `loss`, the mean over targets or None; `examples`; `tokens`, which counts targets; and the scores of generation.
TaskScore = dict[str, Any]
Scores = dict[str, TaskScore]


def evaluate_tasks(
    model: LanguageModel, tasks: Sequence[Task], settings: TrainConfig, exam: Exam, predictions: Path
) -> Scores:
    """On all ranks together."""
    losses, generated = _task_losses(model, tasks, settings), exam.take(model, predictions)
    return {name: score | generated.get(name, {}) for name, score in losses.items()}


def _task_losses(model: LanguageModel, tasks: Sequence[Task], settings: TrainConfig) -> Scores:
    """Examples go by their numbers, counted through all tasks, and their tokens stay on disk."""
    starts = list(accumulate((len(task.eval) for task in tasks), initial=0))

    def predict(numbers: list[int]) -> list[tuple[float, int]]:
        owners = [bisect_right(starts, number) - 1 for number in numbers]
        samples = [Sample(t, n, tasks[t].eval[n - starts[t]]) for t, n in zip(owners, numbers, strict=True)]
        return _example_losses(model, samples, settings)

    def metric(losses: list[tuple[float, int]], _: list[int]) -> Scores:
        spans = zip(tasks, pairwise(starts), strict=True)
        return {task.name: _score(losses[a:b]) | _shortfall(task.eval) for task, (a, b) in spans}

    return evaluate(predict, range(starts[-1]), metric, batch_size=_WINDOW, model=model.module)


def _example_losses(model: LanguageModel, samples: list[Sample], settings: TrainConfig) -> list[tuple[float, int]]:
    """Each one's summed loss, and its number of targets."""
    sums = []
    for batch in packed(samples, model, settings):
        ids, example_RW = batch.example_ids.unique(return_inverse=True)
        losses, by_example = TaskLosses(len(ids), model.device), replace(batch, task_ids=example_RW).to(model.device)
        score_targets(model, hidden_states(model, batch.to(model.device)), by_example, losses)
        sums.append((ids.tolist(), losses))
    by_id = {id_: loss for ids, losses in sums for id_, loss in zip(ids, losses.read(), strict=True)}
    return [by_id[sample.example_id] for sample in samples]


def _score(losses: list[tuple[float, int]]) -> TaskScore:
    total, targets = sum(loss for loss, _ in losses), sum(targets for _, targets in losses)
    return {"loss": total / targets if targets else None, "examples": len(losses), "tokens": targets}


def _shortfall(store: TokenStore) -> TaskScore:
    """What a score does not cover, if anything."""
    counts = store.num_truncated, store.num_dropped
    return dict(zip(SHORTFALL_KEYS, counts, strict=True)) if any(counts) else {}


def generation_scores(score: TaskScore) -> dict[str, float | None]:
    """One that is not finite comes back from a checkpoint as None."""
    return {name: value for name, value in score.items() if name not in LOSS_KEYS}


def eval_metrics(scores: Scores) -> dict[str, float]:
    """`eval/loss` weighs tasks equally: by targets, one task with long answers would decide the best checkpoint."""
    losses = {f"eval/loss/{name}": score["loss"] for name, score in scores.items() if score["loss"] is not None}
    others = {f"eval/{key}/{name}": score[key] for name, score in scores.items() for key in generation_scores(score)}
    return {"eval/loss": sum(losses.values()) / len(losses), **losses, **others} if losses else {}


def before_and_after(before: TaskScore, after: TaskScore) -> dict[str, Any]:
    """A task's part of the run's summary. A resumed run may have scores that it did not start with."""
    scores = {name: {"before": before.get(name), "after": value} for name, value in generation_scores(after).items()}
    shortfall = {key: after[key] for key in SHORTFALL_KEYS if key in after}
    return {"before": before["loss"], "after": after["loss"]} | shortfall | ({"scores": scores} if scores else {})
