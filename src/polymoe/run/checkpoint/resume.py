"""Decides whether a config continues the run that is in its output folder."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polymoe.config import Config, ModelConfig, TrainConfig, load_config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.evidence.evaluations import read_evaluations
from polymoe.run.checkpoint.provenance import (
    RESTORE,
    require_same_architecture,
    require_same_data,
    require_same_model_files,
    require_same_origin,
    require_same_weights,
)
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.config_changes import LENGTHS, differences, is_raised, may_change, moved_along, with_task_order
from polymoe.run.model_spec import ModelSpec
from polymoe.run.train.optimizer import describe_schedule, learning_rate
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

_MODEL_PLACES = ("model.path", "model.tokenizer")


class Resume(NamedTuple):
    checkpoint: Checkpoint
    settings: Settings
    notes: list[str]  # on what goes on differently
    raised: str | None  # how the config makes the run longer

    def remarks(self, settings: TrainConfig) -> list[str]:
        """`settings` have the steps that the run now has."""
        if self.raised is None or settings.last_step == self.checkpoint.step:
            return self.notes
        schedule = describe_schedule(settings, self.checkpoint.step + 1)
        return [f"{self.raised}, so the run goes on with its optimizer's state. {schedule}", *self.notes]


def find_resume(
    config: Config, spec: ModelSpec, tasks: Sequence[Task], folder: RunFolder, read_weights: bool
) -> Resume | None:
    """Returns None for a new run, and refuses a config, base or data that would not continue the saved one."""
    resume = None
    if (checkpoint := folder.checkpoints.last()) is not None:
        checkpoint.verify()
        require_unedited(folder)
        _require_same_config(folder, checkpoint, settings := Settings.read(folder, checkpoint, config), config)
        if read_weights:
            require_same_weights(spec, checkpoint)
            require_same_origin(spec, folder, checkpoint)
        require_same_architecture(spec, folder, checkpoint)
        notes = require_same_data(config, spec, tasks, folder, checkpoint)
        resume = Resume(checkpoint, settings, notes, _raised(settings.config["train"], config.train))
        if resume.raised and len(checkpoint.state["balance"]["reached"]) == len(config.trained_tasks):
            raise UserError(
                f"{resume.raised}, but the run in {folder.path} has ended with every task at its target. Start a new "
                "run with other targets, and this one as its model.path."
            )
    folder.require_own_files(checkpoint)
    read_evaluations(folder)  # a damaged one would otherwise end the run at its next evaluation
    return resume


def require_unedited(folder: RunFolder) -> None:
    """Checks that the folder's config and model files are what its last checkpoint was saved with."""
    checkpoint = folder.checkpoint()
    require_same_model_files(folder, checkpoint)
    if checkpoint.settings is None:  # format 1
        return
    found = load_config(folder.config)
    started = Settings.read(folder, checkpoint, found).config
    is_same_kind = ModelConfig(**started["model"]).from_scratch == found.model.from_scratch
    for key, old, new in differences(with_task_order(started), with_task_order(found.model_dump(mode="json"))):
        # A model and a tokenizer are known by their content, whatever their folders are called by now.
        has_moved = key in _MODEL_PLACES and old and new and is_same_kind
        if not (has_moved or is_raised(key, old, new) or may_change(key, started)):
            raise UserError(
                f"{folder.config}: {key} was edited to {new!r}, but {checkpoint.path} was trained with {old!r}. "
                "Restore it. For other settings, start a new run with another output."
            )


def _raised(started: dict[str, Any], now: TrainConfig) -> str | None:
    changes = differences(started, now.model_dump(), "train")
    raised = (f"{key} rose from {old:,.10g} to {new:,.10g}" for key, old, new in changes if is_raised(key, old, new))
    return next(raised, None)


def _require_same_length(folder: RunFolder, checkpoint: Checkpoint, started: dict[str, Any], now: TrainConfig) -> None:
    """Goes by the checkpoint, since the folder's config may have been raised by a process that saved nothing."""
    unit = "steps" if started["epochs"] is None else "epochs"
    if (length := getattr(now, unit)) is None:
        raise UserError(
            f"train.{unit}: is missing, but the run in {folder.path} counts its length in {unit}. Raise that to train "
            "for longer, or start a new run with this one as its model.path."
        )
    if now.steps is not None and now.steps < checkpoint.step:
        raise UserError(
            f"train.steps: found {now.steps}, but the run in {folder.path} is at step {checkpoint.step} already. "
            + RESTORE
        )
    if length < started[unit]:
        raise UserError(
            f"train.{unit}: found {length:g}, but the run in {folder.path} has {started[unit]:g}, and can only be made "
            f"longer. {RESTORE}"
        )


def _require_same_config(folder: RunFolder, checkpoint: Checkpoint, settings: Settings, config: Config) -> None:
    _require_same_length(folder, checkpoint, settings.config["train"], config.train)
    saved = load_config(folder.config)
    for name, task in config.tasks.items():  # first, since watched tasks move to the end
        if name in saved.tasks and task.is_watched != saved.tasks[name].is_watched:
            change = "removed, but the run in {} trains" if task.is_watched else "added, but the run in {} only watches"
            raise UserError(f"tasks.{name}.train: was {change.format(folder.path)} the task. {RESTORE}")
    if list(saved.tasks) != list(config.tasks):
        raise UserError(
            f"tasks: found {list(config.tasks)}, but the run in {folder.path} has {list(saved.tasks)}. {RESTORE}"
        )
    started = saved.model_dump(mode="json")
    for key, old, new in differences(started, settings.as_given(config)):
        if key in _MODEL_PLACES and old and moved_along(old, saved.output, folder.path) == new:
            continue
        if key not in LENGTHS and not may_change(key, started):
            raise UserError(f"{key}: found {new!r}, but the run in {folder.path} was started with {old!r}. {RESTORE}")
    # Format 1 kept no other copy of the config, but an edited schedule shows in the last step's rate.
    rate = None if checkpoint.settings else folder.metrics.line(checkpoint.step).get("train/lr")
    if rate is not None and not _has_rate(saved.train, checkpoint.step, rate):
        raise UserError(
            f"{folder.config}: train.lr or the schedule was edited: it gives step {checkpoint.step} a "
            f"rate of {learning_rate(saved.train, checkpoint.step):.3g}, and that step had {rate:.3g}. {RESTORE}"
        )


def _has_rate(settings: TrainConfig, step: int, rate: float) -> bool:
    """The steps may have been raised since."""
    shorter = (settings.model_copy(update={"steps": steps}) for steps in range(settings.last_step, step - 1, -1))
    return any(math.isclose(rate, learning_rate(each, step)) for each in shorter)
