"""The backend on PyTorch's grouped matmul: all experts in each product. It also runs on a CPU, where it is tested."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.packed import Operand, Weight, few_at_a_time
from polymoe.kernels.rows import Call, Kept, Wanted, backward_rows, forward_rows

_ALIGNMENT_BYTES = 16
# A GPU's kernel refuses more groups, and has faulted on more values (pytorch/torchtitan#1932).
_MOST_GROUPS, _MOST_VALUES = 1023, 2**31 - 1


def can_take(num_rows: int, dtype: torch.dtype, *weights: Weight) -> bool:
    """Grouped matmul also refuses empty operands, and fp64."""
    sizes = [size for weight in weights for size in (weight.shape.numel(), num_rows * max(weight.shape[1:]))]
    fits = weights[0].shape[0] <= _MOST_GROUPS and all(0 < size <= _MOST_VALUES for size in sizes)
    return fits and dtype != torch.float64


def _aligned(matrix: Tensor, padded_dims: int) -> Tensor:
    """Pads the last dimensions with zeros to the multiple that grouped matmul needs. Usual sizes pass untouched."""
    multiple = _ALIGNMENT_BYTES // matrix.itemsize
    padding = [amount for size in reversed(matrix.shape[-padded_dims:]) for amount in (0, -size % multiple)]
    if any(padding):
        return F.pad(matrix, padding).contiguous()
    is_dense = matrix.is_contiguous() or (padded_dims == 2 and matrix.mT.is_contiguous())
    if is_dense and matrix.data_ptr() % _ALIGNMENT_BYTES == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _matmul(rows: Tensor, weight: Tensor, ends_E: Tensor) -> Tensor:
    return F.grouped_mm(_aligned(rows, 1), _aligned(weight, 2), offs=ends_E)[:, : weight.shape[2]]


def outer_by_expert(left: Tensor, right: Tensor, ends_E: Tensor, out: Tensor) -> None:
    product = F.grouped_mm(_aligned(left, 1).T, _aligned(right, 1), offs=ends_E)[:, : out.shape[1], : out.shape[2]]
    has_rows_E = ends_E.diff(prepend=ends_E.new_zeros(1)) > 0
    torch.where(has_rows_E[:, None, None], product.to(out.dtype), out.new_zeros(()), out=out)


class _AllExperts:
    def __init__(self, call: Call) -> None:
        choice_R, self.row_of_choice = call.order.choice_R[: call.num_rows], call.order.row_of_choice()
        self.ends_E = call.order.ends_EG[:, -1].int()
        self.span = slice(0, len(self.ends_E))
        self.shape_NK = call.weight_NK.shape
        self.token_R = choice_R // self.shape_NK[1]
        self.scale_R1 = call.weight_NK.flatten()[choice_R, None]
        self.row_R = torch.arange(len(choice_R), device=choice_R.device)

    def matmul(self, rows: Tensor, weight: Operand) -> Tensor:
        if isinstance(weight, Tensor):
            return _matmul(rows, weight, self.ends_E)
        # Only the device knows where some experts' rows start, so all rows from there on move to the front and back.
        # Those of later experts come back unwritten until their turn, and those past the end go to a spare row.
        out = rows.new_empty(len(rows) + 1, weight.shape[2])
        for span in few_at_a_time(weight):
            start = self.ends_E[span.start - 1] if span.start else 0
            row_R = (self.row_R + start).clamp_(max=len(rows))
            moved = rows[row_R.clamp(max=len(rows) - 1)]
            out[row_R] = _matmul(moved, weight[span].widen(rows.dtype), self.ends_E[span] - start)
        return out[:-1]

    def add_matmul(self, total: Tensor, rows: Tensor, weight: Tensor) -> None:
        total += self.matmul(rows, weight)

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        outer_by_expert(left, right, self.ends_E, out)

    def select(self, bias: Tensor) -> Tensor:
        return bias[torch.searchsorted(self.ends_E[:-1], self.row_R, right=True)]

    def summed(self, rows: Tensor, size: int) -> Tensor:
        """Adds up the rows of every `size` choices in one pass. Grouped matmul leaves those of skipped choices
        unwritten, so these all read the last row, with a weight of zero."""
        rows[-1].masked_fill_(self.ends_E[-1] < len(rows), 0)
        is_real = (self.row_of_choice < self.ends_E[-1]).view(-1, size)
        row = torch.where(is_real, self.row_of_choice.view(-1, size), len(rows) - 1)
        return F.embedding_bag(row, rows.contiguous(), mode="sum", per_sample_weights=is_real.to(rows.dtype))


def forward(call: Call, kept: Kept | None) -> Tensor:
    products = _AllExperts(call)
    y_RH = forward_rows(products, call, call.x_NH[products.token_R], products.scale_R1, kept)
    return products.summed(y_RH, products.shape_NK[1])


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    products = _AllExperts(call)
    x_RH, grad_RH = call.x_NH[products.token_R], grad_NH[products.token_R]
    grad_x_RH, grad_scale_R = backward_rows(products, call, wanted, x_RH, products.scale_R1, kept, grad_RH)
    grad_x_NH = call.x_NH.new_empty(0) if grad_x_RH is None else products.summed(grad_x_RH, products.shape_NK[1])
    if grad_scale_R is None:
        return grad_x_NH, call.weight_NK.new_zeros(products.shape_NK)
    return grad_x_NH, products.summed(grad_scale_R[:, None], 1).view(products.shape_NK).to(call.weight_NK.dtype)
