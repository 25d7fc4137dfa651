"""Builds a model with its weights: pretrained, random, or blank to be filled from a checkpoint."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from polymoe.config import LoraConfig, ModelConfig
from polymoe.errors import UserError
from polymoe.kernels.quantize import Quantization, quantize
from polymoe.models.architecture import is_packed, load_architecture, require_blocks
from polymoe.models.formats.native import load_native_weights, use_native_format
from polymoe.models.formats.peft import save_lora
from polymoe.models.formats.quantization import scheme_of
from polymoe.models.internals import blamed_on, build_options, needs_fp32, register
from polymoe.models.lora import ROWS, add_lora, has_lora, require_kernel
from polymoe.models.lora.targets import find_targets
from polymoe.models.new_tokens import NewTokens, grow_vocabulary, start_new_tokens
from polymoe.models.pretrained import load_packed, load_streamed, load_wide
from polymoe.models.upcycling import layer_settings, polymoe_layers, replace_feed_forwards
from polymoe.nn.block import expert_stacks, find_blocks
from polymoe.nn.packed_experts import packed_weights, set_frozen_weight
from polymoe.nn.stacked_experts import IMPLEMENTATION
from polymoe.parallel.splitting import drop_remote_experts


def load(
    path: str | os.PathLike[str], dtype: torch.dtype = torch.float32, *, quantize: Quantization | None = None
) -> Any:
    """Loads a causal language model from a hub name or a folder, on polymoe's kernel and in evaluation mode. The
    folder may be an export that no stock class can hold.

    The experts of a quantised checkpoint stay packed, and `quantize`, "int4" or "fp8", packs those of a wide one as
    they load. Such a model comes frozen, and trains through `add_lora`.
    """
    if quantize not in (None, *get_args(Quantization)):
        raise UserError(f"load: found quantize={quantize!r}. Give 'int4', 'fp8' or None.")
    settings = ModelConfig.model_validate({"path": os.fspath(path)}).model_copy(update={"quantize": quantize})
    if settings.from_scratch:
        raise UserError(f"{path}: a config has no weights. Give the model's folder.")
    if not isinstance(dtype, torch.dtype):
        raise UserError(f"load: found dtype={dtype!r}. Give one such as torch.bfloat16.")
    try:
        architecture = load_architecture(settings)
    except UserError as error:
        # A model that was found and then refused, such as one in GPTQ, keeps that message.
        source = Path(str(settings.path))
        if source.exists() or not (source.is_absolute() or isinstance(error.__cause__, OSError)):
            raise
        raise UserError(
            f"load: there is no folder {source.absolute()}, and the hub gave no model {os.fspath(path)!r}. Check the "
            "name, and for the hub, the connection and your login."
        ) from error
    return load_model(settings, architecture, dtype=dtype, seed=0).eval()


def load_model(
    model: ModelConfig,
    architecture: Any,
    *,
    dtype: torch.dtype,
    seed: int,
    blank: bool = False,
    part: tuple[int, int] = (0, 1),
    streamed: bool = False,
    new_tokens: NewTokens | None = None,
) -> Any:
    """Builds the model on the CPU, with its base weights in `dtype`. The seed decides random weights and adapters.

    `part` says which of how many shares of the experts to keep. Random weights do not depend on it. With `streamed`,
    a checkpoint's experts are read only while they run. `new_tokens` spares reading the tokenizer again.
    """
    register()
    architecture = copy.deepcopy(architecture)
    options = {**build_options(architecture), "experts_implementation": IMPLEMENTATION, "dtype": dtype}
    path, packs = str(model.path), is_packed(model, architecture)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        is_native = not model.from_scratch and model.upcycle is None and layer_settings(architecture) is not None
        if blank or is_native:
            with no_init_weights():
                module = AutoModelForCausalLM.from_config(architecture, **options)
                replace_feed_forwards(module, fill=False)
            module.tie_weights()
            if not blank:
                with blamed_on(f"model.path: cannot load weights from {model.path}", "Export the run again."):
                    load_native_weights(module, path)
            else:
                _pack_shapes(module, model.quantize, architecture)
        elif model.from_scratch:
            module = AutoModelForCausalLM.from_config(architecture, **options | {"dtype": torch.float32})
            replace_feed_forwards(module, fill=True)
            _cast_weights(module, dtype)
        elif streamed:
            module = load_streamed(path, architecture, options, model.quantize)
        elif packs:
            module = load_packed(path, architecture, options, model.quantize, part)
        else:
            module = load_wide(path, architecture, options, part)
            replace_feed_forwards(module, fill=True)
        drop_remote_experts(module, *part)
        if packed_weights(module):
            _guard_packed(module)
        if (new_tokens := new_tokens or NewTokens.read(model)) is not None:
            new_tokens = new_tokens.with_those_beyond(len(module.get_input_embeddings().weight))
            grow_vocabulary(module, new_tokens.size)
        if model.lora is not None:
            _add_adapters(module, model.lora, has_new_routers=bool(model.upcycle or model.moe))
        if new_tokens is not None:
            start_new_tokens(module, new_tokens, fill=not (blank or model.from_scratch))
    if polymoe_layers(module):
        use_native_format(module)
    return module


def _add_adapters(module: Any, lora: LoraConfig, has_new_routers: bool) -> None:
    # The same check as in add_lora, with the config's name for the place.
    find_targets(module, require_blocks(module, "model"), lora.targets, lora.layers, "model.lora")
    if has_new_routers and "router" in lora.targets:
        raise UserError("model.lora.targets: this model's routers are new, and train whole. Remove 'router'.")
    add_lora(module, **lora.model_dump())
    for layer in polymoe_layers(module).values() if has_new_routers else ():
        for new in filter(None, (layer.router, layer.shared_expert_gate)):
            new.float().requires_grad_()


def _pack_shapes(skeleton: Any, quantization: Quantization | None, architecture: Any) -> None:
    scheme = scheme_of(architecture)
    for experts, side in expert_stacks(skeleton).values():
        like = torch.empty(side.matrix.shape, device="meta")
        if scheme is not None:
            set_frozen_weight(experts, side.attribute, scheme.empty(like))
        elif quantization is not None:
            set_frozen_weight(experts, side.attribute, quantize(like, quantization))


def _guard_packed(module: Any) -> None:
    """Left trainable, the other weights would make a loop without adapters look like full training."""
    module.requires_grad_(False)
    module.save_pretrained = partial(_save_packed, module)
    for block in find_blocks(module):
        block.experts.module.register_forward_pre_hook(require_kernel)


def _save_packed(module: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """transformers would write codes under the names of weights. As under PEFT, the adapters are saved alone."""
    if not packed_weights(module):  # they were merged
        type(module).save_pretrained(module, save_directory, **options)
        return
    if not has_lora(module):
        raise UserError("save_pretrained: packed experts cannot be saved, and there are no adapters. Call add_lora.")
    for name, weight in module.named_parameters():
        if weight.requires_grad and {"lora", ROWS}.isdisjoint(name.split(".")):
            raise UserError(
                f"save_pretrained: on packed experts it saves only the adapters, which would lose {name}. Save the "
                "weights that train with torch.save, or call merge_lora first."
            )
    save_lora(module, save_directory)


def _cast_weights(module: Any, dtype: torch.dtype) -> None:
    """Unlike `module.to`, this leaves alone what needs fp32, such as rotary frequencies and correction biases."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and not needs_fp32(module, name):
            parameter.data = parameter.data.to(dtype)
