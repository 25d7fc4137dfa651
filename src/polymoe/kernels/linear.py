"""A linear layer with an optional adapter. To the compiled kernel it is the first projection of a single expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polymoe.kernels import memory
from polymoe.kernels.arguments import LoraFactors, Projection, weight_names
from polymoe.kernels.cpu import compiled, library
from polymoe.kernels.cpu.library import TYPES, Layer, Library, matrix, readable


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, lora: LoraFactors | None = None) -> Tensor:
    """Returns what `F.linear` does for `weight + scale * b @ a`, also under autocast."""
    x_NI, (a, b, scale) = x.reshape(-1, x.shape[-1]), lora or (None, None, 1.0)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if (kernel := _kernel_for(dtype, x_NI, weight, bias, a, b)) is not None:
        y_NO = _LinearFunction.apply(kernel, dtype, scale, x_NI, weight, bias, a, b)
    else:
        y_NO = F.linear(x_NI, weight, bias)
        if a is not None and b is not None:
            # The rank stays the leading dimension, also in the gradients: BLAS is many times as slow the other way.
            low_LN = torch.mm(a.to(x_NI.dtype), x_NI.T).to(y_NO.dtype)
            y_NO.addmm_(low_LN.T, b.T.contiguous().to(y_NO.dtype), alpha=scale)
    return y_NO.view(*x.shape[:-1], len(weight))


def _kernel_for(dtype: torch.dtype, x_NI: Tensor, weight: Tensor, *others: Tensor | None) -> Library | None:
    """A call that the kernel cannot read, or that is wrong, is left to PyTorch and its messages."""
    if not x_NI.is_cpu or torch.compiler.is_compiling() or x_NI.shape[1] != weight.shape[1]:
        return None
    tensors = [tensor for tensor in (x_NI, weight, *others) if tensor is not None]
    is_plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype in TYPES and t.numel() for t in tensors)
    return library.library_for(dtype) if is_plain else None


def _projection(scale: float, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Projection:
    lora = None if a is None or b is None else LoraFactors(readable(a), readable(b), scale)
    return Projection("", readable(weight), bias, lora)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Library, dtype: torch.dtype, scale: float, x_NI: Tensor, *weights: Any) -> Tensor:
        x_NI, own = readable(x_NI), _projection(scale, *weights)
        y_NO = torch.empty(len(x_NI), len(own.weight), dtype=dtype)
        low_NL = None if own.lora is None else torch.empty(len(x_NI), len(own.lora.a))
        kernel.forward(Layer(1, len(x_NI), up=compiled.side(own, low_NL), x=matrix(x_NI), pre=matrix(y_NO)))
        ctx.kernel, ctx.scale, ctx.x_dtype = kernel, scale, x_NI.dtype
        ctx.save_for_backward(x_NI if any(ctx.needs_input_grad[4:]) else None, low_NL, *weights)
        return y_NO

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor | None, ...]:
        (x_NI, low_NL, *weights), (needs_x, *needed) = ctx.saved_tensors, ctx.needs_input_grad[3:]
        grad_NO, own = readable(grad_NO), _projection(ctx.scale, *weights)
        grad_NI = torch.empty(len(grad_NO), own.weight.shape[1], dtype=ctx.x_dtype) if needs_x else None
        grads = [memory.gradient_buffer(w) if need else None for w, need in zip(weights, needed, strict=True)]
        outs = {name: g.view(len(g), -1) for name, g in zip(weight_names(""), grads, strict=True) if g is not None}
        up = compiled.side(own, low_NL, outs)
        ctx.kernel.backward(Layer(1, len(grad_NO), up=up, x=matrix(x_NI), grad_pre=matrix(grad_NO), rows=matrix(grad_NI)))
        return None, None, None, grad_NI, *grads
