"""What a checkpoint records of the run's base model, `model` folder and data, and the checks against that record."""

import json
from collections.abc import Sequence
from typing import Any

from polymoe.config import Config, load_config
from polymoe.data import Task
from polymoe.data.token_store import tokenizer_digest
from polymoe.errors import UserError
from polymoe.models.fingerprints import architecture_changes, architecture_values, weights_digest, weights_sample
from polymoe.run.checkpoint.format1 import Format1Data
from polymoe.run.config_changes import data_fingerprints
from polymoe.run.model_spec import ModelSpec
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder, file_digests

RESTORE = "Restore it to resume, or choose another output to start a new run."
_FIX = "Restore that model, or start afresh from the present one, with another output."


def describe_base(spec: ModelSpec, folder: RunFolder, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Call this once the `model` folder is written, and `checkpoint` has been checked."""
    if checkpoint is not None and "base" in checkpoint.state:
        return checkpoint.state["base"]
    is_new_full_run = checkpoint is None and spec.settings.lora is None and not spec.settings.from_scratch
    return {
        "architecture": json.dumps(architecture_values(spec.architecture)),
        "weights": weights_digest(str(spec.settings.path)) if has_frozen_base(spec.settings) else None,
        "sample": weights_sample(str(spec.settings.path)) if is_new_full_run else None,
        "files": file_digests(folder.model),
        **({"start": spec.start.record()} if spec.start else {}),
    }


def has_frozen_base(model: Any) -> bool:
    return model.lora is not None and not model.from_scratch


def require_same_model_files(folder: RunFolder, checkpoint: Checkpoint) -> None:
    if "base" in checkpoint.state:
        found = file_digests(folder.model)
        for name, digest in checkpoint.state["base"]["files"].items():
            if found.get(name) != digest:
                raise UserError(
                    f"{folder.model / name}: has changed since {checkpoint.path} was saved. Restore it from a copy."
                )


def require_same_architecture(spec: ModelSpec, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """`spec` is read from the base. A full run that began from another run has none, and goes by its own folder."""
    if spec.start is not None and not has_frozen_base(spec.settings):
        return
    new = architecture_values(spec.architecture)
    if "base" in checkpoint.state:
        old = json.loads(checkpoint.state["base"]["architecture"])
        all_keys = old.get("transformers_version") == new.get("transformers_version")
    else:
        # Format 1 has only the config of the loaded model: perhaps just the text model, and tied although it was not.
        old, all_keys = json.loads((folder.model / "config.json").read_bytes()), False
        old.pop("tie_word_embeddings", None)
        if old.get("model_type") == spec.architecture.get_text_config().model_type != new["model_type"]:
            new = architecture_values(spec.architecture.get_text_config())
    for key, before, now in architecture_changes(old, new, all_keys):
        raise UserError(
            f"model.path: {spec.settings.path} is another model now: its config.json has {key} {now!r}, but the run "
            f"in {folder.path} was started with {before!r}. {_FIX}"
        )


def require_same_origin(spec: ModelSpec, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """A full run resumes without its base's weights, but it cannot be pointed at another model's."""
    path = str(spec.settings.path)
    if checkpoint.settings is None or checkpoint.settings["config"]["model"]["path"] == path:
        return
    sample = checkpoint.state["base"].get("sample")
    if sample is not None and weights_sample(path) not in (None, sample):
        raise UserError(f"model.path: the weights differ from those that the run in {folder.path} began with. {_FIX}")


def require_same_weights(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Reads all of a frozen base, so one process of a host is enough."""
    digest = checkpoint.state.get("base", {}).get("weights")
    if digest is not None and digest != weights_digest(str(spec.settings.path)):
        raise other_weights_error(spec, checkpoint)


def other_weights_error(spec: ModelSpec, checkpoint: Checkpoint) -> UserError:
    return UserError(
        f"model.path: the weights differ between {spec.settings.path} and the model that the adapters in "
        f"{checkpoint.path} were trained on. {_FIX}"
    )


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
    """Refuses edited data, and returns a note for each task of which a newer polymoe makes other examples."""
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
