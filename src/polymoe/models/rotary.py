"""Gives rotary embeddings the dtype of the queries and keys that they turn."""

from typing import Any

import torch
from torch import Tensor, nn


def narrow_rotary_tables(model: nn.Module) -> None:
    """The tables take the dtype of the residual stream, which is fp32 under autocast, and each layer then makes five
    fp32 copies of its queries and keys. With this, a family computes them as it does for a model in bf16."""
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_pre_hook(_in_autocast_dtype)


def _in_autocast_dtype(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (
        args and isinstance(x := args[0], Tensor) and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    ):
        return None
    return x.to(torch.get_autocast_dtype("cpu")), *args[1:]
