"""Builds a model with its weights: pretrained, random, or blank to be filled from a checkpoint."""

import copy
import hashlib
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import blamed_on, build_options
from polymoe.models.backend import IMPLEMENTATION, register
from polymoe.models.lora import add_lora

_FINGERPRINT_SAMPLES = 256


def load_model(model: ModelConfig, architecture: Any, *, dtype: torch.dtype, seed: int, blank: bool = False) -> Any:
    """On the CPU. `dtype` is that of the base weights; the seed decides random weights and adapters."""
    register()
    architecture = copy.deepcopy(architecture)
    options = {**build_options(architecture), "experts_implementation": IMPLEMENTATION}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if blank:
            with no_init_weights():
                module = AutoModelForCausalLM.from_config(architecture, dtype=dtype, **options)
            module.tie_weights()
        elif model.from_scratch:
            module = AutoModelForCausalLM.from_config(architecture, dtype=torch.float32, **options)
            cast_weights(module, dtype)
        else:
            module = _pretrained(str(model.path), architecture, dtype, options)
        if model.lora is not None:
            add_lora(module, model.lora.rank, alpha=model.lora.alpha, targets=model.lora.targets)
    return module


def cast_weights(module: Any, dtype: torch.dtype) -> None:
    """Unlike `module.to`, leaves alone what needs fp32, such as rotary frequencies and correction biases."""
    exempt = module._keep_in_fp32_modules_strict or ()
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and not any(part in name for part in exempt):
            parameter.data = parameter.data.to(dtype)


def _pretrained(path: str, architecture: Any, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    fix = "Check the model's files. To start from random weights, set model.path to its config.json."
    with blamed_on(f"model.path: cannot load weights from {path}", fix):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            path, config=architecture, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    module, report = loaded
    # transformers fills both kinds with random values and only warns.
    faults = {"missing": report["missing_keys"], "of another shape": [key for key, *_ in report["mismatched_keys"]]}
    for fault, keys in faults.items():
        if keys:
            raise UserError(
                f"model.path: in {path}, {min(keys)} is {fault} ({len(keys)} such weights in all). Use a complete "
                "checkpoint, and a model.config that matches it."
            )
    return module


def frozen_fingerprint(module: torch.nn.Module) -> str:
    """Identifies the base under a set of adapters by samples of each weight, the same in fp32 and bf16."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        if not parameter.requires_grad:
            samples = parameter.flatten()[:: parameter.numel() // _FINGERPRINT_SAMPLES + 1]
            digest.update(samples.bfloat16().float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
