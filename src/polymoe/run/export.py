"""A run's checkpoint to a folder that stock transformers or PEFT loads."""

import shutil
from pathlib import Path

import torch
from transformers import GenerationConfig

from polymoe.errors import UserError
from polymoe.models.loading import cast_weights
from polymoe.models.lora import merge_lora
from polymoe.models.own_layers import layer_settings, own_layers
from polymoe.models.peft_format import save_lora
from polymoe.models.stock import NoStockClass, to_stock
from polymoe.run.saved_model import SavedModel
from polymoe.store.files import atomic, make_folder
from polymoe.store.full_disk import naming_full_disk


def export(
    run: Path, folder: Path, *, adapter: bool = False, best: bool = False, bf16: bool = False
) -> tuple[int, str | None]:
    """Returns the step that was exported, and what kept it from a stock class if anything did."""
    saved = SavedModel.open(run, best)
    settings = saved.blueprint.settings
    if adapter and settings.lora is None:
        raise UserError(f"--adapter: {run} trained all weights and has no adapter. Export it without this flag.")
    if adapter and settings.from_scratch:
        raise UserError(f"--adapter: the base of {run} is random and saved nowhere. Export it without this flag.")
    if adapter and (layer_settings(saved.blueprint.architecture) is not None or saved.moves_correction_bias):
        raise UserError(f"--adapter: an adapter cannot hold the routers of {run}. Export it without this flag.")
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: exists and is not an empty folder. Choose another, or remove it.")
    make_folder(folder.parent)

    module = saved.load(torch.float32)
    if settings.lora is not None and not adapter:
        merge_lora(module)
    obstacle = None
    if own_layers(module):
        try:
            module = to_stock(module)
        except NoStockClass as error:
            obstacle = str(error)
    if bf16:
        cast_weights(module, torch.bfloat16)
    with naming_full_disk(folder), atomic(folder) as draft:
        if adapter:
            save_lora(module, draft)
        else:
            # Copied instead of saved: transformers refuses to save some generation settings that it loads.
            module.generation_config = GenerationConfig()
            module.save_pretrained(draft)
            shutil.copy(saved.folder.model / "generation_config.json", draft)
        saved.blueprint.tokenizer.save_pretrained(draft)
    return saved.checkpoint.step, obstacle
