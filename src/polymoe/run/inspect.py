"""`polymoe inspect`: the monitor's diagnosis of fixed weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from polymoe.config import Config, dump_yaml
from polymoe.data import Sample, Task
from polymoe.errors import UserError
from polymoe.evidence.findings import findings
from polymoe.evidence.intervals import MIN_BLOCKS
from polymoe.evidence.sums import MAX_BLOCKS
from polymoe.models.architecture import require_moe
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.step import standing_refusals
from polymoe.ranks.failures import failing_together
from polymoe.report.page import write_own_report
from polymoe.run.checkpoint.resume import require_same_on_all_ranks
from polymoe.run.evaluate.commands import with_kept_defaults
from polymoe.run.output.console import Display, open_display
from polymoe.run.session import ModelSource, joined
from polymoe.run.train.batches import count_targets, own_microbatches
from polymoe.run.train.loop import reusing_memory
from polymoe.run.train.monitoring import build_monitor, check_watch
from polymoe.run.train.step import Learner
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.files import atomic, discard, naming_full_disk, write_text
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_evidence, is_report, is_run_config, require_free


def inspect(config: Config, run: Path | None = None, best: bool = False) -> Path:
    """Diagnoses the config's tasks on its own model, or on a checkpoint of `run`. Returns the report's path.

    Call it on every rank. Only rank 0 writes results, so hosts need no shared folder.
    """
    with (
        joined(config) as world,
        naming_full_disk(run or config.output),
        open_display(None, quiet=False) as display,
        ExitStack() as claim,
    ):
        with failing_together(world, "checking the config and tokenising"):
            source = ModelSource(config, run, best)
            config = with_kept_defaults(config, source)
            saved, spec = source.saved, source.spec
            if not config.monitor.watch:
                require_moe(spec.architecture)
            check_watch(config.monitor, spec)
            with display.waiting("Reading and tokenising the tasks"):
                tasks = spec.tasks(config)
            steps = _plan_steps(tasks, config)
        require_same_on_all_ranks(config, tasks, world)
        name = "start" if saved is None else saved.checkpoint.path.name
        source.require_same_on_all_ranks()

        folder = RunFolder((RunFolder(config.output) if saved is None else saved.folder).inspection / name)
        with failing_together(world, "opening the inspection's folder"):
            if world.rank == 0:
                claim.enter_context(folder.claimed())
                folder.require_own_files()
                require_free(folder.path / MONITOR_FILE, is_evidence)
            display.log.move_to(folder.log)
        with reusing_memory():
            with display.waiting():
                model = source.place(list(config.tasks))
            display.print(
                f"Inspecting the {'weights' if spec.settings.lora is None else 'LoRA adapters'} of "
                f"{type(model.module).__name__.removeprefix('FSDP')} on {source.placement}: "
                f"{sum(map(_tokens, steps)):,} tokens in {len(steps)} steps."
            )
            _diagnose(model, config, steps, folder, display)
    return folder.report


def _diagnose(
    model: LanguageModel, config: Config, steps: Sequence[Sequence[Sample]], folder: RunFolder, display: Display
) -> None:
    world, every_step = model.parallel.mesh.world, config.monitor.model_copy(update={"every": 1})
    tokens = max(map(_tokens, steps))
    monitor, mode = build_monitor(model, list(config.tasks), every_step, tokens=tokens, seed=config.train.seed)
    for refusal in standing_refusals(monitor.catalog):
        raise UserError(refusal)
    display.print(mode)
    # The monitor has noted which weights would train, and gets their gradients without a `.grad` for each.
    model.module.requires_grad_(False)
    settings = config.train.model_copy(update={"balance_coefficient": 0.0, "correction_rate": 0.0})
    learner = Learner(model, settings, monitor.tasks, monitor)
    with failing_together(world, "preparing the inspection's folder"):
        if world.rank == 0:
            for stale, is_own in ((folder.path / MONITOR_FILE, is_evidence), (folder.report, is_report)):
                require_free(stale, is_own)
                discard(stale)
            folder.metrics.rewind(-1)
            write_text(folder.config, dump_yaml(config.model_dump(mode="json")), is_run_config)

    torch.manual_seed(config.train.seed + world.rank)
    for step, samples in enumerate(display.track(steps), start=1):
        losses = learner.backward(own_microbatches(samples, model, settings), auxiliary=False)
        metrics = {key.replace("train/", "inspect/", 1): value for key, value in losses.items()}
        # A step's loss is a mean over its own targets. Their number must not sway the norms or the evidence.
        result = monitor.finish(loss_scale=_targets(steps[0]) / _targets(samples))
        with failing_together(world, "saving the evidence"):
            if world.rank == 0:
                folder.metrics.append(step, metrics | result.metrics())
                with atomic(folder.path / MONITOR_FILE, is_evidence) as draft:
                    monitor.history.save(draft)

    with failing_together(world, "writing the report"):
        if world.rank == 0:
            diagnosis = write_own_report(folder).diagnosis
            assert diagnosis is not None
            display.show_findings([finding.text for finding in findings(diagnosis)], folder.report)


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.example) for sample in samples)


def _targets(samples: Sequence[Sample]) -> int:
    return max(count_targets(samples), 1)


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
