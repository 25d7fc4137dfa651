"""Tells an edit of the data, which ends a run, from a newer polymoe that makes other tokens of the same data."""

from collections.abc import Sequence
from typing import Any

from polymoe.config import Config, load_config
from polymoe.data import Task
from polymoe.data.token_store import tokenizer_digest
from polymoe.errors import UserError
from polymoe.run.checkpoint.format1_data import Format1Data
from polymoe.run.config_changes import data_fingerprints
from polymoe.run.model_spec import ModelSpec
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

RESTORE = "Restore it to resume, or choose another output to start a new run."


def describe_data(spec: ModelSpec, tasks: Sequence[Task]) -> dict[str, Any]:
    return {
        "data": data_fingerprints(tasks),
        "sources": {task.name: dict(task.sources) for task in tasks},
        "tokenizer": {"digest": tokenizer_digest(spec.tokenizer), "stop_tokens": sorted(spec.stop_tokens)},
    }


def changed_sides(checkpoint: Checkpoint, task: Task) -> list[str]:
    saved = checkpoint.state["data"][task.name]
    return [side for side in ("train", "eval") if saved[side] != getattr(task, side).fingerprint]


def require_same_data(
    config: Config, spec: ModelSpec, tasks: Sequence[Task], folder: RunFolder, checkpoint: Checkpoint
) -> list[str]:
    """Returns a note for each task that goes on with other examples."""
    _require_same_eval_files(config, folder, checkpoint)
    saved, now, notes = checkpoint.state, describe_data(spec, tasks), []
    for task in tasks:
        sides = changed_sides(checkpoint, task)
        if "sources" in saved:
            edited = [side for side, digest in task.sources.items() if digest != saved["sources"][task.name][side]]
            edited, doubt = edited or (sides if saved["tokenizer"] != now["tokenizer"] else []), ""
        else:
            edited, doubt = Format1Data(config, spec, task, folder, checkpoint).judge(sides)
        if edited:
            raise UserError(
                f"tasks.{task.name}.{edited[0]}: the data, or its tokenizer, has changed since {checkpoint.path} was "
                f"saved. {RESTORE}{doubt}"
            )
        if sides:
            notes.append(_note(task.name, sides, config.tasks[task.name].eval is None) + doubt)
    return notes


def _require_same_eval_files(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """An eval file may move. One that comes or goes changes which records are held out."""
    started = load_config(checkpoint.settings["config"] if checkpoint.settings else folder.config)
    for name, task in config.tasks.items():
        if (task.eval is None) != (started.tasks[name].eval is None):
            change = "added, but the run in {} has none" if task.eval else "removed, but the run in {} has one"
            raise UserError(f"tasks.{name}.eval: was {change.format(folder.path)}. {RESTORE}")


def _note(task: str, sides: list[str], is_held_out: bool) -> str:
    note = (
        f"tasks.{task}: this polymoe makes other {' and '.join(sides)} examples of the data than the release that "
        "saved the checkpoint. The run goes on with the corrected tokens."
    )
    if "eval" in sides:
        note += " Earlier eval scores are not comparable, so the best checkpoint is chosen among those to come."
        note += " Earlier steps may have trained on records that are held out now." * is_held_out
    return note
