"""What a checkpoint records of the run's base model and of its `model` folder, and the checks against that."""

import json
from typing import Any

from polymoe.errors import UserError
from polymoe.models.fingerprints import architecture_changes, architecture_values, weights_digest, weights_sample
from polymoe.run.model_spec import ModelSpec
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder, file_digests

_FIX = "Restore that model, or choose another output."


def describe_base(spec: ModelSpec, folder: RunFolder, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """For the checkpoints to come. Call it once the `model` folder is written, and `checkpoint` has been checked."""
    if checkpoint is not None and "base" in checkpoint.state:
        return checkpoint.state["base"]
    is_new_full_run = checkpoint is None and spec.settings.lora is None and not spec.settings.from_scratch
    return {
        "architecture": json.dumps(architecture_values(spec.architecture)),
        "weights": weights_digest(str(spec.settings.path)) if has_frozen_base(spec.settings) else None,
        "sample": weights_sample(str(spec.settings.path)) if is_new_full_run else None,
        "files": file_digests(folder.model),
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
    """`spec` is read from the config's `model.path`."""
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
            f"model.path: its config.json has {key} {now!r}, but the run in {folder.path} was started with {before!r}. "
            + _FIX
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
        raise UserError(
            f"model.path: the weights differ from those that the adapters in {checkpoint.path} were trained on. {_FIX}"
        )
