"""Sorts (token, choice) pairs into rows, and runs the experts on them. Backends supply the matrix products.

Backward needs only the input, the pre-activation and LoRA's rank-sized intermediates (after SonicMoE,
arXiv 2512.14080). The routing weight is applied before the down projection, so the experts' outputs are never kept.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from polymoe.kernels.activations import Activation
from polymoe.kernels.arguments import GradientFactors, GradientSink, Projection
from polymoe.kernels.packed import Operand


class RowOrder(NamedTuple):
    choice_R: Tensor  # each row's place in the flattened [N, K]; skipped choices come last
    ends_EG: Tensor  # where the rows of each (expert, group) stop

    def row_of_choice(self) -> Tensor:
        row_R = torch.arange(len(self.choice_R), device=self.choice_R.device)
        return torch.empty_like(row_R).scatter_(0, self.choice_R, row_R)


def sort_rows(expert_NK: Tensor, num_experts: int, group_N: Tensor | None, num_groups: int) -> RowOrder:
    num_keys = num_experts * num_groups
    # Ids below and above the range all become `num_experts`, which sorts last.
    key_NK = expert_NK.long().clamp(-1, num_experts).int().remainder_(num_experts + 1) * num_groups
    if group_N is not None:
        key_NK = torch.where(group_N[:, None] < 0, num_keys, key_NK + group_N[:, None].int())
    key_R, choice_R = key_NK.flatten().sort(stable=True)
    ends = torch.searchsorted(key_R, torch.arange(num_keys, device=key_R.device, dtype=key_R.dtype), right=True)
    return RowOrder(choice_R, ends.view(num_experts, num_groups))


class Products(Protocol):
    """Multiplies sorted rows by their own expert's slice of a weight, for the experts in `span`."""

    span: slice

    def matmul(self, rows: Tensor, weight: Operand) -> Tensor:
        """Returns `rows @ weight[expert]`."""

    def add_matmul(self, total: Tensor, rows: Tensor, weight: Tensor) -> None:
        """`total += rows @ weight[expert]`"""

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """`out[expert] = left.T @ right`"""

    def select(self, bias: Tensor) -> Tensor:
        """Returns `bias[expert]`, broadcastable over the rows."""


@dataclass(frozen=True)
class Call:
    x_NH: Tensor
    weight_NK: Tensor
    order: RowOrder
    up: Projection
    down: Projection
    activation: Activation
    num_rows: int  # those after it are all skipped choices

    def check_rows(self, count: int) -> None:
        """It is for the backends whose host knows how many choices are not skipped."""
        if count > self.num_rows:
            raise RuntimeError(f"The experts got {count} rows, but max_rows promised at most {self.num_rows}.")


class Kept(NamedTuple):
    """Holds what forward writes for backward. Without LoRA the rank is zero."""

    pre_RP: Tensor
    up_low_RL: Tensor
    down_low_RL: Tensor

    def select(self, rows: slice | Tensor) -> "Kept":
        return Kept(*(tensor[rows] for tensor in self))


def kept_widths(up: Projection, down: Projection) -> list[int]:
    return [up.weight.shape[1], *(0 if side.lora is None else side.lora.a.shape[1] for side in (up, down))]


@dataclass(frozen=True)
class Wanted:
    """Says which gradients backward is to find, and where the weights' go."""

    x: bool
    routing_weight: bool
    buffers: dict[str, Tensor]  # [E, out, in] by weight name; a bias has one column
    sink: GradientSink | None


def forward_rows(products: Products, call: Call, x_RH: Tensor, scale_R1: Tensor, kept: Kept | None) -> Tensor:
    """Rows that `kept` has no room for are padding."""
    pre_out, up_low_out, down_low_out = kept or (None, None, None)
    pre_RP = _project(products, call.up, x_RH, up_low_out)
    if call.up.bias is not None:
        pre_RP += products.select(call.up.bias)
    if pre_out is not None:
        pre_out.copy_(pre_RP[: len(pre_out)])
    y_RH = _project(products, call.down, call.activation(pre_RP).mul_(scale_R1), down_low_out)
    if call.down.bias is not None:
        y_RH.addcmul_(scale_R1, products.select(call.down.bias))
    return y_RH


def _project(products: Products, side: Projection, rows: Tensor, low_out: Tensor | None) -> Tensor:
    result = products.matmul(rows, side.weight.mT)
    if side.lora is not None:
        low_RL = products.matmul(rows, side.lora.a.mT).mul_(side.lora.scale)
        products.add_matmul(result, low_RL, side.lora.b.mT)
        if low_out is not None:
            low_out.copy_(low_RL[: len(low_out)])
    return result


def backward_rows(
    products: Products,
    call: Call,
    wanted: Wanted,
    x_RH: Tensor,
    scale_R1: Tensor,
    kept: Kept,
    grad_RH: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    """Delivers the weights' gradients, and returns those of the input rows and of their routing weights."""
    dtype, span, ends_EG = grad_RH.dtype, products.span, call.order.ends_EG
    if wanted.sink is not None and span.stop - span.start < len(ends_EG):
        ends_EG = ends_EG[span] - (ends_EG[span.start - 1, -1] if span.start else 0)

    def deliver(name: str, left: Tensor, right: Tensor) -> None:
        if wanted.sink is not None and wanted.sink.wants(name):
            wanted.sink.receive(GradientFactors(name, span.start, left, right, ends_EG))
        if name in wanted.buffers:
            products.outer(left, right, wanted.buffers[name])

    def deliver_weights(side: Projection, grad: Tensor, grad_low: Tensor | None, rows: Tensor, low: Tensor) -> None:
        deliver(side.name, grad, rows)
        if grad_low is not None:
            deliver(f"{side.name}_lora_a", grad_low, rows)
            deliver(f"{side.name}_lora_b", grad, low.to(dtype))

    grad_low_RL = _low_gradient(products, call.down, grad_RH)
    grad_act_RI = _input_gradient(products, call.down, grad_RH, grad_low_RL)
    act_RI, pullback = call.activation.with_pullback(kept.pre_RP.to(dtype))
    grad_scale_R = _row_dot(grad_act_RI, act_RI) if wanted.routing_weight else None
    grad_pre_RP = pullback(grad_act_RI.mul_(scale_R1))
    deliver_weights(call.down, grad_RH, grad_low_RL, act_RI.mul_(scale_R1), kept.down_low_RL)
    if call.down.bias is not None:
        deliver("down_bias", grad_RH, scale_R1.to(dtype))
        if grad_scale_R is not None:
            grad_scale_R += _row_dot(grad_RH, products.select(call.down.bias))

    grad_low_RL = _low_gradient(products, call.up, grad_pre_RP)
    deliver_weights(call.up, grad_pre_RP, grad_low_RL, x_RH, kept.up_low_RL)
    if call.up.bias is not None:
        deliver("gate_up_bias", grad_pre_RP, x_RH.new_ones(scale_R1.shape))
    return _input_gradient(products, call.up, grad_pre_RP, grad_low_RL) if wanted.x else None, grad_scale_R


def _row_dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, dtype=torch.promote_types(left.dtype, torch.float32))


def _low_gradient(products: Products, side: Projection, grad: Tensor) -> Tensor | None:
    return None if side.lora is None else products.matmul(grad, side.lora.b).mul_(side.lora.scale)


def _input_gradient(products: Products, side: Projection, grad: Tensor, grad_low_RL: Tensor | None) -> Tensor:
    result = products.matmul(grad, side.weight)
    if side.lora is not None and grad_low_RL is not None:
        products.add_matmul(result, grad_low_RL, side.lora.a)
    return result
