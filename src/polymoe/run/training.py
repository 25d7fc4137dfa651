"""`polymoe.train`: checks all that it can, opens the run folder, and runs the loop."""

import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch

from polymoe.config import Config, ConfigLike, dump_yaml, load_config
from polymoe.data import Task, summarize
from polymoe.models.architecture import require_moe
from polymoe.models.correction import store_biases_as_buffers
from polymoe.report import write_report
from polymoe.run.allocator import reusing_memory
from polymoe.run.callbacks import Callback
from polymoe.run.display import Display, open_display, plain_console
from polymoe.run.learner import Learner
from polymoe.run.loop import Loop
from polymoe.run.monitoring import build_monitor, check_watch
from polymoe.run.optimizer import trainable
from polymoe.run.resume import require_same_config, require_same_data
from polymoe.run.routers import check_correction, check_task_sets
from polymoe.run.saved_model import save_definition
from polymoe.run.setup import Blueprint, Placement
from polymoe.run.signals import deferred_signals
from polymoe.run.trackers import Trackers, require_wandb
from polymoe.store.files import write_text, write_versioned
from polymoe.store.folder import RunFolder


def train(config: ConfigLike, *, callbacks: Sequence[Callback] = (), quiet: bool = False) -> dict[str, Any]:
    """Trains as `config` says, a YAML file's path or a dict, and returns the summary. Calling it again resumes.

    Raises `UserError` for a mistake in the config or the data. Ctrl-C and SIGTERM first save a checkpoint, then
    raise `KeyboardInterrupt` and `SystemExit`. With `quiet`, messages go only to the run's log.
    """
    config = load_config(config)
    placement = Placement.choose(config.train)
    blueprint = Blueprint.read(config.model, config.train.seed)
    require_moe(blueprint.architecture)
    check_watch(config.monitor, blueprint)
    check_task_sets(config)
    check_correction(config.train, blueprint)
    if config.wandb.project is not None:
        require_wandb()
    with nullcontext() if quiet else plain_console(sys.stderr).status("Reading and tokenising the tasks"):
        tasks = blueprint.tasks(config)

    folder = RunFolder(config.output)
    gpus = [placement.device] if placement.device.type == "cuda" else []
    with folder.claimed(), open_display(folder.log, quiet) as display, torch.random.fork_rng(gpus), torch.enable_grad():
        loop = _prepare(config, blueprint, placement, tasks, folder, display)
        first_step = loop.state.step + 1 if loop.state.step else 0
        folder.metrics.rewind(first_step - 1)
        with closing(Trackers(config, folder, first_step)) as trackers:
            callbacks = [display, trackers, *callbacks]
            for callback in callbacks:
                callback.on_start(loop.state)
            with deferred_signals(loop.state.stop) as signals, reusing_memory():
                loop.run(callbacks)
                if signals:
                    display.print(f"Interrupted after step {loop.state.step}. Run the same command to resume.")
        summary = loop.summary()
        write_versioned(folder.summary, summary)
        report = write_report([folder.path])
        for callback in callbacks:
            callback.on_end(loop.state, summary)
        display.show_findings(loop.state.monitor.findings(), report)
    return summary


def _prepare(
    config: Config, blueprint: Blueprint, placement: Placement, tasks: list[Task], folder: RunFolder, display: Display
) -> Loop:
    checkpoint = folder.checkpoints.last()
    if checkpoint is not None:
        require_same_config(folder, config)
        require_same_data(checkpoint, tasks)
        checkpoint.verify()
    display.print(summarize(tasks, blueprint.tokenizer))

    names, settings, module = list(config.tasks), config.train, blueprint.build(placement.base_dtype(config.model))
    if settings.correction_rate:
        store_biases_as_buffers(module)
    model = placement.place(module, names)
    monitor, mode = build_monitor(model, names, config.monitor, tokens=settings.tokens_per_step, seed=settings.seed)
    loop = Loop(config, Learner(model, settings, names, monitor), tasks, folder, display.print)
    total, learning = (sum(map(torch.numel, w)) for w in (model.module.parameters(), trainable(model.module).values()))
    display.print(
        f"{type(model.module).__name__} on {placement}: {len(model.blocks)} MoE layers of "
        f"{model.blocks[0].num_experts} experts. Training {learning:,} of {total:,} parameters."
    )
    display.print(mode)
    if not model.can_pack:
        display.print("This family cannot keep packed documents apart, so each row holds one example.")

    if checkpoint is None:
        save_definition(folder, model.module, blueprint.tokenizer)
    else:
        loop.restore(checkpoint)
        display.print(f"Resuming after step {checkpoint.step}.")
    folder.checkpoints.prune(config.checkpoint.keep)
    write_text(folder.config, dump_yaml(config.model_dump(mode="json")))
    return loop
