"""`polymoe.train`: checks all that it can, opens the run folder, and runs the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch

from polymoe.config import ConfigLike, dump_yaml, load_config
from polymoe.data import summarize
from polymoe.evidence.findings import findings
from polymoe.models.language_model import LanguageModel
from polymoe.models.routers import store_biases_as_buffers
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.failures import failing_together
from polymoe.ranks.signals import deferred_signals
from polymoe.report.page import write_own_report
from polymoe.run.checkpoint.base_model import describe_base
from polymoe.run.checkpoint.resume import require_same_on_all_ranks
from polymoe.run.checkpoint.saved_model import (
    SavedModel,
    describe_token_rows,
    learn_untrained_tokens,
    save_model_folder,
)
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.checkpoint.task_data import describe_data
from polymoe.run.forecast.forecast import Forecast
from polymoe.run.forecast.resources import pools
from polymoe.run.output.callbacks import Callback
from polymoe.run.output.console import Display, open_display
from polymoe.run.output.trackers import Trackers
from polymoe.run.session import joined, shared_folder
from polymoe.run.train.loop import Loop, reusing_memory
from polymoe.run.train.monitoring import build_monitor, largest_step
from polymoe.run.train.plan import Plan, check_run, checkpoint_to_resume, saved_settings
from polymoe.run.train.step import Learner
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.files import naming_full_disk, write_text
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_run_config
from polymoe.store.versioned import write_versioned


def train(config: ConfigLike, *, callbacks: Sequence[Callback] = (), quiet: bool = False) -> dict[str, Any]:
    """Trains as `config` says, a YAML file's path or a dict, and returns the summary. Calling it again resumes.

    Under `torchrun` or in a process group, call it on every rank. Raises `UserError` for a mistake in the config or
    the data. Ctrl-C and SIGTERM first save a checkpoint, then raise `KeyboardInterrupt` and `SystemExit`. With
    `quiet`, messages go only to the run's log.
    """
    config = load_config(config)
    with joined(config) as world, naming_full_disk(config.output), open_display(None, quiet) as display:
        with failing_together(world, "reading the saved settings"):
            saved = None if world.rank else saved_settings(config)
        if (saved := world.broadcast(saved, "the saved settings")) is not None:
            config = saved.keep(config)
        with failing_together(world, "checking the config and tokenising"):
            plan = check_run(config, world.size, display.waiting("Reading and tokenising the tasks"))
        require_same_on_all_ranks(config, plan.tasks, world)

        gpus = [plan.placement.device] if plan.placement.device.type == "cuda" else []
        with shared_folder(config.output, world) as folder, torch.random.fork_rng(gpus), torch.enable_grad():
            display.log.move_to(folder.log)
            plan = plan._replace(config=config.model_copy(update={"output": folder.path}))
            return _run(_prepare(plan, folder, display), display, callbacks)


def _prepare(plan: Plan, folder: RunFolder, display: Display) -> Loop:
    config, placement, spec, tasks = plan.config, plan.placement, plan.spec, plan.tasks
    world, names, settings = Ranks.world(), list(config.tasks), config.train
    with failing_together(world, "finding the last checkpoint"), display.waiting("Checking the run folder"):
        checkpoint, notes = (None, []) if world.rank else checkpoint_to_resume(plan, folder, read_weights=True)
    checkpoint = world.broadcast(checkpoint, "the checkpoint to resume from")
    display.print(summarize(tasks, spec.tokenizer))
    for warning in _require_room(plan, checkpoint):
        display.print(warning)

    with display.waiting():
        if checkpoint is None:
            model = _first_model(plan)
        else:
            with failing_together(world, "verifying the checkpoint"):
                checkpoint.verify_contents(world.rank, world.size)
            model = SavedModel(folder, checkpoint, spec).place(placement, names)
    monitor, mode = build_monitor(
        model,
        names,
        config.monitor,
        tokens=largest_step(settings, tasks),
        seed=settings.seed,
        balance=config.balance,
        uses_gradients=plan.method.uses_gradients,
    )
    loop = Loop(plan, Learner(model, settings, names, monitor), folder, display.print)
    model.parallel.reshard()
    display.print(placement.describe(model.module, world.size, model.parallel.whole))
    display.print(mode)
    if note := describe_token_rows(model.module, spec.tokenizer):
        display.print(note)
    if not model.can_pack:
        display.print("This family cannot keep packed documents apart, so each row holds one example.")

    if checkpoint is not None:
        loop.restore(checkpoint)
        display.print("\n".join([f"Resuming after step {checkpoint.step}.", *notes]))
    with failing_together(world, "preparing the run folder"):
        if world.rank == 0:
            if checkpoint is None:
                save_model_folder(folder, model.module, spec, tasks)
            folder.checkpoints.prune(config.checkpoint.keep)
            loop.digests = {"base": describe_base(spec, folder, checkpoint), **describe_data(spec, tasks)}
            loop.settings = asdict(_record_settings(plan, folder, checkpoint, loop.came_to()))
    return loop


def _record_settings(plan: Plan, folder: RunFolder, checkpoint: Checkpoint | None, came_to: dict[str, Any]) -> Settings:
    """Writes the run's settings for people to read, and returns what its checkpoints keep for polymoe to check."""
    settings = Settings.given(plan.config)
    if checkpoint is not None:
        saved = Settings.read(folder, checkpoint, plan.config)
        settings = Settings(saved.as_given(plan.config), settings.defaults).adding(saved.defaults)
    settings = settings.resolving(came_to)
    write_text(folder.config, dump_yaml(settings.config), is_run_config)
    folder.note(defaults=settings.defaults)
    return settings


def _require_room(plan: Plan, checkpoint: Checkpoint | None) -> list[str]:
    """Returns the warnings. Rank 0 decides for all."""
    world = Ranks.world()
    pools_by_rank = world.gather_on_first(pools(plan.placement.device), "the other ranks' free memory")
    with failing_together(world, "estimating memory and disk"):
        forecast = None if world.rank else Forecast.make(plan, checkpoint, pools_by_rank)
        verdict = (forecast.refusal(), forecast.warnings()) if forecast else (None, [])
    refusal, warnings = world.broadcast(verdict, "rank 0 to estimate memory and disk")
    if refusal is not None:
        raise refusal
    return warnings


def _first_model(plan: Plan) -> LanguageModel:
    config, placement = plan.config, plan.placement
    module = placement.build(plan.spec)
    learn_untrained_tokens(module, plan.spec.tokenizer, plan.tasks)
    if config.train.correction_rate:
        store_biases_as_buffers(module)
    return placement.place(module, list(config.tasks))


def _run(loop: Loop, display: Display, callbacks: Sequence[Callback]) -> dict[str, Any]:
    world, state, folder, own = Ranks.world(), loop.state, loop.folder, list[Callback]([display])

    def notify(call: Callable[[Callback], None]) -> None:
        for callback in own:
            call(callback)
        for callback in callbacks:
            with display.uncaptured():
                call(callback)

    # Such a callback may store `run.model` beside the checkpoint, so no step may come in between.
    hears_of_saves = any(getattr(c.on_checkpoint, "__func__", None) is not Callback.on_checkpoint for c in callbacks)
    with ExitStack() as closing:
        with failing_together(world, "starting the trackers"):
            if world.rank == 0:
                first_step = state.step + 1 if state.step else 0
                if (last_step := folder.metrics.rewind(first_step - 1)) < first_step - 1:
                    display.print(
                        f"Warning: {folder.metrics.path} lacks the steps from {last_step + 1} to {state.step}, which "
                        "the checkpoint includes. They stay missing."
                    )
                with display.uncaptured():  # W&B may ask for a login, and says where the run is
                    own.append(trackers := Trackers(loop.config, folder, first_step))
                closing.push(lambda _kind, error, _traceback: trackers.close(error))
        notify(lambda callback: callback.on_start(state))
        with _stopping_on_signals(loop, display, world), reusing_memory():
            loop.run(notify, await_saves=any(world.gather(hears_of_saves, "the other ranks to start")))
        summary = loop.summary()
        with failing_together(world, "writing the report"):
            if world.rank == 0:
                write_versioned(folder.summary, summary)
                reported = write_own_report(folder)
        notify(lambda callback: callback.on_end(state, summary))
    if world.rank == 0:
        # A run that stops before its first step has saved no evidence.
        saved = reported.diagnosis if reported.monitor_step == state.monitor.history.step else None
        display.show_findings([text for _, text in findings(saved or state.monitor.diagnosis())], folder.report)
    return summary


@contextmanager
def _stopping_on_signals(loop: Loop, display: Display, world: Ranks) -> Iterator[None]:
    """Every rank ends as if it had had the signal itself."""

    def stop() -> None:
        loop.state.stop()
        display.print_from_signal_handler(
            "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop without one."
        )

    with deferred_signals(stop, relayed=world.group is not None) as signals:
        yield
        if anywhere := [own[0] for own in world.gather(signals, "the other ranks to stop") if own]:
            signals.insert(0, anywhere[0])
            display.print(f"Interrupted after step {loop.state.step}. Run the same command to resume.")
