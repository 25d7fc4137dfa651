"""`polymoe inspect`: the monitor's diagnosis of fixed weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from polymoe.config import Config, dump_yaml
from polymoe.data import Sample, Task, microbatches
from polymoe.errors import UserError
from polymoe.models.architecture import require_moe
from polymoe.monitor.evidence import MAX_BLOCKS
from polymoe.monitor.findings import findings
from polymoe.monitor.intervals import MIN_BLOCKS
from polymoe.report import write_report
from polymoe.run.allocator import reusing_memory
from polymoe.run.display import open_display
from polymoe.run.learner import Learner
from polymoe.run.monitoring import build_monitor, check_watch
from polymoe.run.saved_model import SavedModel
from polymoe.run.setup import Blueprint, Placement
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.files import atomic, discard, write_text
from polymoe.store.folder import RunFolder


def inspect(config: Config, run: Path | None = None, best: bool = False) -> Path:
    """Diagnoses the config's tasks on its own model, or on a checkpoint of `run`. Returns the report's path."""
    placement = Placement.choose(config.train)
    saved = None if run is None else SavedModel.open(run, best)
    blueprint = Blueprint.read(config.model, config.train.seed) if saved is None else saved.blueprint
    if not config.monitor.watch:
        require_moe(blueprint.architecture)
    check_watch(config.monitor, blueprint)
    steps = _plan_steps(blueprint.tasks(config), config)
    parent = RunFolder(config.output) if saved is None else saved.folder
    folder = RunFolder(parent.inspection / ("start" if saved is None else saved.checkpoint.path.name))

    with folder.claimed(), open_display(folder.log, quiet=False) as display, reusing_memory():
        dtype = placement.base_dtype(blueprint.settings)
        model = placement.place(blueprint.build(dtype) if saved is None else saved.load(dtype), list(config.tasks))
        monitor, mode = build_monitor(
            model,
            list(config.tasks),
            config.monitor.model_copy(update={"every": 1}),
            tokens=max(map(_tokens, steps)),
            seed=config.train.seed,
        )
        # The monitor has noted which weights would train, and gets their gradients without a `.grad` for each.
        model.module.requires_grad_(False)
        settings = config.train.model_copy(update={"balance_coefficient": 0.0, "correction_rate": 0.0})
        learner = Learner(model, settings, monitor.tasks, monitor)
        weights = "weights" if blueprint.settings.lora is None else "LoRA adapters"
        display.print(
            f"Inspecting the {weights} of {type(model.module).__name__} on {placement}: "
            f"{sum(map(_tokens, steps)):,} tokens in {len(steps)} steps.\n{mode}"
        )
        for stale in (folder.path / MONITOR_FILE, folder.report):
            discard(stale)
        folder.metrics.rewind(-1)
        write_text(folder.config, dump_yaml(config.model_dump(mode="json")))
        torch.manual_seed(config.train.seed)
        for step, samples in enumerate(display.track(steps), start=1):
            sizes = {"seq_len": config.train.seq_len, "microbatch_tokens": config.train.microbatch_tokens}
            losses = learner.backward(microbatches(samples, **sizes, pack=model.can_pack), auxiliary=False)
            metrics = {key.replace("train/", "inspect/", 1): value for key, value in losses.items()}
            # A step's loss is a mean over its own targets. Their number must not sway the norms or the evidence.
            result = monitor.finish(loss_scale=_targets(steps[0]) / _targets(samples))
            folder.metrics.append(step, metrics | result.metrics())
            with atomic(folder.path / MONITOR_FILE) as draft:
                monitor.history.save(draft)
        diagnosis, report = monitor.diagnosis().without_windows(), write_report(folder.path)
        display.show_findings([finding.text for finding in findings(diagnosis)], report)
    return report


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.example) for sample in samples)


def _targets(samples: Sequence[Sample]) -> int:
    return max(sum(int(sample.example.is_target[1:].sum()) for sample in samples), 1)


def _plan_steps(tasks: Sequence[Task], config: Config) -> list[list[Sample]]:
    steps: list[list[Sample]] = []
    used, budget = 0, config.inspect.tokens
    for samples in _even_steps(tasks, config):
        used += _tokens(samples)
        if used > budget and len(steps) >= MIN_BLOCKS:
            break
        steps.append(samples)
    if (needed := sum(map(_tokens, steps))) > budget:
        raise UserError(
            f"inspect.tokens: found {budget:,}, but error bars take {MIN_BLOCKS} steps with two examples of each task, "
            f"which is {needed:,} tokens here. Raise it."
        )
    return steps


def _even_steps(tasks: Sequence[Task], config: Config) -> Iterator[list[Sample]]:
    """Equally many examples of every task that has any left, in enough steps to fill the evidence's blocks.
    No example comes twice: on fixed weights, that would pass for new evidence."""
    step_tokens = min(config.inspect.tokens / MAX_BLOCKS, config.train.tokens_per_step)
    pairs = int(step_tokens / sum(2 * task.train.lengths.mean() for task in tasks))
    size = 2 * max(min(pairs, *(len(task.train) // (2 * MAX_BLOCKS) for task in tasks)), 1)
    random = np.random.default_rng(config.train.seed)
    orders = [random.permutation(len(task.train)) for task in tasks]
    for step in range(-(-max(map(len, orders)) // size)):
        yield [
            Sample(number, example_id, task.train[example_id])
            for number, (task, order) in enumerate(zip(tasks, orders, strict=True))
            for example_id in order[step * size : (step + 1) * size].tolist()
        ]
