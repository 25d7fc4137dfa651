"""`polymoe.train`: checks all that it can, opens the run folder, and runs the loop."""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from polymoe.config import Config, ConfigLike, dump_yaml, load_config
from polymoe.data import summarize
from polymoe.errors import UserError
from polymoe.evidence.changes import Change
from polymoe.kernels.devices import keeping_random_state
from polymoe.models.routers import store_biases_as_buffers
from polymoe.ranks.processes import deferred_signals
from polymoe.report.page import write_run_report
from polymoe.report.runs import RunData
from polymoe.run.checkpoint.provenance import describe_base, describe_data
from polymoe.run.checkpoint.resume import Resume, find_resume
from polymoe.run.checkpoint.save import Provenance, open_saver
from polymoe.run.checkpoint.saved_model import (
    SavedModel,
    describe_token_rows,
    learn_untrained_tokens,
    save_model_folder,
)
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.forecast.demands import parts_in
from polymoe.run.forecast.forecast import Forecast, advice, layout
from polymoe.run.forecast.memory import ACTIVATIONS, OF_A_MICROBATCH, MemoryPart
from polymoe.run.forecast.out_of_memory import naming_full_memory
from polymoe.run.forecast.resources import pools
from polymoe.run.output.callbacks import Callback, Callbacks, RunState
from polymoe.run.output.console import TrainingProgress
from polymoe.run.output.trackers import Trackers
from polymoe.run.placement import reusing_memory
from polymoe.run.session import Session, open_session
from polymoe.run.train.batches import describe_epochs
from polymoe.run.train.loop import TrainingLoop
from polymoe.run.train.monitoring import balanced_scope, build_monitor, common_prefix, largest_step
from polymoe.run.train.optimizer import warmup_steps
from polymoe.run.train.plan import TrainingPlan, plan_training
from polymoe.run.train.sharing import describe_sharing
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.files import write_text
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_run_config
from polymoe.store.versioned import write_versioned


def train(config: ConfigLike, *, callbacks: Sequence[Callback] = (), quiet: bool = False) -> dict[str, Any]:
    """Trains as `config` says, a YAML file's path or a dict, and returns the summary. Calling it again resumes.

    Under `torchrun` or in a process group, call it on every rank. Raises `UserError` for a mistake in the config or
    the data. Ctrl-C and SIGTERM first save a checkpoint, then raise `KeyboardInterrupt` and `SystemExit`. With
    `quiet`, messages go only to the run's log.
    """
    return run_training(load_config(config), callbacks, quiet)


def run_training(
    config: Config, callbacks: Sequence[Callback], quiet: bool, host_share: float = math.inf
) -> dict[str, Any]:
    """A search gives each of the trials that run at once its `host_share` of memory, in bytes."""
    with open_session(config, training=True, quiet=quiet) as session:
        plan = plan_training(session)
        if (device := plan.placement.device).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        with _shared_folder(session) as folder, keeping_random_state(device), torch.enable_grad():
            given = session.config.model_copy(update={"output": folder.path})
            with session.console.waiting("Checking the run folder"):
                find = partial(find_resume, given, plan.spec, plan.tasks, folder, read_weights=True)
                resume = session.on_first_rank("finding the last checkpoint", find)
            checkpoint = resume.checkpoint if resume else None
            plan = plan._replace(config=plan.config.model_copy(update={"output": folder.path})).resuming(checkpoint)
            session.console.print(summarize(plan.tasks, plan.spec.tokenizer, by_epochs=given.train.epochs is not None))
            room = _require_room(session, plan, checkpoint, host_share)
            with _naming_full_memory(plan, folder, room.parts, is_loading=True):
                loop = _build_loop(session, plan, folder, resume, room)
            provenance = session.on_first_rank(
                "preparing the run folder", partial(_prepare_folder, given, plan, folder, resume, loop)
            )
            with _naming_full_memory(plan, folder, room.parts, is_loading=False):
                return _run(session, loop, folder, provenance, callbacks)


class _Room(NamedTuple):
    """What every rank needs of rank 0's forecast."""

    parts: list[MemoryPart]
    microbatch_tokens: int
    spare_bytes: float
    description: str


@contextmanager
def _shared_folder(session: Session) -> Iterator[RunFolder]:
    """Rank 0 names and claims it. Every rank must see it, since each writes its own part of a checkpoint."""
    with ExitStack() as claim:
        with ExitStack() as marked:

            def claim_and_mark() -> Path:
                claim.enter_context(RunFolder(output := session.config.output).claimed())
                for leftover in output.glob(".visible-" + "[0-9a-f]" * 16):  # of a process that was killed here
                    leftover.unlink()
                (mark := output / f".visible-{secrets.token_hex(8)}").touch()
                marked.callback(mark.unlink)
                return mark

            mark = session.on_first_rank("opening the run folder", claim_and_mark)
            with suppress(OSError):  # NFS remembers that a name was missing until its folder is read again
                next(mark.parent.parent.iterdir(), None)
            seen = session.world.gather(mark.exists(), "the other ranks to find the run folder")
        if not all(seen):
            raise UserError(
                f"output: rank {seen.index(False)} does not see the folder {mark.parent} of rank 0. Training needs it "
                "on a file system that all hosts share, under the same path."
            )
        session.console.log.move_to((folder := RunFolder(mark.parent)).log)
        yield folder


def _build_loop(
    session: Session, plan: TrainingPlan, folder: RunFolder, resume: Resume | None, room: _Room
) -> TrainingLoop:
    """Loads the model, and says what is about to train."""
    config, spec, tasks, say = plan.config, plan.spec, plan.tasks, session.console.print
    checkpoint, names = resume.checkpoint if resume else None, list(config.tasks)

    def prepare(module: Any) -> None:
        learn_untrained_tokens(module, spec.tokenizer, tasks)
        if config.train.correction_rate:
            store_biases_as_buffers(module)

    model = session.load_model(names, SavedModel(folder, checkpoint, spec) if checkpoint else None, prepare)
    monitor, mode = build_monitor(
        model,
        list(config.trained_tasks),
        config.monitor,
        tokens=largest_step(config.train, tasks),
        seed=config.train.seed,
        prefix=common_prefix([task.train for task in plan.trained]),
        balance=config.balance,
        uses_gradients=plan.method.uses_gradients,
    )
    sized = plan.with_microbatch(room.microbatch_tokens)
    loop = TrainingLoop(session, sized, model, monitor, folder, checkpoint, room.spare_bytes)

    model.parallel.reshard()
    say(plan.placement.describe(model.module, model.parallel.whole))
    if spec.start and not resume:
        say(spec.start.description)
    say(room.description)
    say(mode)
    if warning := plan.monitor_warning(monitor.history.step, monitor.history.evidence.num_steps):
        say(warning)
    if note := describe_token_rows(model.module, spec.tokenizer):
        say(note)
    if note := describe_sharing(model, config.train):
        say(note)
    if config.train.epochs is not None:
        say(describe_epochs(config.train))
    if resume:
        say("\n".join([f"Resuming after step {resume.checkpoint.step}.", *resume.remarks(config.train)]))
    return loop


def _require_room(session: Session, plan: TrainingPlan, checkpoint: Checkpoint | None, host_share: float) -> _Room:
    """Prints the warnings. Rank 0 decides for all, and all raise its very refusal, with its type."""
    pools_by_rank = session.world.gather_on_first(pools(plan.placement.device), "the other ranks' free memory")

    def decide() -> tuple[UserError | None, list[str], _Room]:
        forecast = Forecast.make(plan, checkpoint, pools_by_rank, host_share)
        tokens = forecast.estimate.microbatch_tokens
        room = _Room(forecast.parts, tokens, forecast.spare_bytes(), forecast.describe_microbatch())
        return forecast.refusal(), forecast.warnings(), room

    refusal, warnings, room = session.on_first_rank("estimating memory and disk", decide)
    if refusal is not None:
        raise refusal
    for warning in warnings:
        session.console.print(warning)
    return room


def _naming_full_memory(
    plan: TrainingPlan, folder: RunFolder, parts: Sequence[MemoryPart], is_loading: bool
) -> AbstractContextManager[None]:
    """Once the weights are in place, the microbatch is the first thing to shrink, however large the other parts are."""

    def fix(on_host: bool) -> str:
        first = None if is_loading else ACTIVATIONS
        present = [part for part in parts if part.name == first or part.name not in OF_A_MICROBATCH]
        started = None if folder.checkpoints.last() is None else plan.config
        return advice(parts_in(present, plan.placement, on_host), started, first)

    return naming_full_memory("loading the model" if is_loading else "training", plan.placement.device, fix)


def _prepare_folder(
    given: Config, plan: TrainingPlan, folder: RunFolder, resume: Resume | None, loop: TrainingLoop
) -> Provenance:
    """Writes the model's definition and the settings for people to read, and returns what checkpoints keep of them."""
    config, model = plan.config, loop.trainer.model
    if resume is None:
        save_model_folder(folder, model.module, plan.spec, plan.tasks)
    folder.checkpoints.prune(config.checkpoint.keep)
    state = {
        "base": describe_base(plan.spec, folder, resume.checkpoint if resume else None),
        **describe_data(plan.spec, plan.tasks),
        "frozen_weights": model.fingerprint,
        "layout": layout(plan.placement),
        "moves_correction_bias": bool(config.train.correction_rate),
    }
    settings = (resume.settings.continued(given) if resume else Settings.given(given)).resolving(_came_to(plan, loop))
    write_text(folder.config, dump_yaml(settings.config), is_run_config)
    folder.note(defaults=settings.defaults, steps=config.train.last_step)
    return Provenance(asdict(settings), state)


def _came_to(plan: TrainingPlan, loop: TrainingLoop) -> dict[str, Any]:
    """Returns the settings in effect, of those that may be null or `auto` in a config."""
    config, router_losses, lora = plan.config, loop.trainer.router_losses, plan.config.model.lora
    mode = "exact" if loop.state.monitor.exact else "sketch"
    is_balanced = balanced_scope(config.balance, plan.method.uses_gradients) is not None
    return {
        "model": {"lora": {"alpha": float(lora.alpha or lora.rank)}} if lora else {},
        "train": {
            "microbatch_tokens": loop.state.config.train.microbatch_tokens,
            "warmup_steps": warmup_steps(config.train),
            "balance_coefficient": router_losses.coefficient,
            "correction_rate": router_losses.correction_rate,
            "precision": str(plan.placement.precision),
            "device": plan.placement.device.type,
        },
        "balance": ({"mode": mode} if is_balanced else {}) | {"sampling": {"floor": loop.task_weights.floor}},
        "monitor": {"mode": mode} if config.monitor.every and not is_balanced else {},
    }


def _run(
    session: Session, loop: TrainingLoop, folder: RunFolder, provenance: Provenance, users: Sequence[Callback]
) -> dict[str, Any]:
    state, console = loop.state, session.console
    builtin: list[Callback] = [TrainingProgress(console)]
    with ExitStack() as closing:
        with session.together("starting the trackers"):
            if session.world.rank == 0:
                builtin.append(trackers := _start_trackers(session, state, folder))
                closing.push(trackers.close)
        callbacks = Callbacks(builtin, users, console.uncaptured)
        callbacks.notify(lambda callback: callback.on_start(state))
        with (
            _stopping_on_signals(session, state),
            reusing_memory(),
            open_saver(folder.checkpoints, state.config, session.world, provenance) as saver,
        ):
            loop.run(saver, callbacks)
        summary = loop.summary()
        _report(session, folder, summary)
        callbacks.notify(lambda callback: callback.on_end(state, summary))
    return summary


def _start_trackers(session: Session, state: RunState, folder: RunFolder) -> Trackers:
    """Takes back what an earlier process logged past its last checkpoint."""
    first_step = state.step + 1 if state.step else 0
    if (last_step := folder.metrics.rewind(first_step - 1)) < first_step - 1:
        session.console.print(
            f"Warning: {folder.metrics.path} lacks the steps from {last_step + 1} to {state.step}, which the "
            "checkpoint includes. They stay missing."
        )
    with session.console.uncaptured():  # W&B may ask for a login, and says where the run is
        return Trackers(state.config, folder, first_step)


@contextmanager
def _stopping_on_signals(session: Session, state: RunState) -> Iterator[None]:
    """Every rank ends as if it had had the signal itself."""

    def stop() -> None:
        state.stop()
        session.console.print_from_signal_handler(
            "Stopping after this step, with a checkpoint. Press Ctrl-C again to stop without one."
        )

    with deferred_signals(stop, relayed=session.world.group is not None) as signals:
        yield
        if anywhere := [got[0] for got in session.world.gather(signals, "the other ranks to stop") if got]:
            signals.insert(0, anywhere[0])
            session.console.print(f"Interrupted after step {state.step}. Run the same command to resume.")


def _report(session: Session, folder: RunFolder, summary: dict[str, Any]) -> None:
    """Rank 0 writes the summary and the report, and alone has what it read for them."""
    reported: list[RunData] = []

    def write() -> dict[tuple[str, str], Change]:
        write_versioned(folder.summary, summary)
        reported.append(run := write_run_report(folder))
        # A trend starts later than the summary if its examples, or the rules for its answers, changed on the way.
        return {(trend.task, trend.name): trend.since() for trend in run.trends if trend.first == 0}

    session.console.show_summary(summary, session.on_first_rank("writing the report", write))
    for run in reported:
        session.console.show_conclusions(run, folder.report)
