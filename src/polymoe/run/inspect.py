"""`polymoe inspect`: the monitor's diagnosis of fixed weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polymoe.config import Config, TrainConfig, dump_yaml
from polymoe.config.balance import BalanceConfig
from polymoe.data import Sample, Task, TokenStore
from polymoe.errors import UserError
from polymoe.evidence.diagnosis import Diagnosis, diagnose
from polymoe.evidence.history import History
from polymoe.evidence.intervals import MIN_BLOCKS
from polymoe.evidence.sums import MAX_BLOCKS, Array
from polymoe.models.architecture import require_moe
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.budget import StepSize
from polymoe.monitor.monitor import Monitor
from polymoe.monitor.result import StepResult
from polymoe.monitor.step import standing_refusals
from polymoe.ranks.collectives import Ranks
from polymoe.report.page import write_run_report
from polymoe.run.forecast.fixed_weights import fitted_passes, load_within_memory
from polymoe.run.placement import reusing_memory
from polymoe.run.session import Session, open_session
from polymoe.run.train.batches import local_microbatches
from polymoe.run.train.monitoring import build_monitor, check_watch, choose_modes, common_prefix
from polymoe.run.train.step import ForwardBackward
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.files import atomic, discard, naming_full_disk, write_text
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_evidence, is_report, is_run_config, require_free


def inspect(config: Config, run: Path | None = None, best: bool = False) -> Path:
    """Diagnoses the config's tasks on its own model, or on a checkpoint of `run`. Returns the report's path.

    Call it on every rank. Only rank 0 writes results, so hosts need no shared folder.
    """
    with (
        open_session(config, run, best, gradients=True) as session,
        naming_full_disk(run or config.output),
        ExitStack() as claim,
    ):
        config, spec, saved = session.config, session.spec, session.saved
        with session.together("checking the config"):
            if not config.monitor.watch:
                require_moe(spec.architecture)
            check_watch(config.monitor, spec)
        steps = _plan_steps(tasks := session.read_tasks(), config)
        parent, name = (saved.folder, saved.checkpoint.path.name) if saved else (RunFolder(config.output), "start")
        folder = RunFolder(parent.inspection / name)
        with session.together("opening the inspection's folder"):
            if session.world.rank == 0:
                claim.enter_context(folder.claimed())
                folder.require_own_files()
                require_free(folder.path / MONITOR_FILE, is_evidence)
            session.console.log.move_to(folder.log)
        with reusing_memory():
            model = load_within_memory(session, list(config.tasks))
            session.console.print(
                f"Inspecting the {'weights' if spec.settings.lora is None else 'LoRA adapters'} of "
                f"{type(model.module).__name__.removeprefix('FSDP')} on {session.placement}: "
                f"{sum(map(_tokens, steps)):,} tokens in {len(steps)} steps."
            )
            if spec.start and not saved:
                session.console.print(spec.start.description)
            if watched := [task.name for task in tasks if task.is_watched]:
                session.console.print(f"Not trained, and so inspected on eval examples: {', '.join(watched)}.")
            stores, tokens = list(map(_inspected, tasks)), max(map(_tokens, steps))
            monitor, size = _build_monitor(session, model, stores, tokens)
            with fitted_passes(session, "inspecting", stores, tokens, size) as settings:
                session.console.print(f"A microbatch has up to {settings.microbatch_tokens:,} tokens.")
                _diagnose(session, model, monitor, settings, steps, folder)
    return folder.report


def inspect_to_json(config: Config, run: Path | None = None, best: bool = False) -> dict[str, Any] | None:
    """Inspects, and returns on rank 0 what `--json` prints."""
    report = inspect(config, run, best)
    if Ranks.world().rank > 0:
        return None
    return _figures(diagnose(History.load(report.parent / MONITOR_FILE), single_experts=False)) | {
        "report": str(report)
    }


def _figures(diagnosis: Diagnosis) -> dict[str, Any]:
    tasks, prefix = diagnosis.tasks, diagnosis.prefix
    unknown_TT, zero_T = np.full((len(tasks),) * 2, np.nan), np.zeros(len(tasks), int)

    def by_task(values: Array) -> dict[str, Any]:
        return dict(zip(tasks, map(by_task, values) if values.ndim > 1 else values.tolist(), strict=True))

    own = next(iter(diagnosis.of_kind("all")), None)
    figures: dict[str, Any] = {}
    for suffix, comparison in (("", own), ("_with_prefix", prefix.whole if own and prefix else own)):
        for name in ("cosine", "low", "high", "verdict"):
            values_TT = unknown_TT if comparison is None else getattr(comparison, name)
            if name != "cosine":  # a task is not tested against itself
                values_TT = np.where(np.eye(len(tasks), dtype=bool), None, values_TT)  # type: ignore[call-overload]
            figures[name + suffix] = by_task(values_TT)
    divergences = [layer.divergence for layer in diagnosis.routing[None].layers.values()]
    return figures | {
        "prefix_tokens": by_task(np.array(prefix.tokens) if prefix else zero_T),
        "prefix_share": by_task((prefix.share if prefix else zero_T * 1.0) if own else unknown_TT[0]),
        "routing_divergence": by_task(np.mean(divergences or [unknown_TT], axis=0)),
        "examples": by_task(np.array(diagnosis.examples)),
        "steps": diagnosis.steps,
    }


def _build_monitor(
    session: Session, model: LanguageModel, stores: Sequence[TokenStore], tokens: int
) -> tuple[Monitor, int]:
    """Also returns the bytes that it keeps in a step of so many tokens."""
    config = session.config
    every_step = config.monitor.model_copy(update={"every": 1})
    prefix, seed = common_prefix(stores), config.train.seed
    monitor, mode = build_monitor(model, list(config.tasks), every_step, tokens=tokens, seed=seed, prefix=prefix)
    for refusal in standing_refusals(monitor.catalog):
        raise UserError(refusal)
    session.console.print(mode)
    step = StepSize(len(config.tasks), tokens, model.choices_per_token, prefix is not None)
    return monitor, sum(part.size for part in choose_modes(monitor.catalog, step, every_step, BalanceConfig()))


def _diagnose(
    session: Session,
    model: LanguageModel,
    monitor: Monitor,
    settings: TrainConfig,
    steps: Sequence[Sequence[Sample]],
    folder: RunFolder,
) -> None:
    config, console = session.config, session.console
    # The monitor has noted which weights would train, and gets their gradients without a `.grad` for each.
    model.module.requires_grad_(False)
    settings = settings.model_copy(update={"balance_coefficient": 0.0, "correction_rate": 0.0})
    forward_backward = ForwardBackward(model, settings, monitor.tasks, monitor)

    def clear_folder() -> None:
        for stale, is_own in ((folder.path / MONITOR_FILE, is_evidence), (folder.report, is_report)):
            require_free(stale, is_own)
            discard(stale)
        folder.metrics.rewind(-1)
        write_text(folder.config, dump_yaml(config.model_dump(mode="json")), is_run_config)

    def save(step: int, losses: dict[str, float], result: StepResult) -> None:
        metrics = {key.replace("train/", "inspect/", 1): value for key, value in losses.items()}
        folder.metrics.append(step, metrics | result.metrics())
        with atomic(folder.path / MONITOR_FILE, is_evidence) as draft:
            monitor.history.save(draft)

    def report() -> None:
        console.show_conclusions(write_run_report(folder), folder.report)

    session.on_first_rank("preparing the inspection's folder", clear_folder)
    torch.manual_seed(config.train.seed + session.world.rank)
    for step, samples in enumerate(console.track(steps), start=1):
        batches = local_microbatches(samples, model, settings, monitor.salt_of_halves())
        losses = forward_backward(batches, auxiliary=False)
        # A step's loss is a mean over its own targets. Their number must not sway the norms or the evidence.
        result = monitor.finish(loss_scale=_targets(steps[0]) / _targets(samples))
        session.on_first_rank("saving the evidence", partial(save, step, losses, result))
    session.on_first_rank("writing the report", report)


def _inspected(task: Task) -> TokenStore:
    return task.eval if task.is_watched else task.train


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.example) for sample in samples)


def _targets(samples: Sequence[Sample]) -> int:
    return max(sum(int(sample.example.is_target[1:].sum()) for sample in samples), 1)


def _plan_steps(tasks: Sequence[Task], config: Config) -> list[list[Sample]]:
    steps: list[list[Sample]] = []
    used, budget = 0, config.inspect.tokens
    for samples in _even_steps(list(map(_inspected, tasks)), config):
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


def _even_steps(stores: Sequence[TokenStore], config: Config) -> Iterator[list[Sample]]:
    """Yields equally many examples of every task that has any left, in enough steps to fill the evidence's blocks.
    No example comes twice: on fixed weights, that would pass for new evidence."""
    step_tokens = min(config.inspect.tokens / MAX_BLOCKS, config.train.tokens_per_step)
    pairs = int(step_tokens / sum(2 * store.lengths.mean() for store in stores))
    size = 2 * max(min(pairs, *(len(store) // (2 * MAX_BLOCKS) for store in stores)), 1)
    random = np.random.default_rng(config.train.seed)
    orders = [random.permutation(len(store)) for store in stores]
    for step in range(-(-max(map(len, orders)) // size)):
        yield [
            Sample(number, example_id, store[example_id])
            for number, (store, order) in enumerate(zip(stores, orders, strict=True))
            for example_id in order[step * size : (step + 1) * size].tolist()
        ]
