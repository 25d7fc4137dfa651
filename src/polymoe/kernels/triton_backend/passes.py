"""Forward and backward as launches. The mathematics is that of `rows.py`, with no gathered copy of a token."""

import torch
from torch import Tensor

from polymoe.kernels.activations import Activation
from polymoe.kernels.arguments import Projection
from polymoe.kernels.rows import Call, Kept, Wanted
from polymoe.kernels.triton_backend import LazyFactors, Rows
from polymoe.kernels.triton_backend.outer import fill_gradient
from polymoe.kernels.triton_backend.project import FUSED, Product
from polymoe.kernels.triton_backend.row_tables import RowTables, make_row_tables, sum_by_token


def forward(call: Call, kept: Kept | None) -> Tensor:
    tables, (pre_RP, up_low_RL, down_low_RL) = make_row_tables(call), kept or (None, None, None)
    up = _through(tables, Rows(call.x_NH.contiguous(), tables.token_R), call.up, up_low_RL)
    if call.activation in FUSED:
        act_RI = up.activated(call.activation, pre_RP)
    else:
        act_RI = _weighted(tables, call.activation(up.plain(pre_RP)), call.x_NH.dtype)
    y_RH = _through(tables, Rows(act_RI), call.down, down_low_RL).plain(weighted_bias=True)
    return sum_by_token(y_RH, tables.row_NK)


def _through(tables: RowTables, rows: Rows, side: Projection, low_out: Tensor | None) -> Product:
    if side.lora is None:
        return Product(tables, rows, side.weight, bias=side.bias)
    low_RL = Product(tables, rows, side.lora.a).plain(low_out, side.lora.scale)
    return Product(tables, rows, side.weight, low_RL, side.lora.b, side.bias)


def _back_through(tables: RowTables, grad: Rows, side: Projection) -> Product:
    """Returns the transposed projection, whose `low_RL` is the gradient of LoRA's intermediate."""
    if side.lora is None:
        return Product(tables, grad, side.weight.mT)
    low_RL = Product(tables, grad, side.lora.b.mT).plain(factor=side.lora.scale)
    return Product(tables, grad, side.weight.mT, low_RL, side.lora.a.mT)


def _weighted(tables: RowTables, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(rows, tables.scale_R[:, None], out=rows.new_empty(rows.shape, dtype=dtype))


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    tables, gradients = make_row_tables(call), _WeightGradients(call, wanted)
    x = Rows(gradients.lasting(call.x_NH, "gate_up", "gate_up_lora_a"), tables.token_R)
    grad = Rows(gradients.lasting(grad_NH, "down", "down_bias", "down_lora_b"), tables.token_R)

    down = _back_through(tables, grad, call.down)
    needs_act = gradients.needs("down") or gradients.needs("down_lora_a")
    act_RI, grad_pre_RP, grad_scale_R = _pull_back(down, call.activation, kept.pre_RP, needs_act)
    gradients.deliver_side(call.down, down, None if act_RI is None else Rows(act_RI), kept.down_low_RL)
    del act_RI  # freed before the widest buffer is made
    if call.down.bias is not None:
        gradients.deliver("down_bias", grad, Rows(tables.scale_R[:, None].to(grad_NH.dtype)))
        if wanted.routing_weight:
            grad_scale_R += Product(tables, grad, call.down.bias[:, None]).plain(torch.empty_like(grad_scale_R))

    up = _back_through(tables, Rows(grad_pre_RP), call.up)
    gradients.deliver_side(call.up, up, x, kept.up_low_RL)
    if call.up.bias is not None:
        gradients.deliver("gate_up_bias", up.rows, Rows(grad_NH.new_ones(len(grad_pre_RP), 1)))

    grad_x_NH = sum_by_token(up.plain(), tables.row_NK) if wanted.x else call.x_NH.new_empty(0)
    if not wanted.routing_weight:
        return grad_x_NH, call.weight_NK.new_empty(0)
    grad_weight_R1 = sum_by_token(grad_scale_R[:, None], tables.row_NK.view(-1, 1))
    return grad_x_NH, grad_weight_R1.view(tables.row_NK.shape).to(call.weight_NK.dtype)


def _pull_back(
    down: Product, activation: Activation, pre_RP: Tensor, needs_act: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns s·A, dP and ds."""
    if activation in FUSED:
        return down.pulled_back(activation, pre_RP, needs_act)
    grad_act_RI, (act_RI, pullback) = down.plain(), activation.with_pullback(pre_RP)
    grad_pre_RP = pullback(_weighted(down.tables, grad_act_RI, act_RI.dtype)).contiguous()
    return _weighted(down.tables, act_RI, pre_RP.dtype), grad_pre_RP, (grad_act_RI.float() * act_RI).sum(dim=1)


class _WeightGradients:
    """Offers each weight's factors to the sink, and multiplies out those that autograd needs."""

    def __init__(self, call: Call, wanted: Wanted) -> None:
        self._ends_EG, self._buffers, self._sink = call.order.ends_EG, wanted.buffers, wanted.sink

    def _is_watched(self, name: str) -> bool:
        return self._sink is not None and self._sink.wants(name)

    def needs(self, name: str) -> bool:
        return name in self._buffers or self._is_watched(name)

    def lasting(self, tokens: Tensor, *names: str) -> Tensor:
        """A sink may keep its factors while the caller reuses its tensors, so it gets a copy."""
        if any(map(self._is_watched, names)):
            return tokens.clone(memory_format=torch.contiguous_format)
        return tokens.contiguous()

    def deliver(self, name: str, left: Rows, right: Rows) -> None:
        factors, out = LazyFactors(name, 0, left, right, self._ends_EG), self._buffers.get(name)
        if self._sink is not None and self._sink.wants(name):
            self._sink.receive(factors)
        if out is not None:
            fill_gradient(factors, out)

    def deliver_side(self, side: Projection, back: Product, rows: Rows | None, low_RL: Tensor) -> None:
        if rows is not None:
            self.deliver(side.name, back.rows, rows)
            if back.low_RL is not None:
                self.deliver(f"{side.name}_lora_a", Rows(back.low_RL), rows)
        if back.low_RL is not None:
            self.deliver(f"{side.name}_lora_b", back.rows, Rows(low_RL.contiguous()))
