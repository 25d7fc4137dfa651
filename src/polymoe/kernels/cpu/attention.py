"""Softmax attention on the compiled kernel. In bf16 on an AMD EPYC, PyTorch's own takes two to four times as long."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from polymoe.kernels.cpu import library
from polymoe.kernels.cpu.library import Attention, Library, are_plain, matrix


def kernel_for(query: Tensor, key: Tensor, value: Tensor) -> Library | None:
    is_readable = are_plain(query, key, value) and not torch.compiler.is_compiling()
    return library.library_for(query.dtype) if is_readable else None


def attention(
    kernel: Library, query_HQD: Tensor, key_GKD: Tensor, value_GKD: Tensor, sees_QK: Tensor | None, scale: float
) -> Tensor:
    """Without `sees_QK` it is causal. Neighbouring heads share each of the G heads of keys and values."""
    (heads, queries, size), (key_heads, keys, key_size) = query_HQD.shape, key_GKD.shape
    mask_shape = (keys, keys) if sees_QK is None else sees_QK.shape
    if heads % key_heads or size != key_size or value_GKD.shape != key_GKD.shape or mask_shape != (queries, keys):
        shapes = [list(x.shape) for x in (query_HQD, key_GKD, value_GKD)]
        raise ValueError(f"Queries, keys and values of shapes {shapes} do not fit a mask of shape {list(mask_shape)}.")
    sees_QK = None if sees_QK is None else sees_QK.bool().contiguous()
    return _AttentionFunction.apply(kernel, scale, sees_QK, *map(_by_rows, (query_HQD, key_GKD, value_GKD)))


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _empty_like(query_HQD: Tensor) -> Tensor:
    """A token's heads lie side by side, as the projections around attention have them."""
    return query_HQD.new_empty(query_HQD.transpose(0, 1).shape).transpose(0, 1)


def _call(kernel: Library, scale: float, sees_QK: Tensor | None, softmax_HQ2: Tensor, *parts: Tensor) -> None:
    """`parts` are the matrices of `Attention`, in its order."""
    heads, key_heads, sees = len(parts[0]), len(parts[1]), None if sees_QK is None else sees_QK.data_ptr()
    kernel.attend(Attention(heads, heads // key_heads, scale, sees, softmax_HQ2.data_ptr(), *map(matrix, parts)))


class _AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Library, scale: float, sees_QK: Tensor | None, *inputs: Tensor) -> Tensor:
        out_HQD = _empty_like(inputs[0])
        softmax_HQ2 = out_HQD.new_empty(*out_HQD.shape[:2], 2, dtype=torch.float32)
        _call(kernel, scale, sees_QK, softmax_HQ2, *inputs, out_HQD)
        ctx.kernel, ctx.scale = kernel, scale
        ctx.save_for_backward(sees_QK, softmax_HQ2, *inputs, out_HQD)
        return out_HQD

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_HQD: Tensor) -> tuple[Tensor | None, ...]:
        _, _, query_HQD, key_GKD, _, _ = saved = ctx.saved_tensors
        grad_query_HQD, sums_2GKD = _empty_like(query_HQD), key_GKD.new_zeros(2, *key_GKD.shape, dtype=torch.float32)
        _call(ctx.kernel, ctx.scale, *saved, _by_rows(grad_HQD), grad_query_HQD, *sums_2GKD)
        return None, None, None, grad_query_HQD, *sums_2GKD.to(key_GKD.dtype)
