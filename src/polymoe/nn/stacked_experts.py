"""Runs an experts module with transformers' layout and flags on the kernel."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels import ActivationLike, GradientFactors, RowContext, experts
from polymoe.kernels.activations import WITH_GATE, ClampedSwiGLU
from polymoe.kernels.arguments import GradientSink
from polymoe.nn.block import stacked_weights
from polymoe.nn.context import context_of
from polymoe.nn.staged_lora import StagedSink

IMPLEMENTATION = "polymoe"

# The kernel's names for the classes of transformers' activations.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def implementation_of(module: Any) -> str:
    """transformers keeps this in a private setting. The experts of `polymoe.MoE` have no config, and no choice."""
    return getattr(getattr(module, "config", None), "_experts_implementation", IMPLEMENTATION)


def switch_to_kernel(module: Any) -> None:
    if implementation_of(module) != IMPLEMENTATION:
        module.config._experts_implementation = IMPLEMENTATION


def activation_name(function: object, is_gated: bool) -> str | None:
    """Returns the kernel's name for this activation module, if it knows it."""
    plain = _ACTIVATIONS.get(type(function).__name__)
    return WITH_GATE.get(plain) if plain and is_gated else plain


def run_on_kernel(
    module: Any,
    activation: ActivationLike,
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    context: RowContext | None,
) -> Tensor:
    """Calls `polymoe.experts` with the module's weights, adapters and backend."""
    if hasattr(module, "staged") and any(staged.in_use for staged in module.staged.values()):
        return _run_in_stages(module, activation, x_NH, expert_NK, weight_NK, context)
    (up, down), factors = stacked_weights(module), {}
    masks: dict[str, Tensor] = {}
    for name, side in (("gate_up", up), ("down", down)) if hasattr(module, "lora") else ():
        mask = (adapter := module.lora[side.attribute]).draw_mask()
        factors[f"{name}_lora"] = adapter.masked(mask)
        masks |= {} if mask is None else {f"{name}_lora_a": mask}
    if masks and context is not None and context.sink is not None:
        context = replace(context, sink=_MaskingSink(context.sink, masks))
    options = {"activation": activation, "gate_up_bias": up.bias, "down_bias": down.bias, **factors}
    backend = getattr(module, "backend", "auto")
    return experts(x_NH, up.matrix, down.matrix, expert_NK, weight_NK, backend, context=context, **options)


def _run_in_stages(
    module: Any,
    activation: ActivationLike,
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    context: RowContext | None,
) -> Tensor:
    """α₀ goes on the first projection's input and on the second's output. It differs by expert, so every choice runs
    as a token of its own."""
    up, down = stacked_weights(module)
    up_staged, down_staged = module.staged[up.attribute], module.staged[down.attribute]
    (up_E11, up_lora), (down_E11, down_lora) = up_staged.joined(), down_staged.joined()
    # Unlike indexing, a look-up sums its gradient in a fixed order.
    scale_NK2 = F.embedding(expert_NK.clamp(0, len(up_E11) - 1), torch.cat([up_E11, down_E11], dim=2)[:, 0])
    x_RH, weight_R1 = (scale_NK2[..., :1] * x_NH[:, None]).flatten(0, 1), (scale_NK2[..., 1] * weight_NK).reshape(-1, 1)
    if (context := _by_choice(context, expert_NK.shape[1])) is not None and context.sink is not None:
        sides = {"gate_up": (up_staged, up.matrix, up_E11), "down": (down_staged, down.matrix, down_E11)}
        context = replace(context, sink=StagedSink(context.sink, sides))
    down_bias = None if down.bias is None else (down.bias / down_E11[:, 0]).to(down.bias.dtype)
    options = {"gate_up_bias": up.bias, "down_bias": down_bias, "gate_up_lora": up_lora, "down_lora": down_lora}
    rows = x_RH.to(x_NH.dtype), up.matrix, down.matrix, expert_NK.reshape(-1, 1), weight_R1
    y_RH = experts(*rows, getattr(module, "backend", "auto"), activation=activation, context=context, **options)
    return y_RH.unflatten(0, expert_NK.shape).sum(dim=1, dtype=x_NH.dtype)


def _by_choice(context: RowContext | None, choices: int) -> RowContext | None:
    if context is None or context.groups is None:
        return context
    return replace(context, groups=context.groups.repeat_interleave(choices))


@dataclass(frozen=True)
class _MaskingSink:
    """The kernel gives the gradient of `a` as dropout left it. That of `a` itself has the mask on its rows too."""

    sink: GradientSink
    masks: dict[str, Tensor]

    def wants(self, weight: str) -> bool:
        return self.sink.wants(weight)

    def receive(self, factors: GradientFactors) -> None:
        if (mask_E1I := self.masks.get(factors.weight)) is not None:
            first, rows_RI, ends_EG = factors.first_expert, factors.right, factors.ends
            row_R = torch.arange(len(rows_RI), device=rows_RI.device)
            expert_R = first + torch.searchsorted(ends_EG[:-1, -1].to(row_R).contiguous(), row_R, right=True)
            masked_RI = mask_E1I[:, 0].to(rows_RI.dtype)[expert_R].mul_(rows_RI)
            factors = GradientFactors(factors.weight, first, factors.left, masked_RI, ends_EG)
        self.sink.receive(factors)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    run, context = partial(run_on_kernel, module, activation_of(module)), context_of(module)
    if not getattr(module, "has_post_expert_norm", False):
        return run(hidden_states, top_k_index, top_k_weights, context)

    # The norm comes before the weighting, so every choice runs as a token of its own, with weight one.
    choices, expert_R = top_k_index.shape[1], top_k_index.flatten()
    x_RH, ones_R1 = hidden_states.repeat_interleave(choices, dim=0), torch.ones_like(top_k_weights).reshape(-1, 1)
    y_RH = run(x_RH, expert_R[:, None], ones_R1, _by_choice(context, choices))
    known_R = expert_R.clamp(0, len(module.down_proj) - 1)
    y_NKH = module._apply_post_expert_norm(y_RH, known_R).unflatten(0, top_k_index.shape)
    weight_NK = top_k_weights.masked_fill((known_R != expert_R).view_as(top_k_index), 0)
    return (y_NKH * weight_NK[..., None]).sum(dim=1).to(hidden_states.dtype)


def activation_of(module: Any) -> ActivationLike:
    """Returns a name if the kernel knows the function, else the module's code. No flag marks an overridden gate."""
    name = activation_name(getattr(module, "act_fn", None), module.has_gate)
    if not module.has_gate:
        return name or module.act_fn
    if getattr(getattr(module._apply_gate, "__func__", None), "__qualname__", None) == "GptOssExperts._apply_gate":
        return ClampedSwiGLU(module.alpha, module.limit)
    return name if name and _is_default_gate(module) else module._apply_gate


def _is_default_gate(module: Any) -> bool:
    return "_apply_gate" not in module.__dict__ and type(module)._apply_gate.__name__ == "_default_apply_gate"
