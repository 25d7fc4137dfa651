"""Connects the backends that have their own backward to autograd and to `torch.compile`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polymoe.kernels import cpu, grouped, loop, memory, triton_backend
from polymoe.kernels.activations import ActivationLike, resolve_activation
from polymoe.kernels.arguments import WEIGHT_NAMES, GradientSink, unflatten
from polymoe.kernels.packed import Weight
from polymoe.kernels.rows import Call, Kept, RowOrder, Wanted, kept_widths
from polymoe.kernels.saving import save_operands, saved_operands

BACKENDS = {"cpu": cpu, "grouped_mm": grouped, "loop": loop, "triton": triton_backend}

# x, routing weights, the two tensors of `RowOrder`, then the weights in the order of WEIGHT_NAMES.
Inputs = Sequence[Weight | None]
_FIRST_WEIGHT = 4


class KernelOptions(NamedTuple):
    backend: str
    activation: ActivationLike
    lora_scales: list[float]
    keep: bool
    sink: GradientSink | None = None
    max_rows: int | None = None


def _call(inputs: Inputs, options: KernelOptions) -> Call:
    x_NH, weight_NK, choice_R, ends_EG = (tensor for tensor in inputs[:_FIRST_WEIGHT] if isinstance(tensor, Tensor))
    up, down = unflatten(inputs[_FIRST_WEIGHT:], options.lora_scales)
    num_choices = choice_R.shape[0]  # `len` would fix the size in a compiled graph
    num_rows = num_choices if options.max_rows is None else min(max(options.max_rows, 1), num_choices)
    activation = resolve_activation(options.activation)
    return Call(x_NH, weight_NK, RowOrder(choice_R, ends_EG), up, down, activation, num_rows)


def _forward(inputs: Inputs, options: KernelOptions) -> list[Tensor]:
    """Returns the output, then what backward needs."""
    call = _call(inputs, options)
    num_rows, x_NH = call.num_rows if options.keep else 0, call.x_NH
    kept = Kept(
        *(memory.empty((num_rows, width), x_NH.dtype, x_NH.device) for width in kept_widths(call.up, call.down))
    )
    with torch.autocast(x_NH.device.type, enabled=False):
        return [BACKENDS[options.backend].forward(call, kept if options.keep else None), *kept]


def _backward(
    grad_NH: Tensor, inputs: Inputs, kept: Sequence[Tensor], needed: list[bool], options: KernelOptions
) -> list[Tensor]:
    """Returns the gradients of the needed inputs, in order."""
    weights = zip(WEIGHT_NAMES, inputs[_FIRST_WEIGHT:], needed[_FIRST_WEIGHT:], strict=True)
    buffers = {name: memory.gradient_buffer(w) for name, w, need in weights if need and isinstance(w, Tensor)}
    wanted = Wanted(needed[0], needed[1], {name: torch.atleast_3d(out) for name, out in buffers.items()}, options.sink)
    with torch.autocast(grad_NH.device.type, enabled=False):
        row_gradients = BACKENDS[options.backend].backward(_call(inputs, options), Kept(*kept), wanted, grad_NH)
    return [gradient for gradient, need in zip(row_gradients, needed, strict=False) if need] + list(buffers.values())


# The compiler sees each pass as one opaque operator: the row counts inside depend on the data.
@torch.library.custom_op("polymoe::experts_forward", mutates_args=())
def _forward_operator(
    inputs: list[Tensor | None], backend: str, activation: str, lora_scales: list[float], keep: bool
) -> list[Tensor]:
    return _forward(inputs, KernelOptions(backend, activation, lora_scales, keep))


@_forward_operator.register_fake
def _(inputs: list[Tensor | None], backend: str, activation: str, lora_scales: list[float], keep: bool) -> list[Tensor]:
    call = _call(inputs, KernelOptions(backend, activation, lora_scales, keep))
    num_rows = call.weight_NK.numel() if keep else 0
    kept = [call.x_NH.new_empty(num_rows, width) for width in kept_widths(call.up, call.down)]
    return [call.x_NH.new_empty(call.x_NH.shape), *kept]


@torch.library.custom_op("polymoe::experts_backward", mutates_args=())
def _backward_operator(
    grad: Tensor,
    inputs: list[Tensor | None],
    kept: list[Tensor],
    needed: list[bool],
    backend: str,
    activation: str,
    lora_scales: list[float],
) -> list[Tensor]:
    return _backward(grad, inputs, kept, needed, KernelOptions(backend, activation, lora_scales, True))


@_backward_operator.register_fake
def _(grad: Tensor, inputs: list[Tensor | None], kept: list[Tensor], needed: list[bool], *_: Any) -> list[Tensor]:
    tensors = [tensor for tensor, need in zip(inputs, needed, strict=True) if need and tensor is not None]
    return [t.new_empty(t.mT.shape).mT if memory.is_transposed(t) else t.new_empty(t.shape) for t in tensors]


class ExpertsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: KernelOptions, *inputs: Any) -> Tensor:
        ctx.options, ctx.compiled = options, torch.compiler.is_compiling()
        if ctx.compiled:
            y_NH, *kept = _forward_operator(list(inputs), *options[:4])
        else:
            y_NH, *kept = _forward(inputs, options)
        save_operands(ctx, *inputs, *kept)
        return y_NH

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError('This backend has no second derivatives. Use backend="reference".')
        needed, saved = list(ctx.needs_input_grad[1:]), saved_operands(ctx)
        inputs, kept = saved[: len(needed)], saved[len(needed) :]
        if ctx.compiled:
            gradients = _backward_operator(grad_NH, inputs, kept, needed, *ctx.options[:3])
        else:
            gradients = _backward(grad_NH, inputs, kept, needed, ctx.options)
        return None, *[gradients[sum(needed[:place])] if need else None for place, need in enumerate(needed)]
