"""`polymoe prune`: scores the experts, chooses a shape, writes the checkpoint, and compares it with the whole model."""

import gc
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from polymoe.config import Config, ModelConfig, ParallelConfig, TrainConfig
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.models.formats.export_check import ExportMismatch
from polymoe.models.language_model import LanguageModel
from polymoe.models.pruning.checkpoint import PrunedCheckpoint
from polymoe.models.pruning.shapes import Prunable, Shape
from polymoe.models.pruning.trial import Selection, as_pruned
from polymoe.run.evaluate.tasks import Evaluation, TaskEvaluator
from polymoe.run.forecast.fixed_weights import fitted_passes, load_within_memory
from polymoe.run.placement import reusing_memory
from polymoe.run.prune import source
from polymoe.run.prune.choice import Checked, check, score_experts, try_shapes
from polymoe.run.prune.samples import Samples, draw_samples
from polymoe.run.prune.summary import Outcome, Pruning, candidates_table
from polymoe.run.session import Session, open_session
from polymoe.run.train.batches import eval_microbatches
from polymoe.run.train.loss import hidden_states
from polymoe.store.files import filling, naming_full_disk

# A token's last hidden state in the written model may differ from the candidate's by this share, at the median. In
# bf16, rounding tips tokens over to other experts. A tensor that is cut wrongly changes it by far more.
_TOLERANCE, _BF16_TOLERANCE = 1e-3, 0.15


class _Job(NamedTuple):
    tasks: Sequence[Task]
    samples: Samples
    evaluator: TaskEvaluator
    output: Path
    draft: Path  # it becomes the output
    scratch: Path


class _Choice(NamedTuple):
    evaluation: Evaluation  # of the whole model
    whole: Checked
    selections: list[Selection]
    hidden_NH: Tensor  # what the chosen candidate gives for one example


def prune(config: Config, folder: Path, keep: float, run: Path | None = None, best: bool = False) -> Pruning:
    """Prunes the config's model, or a checkpoint of `run`, to at most `keep` of its routed experts' weights."""
    # It runs in one process. The result must still divide among the ranks that are to train it.
    alone, multiple = config.model_copy(update={"parallel": ParallelConfig()}), config.parallel.experts
    if not config.trained_tasks:
        raise UserError("tasks: none has a 'train' source, and experts are scored on training data. Give one that.")
    with (
        open_session(alone, run, best) as session,
        naming_full_disk(folder := folder.resolve()),
        reusing_memory(),
    ):
        if (foreseen := source.foresee(session)) is not None:
            foreseen.shapes_within(keep, multiple)
        session.console.print(source.describe(session))
        with filling(folder) as draft, TemporaryDirectory(dir=draft) as scratch:
            tasks, config = session.read_tasks(), session.config
            samples = draw_samples(tasks, config.prune.tokens, config.train.seed)
            job = _Job(tasks, samples, TaskEvaluator(config, session.spec, tasks), folder, draft, Path(scratch))
            try:
                pruning = _prune(session, job, keep, multiple)
            except ExportMismatch as error:
                raise UserError(f"{folder}: the model failed its check and was removed: {error}.") from error
            pruning.save(draft)
        pruning.show(session.console, folder, config.model)
    return pruning


def _prune(session: Session, job: _Job, keep: float, multiple: int) -> Pruning:
    settings, notes = session.spec.settings, []
    if source.needs_merge(session):
        session.console.print("Merging the trained weights into their base.")
        (merged := job.scratch / "whole").mkdir()
        notes = source.merge(session, merged, job.output)
        settings = ModelConfig(path=str(merged))
    prunable = source.prunable_of(settings)
    shapes, checkpoint = prunable.shapes_within(keep, multiple), PrunedCheckpoint(str(settings.path), prunable)
    source.require_room(job.output, keep * checkpoint.size, "the pruned model at least")
    if checkpoint.left_out:
        notes.append("The layers for multi-token prediction are left out, since their experts cannot be scored.")

    choice = _choose(source.on_model(session, settings), job, prunable, shapes)
    gc.collect()  # the whole model refers to itself, and must go before the pruned one loads
    shape = choice.selections[0].shape
    session.console.print(f"Writing {shape} in each layer, and evaluating the result.")
    size = checkpoint.write(job.draft, choice.selections)
    written = settings.model_copy(update={"path": str(job.draft), "config": {}})
    evaluation, checked = _measure_written(source.on_model(session, written), job, choice)
    before = Outcome(prunable.skeleton, checkpoint.size, choice.whole, choice.evaluation)
    after = Outcome(prunable.skeleton_of(shape), size, checked, evaluation)
    return Pruning(job.tasks, before, after, choice.selections, notes)


def _choose(session: Session, job: _Job, prunable: Prunable, shapes: Sequence[Shape]) -> _Choice:
    console, (scored, checked) = session.console, job.samples
    model = load_within_memory(session, [task.name for task in job.tasks])
    source.write_side_files(session.spec, model.module.generation_config, job.draft)
    family = type(model.module).__name__
    console.print(f"It is a {family}, on {session.placement}: {len(model.blocks)} MoE layers with {prunable.whole}.")
    for limit in prunable.limits():
        console.print(limit)
    with _passes(session, job) as settings:
        console.print("Evaluating the whole model.")
        before, started = job.evaluator.evaluate(model, settings, job.scratch / "whole.jsonl"), time.monotonic()
        console.print(f"Scoring the experts on {sum(map(len, scored)):,} training examples.")
        importance = score_experts(model, prunable.whole, scored, settings, console)
        console.print(f"Trying shapes on {sum(map(len, checked)):,} other training examples.")
        whole = check(model, prunable.whole, checked, settings)
        tried = try_shapes(model, prunable, importance, shapes, checked, settings, console)
        chosen = min(tried, key=lambda candidate: candidate.damage(whole))
        with as_pruned(model.module, prunable, selections := importance.select(prunable, chosen.shape)):
            hidden_NH = _hidden(model, job, settings)
    console.print(candidates_table(job.tasks, whole, tried, chosen))
    console.print("Damage is the tasks' mean rise in loss, in which a fall counts as a rise of a tenth of its size.")
    console.print(f"Scoring and choosing took {time.monotonic() - started:,.0f} s.")
    return _Choice(before, whole, selections, hidden_NH)


def _measure_written(session: Session, job: _Job, choice: _Choice) -> tuple[Evaluation, Checked]:
    model, shape = load_within_memory(session, [task.name for task in job.tasks]), choice.selections[0].shape
    with _passes(session, job) as settings:
        error_N = (_hidden(model, job, settings) - choice.hidden_NH).norm(dim=1) / choice.hidden_NH.norm(dim=1)
        # Under model.quantize, the units that are left fall into other groups, and are rounded anew.
        is_comparable = session.spec.settings.quantize is None or shape.width == choice.whole.shape.width
        tolerance = _BF16_TOLERANCE if session.placement.precision.bf16 else _TOLERANCE
        if is_comparable and not (error := float(error_N.median())) <= tolerance:
            raise ExportMismatch(
                f"its outputs differ from the candidate's by {error:.1%}. polymoe does not know how "
                f"{type(model.module).__name__} stores or uses its experts, so it cannot prune it"
            )
        evaluation = job.evaluator.evaluate(model, settings, job.scratch / "pruned.jsonl")
        return evaluation, check(model, shape, job.samples.checked, settings)


@torch.no_grad()
def _hidden(model: LanguageModel, job: _Job, settings: TrainConfig) -> Tensor:
    (batch,) = eval_microbatches(job.samples.checked[0][:1], model, settings)
    return hidden_states(model, batch.to(model.device))[: batch.num_tokens].float().cpu()


def _passes(session: Session, job: _Job) -> AbstractContextManager[TrainConfig]:
    stores = [store for task in job.tasks for store in (task.train, task.eval)]
    return fitted_passes(session, "pruning", stores, session.config.train.tokens_per_step)
