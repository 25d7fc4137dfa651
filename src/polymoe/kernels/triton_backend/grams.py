"""Exact Gram matrices of the groups' gradients on one stack of expert matrices, summed over microbatches.

With few rows no gradient is built, since two outer products have the inner product ⟨l, l′⟩·⟨r, r′⟩. That work grows
with the square of an expert's rows, and not with the groups.
"""

from functools import reduce
from itertools import combinations_with_replacement, product

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.triton_backend import LazyFactors, tiles
from polymoe.kernels.triton_backend.blocks import add_inner_products, row_starts
from polymoe.kernels.triton_backend.outer import add_group_gradients
from polymoe.kernels.triton_backend.tiles import launch, side_for

_SCRATCH_VALUES = 1 << 26
# Writing an fp32 value and reading it again takes an A100 or an H100 about as long as this many multiply-adds.
_COST_OF_A_VALUE = 800
# From this depth on, each expert gets a product of its own: a batch of tiny results would leave a GPU idle.
_DEEP_PRODUCT = 1 << 17
_MAX_LANES = 256
_MAX_PARTIAL_VALUES = 1 << 24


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


def cross_gram(first: LazyFactors, second: LazyFactors, num_groups: int, most_rows: int) -> Tensor:
    """Returns what this pair of microbatches adds to the Gram matrix of their sum, [E, G, G] for the leading groups.

    `most_rows`, the most that one expert has in either, only decides how widely the work is spread.
    """
    (left, right), num_experts = first.sides, len(first.ends)
    tile = tiles.tile_set_for(left.values, left.num_rows, num_experts).monitor
    affordable = _MAX_PARTIAL_VALUES // (num_experts * num_groups**2)
    num_lanes = max(min(triton.cdiv(most_rows, tile.m) ** 2, _MAX_LANES, affordable), 1)
    partial_ELGG = left.values.new_zeros(num_experts, num_lanes, num_groups, num_groups, dtype=torch.float32)
    launch(
        _pairs_kernel,
        lambda _: (num_lanes, num_experts),
        (tile,),
        *(*left, *right, first.bounds, first.bounds.stride(0)),
        *(*second.sides[0], *second.sides[1], second.bounds, second.bounds.stride(0)),
        partial_ELGG,
        OUT=left.width,
        IN=right.width,
        GROUPS=num_groups,
        IS_SAME=first is second,
        BLOCK_G=triton.next_power_of_2(num_groups),
        BLOCK_OUT=side_for(left.width, tile.k),
        BLOCK_IN=side_for(right.width, tile.k),
    )
    half_EGG = partial_ELGG.sum(dim=1)
    return half_EGG + half_EGG.mT


@triton.jit(do_not_specialize=["stride", "other_stride"])
def _pairs_kernel(
    left: tl.tensor,
    left_index: tl.tensor,
    right: tl.tensor,
    right_index: tl.tensor,
    bounds: tl.tensor,
    stride: int,
    other_left: tl.tensor,
    other_left_index: tl.tensor,
    other_right: tl.tensor,
    other_right_index: tl.tensor,
    other_bounds: tl.tensor,
    other_stride: int,
    out: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUPS: tl.constexpr,
    IS_SAME: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A lane takes every so many of an expert's pairs of row tiles, and has a matrix of its own to add to."""
    tl.static_assert(BLOCK_M == BLOCK_N)
    lane, expert, num_lanes = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    bounds += expert * stride
    other_bounds += expert * other_stride
    out += (expert * num_lanes + lane).to(tl.int64) * (GROUPS * GROUPS)
    start, end = tl.load(bounds).to(tl.int32), tl.load(bounds + GROUPS).to(tl.int32)
    other_start, other_end = tl.load(other_bounds).to(tl.int32), tl.load(other_bounds + GROUPS).to(tl.int32)
    num_across = (other_end - other_start + BLOCK_N - 1) // BLOCK_N

    for pair in range(lane, (end - start + BLOCK_M - 1) // BLOCK_M * num_across, num_lanes):
        down, across = pair // num_across, pair % num_across
        if across <= down or not IS_SAME:  # the host adds the transpose
            first, other_first = start + down * BLOCK_M, other_start + across * BLOCK_N
            row_M, row_N = first + tl.arange(0, BLOCK_M), other_first + tl.arange(0, BLOCK_N)
            zero_MN = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
            rows_M = row_starts(left, left_index, row_M, row_M < end, OUT)
            rows_N = row_starts(other_left, other_left_index, row_N, row_N < other_end, OUT)
            pairs_MN = add_inner_products(zero_MN, rows_M, rows_N, OUT, 1, BLOCK_OUT)
            rows_M = row_starts(right, right_index, row_M, row_M < end, IN)
            rows_N = row_starts(other_right, other_right_index, row_N, row_N < other_end, IN)
            pairs_MN *= add_inner_products(zero_MN, rows_M, rows_N, IN, 1, BLOCK_IN)
            if IS_SAME:
                pairs_MN *= tl.where(across == down, 0.5, 1.0)
            _add_by_groups(pairs_MN, out, bounds, other_bounds, row_M, other_first, GROUPS, BLOCK_G)


@triton.jit
def _add_by_groups(
    pairs_MN: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    other_bounds: tl.tensor,
    row_M: tl.tensor,
    other_first: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> None:
    """Rows are sorted, so the tile's columns meet only a few consecutive groups."""
    BLOCK_N: tl.constexpr = pairs_MN.shape[1]
    group_G, row_1N = tl.arange(0, BLOCK_G), other_first + tl.arange(0, BLOCK_N)[None, :]
    exists_G = group_G < GROUPS
    start_G, end_G = _bounds_of(bounds, group_G, exists_G)
    is_member_MG = (row_M[:, None] >= start_G[None, :]) & (row_M[:, None] < end_G[None, :])
    start_G, end_G = _bounds_of(other_bounds, group_G, exists_G)
    num_before = tl.sum((exists_G & (end_G <= other_first)).to(tl.int32))
    for group in range(num_before, tl.sum((exists_G & (start_G < other_first + BLOCK_N)).to(tl.int32))):
        start, end = tl.load(other_bounds + group).to(tl.int32), tl.load(other_bounds + group + 1).to(tl.int32)
        total_M1 = tl.sum(tl.where((row_1N >= start) & (row_1N < end), pairs_MN, 0.0), 1, keep_dims=True)
        out_G = out + group * GROUPS + group_G
        tl.store(out_G, tl.load(out_G, exists_G, 0.0) + tl.sum(tl.where(is_member_MG, total_M1, 0.0), 0), exists_G)
    tl.debug_barrier()  # the next pair may read these sums on other threads


@triton.jit
def _bounds_of(bounds: tl.tensor, group_G: tl.tensor, exists_G: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(bounds + group_G, exists_G, 0).to(tl.int32), tl.load(bounds + group_G + 1, exists_G, 0).to(tl.int32)
