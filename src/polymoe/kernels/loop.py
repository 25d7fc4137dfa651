"""The backend for a device without grouped products. The host reads the experts' counts once in each pass.

A weight takes one product for each expert that has rows. An adapter takes one batched product for all: each expert's
rows are padded to whole blocks, and each block gets a copy of its expert's narrow factor.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.devices import to_device
from polymoe.kernels.packed import Operand, values_of
from polymoe.kernels.rows import Call, Kept, RowOrder, Wanted, backward_rows, forward_rows

_TALLEST_BLOCK = 128
# A block has at most this share of an average expert's rows, which bounds the padding.
_BLOCK_SHARE = 0.25


class _PaddedRows:
    """R counts the padded rows here. Padding repeats an expert's last row, which is finite if the others are."""

    def __init__(self, call: Call) -> None:
        ends_EG, device = call.order.ends_EG.cpu().numpy(), call.x_NH.device
        count_E = np.diff(ends_EG[:, -1], prepend=0)
        start_E, self.num_real = ends_EG[:, -1] - count_E, int(ends_EG[-1, -1])
        call.check_rows(self.num_real)
        ranks = [side.lora.a.shape[1] for side in (call.up, call.down) if side.lora is not None]
        self._widest_narrow_side = max([1, *ranks])  # a bias's gradient is a product with one column
        most_rows = int(_BLOCK_SHARE * self.num_real / max(int((count_E > 0).sum()), 1))
        self._height = min(1 << max(most_rows.bit_length() - 1, 0), _TALLEST_BLOCK) if ranks else 1
        size_E = count_E + -count_E % self._height
        first_E, expert_R = size_E.cumsum() - size_E, np.repeat(np.arange(len(size_E)), size_E)
        self.span, self._busy, self._sizes = slice(0, len(size_E)), np.flatnonzero(size_E), size_E[size_E > 0].tolist()

        place_R = np.arange(len(expert_R)) - first_E[expert_R]
        is_real_R = place_R < count_E[expert_R]
        sorted_R = start_E[expert_R] + np.minimum(place_R, count_E[expert_R] - 1)
        # Padding joins an expert's last group, to whose gradients it adds zeros.
        ends_EG = np.column_stack([ends_EG[:, :-1] + (first_E - start_E)[:, None], first_E + size_E])
        tables = [expert_R, sorted_R, np.flatnonzero(is_real_R), np.flatnonzero(~is_real_R)]
        tables += [first_E // self._height, ends_EG.ravel()]
        on_device = to_device(torch.from_numpy(np.concatenate(tables)), device).split([len(table) for table in tables])
        self._expert_R, self.sorted_R, self.real, self.padding, self._first_block_E, ends = on_device

        self.order = RowOrder(call.order.choice_R[self.sorted_R], ends.view(ends_EG.shape))
        self.token_R = self.order.choice_R // call.weight_NK.shape[1]
        self.scale_R1 = call.weight_NK.flatten()[self.order.choice_R, None]
        self._shape_NK = call.weight_NK.shape

    def matmul(self, rows: Tensor, weight: Operand) -> Tensor:
        if isinstance(weight, Tensor) and self._is_narrow(weight):
            return torch.bmm(self._blocks(rows), self._of_blocks(weight)).flatten(0, 1)
        out = rows.new_empty(len(rows), weight.shape[2])
        matrices = weight.unbind() if isinstance(weight, Tensor) else weight
        for expert, own, result in zip(self._busy, rows.split(self._sizes), out.split(self._sizes), strict=True):
            torch.mm(own, values_of(matrices[int(expert)], rows.dtype), out=result)
        return out

    def add_matmul(self, total: Tensor, rows: Tensor, weight: Tensor) -> None:
        self._blocks(total).baddbmm_(self._blocks(rows), self._of_blocks(weight))

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if self._is_narrow(out):
            products = torch.bmm(self._blocks(left).mT, self._blocks(right)).flatten(1)
            # Unlike `index_add_`, a bag adds its rows in a fixed order.
            block_B = torch.arange(len(products), device=out.device)
            out.copy_(F.embedding_bag(block_B, products, self._first_block_E, mode="sum").view(out.shape))
            return
        results = (out if len(self._busy) == len(out) else out.zero_()).unbind()
        for expert, own, other in zip(self._busy, left.T.split(self._sizes, 1), right.split(self._sizes), strict=True):
            torch.mm(own, other, out=results[expert])

    def select(self, bias: Tensor) -> Tensor:
        return bias[self._expert_R]

    def by_token(self, rows: Tensor) -> Tensor:
        """Maps [R, width] to [N, K, width]."""
        spare = self._shape_NK.numel()
        out = rows.new_zeros(spare + 1, rows.shape[1])
        out[self.order.choice_R.index_fill(0, self.padding, spare)] = rows
        return out[:spare].unflatten(0, self._shape_NK)

    def _is_narrow(self, weight: Tensor) -> bool:
        return min(weight.shape[1:]) <= self._widest_narrow_side

    def _blocks(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(rows) // self._height, self._height))

    def _of_blocks(self, weight: Tensor) -> Tensor:
        return weight.index_select(0, self._expert_R[:: self._height])


def forward(call: Call, kept: Kept | None) -> Tensor:
    rows = _PaddedRows(call)
    padded = kept and Kept(*(tensor.new_empty(len(rows.token_R), tensor.shape[1]) for tensor in kept))
    y_RH = forward_rows(rows, call, call.x_NH[rows.token_R], rows.scale_R1, padded)
    for source, target in zip(padded or (), kept or (), strict=True):
        torch.index_select(source, 0, rows.real, out=target[: rows.num_real])
    return rows.by_token(y_RH).sum(dim=1)


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    rows = _PaddedRows(call)
    x_RH, grad_RH = call.x_NH[rows.token_R], grad_NH[rows.token_R].index_fill_(0, rows.padding, 0)
    padded = replace(call, order=rows.order)
    grad_x_RH, grad_scale_R = backward_rows(
        rows, padded, wanted, x_RH, rows.scale_R1, kept.select(rows.sorted_R), grad_RH
    )
    grad_x_NH = call.x_NH.new_empty(0) if grad_x_RH is None else rows.by_token(grad_x_RH).sum(dim=1)
    if grad_scale_R is None:
        return grad_x_NH, call.weight_NK.new_empty(0)
    return grad_x_NH, rows.by_token(grad_scale_R[:, None])[..., 0].to(call.weight_NK.dtype)
