"""The weight-gradient kernel: `left.T @ right` over each expert's rows, or over each of its groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.memory import is_transposed
from polymoe.kernels.triton_backend import LazyFactors, Rows, tiles
from polymoe.kernels.triton_backend.blocks import place_in_bands, sum_outer_products, wrapped
from polymoe.kernels.triton_backend.tiles import Tile, for_outer_products, launch


def fill_gradient(factors: LazyFactors, out_EOI: Tensor) -> None:
    """Experts without rows get zeros."""
    (left, right), bounds_E2 = factors.sides, factors.bounds[:, :: factors.ends.shape[1]]
    if is_transposed(out_EOI):
        left, right, out_EOI = right, left, out_EOI.mT
    dense_EOI = out_EOI if out_EOI.is_contiguous() else out_EOI.new_empty(out_EOI.shape)
    tile_set = tiles.tile_set_for(left.values, left.num_rows, len(bounds_E2))
    _launch(left, right, bounds_E2, dense_EOI[:, None], tile_set.outer, adds=False)
    if dense_EOI is not out_EOI:
        out_EOI.copy_(dense_EOI)


def add_group_gradients(left: Rows, right: Rows, bounds: Tensor, out_EGOI: Tensor, is_empty: bool = False) -> None:
    """`bounds` is [E, G + 1]. An `out_EGOI` that is empty need not be zeroed."""
    assert out_EGOI.dtype == torch.float32
    tile_set = tiles.tile_set_for(left.values, left.num_rows, len(bounds))
    _launch(left, right, bounds, out_EGOI, (tile_set.monitor,), adds=not is_empty)


def _launch(
    left: Rows, right: Rows, bounds: Tensor, out_EGOI: Tensor, candidates: tuple[Tile, ...], adds: bool
) -> None:
    num_experts, num_groups, size_out, size_in = out_EGOI.shape
    assert out_EGOI.is_contiguous()
    assert (*bounds.shape, left.width, right.width) == (num_experts, num_groups + 1, size_out, size_in)

    def grid(tile: dict[str, int]) -> tuple[int]:
        num_tiles = triton.cdiv(size_out, tile["BLOCK_M"]) * triton.cdiv(size_in, tile["BLOCK_N"])
        return (num_experts * num_groups * num_tiles,)

    launch(
        _outer_kernel,
        grid,
        for_outer_products(candidates, size_out, size_in, left, right),
        *(*left, *right, out_EGOI, bounds, *bounds.stride(), num_groups),
        OUT=size_out,
        IN=size_in,
        LEFT_STRIDE=left.values.stride(0),
        RIGHT_STRIDE=right.values.stride(0),
        ADDS=adds,
    )


@triton.jit(do_not_specialize=["bounds", "expert_stride", "group_stride", "num_groups"])
def _outer_kernel(
    left: tl.tensor,
    left_index: tl.tensor,
    right: tl.tensor,
    right_index: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    expert_stride: int,
    group_stride: int,
    num_groups: int,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (OUT + BLOCK_M - 1) // BLOCK_M
    ACROSS: tl.constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    matrix = tl.program_id(0) // (DOWN * ACROSS)
    down, across = place_in_bands(tl.program_id(0) % (DOWN * ACROSS), DOWN, ACROSS)
    bounds += matrix // num_groups * expert_stride + matrix % num_groups * group_stride
    start, end = tl.load(bounds).to(tl.int32), tl.load(bounds + group_stride).to(tl.int32)

    out_M, in_N = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    left_M, right_N = wrapped(out_M, OUT, BLOCK_M), wrapped(in_N, IN, BLOCK_N)
    total_MN = sum_outer_products(
        left, left_index, right, right_index, left_M, right_N, start, end, LEFT_STRIDE, RIGHT_STRIDE, BLOCK_K
    )
    out_MN = out + (matrix.to(tl.int64) * OUT + out_M[:, None]) * IN + in_N[None, :]
    inside_MN = (out_M[:, None] < OUT) & (in_N[None, :] < IN)
    if ADDS:
        inside_MN &= start < end
        total_MN += tl.load(out_MN, inside_MN, 0.0)
    tl.store(out_MN, total_MN, inside_MN)
