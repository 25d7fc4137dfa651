"""Builds a model with its weights: pretrained, random, or blank to be filled from a checkpoint."""

import copy
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import blamed_on, build_options, load_architecture
from polymoe.models.backend import IMPLEMENTATION, register
from polymoe.models.formats.native import load_own_weights, save_own_model
from polymoe.models.formats.weight_files import weight_files
from polymoe.models.lora import add_lora
from polymoe.models.upcycling import layer_settings, own_layers, replace_feed_forwards
from polymoe.nn.block import find_blocks, is_experts
from polymoe.nn.local_experts import LocalExperts, keep_local_experts, local_experts, split_weights
from polymoe.parallel.splitting import keep_shares
from polymoe.ranks.collectives import Ranks

_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@contextmanager
def building_only(share: LocalExperts) -> Iterator[None]:
    """Experts modules are cut down as they join a model, while transformers still has them on the meta device."""

    def cut(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if module is not None and is_experts(module) and local_experts(module) is None:
            keep_local_experts(module, share)

    with register_module_module_registration_hook(cut):
        yield


def read_share(source: str, share: LocalExperts) -> dict[str, Tensor] | None:
    """The checkpoint as if it had only these experts, mapped and not read. None if it is not in safetensors files."""
    if (files := weight_files(source))[0].suffix != ".safetensors":
        return None
    tensors = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if number := _ONE_EXPERT.search(key):
                    if 0 <= (own := int(number[0]) - share.first) < share.size:
                        tensors[_ONE_EXPERT.sub(str(own), key)] = file.get_tensor(key)
                    continue
                tensor = file.get_tensor(key)
                is_stack = tensor.ndim > 1 and len(tensor) == share.total and (".experts." in key or tensor.ndim == 3)
                tensors[key] = tensor[share.held] if is_stack else tensor
    return tensors


_FINGERPRINT_SAMPLES = 256


def load_model(
    model: ModelConfig,
    architecture: Any,
    *,
    dtype: torch.dtype,
    seed: int,
    blank: bool = False,
    part: tuple[int, int] = (0, 1),
) -> Any:
    """On the CPU. `dtype` is that of the base weights; the seed decides random weights and adapters. `part` is which
    of how many shares of the experts to keep. Random weights are drawn for all, so that they do not depend on it."""
    register()
    architecture = copy.deepcopy(architecture)
    options = {**build_options(architecture), "experts_implementation": IMPLEMENTATION}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        is_own = not model.from_scratch and model.upcycle is None and layer_settings(architecture) is not None
        if blank or is_own:
            with no_init_weights():
                module = AutoModelForCausalLM.from_config(architecture, dtype=dtype, **options)
                replace_feed_forwards(module, fill=False)
            module.tie_weights()
            if not blank:
                with blamed_on(f"model.path: cannot load weights from {model.path}", "Export the run again."):
                    load_own_weights(module, str(model.path))
        elif model.from_scratch:
            module = AutoModelForCausalLM.from_config(architecture, dtype=torch.float32, **options)
            replace_feed_forwards(module, fill=True)
            cast_weights(module, dtype)
        else:
            module = _pretrained(str(model.path), architecture, dtype, options, part)
            replace_feed_forwards(module, fill=True)
        keep_shares(module, *part)
        if model.lora is not None:
            add_lora(module, model.lora.rank, alpha=model.lora.alpha, targets=model.lora.targets)
            for layer in own_layers(module).values() if model.upcycle or model.moe else ():
                for new in filter(None, (layer.router, layer.shared_expert_gate)):
                    new.float().requires_grad_()
    if own_layers(module):
        module.save_pretrained = partial(save_own_model, module)
    return module


def load(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> Any:
    """A causal language model on polymoe's kernel, in evaluation mode, from a hub name or a folder. The folder may be
    an export that no stock class can hold."""
    settings = ModelConfig.model_validate({"path": os.fspath(path)})
    if settings.from_scratch:
        raise UserError(f"{path}: a config has no weights. Give the model's folder.")
    if not isinstance(dtype, torch.dtype):
        raise UserError(f"load: found dtype={dtype!r}. Give one such as torch.bfloat16.")
    try:
        architecture = load_architecture(settings)
    except UserError as error:
        # A model that was found and then refused, such as a quantised one, has a message of its own.
        source = Path(str(settings.path))
        if source.exists() or not (source.is_absolute() or isinstance(error.__cause__, OSError)):
            raise
        raise UserError(
            f"load: there is no folder {source.absolute()}, and the hub gave no model {os.fspath(path)!r}. Check the "
            "name, and for the hub, the connection and your login."
        ) from error
    return load_model(settings, architecture, dtype=dtype, seed=0).eval()


def cast_weights(module: Any, dtype: torch.dtype) -> None:
    """Unlike `module.to`, leaves alone what needs fp32, such as rotary frequencies and correction biases."""
    exempt = module._keep_in_fp32_modules_strict or ()
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and not any(part in name for part in exempt):
            parameter.data = parameter.data.to(dtype)


def _pretrained(
    path: str, architecture: Any, dtype: torch.dtype, options: dict[str, Any], part: tuple[int, int]
) -> Any:
    fix = "Check the model's files. To start from random weights, set model.path to its config.json."
    with blamed_on(f"model.path: cannot load weights from {path}", fix):
        checks = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        settings = {"config": architecture, "dtype": dtype, **checks, **options}
        loaded: Any = part[1] > 1 and _pretrained_share(path, settings, part)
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


def untie_head(module: Any) -> None:
    """Gives the head a weight of its own, and makes the config say so."""
    head = module.get_output_embeddings()
    if head.weight is module.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (module.config, module.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _pretrained_share(path: str, settings: dict[str, Any], part: tuple[int, int]) -> Any:
    """None for a model that has to be loaded whole: a dense one, or one whose layers differ in their experts."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(settings["config"]), trust_remote_code=False)
    totals = {block.num_experts for block in find_blocks(skeleton)}
    if len(totals) != 1 or (tensors := read_share(path, share := LocalExperts.of(totals.pop(), *part))) is None:
        return None
    model_class: Any = type(skeleton)
    with building_only(share):
        module, report = model_class.from_pretrained(None, state_dict=tensors, **settings | {"config": skeleton.config})
    with suppress(OSError):  # not every model has one
        module.generation_config = GenerationConfig.from_pretrained(path)
    return module, report


def frozen_fingerprint(module: torch.nn.Module) -> str:
    """Identifies the base under a set of adapters by samples of each weight, the same in fp32 and bf16 and however
    the experts are split. Take it before sharding, on all ranks together."""
    digest = hashlib.sha256()
    # Upcycling rescales these, which rounds differently in bf16.
    rescaled = {w for layer in own_layers(module).values() for name, w in layer.named_parameters() if "down" in name}
    shares = {
        w: share for part in module.modules() if (share := local_experts(part)) for w in split_weights(part).values()
    }
    for parameter in module.parameters():
        if not parameter.requires_grad and parameter not in rescaled:
            first, size, total = shares.get(parameter, LocalExperts(0, 1, 1))
            stride = parameter.numel() * total // size // _FINGERPRINT_SAMPLES + 1
            samples = parameter.flatten()[-(parameter.numel() * first // size) % stride :: stride]
            own, ranks = samples.bfloat16().float().cpu().numpy().tobytes(), Ranks.world() if size < total else Ranks()
            digest.update(b"".join(ranks.gather(own, "the base's fingerprint")[: total // size]))
    return digest.hexdigest()
