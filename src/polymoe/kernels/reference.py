"""The naive backend: a loop over experts in plain PyTorch, differentiated by autograd. It runs on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.arguments import GradientFactors, Projection, RowContext
from polymoe.kernels.packed import PackedWeight, Weight
from polymoe.kernels.saving import save_operands, saved_operands

# A weight's name, the result that it went into, and the rows that it multiplied.
Show = Callable[[str, Tensor, Tensor], None]


def reference_experts(
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    up: Projection,
    down: Projection,
    activation: Callable[[Tensor], Tensor],
    context: RowContext,
) -> Tensor:
    group_N = expert_NK.new_zeros(len(x_NH)) if context.groups is None else context.groups
    expert_NK = expert_NK.masked_fill(group_N[:, None] < 0, -1)
    y_NH = torch.zeros_like(x_NH, dtype=torch.promote_types(x_NH.dtype, torch.float32))
    for expert, (first, second) in enumerate(zip(_linears(up, x_NH.dtype), _linears(down, x_NH.dtype), strict=True)):
        tokens, choices = torch.where(expert_NK == expert)
        show = partial(_show_to_sink, context, expert, group_N[tokens])
        output = second(activation(first(x_NH[tokens], show)), show)
        y_NH.index_add_(0, tokens, (output * weight_NK[tokens, choices, None]).to(y_NH.dtype))
    return y_NH.to(x_NH.dtype)


class _PackedLinear(torch.autograd.Function):
    """Autograd would keep the widened weight. This widens it again, for derivatives of any order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: PackedWeight, bias: Tensor | None, is_transposed: bool) -> Tensor:
        save_operands(ctx, weight)
        ctx.is_transposed = is_transposed
        return F.linear(rows, (weight.mT if is_transposed else weight).widen(rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), needed = saved_operands(ctx), ctx.needs_input_grad
        grad_rows = _PackedLinear.apply(grad, weight, None, not ctx.is_transposed) if needed[0] else None
        return grad_rows, None, grad.sum(dim=0) if needed[2] else None, None


def _linears(side: Projection, dtype: torch.dtype) -> list[Callable[[Tensor, Show], Tensor]]:
    def apply(expert: int, weight: Weight, rows: Tensor, show: Show) -> Tensor:
        bias = None if side.bias is None else side.bias[expert]
        if isinstance(weight, Tensor):
            result = F.linear(rows, weight, bias)
        else:
            result = _PackedLinear.apply(rows.to(dtype), weight, bias, False)
        if side.lora is not None:
            low = F.linear(rows, side.lora.a[expert])
            result = result + side.lora.scale * F.linear(low, side.lora.b[expert])
            show(f"{side.name}_lora_a", low, rows)
            show(f"{side.name}_lora_b", result, side.lora.scale * low)
        show(side.name, result, rows)
        show(f"{side.name}_bias", result, rows.new_ones(len(rows), 1))
        return result

    # Indexing the weight instead would make autograd build a full-sized gradient for every expert.
    weights = side.weight.unbind() if isinstance(side.weight, Tensor) else side.weight
    return [partial(apply, expert, weights[expert]) for expert in range(len(weights))]


def _show_to_sink(context: RowContext, expert: int, group_R: Tensor, name: str, result: Tensor, rows: Tensor) -> None:
    sink, rows = context.sink, rows.detach()
    if sink is None or not result.requires_grad or not sink.wants(name):
        return

    def deliver(grad: Tensor) -> None:
        order, ends_G = group_R.argsort(stable=True), group_R.bincount(minlength=context.num_groups).cumsum(0)
        sink.receive(GradientFactors(name, expert, grad[order], rows[order], ends_G[None]))

    result.register_hook(deliver)
