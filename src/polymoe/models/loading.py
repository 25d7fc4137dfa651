"""Builds a model with its weights: pretrained, random, or blank to be filled from a checkpoint."""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture
from polymoe.models.formats.native import load_native_weights, use_native_format
from polymoe.models.formats.weight_files import read_weights, weight_files
from polymoe.models.internals import blamed_on, build_options, build_skeleton, needs_fp32, register
from polymoe.models.lora import add_lora
from polymoe.models.upcycling import layer_settings, polymoe_layers, replace_feed_forwards
from polymoe.nn.block import find_blocks, is_experts
from polymoe.nn.local_experts import LocalExperts, keep_local_experts, local_experts
from polymoe.nn.stacked_experts import IMPLEMENTATION
from polymoe.parallel.splitting import drop_remote_experts

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def load(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> Any:
    """Loads a causal language model from a hub name or a folder, on polymoe's kernel and in evaluation mode. The
    folder may be an export that no stock class can hold."""
    settings = ModelConfig.model_validate({"path": os.fspath(path)})
    if settings.from_scratch:
        raise UserError(f"{path}: a config has no weights. Give the model's folder.")
    if not isinstance(dtype, torch.dtype):
        raise UserError(f"load: found dtype={dtype!r}. Give one such as torch.bfloat16.")
    try:
        architecture = load_architecture(settings)
    except UserError as error:
        # A model that was found and then refused, such as a quantised one, keeps that message.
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
) -> Any:
    """Builds the model on the CPU, with its base weights in `dtype`. The seed decides random weights and adapters.

    `part` says which of how many shares of the experts to keep. Random weights do not depend on it.
    """
    register()
    architecture = copy.deepcopy(architecture)
    options = {**build_options(architecture), "experts_implementation": IMPLEMENTATION}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        is_native = not model.from_scratch and model.upcycle is None and layer_settings(architecture) is not None
        if blank or is_native:
            with no_init_weights():
                module = AutoModelForCausalLM.from_config(architecture, dtype=dtype, **options)
                replace_feed_forwards(module, fill=False)
            module.tie_weights()
            if not blank:
                with blamed_on(f"model.path: cannot load weights from {model.path}", "Export the run again."):
                    load_native_weights(module, str(model.path))
        elif model.from_scratch:
            module = AutoModelForCausalLM.from_config(architecture, dtype=torch.float32, **options)
            replace_feed_forwards(module, fill=True)
            _cast_weights(module, dtype)
        else:
            module = _pretrained(str(model.path), architecture, dtype, options, part)
            replace_feed_forwards(module, fill=True)
        drop_remote_experts(module, *part)
        if model.lora is not None:
            add_lora(module, model.lora.rank, alpha=model.lora.alpha, targets=model.lora.targets)
            for layer in polymoe_layers(module).values() if model.upcycle or model.moe else ():
                for new in filter(None, (layer.router, layer.shared_expert_gate)):
                    new.float().requires_grad_()
    if polymoe_layers(module):
        use_native_format(module)
    return module


def untie_head(module: Any) -> None:
    """Gives the head a separate weight, and makes the config say so."""
    head = module.get_output_embeddings()
    if head.weight is module.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (module.config, module.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _cast_weights(module: Any, dtype: torch.dtype) -> None:
    """Unlike `module.to`, this leaves alone what needs fp32, such as rotary frequencies and correction biases."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and not needs_fp32(module, name):
            parameter.data = parameter.data.to(dtype)


def _pretrained(
    path: str, architecture: Any, dtype: torch.dtype, options: dict[str, Any], part: tuple[int, int]
) -> Any:
    fix = "Check the model's files. To start from random weights, set model.path to its config.json."
    with blamed_on(f"model.path: cannot load weights from {path}", fix):
        checks = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        # On a GPU, transformers would otherwise download kernels and put them in the place of the layers' own code.
        settings = {"config": architecture, "dtype": dtype, "use_kernels": False, **checks, **options}
        loaded: Any = part[1] > 1 and _pretrained_part(path, settings, part)
        loaded = loaded or AutoModelForCausalLM.from_pretrained(path, **settings)
    module, report = loaded
    # transformers fills both kinds with random values and only warns.
    faults = {"missing": report["missing_keys"], "of another shape": [key for key, *_ in report["mismatched_keys"]]}
    for fault, keys in faults.items():
        if keys:
            raise UserError(
                f"model.path: in {path}, {min(keys)} is {fault} ({len(keys)} such weights in all). Use a complete "
                "checkpoint, and a model.config that matches it."
            )
    # transformers leaves a head untied if the checkpoint's differs from the embedding, whatever the config says.
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        untie_head(module)
    return module


def _pretrained_part(path: str, settings: dict[str, Any], part: tuple[int, int]) -> Any:
    """Returns None for a model that has to be loaded whole: one that is dense, has layers that differ in their number
    of experts, or is not in safetensors files."""
    skeleton = build_skeleton(settings["config"])
    totals = {block.num_experts for block in find_blocks(skeleton)}
    if len(totals) != 1 or weight_files(path)[0].suffix != ".safetensors":
        return None
    model_class: Any = type(skeleton)
    tensors = _read_local_experts(path, local := LocalExperts.of(totals.pop(), *part))

    def cut(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if module is not None and is_experts(module) and local_experts(module) is None:
            keep_local_experts(module, local)

    # Experts modules are cut down as they join the model, while transformers still has them on the meta device.
    with register_module_module_registration_hook(cut):
        module, report = model_class.from_pretrained(None, state_dict=tensors, **settings | {"config": skeleton.config})
    with suppress(OSError):  # not every model has one
        module.generation_config = GenerationConfig.from_pretrained(path)
    return module, report


def _read_local_experts(source: str, local: LocalExperts) -> dict[str, Tensor]:
    """Returns the checkpoint's tensors as if it had only these experts."""
    tensors = {}
    for name, tensor in read_weights(source).items():
        if not (number := _ONE_EXPERT.search(name)):
            is_stack = tensor.ndim > 1 and len(tensor) == local.total and (".experts." in name or tensor.ndim == 3)
            tensors[name] = tensor[local.held] if is_stack else tensor
        elif 0 <= (index := int(number[0]) - local.first) < local.size:
            tensors[_ONE_EXPERT.sub(str(index), name)] = tensor
    return tensors
