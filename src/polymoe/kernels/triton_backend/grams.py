"""Exact Gram matrices of the groups' gradients on one stack of expert matrices, summed over microbatches.

With few rows no gradient is built, since two outer products have the inner product ⟨l, l′⟩·⟨r, r′⟩. That work grows
with the square of an expert's rows, and not with the groups.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations_with_replacement

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.triton_backend import LazyFactors, tiles
from polymoe.kernels.triton_backend.blocks import add_inner_products, row_starts
from polymoe.kernels.triton_backend.tiles import launch, side_for

# Writing an fp32 value and reading it again takes an A100 or an H100 about as long as this many multiply-adds.
_COST_OF_A_VALUE = 800
_MAX_LANES = 256
_MAX_PARTIAL_VALUES = 1 << 24


def gram_by_pairs(microbatches: Sequence[LazyFactors], num_groups: int, rows_ME: Tensor) -> Tensor | None:
    """Returns [E, G, G] for the leading groups, or None if it is cheaper to multiply the gradients out.

    `rows_ME` is on the host, and counts those groups' rows in each microbatch and expert.
    """
    rows_E, (size_out, size_in) = rows_ME.sum(dim=0).double(), (side.width for side in microbatches[0].sides)
    by_pairs = rows_E.square().sum() / 2 * (size_out + size_in)
    if by_pairs > (rows_E.sum() + rows_ME.numel() * num_groups * _COST_OF_A_VALUE) * size_out * size_in:
        return None
    pairs, most_rows = combinations_with_replacement(microbatches, 2), int(rows_ME.max())
    return reduce(torch.add, (cross_gram(*pair, num_groups, most_rows) for pair in pairs))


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
