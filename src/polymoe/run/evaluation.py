"""Each task's loss on its eval examples: before, during and after training, and for `polymoe eval`."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TypedDict

import torch

from polymoe.config import Config, TrainConfig
from polymoe.data import Task, eval_samples, microbatches
from polymoe.models.language_model import LanguageModel
from polymoe.run.loss import TaskLosses, hidden_states, score_targets
from polymoe.run.saved_model import SavedModel
from polymoe.run.setup import Blueprint, Placement

# Examples are packed this many at a time, so that an eval set may exceed memory.
_WINDOW = 2048


class TaskScore(TypedDict):
    loss: float | None  # the mean over targets; None without eval examples
    examples: int
    tokens: int  # targets


Scores = dict[str, TaskScore]


@torch.no_grad()
def evaluate_tasks(model: LanguageModel, tasks: Sequence[Task], settings: TrainConfig) -> Scores:
    model.module.eval()
    losses = TaskLosses(len(tasks), model.device)
    samples = eval_samples(tasks)
    while window := list(islice(samples, _WINDOW)):
        for batch in microbatches(
            window, seq_len=settings.seq_len, microbatch_tokens=settings.microbatch_tokens, pack=model.can_pack
        ):
            batch = batch.to(model.device)
            score_targets(model, hidden_states(model, batch), batch, losses)
    return {
        task.name: TaskScore(loss=loss / targets if targets else None, examples=len(task.eval), tokens=targets)
        for task, (loss, targets) in zip(tasks, losses.read(), strict=True)
    }


def eval_metrics(scores: Scores) -> dict[str, float]:
    """`eval/loss` weighs tasks equally: by targets, one task with long answers would decide the best checkpoint."""
    losses = {f"eval/loss/{name}": score["loss"] for name, score in scores.items() if score["loss"] is not None}
    return {"eval/loss": sum(losses.values()) / len(losses), **losses} if losses else {}


def evaluate_config(config: Config, run: Path | None = None, best: bool = False) -> Scores:
    """Scores the config's tasks on its own model, or on a checkpoint of `run`."""
    placement = Placement.choose(config.train)
    saved = None if run is None else SavedModel.open(run, best)
    blueprint = Blueprint.read(config.model, config.train.seed) if saved is None else saved.blueprint
    tasks = blueprint.tasks(config, eval_only=True)
    dtype = placement.base_dtype(blueprint.settings)
    module = blueprint.build(dtype) if saved is None else saved.load(dtype)
    return evaluate_tasks(placement.place(module, list(config.tasks)), tasks, config.train)
