"""Runs the experts on the compiled kernel. An activation that it does not know runs in PyTorch, between two calls."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from polymoe.kernels import memory
from polymoe.kernels.activations import Activation, ClampedSwiGLU, Custom, Gated, Plain
from polymoe.kernels.arguments import WEIGHT_NAMES, GradientFactors, Projection, flatten, weight_names
from polymoe.kernels.cpu.library import FUNCTIONS, Layer, Library, Matrix, Side, matrix, packed_matrix
from polymoe.kernels.packed import PackedWeight
from polymoe.kernels.rows import Call, Kept, Wanted

# A custom activation gets this many values at a time, so that its temporaries stay in cache.
_CHUNK_VALUES = 1 << 18


def side(
    projection: Projection,
    dtype: torch.dtype,
    low_RL: Tensor | None,
    gradients: Mapping[str, Tensor | None] | None = None,
    grad_low_RL: Tensor | None = None,
) -> Side:
    name, weight, bias, lora = projection
    a, b, scale = lora or (None, None, 1.0)
    first = packed_matrix(weight, dtype) if isinstance(weight, PackedWeight) else matrix(weight)
    weights = first, *map(matrix, (None if bias is None else bias[..., None], a, b))
    outs = tuple(matrix(gradients.get(part)) for part in weight_names(name)) if gradients else ()
    return Side(weights, outs, matrix(low_RL), matrix(grad_low_RL), scale)


def _fused(activation: Activation) -> dict[str, float]:
    """Returns the layer's fields for an activation that the kernel knows. Without them it applies none."""
    if isinstance(activation, Custom) and isinstance(known := activation.function, ClampedSwiGLU):
        return {"function": FUNCTIONS["clamped_swiglu"], "is_gated": True, "alpha": known.alpha, "limit": known.limit}
    inner = activation.inner if isinstance(activation, Gated) else activation
    return {"function": FUNCTIONS[inner.name], "is_gated": inner is not activation} if isinstance(inner, Plain) else {}


class _Rows:
    """Holds what both passes tell the kernel about the rows, and keeps those tensors alive."""

    def __init__(self, call: Call) -> None:
        self.call, self.x_NH = call, call.x_NH.contiguous()
        self.ends_E, self.choice_R = call.order.ends_EG[:, -1].contiguous(), call.order.choice_R.contiguous()
        self.weight_NK = call.weight_NK.float().contiguous()
        self.count, self.fused = int(self.ends_E[-1]), _fused(call.activation)

    def empty(self, width: int) -> Tensor:
        return memory.empty((self.count, width), self.x_NH.dtype, self.x_NH.device)

    def gather(self, source_NH: Tensor) -> Tensor:
        token_R = self.choice_R[: self.count] // self.weight_NK.shape[1]
        return torch.index_select(source_NH, 0, token_R, out=self.empty(source_NH.shape[1]))

    def layer(self, **fields: Side | Matrix | int) -> Layer:
        tables = (tensor.data_ptr() for tensor in (self.ends_E, self.choice_R, self.weight_NK))
        return Layer(len(self.ends_E), *self.weight_NK.shape, *tables, x=matrix(self.x_NH), **self.fused, **fields)

    def chunks(self, *tensors: Tensor) -> Sequence[tuple[Tensor, ...]]:
        size = max(_CHUNK_VALUES // tensors[0].shape[1], 1)
        return list(zip(*(tensor[: self.count].split(size) for tensor in tensors), strict=True))

    def activate(self, pre_RP: Tensor) -> Tensor:
        act_RI = self.empty(self.call.down.weight.shape[2])
        for pre, act in self.chunks(pre_RP, act_RI):
            act.copy_(self.call.activation(pre))
        return act_RI


def forward(library: Library, call: Call, kept: Kept | None) -> Tensor:
    rows = _Rows(call)
    pre_RP, up_low_RL, down_low_RL = kept or (None, None, None)
    y_RH, y_NH = rows.empty(call.x_NH.shape[1]), torch.empty_like(rows.x_NH)
    sides = {"up": side(call.up, y_NH.dtype, up_low_RL), "down": side(call.down, y_NH.dtype, down_low_RL)}
    if not rows.fused:
        pre_RP = rows.empty(call.up.weight.shape[1]) if pre_RP is None else pre_RP
        library.forward(rows.layer(up=sides.pop("up"), pre=matrix(pre_RP)))
        pre_RP = rows.activate(pre_RP)
    library.forward(rows.layer(**sides, pre=matrix(pre_RP), rows=matrix(y_RH), total=matrix(y_NH)))
    return y_NH


def backward(library: Library, call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    rows, grad_NH, sink = _Rows(call), grad_NH.contiguous(), wanted.sink
    weights = zip(WEIGHT_NAMES, flatten(call.up, call.down)[0], strict=True)
    shown = [name for name, weight in weights if weight is not None and sink is not None and sink.wants(name)]
    is_custom, (_, hidden, width) = not rows.fused, call.down.weight.shape

    # The factors of the weights' gradients leave the cache only if something outside the kernel needs them.
    grad_pre_RP = rows.empty(kept.pre_RP.shape[1]) if shown or is_custom else None
    act_RI = rows.activate(kept.pre_RP) if is_custom else rows.empty(width) if shown else None
    grad_up_low_RL, grad_down_low_RL = (rows.empty(low.shape[1]) if shown else None for low in kept[1:])
    grad_x_RH, grad_x_NH = (rows.empty(hidden), torch.empty_like(rows.x_NH)) if wanted.x else (None, None)
    grad_weight_NK = torch.zeros_like(rows.weight_NK)

    up: dict[str, Side | Matrix | int] = {"rows": matrix(grad_x_RH), "total": matrix(grad_x_NH)}
    up["up"] = side(call.up, rows.x_NH.dtype, kept.up_low_RL, wanted.buffers, grad_up_low_RL)
    up["grad_pre"] = matrix(grad_pre_RP)
    down: dict[str, Side | Matrix | int] = {"grad_y": matrix(grad_NH), "grad_routing": grad_weight_NK.data_ptr()}
    down["down"] = side(call.down, rows.x_NH.dtype, kept.down_low_RL, wanted.buffers, grad_down_low_RL)
    down["act"] = matrix(act_RI)
    if is_custom:
        assert grad_pre_RP is not None
        grad_act_RI = rows.empty(width)
        library.backward(rows.layer(**down, pre=matrix(act_RI), grad_pre=matrix(grad_act_RI)))
        for pre, grad_act, grad_pre in rows.chunks(kept.pre_RP, grad_act_RI, grad_pre_RP):
            grad_pre.copy_(call.activation.with_pullback(pre)[1](grad_act))
        library.backward(rows.layer(**up))
    else:
        library.backward(rows.layer(**up, **down, pre=matrix(kept.pre_RP)))

    if sink is not None and shown:
        x_RH, grad_RH = rows.gather(rows.x_NH), rows.gather(grad_NH)
        scale_R1 = rows.weight_NK.view(-1, 1)[rows.choice_R[: rows.count]].to(x_RH.dtype)
        lefts = grad_pre_RP, grad_pre_RP, grad_up_low_RL, grad_pre_RP, grad_RH, grad_RH, grad_down_low_RL, grad_RH
        rights = x_RH, torch.ones_like(scale_R1), x_RH, kept.up_low_RL, act_RI, scale_R1, act_RI, kept.down_low_RL
        for name, left, right in zip(WEIGHT_NAMES, lefts, rights, strict=True):
            if name in shown and left is not None and right is not None:
                sink.receive(GradientFactors(name, 0, left, right[: rows.count], call.order.ends_EG))
    return call.x_NH.new_empty(0) if grad_x_NH is None else grad_x_NH, grad_weight_NK.to(call.weight_NK.dtype)
