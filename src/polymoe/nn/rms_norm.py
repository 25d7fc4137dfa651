"""The RMS norm. On a CPU, PyTorch's own is a chain of operators, most of which make a tensor of the input's size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.kernels import memory
from polymoe.kernels.cpu.library import are_plain
from polymoe.kernels.rounded import share_rounded

# A product with a smaller weight may underflow, and then cannot be divided by it again.
_LEAST_WEIGHT = 1e-20


def rms_norm(x: Tensor, weight_H: Tensor, epsilon: float) -> Tensor:
    """Normalises the last dimension. The weight and the result are fp32."""
    if not x.is_cpu or torch.compiler.is_compiling() or not are_plain(x, weight_H):
        return F.rms_norm(x.float(), weight_H.shape, weight_H, epsilon)
    if torch.is_grad_enabled() and (x.requires_grad or weight_H.requires_grad):
        return _RmsNorm.apply(x, weight_H, epsilon)
    return _forward(x, weight_H, epsilon)[0]


def _forward(x: Tensor, weight_H: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the result, and each row's scale."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return torch.mul(x, scale, out=memory.empty(x.shape, torch.float32, x.device)).mul_(weight_H), scale


class _RmsNorm(torch.autograd.Function):
    """In bf16 it keeps its rounded result in place of its input, since the layers behind it keep that anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight_H: Tensor, epsilon: float) -> Tensor:
        y, scale = _forward(x, weight_H, epsilon)
        is_rounded = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        ctx.keeps_result = is_rounded and x.dtype == torch.float32 and bool(weight_H.abs().min() > _LEAST_WEIGHT)
        ctx.save_for_backward(share_rounded(y, torch.bfloat16) if ctx.keeps_result else x, scale, weight_H)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, scale, weight_H = ctx.saved_tensors
        normed = kept.to(torch.float32, copy=True).mul_(1 / weight_H if ctx.keeps_result else scale)
        products = (grad * normed).reshape(-1, len(weight_H))
        grad_weight_H = products.sum(dim=0) if ctx.needs_input_grad[1] else None
        along = products.mul_(weight_H).mean(dim=-1).view_as(scale)
        return normed.mul_(-along).addcmul_(grad, weight_H).mul_(scale), grad_weight_H, None
