"""The CPU backend on PyTorch's products: one expert at a time from gather to scatter, so its rows stay in cache."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels import memory
from polymoe.kernels.devices import has_fast_bf16
from polymoe.kernels.packed import Operand, values_of
from polymoe.kernels.rows import Call, Kept, Wanted, backward_rows, forward_rows

# BLAS is up to ten times as slow when a result this narrow has its narrow side last.
_NARROW = 32
_LEAST_STEP = 16


class _OneExpert:
    def __init__(self, expert: int, dtype: torch.dtype) -> None:
        """A packed weight is rounded to `dtype`, even if the rows are wider."""
        self.expert, self.span, self.dtype = expert, slice(expert, expert + 1), dtype

    def matmul(self, rows: Tensor, weight: Operand) -> Tensor:
        matrix = values_of(weight[self.expert], self.dtype).to(rows.dtype)
        return torch.mm(matrix.T, rows.T).T if matrix.shape[1] <= _NARROW else torch.mm(rows, matrix)

    def add_matmul(self, total: Tensor, rows: Tensor, weight: Tensor) -> None:
        total.addmm_(rows, weight[self.expert].to(rows.dtype))

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if right.shape[1] <= _NARROW:
            out[self.expert] = torch.mm(right.T, left).T
        elif out.dtype == left.dtype:
            torch.mm(left.T, right, out=out[self.expert])
        else:
            out[self.expert] = torch.mm(left.T, right)

    def select(self, bias: Tensor) -> Tensor:
        return bias[self.expert]


class _Rows(NamedTuple):
    """One expert's rows. Padding repeats the last of them, which is finite if they are."""

    products: _OneExpert
    own: slice
    size: int
    padded_R: Tensor
    token_R: Tensor
    scale_R1: Tensor


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Where 16-bit products are slow, one matrix at a time is widened instead."""
    if dtype == torch.bfloat16 and has_fast_bf16(torch.device("cpu")):
        return dtype
    return torch.promote_types(dtype, torch.float32)


def padded_rows(count: int, dtype: torch.dtype) -> int:
    """For bf16, oneDNN compiles a kernel for each new number of rows, so there are only four sizes to a doubling."""
    if dtype != torch.bfloat16 or count <= _LEAST_STEP // 2:
        return count
    step = max(_LEAST_STEP, 1 << count.bit_length() >> 3)
    return count + -count % step


def _by_expert(call: Call, dtype: torch.dtype) -> Iterator[_Rows]:
    token_R = call.order.choice_R // call.weight_NK.shape[1]
    scale_R1 = call.weight_NK.reshape(-1, 1)[call.order.choice_R].to(torch.promote_types(dtype, torch.float32))
    for expert, (start, end) in enumerate(pairwise([0, *call.order.ends_EG[:, -1].tolist()])):
        if count := end - start:
            padded_R = torch.arange(start, start + padded_rows(count, dtype)).clamp_(max=end - 1)
            products = _OneExpert(expert, call.x_NH.dtype)
            yield _Rows(products, slice(start, end), count, padded_R, token_R[padded_R], scale_R1[padded_R])


def _zeros_to_sum(x_NH: Tensor) -> Tensor:
    return memory.empty(x_NH.shape, torch.promote_types(x_NH.dtype, torch.float32), x_NH.device).zero_()


def forward(call: Call, kept: Kept | None) -> Tensor:
    x_NH, y_NH = call.x_NH.to(product_dtype(call.x_NH.dtype)), _zeros_to_sum(call.x_NH)
    for products, own, count, _, token_R, scale_R1 in _by_expert(call, x_NH.dtype):
        y_RH = forward_rows(products, call, x_NH.index_select(0, token_R), scale_R1, kept and kept.select(own))
        y_NH.index_add_(0, token_R[:count], y_RH[:count].to(y_NH.dtype))
    return y_NH.to(call.x_NH.dtype)


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    x_NH, grad_NH = (tensor.to(product_dtype(call.x_NH.dtype)) for tensor in (call.x_NH, grad_NH))
    grad_x_NH = _zeros_to_sum(x_NH) if wanted.x else x_NH.new_empty(0)
    grad_weight = call.weight_NK.new_zeros(call.weight_NK.numel())
    is_idle_E = F.pad(call.order.ends_EG[:, -1], (1, 0)).diff() == 0
    for buffer in wanted.buffers.values():
        buffer.index_fill_(0, is_idle_E.nonzero()[:, 0], 0)
    for products, own, count, padded_R, token_R, scale_R1 in _by_expert(call, x_NH.dtype):
        x_RH, grad_RH = x_NH.index_select(0, token_R), grad_NH.index_select(0, token_R)
        grad_RH[count:] = 0  # so padding adds nothing to any gradient
        kept_rows = kept.select(own if len(padded_R) == count else padded_R)
        grad_x_RH, grad_scale_R = backward_rows(products, call, wanted, x_RH, scale_R1, kept_rows, grad_RH)
        if grad_x_RH is not None:
            grad_x_NH.index_add_(0, token_R[:count], grad_x_RH[:count].to(grad_x_NH.dtype))
        if grad_scale_R is not None:
            grad_weight[call.order.choice_R[own]] = grad_scale_R[:count].to(grad_weight.dtype)
    return grad_x_NH.to(call.x_NH.dtype), grad_weight.view(call.weight_NK.shape)
