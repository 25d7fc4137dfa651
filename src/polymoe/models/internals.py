"""polymoe's contact with transformers' internals: its experts interface, its private attributes and its exceptions.

Its conversions between stored and loaded weights are private too, and are kept in `formats/stored_names.py`.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface

from polymoe.errors import UserError
from polymoe.nn.stacked_experts import IMPLEMENTATION, experts_forward


def register() -> None:
    """Makes `experts_implementation="polymoe"` available to transformers models. It changes no other model."""
    ExpertsInterface.register(IMPLEMENTATION, experts_forward)


def build_options(architecture: Any) -> dict[str, Any]:
    """The attention is named outright, since a config may otherwise pick a kernel that is downloaded and run."""
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(architecture)]
    return {"attn_implementation": "sdpa" if model_class._supports_sdpa else "eager", "trust_remote_code": False}


def build_skeleton(architecture: Any, model_class: Any = None) -> Any:
    """Builds the stock model on the meta device, by default as a causal language model."""
    with torch.device("meta"):
        config = copy.deepcopy(architecture)
        if model_class is None:
            return AutoModelForCausalLM.from_config(config, **build_options(config))
        return model_class._from_config(config, attn_implementation="eager", experts_implementation="eager")


def declare_tied(module: Any, *names: str) -> None:
    """`save_pretrained` refuses weights that are another module's too, unless it may leave them out."""
    module._tied_weights_keys = {name: name for name in names}


def needs_fp32(model: Any, name: str) -> bool:
    """Tells whether the family keeps this tensor in fp32 whatever the model's dtype."""
    return any(part in name for part in model._keep_in_fp32_modules_strict or ())


@contextmanager
def blamed_on(place: str, fix: str) -> Iterator[None]:
    """transformers reports bad files and settings with many kinds of exception, some of them pages long."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"unknown name {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(f"{place}: {cause[:400].rstrip('.')}. {fix}") from error
