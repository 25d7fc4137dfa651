"""Exact Gram matrices of the groups' gradients on one stack of expert matrices, summed over microbatches."""

from functools import reduce
from itertools import combinations_with_replacement, product

import torch
from torch import Tensor

from polymoe.kernels.triton_backend.factors import LazyFactors
from polymoe.kernels.triton_backend.outer import add_group_gradients
from polymoe.kernels.triton_backend.pairs import cross_gram

_SCRATCH_VALUES = 1 << 26
# Writing an fp32 value and reading it again takes an A100 or an H100 about as long as this many multiply-adds.
_COST_OF_A_VALUE = 800
# From this depth on, each expert gets a product of its own: a batch of tiny results would leave a GPU idle.
_DEEP_PRODUCT = 1 << 17


class GroupGradients:
    """Keeps the factors, until sums for every group would be smaller. Only the leading groups are counted."""

    def __init__(self, first: LazyFactors, num_groups: int) -> None:
        self._shape = len(first.ends), num_groups, *(side.width for side in first.sides)
        self._device = first.ends.device
        self.kept: list[LazyFactors] = []
        self.sums_EGOI: Tensor | None = None

    def add(self, factors: LazyFactors) -> None:
        """The host does not wait."""
        self.kept.append(factors)
        kept_bytes = sum(side.values.nbytes for kept in self.kept for side in kept.sides)
        if self.sums_EGOI is None and kept_bytes > torch.Size(self._shape).numel() * torch.float32.itemsize:
            self.sums_EGOI = torch.zeros(self._shape, dtype=torch.float32, device=self._device)
        if self.sums_EGOI is not None:
            self._multiply_into(self.sums_EGOI, slice(None), slice(None), is_empty=False)
            self.kept = []

    def gram(self) -> Tensor:
        """Returns [E, G, G]. The host reads the row counts, to take the cheaper way."""
        if self.sums_EGOI is not None:
            return _inner_products(self.sums_EGOI)
        num_experts, num_groups, size_out, size_in = self._shape
        counts = torch.stack([kept.bounds[:, num_groups] - kept.bounds[:, 0] for kept in self.kept]).cpu()
        rows_E = counts.sum(dim=0).double()
        by_pairs = rows_E.square().sum() / 2 * (size_out + size_in)
        by_tiles = (rows_E.sum() + len(self.kept) * num_experts * num_groups * _COST_OF_A_VALUE) * size_out * size_in
        if by_pairs > by_tiles or len({kept.sides[0].values.dtype for kept in self.kept}) > 1:
            return self._by_tiles()
        pairs, most_rows = combinations_with_replacement(self.kept, 2), int(counts.max())
        return reduce(torch.add, (cross_gram(*pair, num_groups, most_rows) for pair in pairs))

    def _by_tiles(self) -> Tensor:
        """Takes a few experts at a time, or a strip of one, in a scratch buffer of fixed size."""
        num_experts, num_groups, size_out, size_in = self._shape
        height = min(1 << max(_SCRATCH_VALUES // (num_groups * size_in), 1).bit_length() - 1, size_out)
        count = max(_SCRATCH_VALUES // (num_groups * height * size_in), 1)
        gram_EGG = torch.zeros(num_experts, num_groups, num_groups, dtype=torch.float32, device=self._device)
        for expert, start in product(range(0, num_experts, count), range(0, size_out, height)):
            experts, strip = slice(expert, expert + count), slice(start, start + height)
            tile = gram_EGG.new_empty(len(gram_EGG[experts]), num_groups, min(height, size_out - start), size_in)
            self._multiply_into(tile, experts, strip, is_empty=True)
            gram_EGG[experts] += _inner_products(tile)
            del tile
        return gram_EGG

    def _multiply_into(self, out_EGOI: Tensor, experts: slice, strip: slice, is_empty: bool) -> None:
        for number, factors in enumerate(self.kept):
            (left, right), bounds = factors.sides, factors.bounds[experts, : self._shape[1] + 1]
            add_group_gradients(left.columns(strip), right, bounds, out_EGOI, is_empty and number == 0)


def _inner_products(gradients_EGOI: Tensor) -> Tensor:
    flat_EGD = gradients_EGOI.flatten(2)
    if flat_EGD.shape[2] < _DEEP_PRODUCT:
        return flat_EGD @ flat_EGD.mT
    return torch.stack([flat_GD @ flat_GD.T for flat_GD in flat_EGD])
