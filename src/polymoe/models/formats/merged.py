"""Exports a whole model: as its base checkpoint with the trained weights, where that can be done."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import CONFIG_MAPPING

from polymoe.errors import UserError, in_units
from polymoe.models.formats import config_files as configs
from polymoe.models.formats.base_checkpoint import BaseCheckpoint, RunOrigin
from polymoe.models.formats.export_check import (
    ExpectedLogits,
    UncheckedExport,
    checksums,
    load_stock,
    require_checksums,
)
from polymoe.models.formats.native import save_native
from polymoe.models.formats.quantization import without_scheme
from polymoe.models.formats.rounding import Rounding
from polymoe.models.formats.stock import NoStockClass, to_stock
from polymoe.models.formats.stored_names import StoredNames, usual_tensors
from polymoe.models.formats.weight_files import WEIGHTS_SETTING, write_weights
from polymoe.models.internals import build_skeleton, needs_fp32
from polymoe.models.loading import load
from polymoe.models.lora import has_lora, merge_lora
from polymoe.models.streaming import materialize
from polymoe.models.upcycling import polymoe_layers
from polymoe.store.files import free_space


def export_merged(module: Any, origin: RunOrigin, folder: Path, dtype: torch.dtype) -> UncheckedExport:
    """`module` is in fp32. Its adapters are merged and its weights are rounded in place."""
    logits, obstacle, shards, config, notes = ExpectedLogits(module), None, None, None, list[str]()
    rounding = Rounding(module)
    if has_lora(module):
        merge_lora(module)
    if polymoe_layers(module):
        try:
            module = to_stock(module)
        except NoStockClass as error:
            obstacle = str(error)
    elif origin.base is not None:
        shards, config, notes = _like_base(module, origin.base, origin)
    origin.write_side_files(folder, with_processor=config is not None)
    if config is None:
        module.config.architectures = [type(module).__name__]
        config = module.config.to_dict() if obstacle else json.loads(module.config.to_json_string())
        configs.disclaim_prediction_layers(config)
    elif origin.settings.new_tokens:
        configs.set_vocabulary(config, module.config.get_text_config().vocab_size)
    _update_config(config, module, dtype, origin.end_tokens)

    dtypes = _stored_dtypes(module, dtype, shards.fp32_weights() if shards else set())
    _require_room(folder, sum(like.numel() * dtypes[name].itemsize for name, like in _unique_tensors(module).items()))
    if dtype != torch.float32:  # what rounding changes is no fault, so the logits are taken again after it
        logits.check(module)
        rounding.apply(module, dtypes)
        logits = ExpectedLogits(module)
    expected = checksums(module)
    if obstacle is None:
        (shards or _ShardPlan.usual(module)).write(folder, module, dtypes, dtype)
        configs.write_json(folder / "config.json", config)
    else:
        for name, weight in module.named_parameters():
            weight.data = weight.data.to(dtypes[name])
        save_native(module, folder, config)

    def check() -> None:
        written = load(folder) if obstacle else load_stock(str(folder), streamed=origin.is_packed)
        require_checksums(written, expected)
        logits.check(written)

    return UncheckedExport(check, notes + rounding.notes(), obstacle)


def _require_room(folder: Path, size: int) -> None:
    """A merge is up to eight times its packed base, and would fill the disk only after many minutes."""
    if size > (free := free_space(folder)):
        raise UserError(
            f"{folder.parent}: the merged model takes {in_units(size)}, and this disk has {in_units(free)} free. "
            "Choose another disk, or write less with --bf16 or --adapter."
        )


def _like_base(
    module: Any, base: BaseCheckpoint, origin: RunOrigin
) -> tuple["_ShardPlan | None", dict[str, Any] | None, list[str]]:
    """Returns the base's shards and config, unless they cannot be true of the export, and notes for the user."""
    config, names = base.config() | origin.settings.config, StoredNames(module, base.names)
    if not (others := [name for name in base.names if name not in names.weights]):
        return _ShardPlan.like(base, names, {}, module), config, []
    is_comparable = origin.settings.config and base.config().get("model_type") in CONFIG_MAPPING
    if is_comparable and StoredNames(build_skeleton(configs.parse(base.config())), others).weights:
        reason = "model.config gives the model other parts than its base has"
    elif origin.base_path is None or (tensors := base.tensors(origin.base_path, others)) is None:
        reason = f"the base, {origin.settings.path}, is gone or changed"
    else:
        return _ShardPlan.like(base, names, tensors, module), config, []
    notes = [f"Left out {len(others)} tensors that did not train, such as {others[0]}, because {reason}."]
    if CONFIG_MAPPING[config["model_type"]] is not type(module.config):
        return None, None, notes  # what remains is the text model
    configs.disclaim_prediction_layers(config)
    return _ShardPlan.like(base, names, {}, module), config, notes


def _update_config(config: dict[str, Any], module: Any, dtype: torch.dtype, end_tokens: Collection[int]) -> None:
    config.pop(WEIGHTS_SETTING, None)  # an export has the usual file or index
    without_scheme(config)
    configs.set_dtype(config, str(dtype).removeprefix("torch."))
    configs.add_stop_tokens_to_config(config, end_tokens, module.config)
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        configs.set_untied(config)


def _stored_dtypes(module: Any, dtype: torch.dtype, in_fp32: set[str]) -> dict[str, torch.dtype]:
    """Buffers, such as correction biases, are never rounded."""
    weights = {name for name, weight in module.named_parameters(remove_duplicate=False) if weight.is_floating_point()}
    rounded = {name for name in weights - in_fp32 if not needs_fp32(module, name)}
    return {name: dtype if name in rounded else tensor.dtype for name, tensor in module.state_dict().items()}


@dataclass(frozen=True)
class _ShardPlan:
    """It says which tensor goes into which file, and where its values come from."""

    shards: dict[str, list[str]]
    names: StoredNames
    copied: Mapping[str, Tensor] = field(default_factory=dict)  # the base's, where the model has no such weight
    in_fp32: Collection[str] = ()

    @classmethod
    def usual(cls, module: Any) -> "_ShardPlan":
        tensors = usual_tensors(module, _unique_tensors(module))
        return cls(split_torch_state_dict_into_shards(tensors).filename_to_tensors, StoredNames(module, tensors))

    @classmethod
    def like(cls, base: BaseCheckpoint, names: StoredNames, copied: Mapping[str, Tensor], module: Any) -> "_ShardPlan":
        kept = names.weights.keys() | copied.keys()
        shards = {file: keys for file, stored in base.shards.items() if (keys := [k for k in stored if k in kept])}
        # A family may let its checkpoints leave a weight out, which a run can then train.
        state = module.state_dict(keep_vars=True)
        stored = {id(state[weight]) for weights in names.weights.values() for weight in weights}
        if absent := {key: t for key, t in _unique_tensors(module).items() if id(state[key]) not in stored}:
            shards[max(shards)] += usual_tensors(module, absent)
            names = StoredNames(module, [key for shard in shards.values() for key in shard])
        return cls(shards, names, copied, base.in_fp32)

    def fp32_weights(self) -> set[str]:
        return {weight for key in self.in_fp32 for weight in self.names.weights.get(key, ())}

    def write(self, folder: Path, module: Any, dtypes: Mapping[str, torch.dtype], dtype: torch.dtype) -> None:
        """`dtypes` has one for each tensor of the model, and `dtype` is for the copied ones."""
        state, weights = module.state_dict(keep_vars=True), self.names.weights
        shapes = {name: torch.empty_like(tensor, device="meta", dtype=dtypes[name]) for name, tensor in state.items()}

        def like(key: str) -> Tensor:
            if key in weights:
                return self.names.tensor(key, shapes)
            tensor = torch.empty_like(self.copied[key], device="meta")
            is_fp32 = key in self.in_fp32 or needs_fp32(module, key)
            return tensor.to(torch.float32 if is_fp32 else dtype) if tensor.is_floating_point() else tensor

        def values(key: str) -> Tensor:
            return self.names.tensor(key, state) if key in weights else materialize(self.copied[key])

        shards = {
            file: {key: like(key) for key in sorted(keys, key=lambda key: weights.get(key, (key,)))}
            for file, keys in self.shards.items()
        }
        write_weights(folder, shards, values)


def _unique_tensors(module: Any) -> dict[str, Tensor]:
    """Returns the state on the meta device, with a tied weight once."""
    state = module.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {
        name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items() if first[id(t)] == name
    }
