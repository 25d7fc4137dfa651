"""Runs an experts module with transformers' layout and flags on the kernel."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polymoe.kernels import ActivationLike, experts
from polymoe.nn.block import stacked_weights
from polymoe.nn.context import context_of

IMPLEMENTATION = "polymoe"

# By the class of `act_fn`: the kernel's name for it without and with a gate.
_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "SiLUActivation": ("silu", "swiglu"),
    "GELUActivation": ("gelu", "geglu"),
    "GELUTanh": ("gelu_tanh", "geglu_tanh"),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("relu2", None),
}


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up, down = stacked_weights(module)
    adapters, context = getattr(module, "lora", None), context_of(module)
    run = partial(
        experts,
        gate_up=up.matrix,
        down=down.matrix,
        activation=_activation(module),
        gate_up_bias=up.bias,
        down_bias=down.bias,
        gate_up_lora=None if adapters is None else adapters[up.attribute].factors,
        down_lora=None if adapters is None else adapters[down.attribute].factors,
    )
    if not getattr(module, "has_post_expert_norm", False):
        return run(hidden_states, expert_index=top_k_index, expert_weight=top_k_weights, context=context)

    # The norm comes before the weighting, so every choice runs as a token of its own, with weight one.
    choices, expert_R = top_k_index.shape[1], top_k_index.flatten()
    if context is not None and context.groups is not None:
        context = replace(context, groups=context.groups.repeat_interleave(choices))
    x_RH, ones_R1 = hidden_states.repeat_interleave(choices, dim=0), torch.ones_like(top_k_weights).reshape(-1, 1)
    y_RH = run(x_RH, expert_index=expert_R[:, None], expert_weight=ones_R1, context=context)
    known_R = expert_R.clamp(0, len(up.matrix) - 1)
    y_NKH = module._apply_post_expert_norm(y_RH, known_R).unflatten(0, top_k_index.shape)
    weight_NK = top_k_weights.masked_fill((known_R != expert_R).view_as(top_k_index), 0)
    return (y_NKH * weight_NK[..., None]).sum(dim=1).to(hidden_states.dtype)


def _activation(module: Any) -> ActivationLike:
    """A name where the kernel knows the function, else the module's own code. No flag marks an overridden gate."""
    plain, gated = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__, (None, None))
    if not module.has_gate:
        return plain or module.act_fn
    if gated and _is_default_gate(module):
        return gated
    return module._apply_gate


def _is_default_gate(module: Any) -> bool:
    return "_apply_gate" not in module.__dict__ and type(module)._apply_gate.__name__ == "_default_apply_gate"
