"""Writes polymoe's adapters as files that stock PEFT and vLLM load, and checks those files without either."""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from polymoe.errors import UserError
from polymoe.models.formats.base_checkpoint import RunOrigin
from polymoe.models.formats.export_check import ExpectedLogits, UncheckedExport, load_stock
from polymoe.models.formats.peft_settings import DELTA, PREFIX
from polymoe.models.formats.stored_names import expert_naming
from polymoe.models.internals import build_skeleton
from polymoe.models.lora import has_lora, layers_with_adapters, layers_with_rows, trained_rows, trained_tokens
from polymoe.models.new_tokens import grow_vocabulary
from polymoe.models.streaming import edit
from polymoe.nn.block import find_blocks, is_experts, stacked_weights
from polymoe.nn.lora import LoraAdapter, LoraLinear
from polymoe.nn.staged_lora import refuse_stages
from polymoe.parallel.gradients import is_sharded
from polymoe.parallel.state_dict import is_split

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TABLE, _TABLE_A, _TABLE_B = ".base_layer.weight", ".lora_embedding_A", ".lora_embedding_B"
# In these families vLLM looks for an adapter on each expert, under the checkpoint's names, and PEFT fuses them as it
# loads. The names are those of the block, and of the gate, up and down projections.
_ONE_BY_ONE = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen2_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}
# PEFT loads Laguna's shared expert only under its name in checkpoints: transformers' renaming garbles the model's own.
_SHARED, _SHARED_IN_LAGUNA = ".shared_experts.", ".shared_expert."
_ONE_EXPERT = re.compile(r"(.+)\.\w+\.experts\.(\d+)\.(\w+)")

# It shows the adapted part of a weight as [out, in], or as [experts, out, in].
_View = Callable[[Tensor], Tensor]
_NamedFactors = Iterator[tuple[str, tuple[Tensor, Tensor]]]


def save_lora(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Saves the adapters from `add_lora` for `peft.PeftModel.from_pretrained`."""
    refuse_stages(model, "save_lora")
    _save_adapter(model, Path(folder), model, getattr(model, "name_or_path", None))


def export_adapter(
    module: Any, architecture: Any, origin: RunOrigin, folder: Path, dtype: torch.dtype
) -> UncheckedExport:
    """`module` is in fp32, and its adapters are rounded in place. `architecture` is the base's whole config."""
    source, notes = origin.base_path, []
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if len(layers_with_rows(module)) > 1 and getattr(architecture, "tie_word_embeddings", False):
        raise adapter_refusal(f"PEFT would tie the trained rows of the head, since the config of {source} says tied")
    for adapter in (part for part in module.modules() if isinstance(part, LoraAdapter)):
        for factor in (adapter.a, adapter.b):
            factor.data = factor.data.to(dtype).float()
    # AutoModelForCausalLM may give only the text model of the class that the base names.
    base_class, base = None, module
    if type(architecture) is not type(module.config) and architecture.architectures:
        base_class = getattr(transformers, architecture.architectures[0], None)
    if base_class not in (None, type(module)):
        base = build_skeleton(architecture, base_class)
        notes.append(f"Load its base as {type(base).__name__}: AutoModelForCausalLM gives only the text model.")
    routers = [block.router.module for block in find_blocks(module) if block.router is not None]
    if layers_with_rows(module):
        notes.append("vLLM refuses an adapter with trained token rows. To serve it there, export it merged.")
    elif any(map(has_lora, (embedding, *routers))):
        notes.append("vLLM may skip or refuse adapters on routers and embeddings. To serve it there, export it merged.")
    if hasattr(embedding, "lora") and head.weight is embedding.weight:
        notes.append("PEFT's merge_and_unload adds a tied head's update twice. For a merged model, export it merged.")
    if (size := len(embedding.weight)) > architecture.get_text_config().vocab_size:
        notes.append(f"Call resize_token_embeddings({size}) on its base first, as AutoPeftModelForCausalLM does.")
    logits = ExpectedLogits(module)
    _save_adapter(module, folder, base, source, dtype, to_serve=True)
    origin.write_side_files(folder, with_processor=True)
    # The base's model card would tell a hub that this is a whole model, and name another base.
    (folder / "README.md").unlink(missing_ok=True)

    def check() -> None:
        stock = load_stock(str(source), base_class, origin.is_packed, origin.settings.quantize)
        grow_vocabulary(stock, size)
        _apply_adapter(stock, folder)
        logits.check(stock)

    return UncheckedExport(check, notes)


def adapter_refusal(reason: str) -> UserError:
    return UserError(f"--adapter: {reason}. Export it without this flag, as a merged model.")


def _save_adapter(
    model: Any, folder: Path, base: Any, source: str | None, dtype: torch.dtype | None = None, to_serve: bool = False
) -> None:
    """`base` is of the class that the files are to fit: that of `model`, or one that holds it as its text model.

    `to_serve` chooses the layout that vLLM reads by default. PEFT computes the same from it, but with other factors.
    """
    adapter = next((module for module in model.modules() if isinstance(module, LoraAdapter)), None)
    if adapter is None:
        raise UserError("save_lora: this model has no adapters from add_lora.")
    if is_sharded(adapter.a) or is_split(model):
        raise UserError(
            "save_lora: this rank has only a part of the adapters. Gather them as docs/reference/python.md shows."
        )
    in_base, modules, parameters = _names_in(base, model), list[str](), list[str]()
    family = getattr(getattr(base, "config", None), "model_type", None)
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    tensors: dict[str, Tensor] = {}
    matrices = {in_base(name): layer for name, layer in layers_with_adapters(model).items()}
    for name, layer in matrices.items():
        a, b = layer.lora.a, layer.lora.b
        if isinstance(layer, nn.Embedding):  # to PEFT, tokens are the inputs
            tensors |= {name + _TABLE_A: b.T, name + _TABLE_B: a.T}
        else:
            factors[name.replace(_SHARED, _SHARED_IN_LAGUNA) if family == "laguna" else name] = a, b
        if isinstance(layer, nn.Embedding | LoraLinear):
            modules.append(name)
        else:
            parameters.append(f"{name}.weight")
    naming = _ONE_BY_ONE.get(str(expert_naming(family)))
    for name, experts in (block.experts for block in find_blocks(model) if hasattr(block.experts.module, "lora")):
        # vLLM silently skips experts that are not under the checkpoint's name for the block.
        place = re.sub(r"mlp(?=\.experts$)", naming[0], in_base(name)) if naming else in_base(name)
        if to_serve and naming:
            factors.update(_one_by_one(place, experts, naming))
            modules += [f"{in_base(name)}.{projection}" for projection in naming[1:]]
        else:
            factors.update(_fused(place, experts))
            parameters += [f"{in_base(name)}.{attribute}" for attribute in _adapted(experts)]

    is_causal = type(base).__name__.endswith(("ForCausalLM", "ForConditionalGeneration"))
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_causal else None,
        "base_model_name_or_path": source,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": modules,
        "target_parameters": parameters or None,
    }
    # PEFT refuses any dropout once it adapts a parameter, as it does for experts and routers.
    if all(isinstance(part, LoraLinear | nn.Embedding) for part in model.modules() if hasattr(part, "lora")):
        config["lora_dropout"] = max(layer.lora.dropout for layer in matrices.values())
    if len({layer.weight for layer in matrices.values()}) < len(matrices):
        config["ensure_weight_tying"] = True
    for name, (a, b) in factors.items():
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    copies = {PREFIX + key: tensor.detach().to("cpu", dtype, copy=True).contiguous() for key, tensor in tensors.items()}
    # These replace the base's rows, so rounding them would lose the change.
    for name, layer in ((in_base(name), layer) for name, layer in layers_with_rows(model).items()):
        rows_TH, tokens = trained_rows(layer).cpu(), trained_tokens(model)
        if name in matrices:  # PEFT trains no rows of a layer that has an adapter, but loads its whole weight
            table_VH = layer.weight.detach().to("cpu", rows_TH.dtype)
            copies[PREFIX + name + _TABLE] = table_VH.index_copy(0, torch.tensor(tokens), rows_TH)
        else:
            config.setdefault("trainable_token_indices", {})[name] = tokens
            copies[PREFIX + name + DELTA] = rows_TH
    folder.mkdir(parents=True, exist_ok=True)
    save_file(copies, folder / _WEIGHTS, metadata={"format": "pt"})
    (folder / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _names_in(base: Any, model: Any) -> Callable[[str], str]:
    """Maps a module's name in `model` to that in `base`. With whole names as targets, PEFT refuses another class."""
    if type(base) is type(model):
        return str
    ours, theirs = (next(n for n, part in m.named_modules() if part is m.get_decoder()) + "." for m in (model, base))
    return lambda name: re.sub(f"^{re.escape(ours)}", theirs, name)


def _adapted(experts: Any) -> list[str]:
    return [key for key, _ in experts.named_parameters(recurse=False) if key in experts.lora]


def _fused(name: str, experts: Any) -> _NamedFactors:
    """PEFT wraps the module once per parameter, the last one outermost. It flattens A by (expert, rank) but B by
    (rank, expert)."""
    for depth, attribute in enumerate(reversed(_adapted(experts))):
        lora = experts.lora[attribute]
        yield name + ".base_layer" * depth, (lora.a.flatten(0, 1), lora.b.permute(1, 2, 0).flatten(1))


def _one_by_one(name: str, experts: Any, naming: tuple[str, ...]) -> _NamedFactors:
    (_, gate, up, down), first, second = naming, experts.lora.gate_up_proj, experts.lora.down_proj
    for number in range(len(first.a)):
        for projection, b in zip((gate, up), first.b[number].chunk(2), strict=True):
            yield f"{name}.{number}.{projection}", (first.a[number], b)
        yield f"{name}.{number}.{down}", (second.a[number], second.b[number])


@torch.no_grad()
def _apply_adapter(base: Any, folder: Path) -> None:
    """Merges the files into a stock model by PEFT's rules."""
    config, tensors = json.loads((folder / _CONFIG).read_bytes()), load_file(folder / _WEIGHTS)
    rank, scale = config["r"], config["lora_alpha"] / config["r"]
    tensors = {key.removeprefix(PREFIX): tensor.float() for key, tensor in tensors.items()}
    for name, tokens in config.get("trainable_token_indices", {}).items():
        base.get_submodule(name).weight[tokens] = tensors[name + DELTA]
    for name in (key.removesuffix(_TABLE) for key in tensors if key.endswith(_TABLE)):
        base.get_submodule(name).weight.copy_(tensors[name + _TABLE])
    for key, a in tensors.items():
        if key.endswith(_TABLE_A) and not config.get("ensure_weight_tying"):  # or else the head's update is its own
            name = key.removesuffix(_TABLE_A)
            _add_update(torch.t, a, tensors[name + _TABLE_B], rank, scale, base.get_submodule(name).weight)
        elif key.endswith(".lora_A.weight"):
            weight, view = _adapted_weight(base, key.removesuffix(".lora_A.weight"))
            edit(weight, partial(_add_update, view, a, tensors[key.replace(".lora_A.", ".lora_B.")], rank, scale))


def _add_update(view: _View, a: Tensor, b: Tensor, rank: int, scale: float, weight: Tensor) -> None:
    if (matrix := view(weight)).ndim == 3:
        matrix.baddbmm_(b.unflatten(1, (rank, -1)).permute(2, 0, 1), a.unflatten(0, (-1, rank)), alpha=scale)
    else:
        matrix.addmm_(b, a, alpha=scale)


def _adapted_weight(base: Any, name: str) -> tuple[Tensor, _View]:
    if match := _ONE_EXPERT.fullmatch(name):
        layer, number, projection = match.groups()
        experts = base.get_submodule(f"{layer}.mlp.experts")
        place = next(naming.index(projection) for naming in _ONE_BY_ONE.values() if projection in naming)
        if place == 3:
            return experts.down_proj, lambda weight: weight[int(number)]
        return experts.gate_up_proj, lambda weight: weight[int(number)].chunk(2)[place - 1]
    name = name.replace(_SHARED_IN_LAGUNA, _SHARED) if base.config.model_type == "laguna" else name
    module = base.get_submodule(name.removesuffix(".base_layer"))
    if not is_experts(module):
        return module.weight, lambda weight: weight
    attributes = [side.attribute for side in stacked_weights(module)]
    inner, outer = (weight for key, weight in module.named_parameters(recurse=False) if key in attributes)
    return inner if name.endswith(".base_layer") else outer, lambda w: w.mT if module.is_transposed else w
