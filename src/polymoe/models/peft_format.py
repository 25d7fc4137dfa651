"""Writes polymoe's adapters as files that stock PEFT loads."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.nn.block import find_blocks
from polymoe.nn.lora import LoraAdapter, LoraLinear
from polymoe.nn.share import share_of
from polymoe.parallel.gradients import is_sharded


def save_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Saves the adapters from `add_lora` for `peft.PeftModel.from_pretrained`."""
    adapter = next((module for module in model.modules() if isinstance(module, LoraAdapter)), None)
    if adapter is None:
        raise UserError("save_lora: this model has no adapters from add_lora.")
    if is_sharded(adapter.a) or any(map(share_of, model.modules())):
        raise UserError("save_lora: this rank has only a part of the adapters. Gather them as docs/parallel.md shows.")
    linears = {name: module.lora for name, module in model.named_modules() if isinstance(module, LoraLinear)}
    factors: dict[str, tuple[Tensor, Tensor]] = {name: (lora.a, lora.b) for name, lora in linears.items()}
    parameters = []
    for block in find_blocks(model):
        name, experts = block.experts
        adapters: Any = getattr(experts, "lora", {})
        attributes = [key for key, _ in experts.named_parameters(recurse=False) if key in adapters]
        parameters += [f"{name}.{attribute}" for attribute in attributes]
        # PEFT wraps the module once per parameter, the last one outermost. It flattens A by (expert, rank) but B
        # by (rank, expert).
        for depth, attribute in enumerate(reversed(attributes)):
            lora = adapters[attribute]
            factors[name + ".base_layer" * depth] = lora.a.flatten(0, 1), lora.b.permute(1, 2, 0).flatten(1)

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if type(model).__name__.endswith("ForCausalLM") else None,
        "base_model_name_or_path": getattr(model, "name_or_path", None),
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": list(linears),
        "target_parameters": parameters or None,
    }
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor.detach().cpu().contiguous()
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
