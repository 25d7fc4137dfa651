"""Runs each of a model's RMS norms as one operation. transformers spells it out in eight."""

import copy
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.nn.rms_norm import rms_norm


def fuse_norms(model: nn.Module) -> None:
    """Works in place. Classes and weights stay as they are, and so does a norm that computes anything else."""
    for module in model.modules():
        if (settings := _settings_if_plain(module)) is not None:
            module.forward = partial(_forward, module, *settings)


def _forward(norm: Any, epsilon: float, keeps_dtype: bool, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    if weight.dtype != torch.float32 or hidden_states.dtype == torch.float64:  # families round in their own ways
        return type(norm).forward(norm, hidden_states)
    result = rms_norm(hidden_states, weight, epsilon)
    return result.to(hidden_states.dtype) if keeps_dtype else result


def _settings_if_plain(module: Any) -> tuple[float, bool] | None:
    """Some families add one to the weight, or take the norm by groups, so the name alone does not tell."""
    if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module):
        return None
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    ranks = {name: tensor.ndim for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    if not epsilon or ranks != {"weight": 1} or list(signature(module.forward).parameters) != ["hidden_states"]:
        return None
    values = torch.randn(3, *module.weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    weight_H, rows_2H = values[0], values[1:] * values.new_tensor([[1.0], [epsilon**0.5]])  # epsilon counts in the last
    twin = copy.copy(module)
    twin._parameters = {"weight": weight_H}
    if not torch.allclose(twin.forward(rows_2H), _forward(twin, epsilon, False, rows_2H), 1e-5, 1e-6):
        return None
    return epsilon, twin.forward(rows_2H.bfloat16()).dtype == torch.bfloat16
