"""The weight gradient of each (expert, group), folded onto a sketch's buckets tile by tile and never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.triton_backend import LazyFactors, tiles
from polymoe.kernels.triton_backend.blocks import halves, sum_outer_products
from polymoe.kernels.triton_backend.tiles import for_outer_products, launch

# With fewer matrices than this, several programs share one, each with buckets of its own.
_ENOUGH_PROGRAMS = 512


def add_folded(factors: LazyFactors, buckets: Tensor, shifts: tuple[Tensor, ...], signs: tuple[Tensor, ...]) -> None:
    """Adds the leading groups to `buckets`, [E, G, height, width].

    The gradient is cut into blocks of that height and width, numbered row by row. For a block's rows and then for its
    columns, `shifts` is [blocks] and `signs` is [blocks, size]: place p of the buckets takes place p + shift of the
    block, cyclically, times the sign at p.
    """
    (left, right), (num_experts, num_groups, height, width) = factors.sides, buckets.shape
    num_blocks = triton.cdiv(left.width, height) * triton.cdiv(right.width, width)
    assert [sign.shape for sign in signs] == [(num_blocks, height), (num_blocks, width)]
    assert num_experts == len(factors.ends)
    num_lanes = min(triton.cdiv(_ENOUGH_PROGRAMS, num_experts * num_groups), num_blocks)
    partial = buckets.new_zeros(num_lanes, *buckets.shape, dtype=torch.float32)
    tile = tiles.tile_set_for(left.values, left.num_rows, num_experts).monitor
    launch(
        _fold_kernel,
        lambda _: (num_experts * num_groups, num_lanes),
        for_outer_products((tile,), height, width, left, right),
        *(*left, *right, factors.bounds, factors.bounds.stride(0), num_groups, *shifts, *signs, partial),
        OUT=left.width,
        IN=right.width,
        HEIGHT=height,
        WIDTH=width,
    )
    buckets += partial.sum(dim=0)


@triton.jit
def _landing(
    shifts: tl.tensor,
    signs: tl.tensor,
    block: tl.tensor,
    piece: tl.tensor,
    inner: tl.tensor,
    SIZE: tl.constexpr,
    BUCKETS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns which places along one side of a block exist, with their buckets and their signs."""
    exists = (inner < BUCKETS) & (piece * BUCKETS + inner < SIZE)
    bucket = (inner + BUCKETS - tl.load(shifts + block).to(tl.int32)) % BUCKETS
    return exists, bucket, tl.load(signs + block * BUCKETS + bucket)


@triton.jit(do_not_specialize=["stride", "num_groups"])
def _fold_kernel(
    left: tl.tensor,
    left_index: tl.tensor,
    right: tl.tensor,
    right_index: tl.tensor,
    bounds: tl.tensor,
    stride: int,
    num_groups: int,
    row_shifts: tl.tensor,
    column_shifts: tl.tensor,
    row_signs: tl.tensor,
    column_signs: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The shifts apply to the product. On the factors they would leave every load unaligned."""
    matrix, lane = tl.program_id(0), tl.program_id(1)
    bounds += matrix // num_groups * stride + matrix % num_groups
    start, end = tl.load(bounds).to(tl.int32), tl.load(bounds + 1).to(tl.int32)
    if start == end:
        return
    out += (lane * tl.num_programs(0) + matrix).to(tl.int64) * (HEIGHT * WIDTH)
    BLOCKS_ACROSS: tl.constexpr = (IN + WIDTH - 1) // WIDTH
    TILES_ACROSS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    for block in range(lane, (OUT + HEIGHT - 1) // HEIGHT * BLOCKS_ACROSS, tl.num_programs(1)):
        for tile in range((HEIGHT + BLOCK_M - 1) // BLOCK_M * TILES_ACROSS):
            down, across = block // BLOCKS_ACROSS, block % BLOCKS_ACROSS
            inner_M, first = tile // TILES_ACROSS * BLOCK_M + tl.arange(0, BLOCK_M), tile % TILES_ACROSS * BLOCK_N
            out_M, in_N = (down * HEIGHT + inner_M) % OUT, (across * WIDTH + first + tl.arange(0, BLOCK_N)) % IN
            total_MN = sum_outer_products(
                left, left_index, right, right_index, out_M, in_N, start, end, OUT, IN, BLOCK_K
            )
            exists_M, bucket_M, sign_M = _landing(row_shifts, row_signs, block, down, inner_M, OUT, HEIGHT)
            parts = halves(total_MN * sign_M[:, None])  # a whole tile's addresses would not fit in the registers
            for part in tl.static_range(2):
                inner_N = first + part * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
                exists_N, bucket_N, sign_N = _landing(column_shifts, column_signs, block, across, inner_N, IN, WIDTH)
                # Flat, so that neighbouring threads take neighbouring buckets. The compiler cannot see which those are.
                place = tl.reshape(bucket_M[:, None] * WIDTH + bucket_N, BLOCK_M * BLOCK_N // 2)
                inside = tl.reshape(exists_M[:, None] & exists_N, place.shape)
                values = tl.reshape(parts[part] * sign_N, place.shape)
                tl.store(out + place, tl.load(out + place, inside, 0.0) + values, inside)
            tl.debug_barrier()  # the next block reads these buckets on other threads
