"""A packed weight's values in one pass. PyTorch's operators take several, over temporaries in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from polymoe.kernels import memory
from polymoe.kernels.packed import CODES_IN_A_BYTE, INT4_ZERO, PackedWeight, Transposed, byte_values
from polymoe.kernels.triton_backend.tiles import Tile, launch

# Long, flat tiles read few scales and whole lines of codes. On an H100, tiles of 16 × 128 take three times as long.
_TILE_VALUES, _WIDEST = 2048, 1024


def widen(weight: PackedWeight | Transposed, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Transposed):
        return widen(weight.mT, dtype).mT
    codes, scales, zeros = (None if part is None else part.contiguous() for part in weight.tensors)
    out, num_rows = memory.empty(weight.shape, dtype, weight.device), weight.shape[:-1].numel()
    exponents = byte_values("exponent", weight.device) if weight.scales.dtype == torch.uint8 else None
    width = min(triton.next_power_of_2(weight.size_in), _WIDEST)
    launch(
        _widen_kernel,
        lambda tile: (triton.cdiv(num_rows, tile["BLOCK_M"]) * triton.cdiv(weight.size_in, tile["BLOCK_N"]),),
        (Tile(_TILE_VALUES // width, width, 1, 4, 1),),
        *(codes, scales, zeros, byte_values(weight.format, weight.device), exponents, out, num_rows),
        IN=weight.size_in,
        BYTES=weight.codes.shape[-1],
        GROUP=weight.group,
        IN_A_BYTE=CODES_IN_A_BYTE[weight.format],
        ZERO=INT4_ZERO,
    )
    return out


@triton.jit
def _widen_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    table: tl.tensor,
    exponents: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    IN: tl.constexpr,
    BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    IN_A_BYTE: tl.constexpr,
    ZERO: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    row_M1 = (tl.program_id(0) // ACROSS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column_1N = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside_MN = (row_M1 < num_rows) & (column_1N < IN)

    byte_MN = tl.load(codes + row_M1 * BYTES + column_1N // IN_A_BYTE, inside_MN, 0).to(tl.int32)
    value_MN = tl.load(table + byte_MN * IN_A_BYTE + column_1N % IN_A_BYTE)
    group_MN = row_M1 * ((IN + GROUP - 1) // GROUP) + column_1N // GROUP
    if zeros is not None:
        value_MN -= tl.load(zeros + group_MN, inside_MN, 0).to(tl.float32) - ZERO
    scale_MN = tl.load(scales + group_MN, inside_MN, 0)
    if exponents is not None:
        scale_MN = tl.load(exponents + scale_MN.to(tl.int32))
    tl.store(out + row_M1 * IN + column_1N, value_MN * scale_MN.to(tl.float32), inside_MN)
