"""`polymoe export`: writes a run's checkpoint as a folder that stock transformers, PEFT or vLLM loads."""

import gc
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture, load_stop_tokens
from polymoe.models.fingerprints import architecture_changes, architecture_values
from polymoe.models.formats.config_files import is_of_training
from polymoe.models.formats.export_check import ExportMismatch
from polymoe.models.formats.merged import export_merged
from polymoe.models.formats.peft import adapter_refusal, export_adapter
from polymoe.models.upcycling import layer_settings
from polymoe.run.checkpoint.origin import read_origin
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.start.from_adapter import note_base
from polymoe.store.files import filling, naming_full_disk


class Exported(NamedTuple):
    step: int
    obstacle: str | None  # what kept the model from a stock class
    notes: list[str]


def export(run: Path, folder: Path, *, adapter: bool = False, best: bool = False, bf16: bool = False) -> Exported:
    saved, folder, dtype = SavedModel.open(run, best), folder.resolve(), torch.bfloat16 if bf16 else torch.float32
    if adapter:
        _require_adapter(saved, run)
    (settings, base_path), notes = saved.started_with(), []
    with naming_full_disk(folder), filling(folder) as draft:
        origin = read_origin(saved.folder.model, saved.spec, settings, base_path)
        if origin.base is None and not settings.from_scratch:
            notes.append(f"The base, {settings.path}, is gone or changed, so this has only what trained.")
        if adapter and (new := sorted(set(origin.end_tokens) - load_stop_tokens(base_path, saved.spec.architecture))):
            notes.append(
                f"The base does not stop at {', '.join(origin.tokenizer.convert_ids_to_tokens(new))}. Generate with "
                "the adapter's own generation_config.json, as docs/guides/export.md shows."
            )
        notes += _packing_notes(settings.quantize, adapter) if origin.is_packed else []
        load = partial(saved.load, torch.float32, streamed=origin.is_packed)
        try:
            if adapter:
                written = export_adapter(load(), saved.spec.architecture, origin, draft, dtype)
                note_base(draft, saved.spec.settings)
            else:
                written = export_merged(load(), origin, draft, dtype)
            gc.collect()  # the trained model refers to itself, and must go before the check loads another
            written.check()
        except ExportMismatch as error:
            raise UserError(
                f"{folder}: the export failed its check and was removed: {error}. If the base or the run's files were "
                "changed after training, restore them."
            ) from error
        # safetensors writes for the owner alone, and a server may run as another user.
        for weights in draft.glob("*.safetensors"):
            shutil.copymode(draft / "generation_config.json", weights)
    return Exported(saved.checkpoint.step, written.obstacle, notes + written.notes)


def _packing_notes(quantization: str | None, adapter: bool) -> list[str]:
    if quantization is None and adapter:
        return [
            "For PEFT, load the base dequantised, with dequantize=True in its quantization_config. transformers cannot "
            "do that for FP8 with partial blocks, or for int4 with zero points: export those merged."
        ]
    if quantization is None:
        return ["The export is wide, since packing it again would round most of the update away."]
    if adapter:
        return [
            f"The adapter was trained and checked on experts that were rounded to {quantization}. On the wide base it "
            "gives other outputs. Only a merged export is the model that trained."
        ]
    return [f"Its experts are those that trained: the base's as they were rounded to {quantization}, plus the update."]


def _require_adapter(saved: SavedModel, run: Path) -> None:
    settings, architecture = saved.spec.settings, saved.spec.architecture
    if settings.lora is None:
        raise adapter_refusal(f"{run} trained all weights and has no adapter")
    if settings.from_scratch:
        raise adapter_refusal(f"the base of {run} is random and saved nowhere")
    if layer_settings(architecture) is not None or saved.moves_correction_bias:
        raise adapter_refusal(f"an adapter cannot hold the routers of {run}")
    if settings.config:
        try:
            plain = load_architecture(settings.model_copy(update={"config": {}}))
        except UserError as error:
            raise adapter_refusal(f"the base of {run} does not load without the run's model.config") from error
        # Whole configs, since transformers may keep a setting under another name than it was given.
        before, after = architecture_values(plain), architecture_values(architecture)
        for key, old, new in architecture_changes(before, after, all_keys=True):
            if not is_of_training(key.rpartition(".")[2]):
                raise adapter_refusal(
                    f"the model.config of {run} changed {key} from {old!r} to {new!r}, which an adapter cannot do"
                )
