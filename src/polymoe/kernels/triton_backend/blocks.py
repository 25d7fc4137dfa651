"""What the kernels share: the two inner loops, and the order of tiles.

A model's sizes are compile-time constants, so even ones cost no masks. Whatever multiplies a row number or an expert
by a width does so in int64.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Programs that run together cover this many row tiles, so that both operands are found in the L2 cache.
BAND = tl.constexpr(8)


@triton.jit
def place_in_bands(program: tl.tensor, num_down: tl.tensor, num_across: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first, inside = program // (BAND * num_across) * BAND, program % (BAND * num_across)
    height = tl.minimum(num_down - first, BAND)
    return first + inside % height, inside // height


@triton.jit
def wrapped(column: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Columns past the edge read other columns, and are masked only when they are stored."""
    if WIDTH % BLOCK != 0:
        column %= WIDTH
    return column


@triton.jit
def row_starts(
    values: tl.tensor, index: tl.tensor, row: tl.tensor, exists: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Pointers to the rows of a `Rows`. Those that do not exist point to its first values."""
    row = tl.where(exists, row, 0) if index is None else tl.load(index + row, exists, other=0)
    return values + row.to(tl.int64) * STRIDE


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it would multiply the bits of bf16 as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")  # fp32 is not rounded to TF32


@triton.jit
def add_inner_products(
    total_MN: tl.tensor,
    left_M: tl.tensor,
    right_N: tl.tensor,
    DEPTH: tl.constexpr,
    RIGHT_STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """They are of the vectors that start at `left_M` with those that start at `right_N`."""
    depth_K = tl.arange(0, BLOCK_K)
    left_MK, right_KN = left_M[:, None] + depth_K[None, :], right_N[None, :] + depth_K[:, None] * RIGHT_STEP
    for start in range(0, DEPTH, BLOCK_K):
        if DEPTH % BLOCK_K == 0:
            left, right = tl.load(left_MK), tl.load(right_KN)
        else:
            inside_K = start + depth_K < DEPTH
            left, right = tl.load(left_MK, inside_K[None, :], 0.0), tl.load(right_KN, inside_K[:, None], 0.0)
        total_MN = _dot(left, right, total_MN)
        left_MK += BLOCK_K
        right_KN += BLOCK_K * RIGHT_STEP
    return total_MN


@triton.jit
def sum_outer_products(
    left: tl.tensor,
    left_index: tl.tensor,
    right: tl.tensor,
    right_index: tl.tensor,
    column_M: tl.tensor,
    column_N: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`left[start:end, column_M].T @ right[start:end, column_N]`"""
    total_MN = tl.full((column_M.shape[0], column_N.shape[0]), 0, tl.float32)
    for first in range(start, end, BLOCK_K):
        row_K = first + tl.arange(0, BLOCK_K)
        exists_K = row_K < end
        left_K = row_starts(left, left_index, row_K, exists_K, LEFT_STRIDE)
        right_K = row_starts(right, right_index, row_K, exists_K, RIGHT_STRIDE)
        left_MK = tl.load(left_K[None, :] + column_M[:, None], exists_K[None, :], 0.0)
        right_KN = tl.load(right_K[:, None] + column_N[None, :], exists_K[:, None], 0.0)
        total_MN = _dot(left_MK, right_KN, total_MN)
    return total_MN


@triton.jit
def halves(tile_MN: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the left and the right half. Each thread holds both, so nothing moves."""
    return tl.split(tl.permute(tl.reshape(tile_MN, (tile_MN.shape[0], 2, tile_MN.shape[1] // 2)), (0, 2, 1)))
