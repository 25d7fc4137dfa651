"""A linear layer with an optional adapter. To the compiled kernel it is the first projection of a single expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels import memory
from polymoe.kernels.arguments import LoraFactors, Projection, weight_names
from polymoe.kernels.cpu import compiled, library
from polymoe.kernels.cpu.library import TYPES, Layer, Library, are_plain, matrix, readable
from polymoe.kernels.rounded import rounded_if_shared

# Below this many multiply-adds in fp32, calling the kernel from Python costs more than it gains.
_LEAST_WORK = 1 << 23
# A GPU takes six times as long if the outputs are no multiple of this, as with some vocabularies. From so many rows on,
# a padded copy of the weight costs less.
_ALIGNMENT, _MANY_ROWS = 8, 256


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, lora: LoraFactors | None = None) -> Tensor:
    """Returns what `F.linear` does for `weight + scale * b @ a`, also under autocast. A bf16 weight may meet fp32."""
    a, b, scale = lora or (None, None, 1.0)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if (kernel := _kernel_for(dtype, x, weight, bias, a, b)) is None:
        return _in_pytorch(scale, x, weight.float() if _is_widened(dtype, x, weight) else weight, bias, a, b)
    x_NI = rounded_if_shared(x.reshape(-1, x.shape[-1]), dtype)
    y_NO = _LinearFunction.apply(kernel, dtype, scale, x_NI, weight, bias, a, b)
    return y_NO.view(*x.shape[:-1], -1)


def _is_widened(dtype: torch.dtype, x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and (dtype, weight.dtype) == (torch.float32, torch.bfloat16)


def _in_pytorch(scale: float, x: Tensor, weight: Tensor, bias: Tensor | None, a: Any, b: Any) -> Tensor:
    if a is None and not x.is_cpu and (padding := -len(weight) % _ALIGNMENT) and x.shape[:-1].numel() >= _MANY_ROWS:
        padded = F.pad(weight, (0, 0, 0, padding)), None if bias is None else F.pad(bias, (0, padding))
        return F.linear(x, *padded)[..., :-padding]
    if a is None:
        return F.linear(x, weight, bias)
    x_NI, device = x.reshape(-1, weight.shape[1]), x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x_NI = x_NI.to(torch.get_autocast_dtype(device))  # or each product would make and keep a copy of its own
    y_NO = F.linear(x_NI, weight, bias)
    if not x.is_cpu:
        low_NL = F.linear(x_NI, a.to(y_NO.dtype))
        return y_NO.addmm_(low_NL, b.to(y_NO.dtype).T, alpha=scale).view(*x.shape[:-1], weight.shape[0])
    # The rank stays the leading dimension, also in the gradients: BLAS is many times as slow the other way.
    low_LN = torch.mm(a.to(x_NI.dtype), x_NI.T).to(y_NO.dtype)
    y_NO.addmm_(low_LN.T, b.T.contiguous().to(y_NO.dtype), alpha=scale)
    return y_NO.view(*x.shape[:-1], weight.shape[0])


def _kernel_for(dtype: torch.dtype, x: Tensor, weight: Tensor, *others: Tensor | None) -> Library | None:
    """A call that the kernel cannot read, or that is wrong, is left to PyTorch and its messages."""
    if not x.is_cpu or torch.compiler.is_compiling() or x.shape[-1:] != weight.shape[1:]:
        return None
    if dtype == weight.dtype == torch.float32 and x.numel() * weight.shape[0] < _LEAST_WORK:
        return None
    tensors = [tensor for tensor in (x, weight, *others) if tensor is not None]
    is_plain = are_plain(*tensors) and all(tensor.dtype in TYPES and tensor.numel() for tensor in tensors)
    size_out, size_in = weight.shape
    bias, a, b = others
    fits = x.dtype == weight.dtype or torch.is_autocast_enabled("cpu") or _is_widened(dtype, x, weight)
    fits &= bias is None or bias.shape == (size_out,)
    fits &= a is None or b is None or (a.shape[1:], b.shape) == ((size_in,), (size_out, a.shape[0]))
    return library.library_for(dtype) if is_plain and fits else None


def _projection(scale: float, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Projection:
    lora = None if a is None or b is None else LoraFactors(readable(a), readable(b), scale)
    return Projection("", readable(weight), bias, lora)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Library, dtype: torch.dtype, scale: float, x_NI: Tensor, *weights: Any) -> Tensor:
        rows_NI, count, own = readable(x_NI), x_NI.shape[0], _projection(scale, *weights)
        y_NO = memory.empty((count, own.weight.shape[0]), dtype, x_NI.device)
        low_NL = None if own.lora is None else x_NI.new_empty(count, own.lora.a.shape[0], dtype=torch.float32)
        kernel.forward(Layer(1, count, up=compiled.side(own, dtype, low_NL), x=matrix(rows_NI), pre=matrix(y_NO)))
        ctx.kernel, ctx.scale, ctx.x_dtype = kernel, scale, x_NI.dtype
        ctx.save_for_backward(x_NI if any(ctx.needs_input_grad[4:]) else None, low_NL, *weights)
        return y_NO

    @staticmethod
    def backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor | None, ...]:
        (x_NI, low_NL, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        shape_NI = len(grad_NO), weights[0].shape[1]
        if torch.is_grad_enabled() or not are_plain(grad_NO):
            x_NI = grad_NO.new_zeros(shape_NI, requires_grad=True) if x_NI is None else x_NI
            return None, None, None, *_differentiable_gradients(ctx.scale, [x_NI, *weights], needed, grad_NO)
        grad_NO, x_NI = readable(grad_NO), None if x_NI is None else readable(x_NI)
        grad_NI = memory.empty(shape_NI, ctx.x_dtype, grad_NO.device) if needed[0] else None
        grads = [memory.gradient_buffer(w) if need else None for w, need in zip(weights, needed[1:], strict=True)]
        outs = {name: g.view(len(g), -1) for name, g in zip(weight_names(""), grads, strict=True) if g is not None}
        own = _projection(ctx.scale, *weights)
        fields = {"x": matrix(x_NI), "grad_pre": matrix(grad_NO), "rows": matrix(grad_NI)}
        ctx.kernel.backward(Layer(1, len(grad_NO), up=compiled.side(own, grad_NO.dtype, low_NL, outs), **fields))
        return None, None, None, grad_NI, *grads


@torch.enable_grad()
def _differentiable_gradients(scale: float, inputs: list[Any], needed: list[bool], grad_NO: Tensor) -> list[Any]:
    """Second derivatives need a graph, which only PyTorch's products build."""
    x_NI, weight, *others = inputs
    others = [tensor if tensor is None else tensor.to(grad_NO.dtype) for tensor in others]
    y_NO = _in_pytorch(scale, x_NI.to(grad_NO.dtype), weight.to(grad_NO.dtype), *others)
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    found = iter(torch.autograd.grad(y_NO, wanted, grad_NO, create_graph=True))
    return [next(found) if need else None for need in needed]
