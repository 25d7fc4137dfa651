"""Between tokens and sorted rows: the tables that lead there, and the sum that leads back."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels.rows import Call
from polymoe.kernels.triton_backend import tiles
from polymoe.kernels.triton_backend.tiles import TileSet, launch, side_for

_SUM_TILE_VALUES = 2048
_SUM_TILE_WIDTH = 512


class RowTables(NamedTuple):
    tile_set: TileSet
    table: Tensor  # for each row tile that could be needed: its expert, its first row, and where the expert's rows end
    token_R: Tensor
    scale_R: Tensor  # the routing weight, in fp32
    row_NK: Tensor  # -1 for a skipped choice


def make_row_tables(call: Call) -> RowTables:
    (choice_R, ends_EG), weight_NK, num_rows = call.order, call.weight_NK.contiguous(), call.num_rows
    num_experts, num_groups = ends_EG.shape
    tile_set = tiles.tile_set_for(call.x_NH, num_rows, num_experts)
    height = tile_set.project[0].m

    def most_tiles(rows: int) -> int:
        """The host never learns the counts, so it allows for one partial tile in every expert."""
        return rows // height + min(num_experts, rows)

    table = choice_R.new_empty(most_tiles(len(choice_R)), 3, dtype=torch.int32)
    token_R, scale_R = (torch.empty_like(choice_R, dtype=dtype) for dtype in (torch.int32, torch.float32))
    row_NK = table.new_empty(weight_NK.shape)
    launch(
        _tables_kernel,
        lambda _: (len(table),),
        (),
        *(choice_R, ends_EG.contiguous(), weight_NK, table, token_R, scale_R, row_NK, len(choice_R), num_groups),
        EXPERTS=num_experts,
        CHOICES=max(weight_NK.shape[1], 1),
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_M=height,
    )
    return RowTables(tile_set, table[: most_tiles(num_rows)], token_R[:num_rows], scale_R[:num_rows], row_NK)


@triton.jit(do_not_specialize=["num_rows", "num_groups"])
def _tables_kernel(
    choices: tl.tensor,
    ends: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    num_rows: int,
    num_groups: int,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    tile, expert_E = tl.program_id(0), tl.arange(0, BLOCK_E)
    end_E = tl.load(ends + (expert_E + 1) * num_groups - 1, expert_E < EXPERTS, 0).to(tl.int32)
    start_E = tl.load(ends + expert_E * num_groups - 1, (expert_E > 0) & (expert_E < EXPERTS), 0).to(tl.int32)
    count_E = (end_E - start_E + BLOCK_M - 1) // BLOCK_M
    place_E = tile - (tl.cumsum(count_E, 0) - count_E)
    is_mine_E = (place_E >= 0) & (place_E < count_E)  # none is for a spare tile, which then has no rows
    tl.store(table + 3 * tile, tl.sum(tl.where(is_mine_E, expert_E, 0)))
    tl.store(table + 3 * tile + 1, tl.sum(tl.where(is_mine_E, start_E + place_E * BLOCK_M, 0)))
    tl.store(table + 3 * tile + 2, tl.sum(tl.where(is_mine_E, end_E, 0)))

    row_M = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    exists_M = row_M < num_rows
    choice_M = tl.load(choices + row_M, exists_M, 0).to(tl.int32)
    tl.store(tokens + row_M, choice_M // CHOICES, exists_M)
    tl.store(scales + row_M, tl.load(weights + choice_M, exists_M, 0.0).to(tl.float32), exists_M)
    tl.store(rows + choice_M, tl.where(row_M < tl.load(ends + EXPERTS * num_groups - 1), row_M, -1), exists_M)


def sum_by_token(rows: Tensor, row_NK: Tensor) -> Tensor:
    """Each token adds up its own rows, in fp32 and in the order of its choices."""
    (num_tokens, num_choices), width = row_NK.shape, rows.shape[1]
    out, side = rows.new_empty(num_tokens, width), side_for(width, _SUM_TILE_WIDTH)
    height = _SUM_TILE_VALUES // side
    launch(
        _sum_kernel,
        lambda _: (triton.cdiv(num_tokens, height), triton.cdiv(width, side)),
        (),
        *(rows, row_NK, out, num_tokens),
        WIDTH=width,
        CHOICES=num_choices,
        BLOCK_M=height,
        BLOCK_N=side,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _sum_kernel(
    values: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token_M = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column_1N = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total_MN = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=4):
        row_M1 = tl.load(rows + token_M * CHOICES + choice, token_M < num_tokens, -1).to(tl.int64)[:, None]
        inside_MN = (row_M1 >= 0) & (column_1N < WIDTH)
        total_MN += tl.load(values + row_M1 * WIDTH + column_1N, inside_MN, 0.0).to(tl.float32)
    token_M1 = token_M[:, None]
    tl.store(out + token_M1 * WIDTH + column_1N, total_MN, (token_M1 < num_tokens) & (column_1N < WIDTH))
