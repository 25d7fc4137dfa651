"""The naive backend: a loop over experts in plain PyTorch, differentiated by autograd. It runs on any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.weights import Projection


def reference_experts(
    x_NH: Tensor,
    expert_NK: Tensor,
    weight_NK: Tensor,
    up: Projection,
    down: Projection,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    y_NH = torch.zeros_like(x_NH, dtype=torch.promote_types(x_NH.dtype, torch.float32))
    for expert, (first, second) in enumerate(zip(_linears(up), _linears(down), strict=True)):
        tokens, choices = torch.where(expert_NK == expert)
        output = second(activation(first(x_NH[tokens])))
        y_NH.index_add_(0, tokens, (output * weight_NK[tokens, choices, None]).to(y_NH.dtype))
    return y_NH.to(x_NH.dtype)


def _linears(side: Projection) -> list[Callable[[Tensor], Tensor]]:
    def linear(expert: int, weight: Tensor) -> Callable[[Tensor], Tensor]:
        def apply(rows: Tensor) -> Tensor:
            result = F.linear(rows, weight, None if side.bias is None else side.bias[expert])
            if side.lora is None:
                return result
            return result + side.lora.scale * F.linear(F.linear(rows, side.lora.a[expert]), side.lora.b[expert])

        return apply

    # Indexing the weight instead would make autograd build a full-sized gradient for every expert.
    return [linear(expert, weight) for expert, weight in enumerate(side.weight.unbind())]
