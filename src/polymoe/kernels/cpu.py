"""The CPU backend: one expert at a time from gather to scatter, several experts at once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels import memory
from polymoe.kernels.lanes import plan_lanes, run_lanes
from polymoe.kernels.precision import has_fast_bf16
from polymoe.kernels.rows import Call, Kept, Wanted, backward_rows, forward_rows

# BLAS is up to ten times as slow when a result this narrow has its narrow side last.
_NARROW = 32
# Reading an expert's weights takes about as long as multiplying this many rows by them.
_ROWS_PER_WEIGHT_READ = 16
# Below this many multiply-adds in an average expert's first product, lanes only wait for the interpreter lock.
_MIN_LANE_WORK = 1 << 22
# With this few choices a token, storing all rows and then summing them beats zeroing a sum and scattering into it.
_FEW_CHOICES = 2

# An expert, and perhaps where to write, to that expert's rows.
Compute = Callable[[int, Tensor | None], Tensor | None]
# A weight's name, and the two factors of its gradient from some of an expert's rows.
Outer = tuple[str, Tensor, Tensor]


class _OneExpert:
    def __init__(self, expert: int) -> None:
        self.expert, self.span = expert, slice(expert, expert + 1)

    def matmul(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        matrix = _as(weight[self.expert], rows.dtype)
        if out is not None and out.dtype == rows.dtype:
            return torch.mm(rows, matrix, out=out)
        return torch.mm(matrix.T, rows.T).T if matrix.shape[1] <= _NARROW else torch.mm(rows, matrix)

    def add_matmul(self, total: Tensor, rows: Tensor, weight: Tensor) -> None:
        total.addmm_(rows, _as(weight[self.expert], rows.dtype))

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if right.shape[1] <= _NARROW:
            out[self.expert] = torch.mm(right.T, left).T
        elif out.dtype == left.dtype:
            torch.mm(left.T, right, out=out[self.expert])
        else:
            out[self.expert] = torch.mm(left.T, right)

    def select(self, bias: Tensor) -> Tensor:
        return bias[self.expert]


class _Work:
    """Cuts a call's rows up by expert in advance: every PyTorch call in a lane contends for the interpreter lock."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.dtype = _product_dtype(call.x_NH.dtype)
        self.sum_dtype = torch.promote_types(self.dtype, torch.float32)
        self.x_NH = call.x_NH.to(self.dtype)
        choice_R = call.order.choice_R
        bounds = [0, *call.order.ends_EG[:, -1].tolist(), len(choice_R)]
        self.counts = [end - start for start, end in pairwise(bounds)]  # the last is of skipped choices
        self.kept_counts = [*self.counts[:-1], call.num_rows - bounds[-2]]
        self.tokens = (choice_R // call.weight_NK.shape[1]).split(self.counts)
        self.scales = call.weight_NK.reshape(-1, 1).index_select(0, choice_R).to(self.sum_dtype).split(self.counts)

    def sum_by_token(self, compute: Compute) -> Tensor:
        x_NH, shape_NK = self.x_NH, self.call.weight_NK.shape
        if shape_NK.numel() and shape_NK[1] <= _FEW_CHOICES:
            rows_RH = memory.empty((shape_NK.numel(), x_NH.shape[1]), self.dtype, x_NH.device)
            outs = rows_RH.split(self.counts)
            outs[-1].zero_()
            self.run(lambda expert: compute(expert, outs[expert]))
            total = F.embedding_bag(self.call.order.row_of_choice().view(shape_NK), rows_RH, mode="sum")
        else:
            total = memory.empty(x_NH.shape, self.sum_dtype, x_NH.device).zero_()
            self.run(
                lambda expert: compute(expert, None),
                lambda expert, rows: total.index_add_(0, self.tokens[expert], _as(rows, self.sum_dtype)),
            )
        return total.to(self.call.x_NH.dtype)

    def run(self, compute: Callable[[int], Any], commit: Callable[[int, Any], object] = lambda *_: None) -> None:
        """Computes every expert that has rows, and commits the results in a fixed order."""
        counts = {expert: count for expert, count in enumerate(self.counts[:-1]) if count}
        _run(counts, self.call.up.weight.shape[1:].numel(), compute, commit)


def _run(
    counts: Mapping[int, int], weight_size: int, compute: Callable[[int], Any], commit: Callable[[int, Any], object]
) -> None:
    costs = {expert: count + _ROWS_PER_WEIGHT_READ for expert, count in counts.items()}
    worth_lanes = sum(costs.values()) * weight_size > _MIN_LANE_WORK * len(costs)
    one_by_one, side_by_side = plan_lanes(costs) if worth_lanes else (list(costs), [])
    for expert in one_by_one:
        commit(expert, compute(expert))
    if side_by_side:
        run_lanes(side_by_side, compute, commit)


def forward(call: Call, kept: Kept | None) -> Tensor:
    work = _Work(call)
    kept_rows = kept and kept.split(work.kept_counts)

    def compute(expert: int, out: Tensor | None = None) -> Tensor:
        x_RH = work.x_NH.index_select(0, work.tokens[expert])
        return forward_rows(
            _OneExpert(expert), call, x_RH, work.scales[expert], kept_rows[expert] if kept_rows else None, out
        )

    return work.sum_by_token(compute)


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    work = _Work(call)
    kept_rows, grad_NH = kept.split(work.kept_counts), grad_NH.to(work.dtype).contiguous()
    grad_scale_R = call.weight_NK.new_zeros(call.weight_NK.numel())
    grad_scales = grad_scale_R.split(work.counts)

    def compute(expert: int, out: Tensor | None = None) -> Tensor | None:
        x_RH, grad_RH = (source.index_select(0, work.tokens[expert]) for source in (work.x_NH, grad_NH))
        grad_x_RH, grad_scale = backward_rows(
            _OneExpert(expert), call, wanted, x_RH, work.scales[expert], kept_rows[expert], grad_RH, out
        )
        if grad_scale is not None:
            grad_scales[expert].copy_(grad_scale)
        return grad_x_RH

    if idle := [expert for expert, count in enumerate(work.counts[:-1]) if not count]:
        for buffer in wanted.buffers.values():
            buffer[idle] = 0
    if wanted.x:
        grad_x_NH = work.sum_by_token(compute)
    else:
        grad_x_NH = call.x_NH.new_empty(0)
        work.run(compute)
    grad_weight = torch.empty_like(grad_scale_R).scatter_(0, call.order.choice_R, grad_scale_R)
    return grad_x_NH, grad_weight.view(call.weight_NK.shape)


def sum_outers(outers: Mapping[int, Sequence[Outer]], outs: Mapping[str, Tensor]) -> None:
    """Fills each weight's [experts, out, in] with the sum of each expert's products, or with zeros."""

    def compute(expert: int) -> None:
        unwritten = set(outs)
        for name, left, right in outers.get(expert, ()):
            if name in unwritten:
                unwritten.remove(name)
                _OneExpert(expert).outer(left, right, outs[name])
            elif outs[name].dtype == left.dtype:
                outs[name][expert].addmm_(left.T, right)
            else:
                outs[name][expert].add_(left.T @ right)
        for name in unwritten:
            outs[name][expert] = 0

    largest = max(outs.values(), key=torch.numel)
    counts = {e: sum(len(left) for _, left, _ in outers.get(e, ())) // len(outs) for e in range(len(largest))}
    _run(counts, largest[0].numel() if largest.is_cpu else 0, compute, lambda *_: None)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@cache
def _product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Where 16-bit products are slow, one expert at a time is widened instead."""
    if dtype == torch.bfloat16 and has_fast_bf16(torch.device("cpu")):
        return dtype
    return torch.promote_types(dtype, torch.float32)
