"""Packs a wide weight by rounding each value to its nearest code.

A run finds its base again by packing it again, so the result must never change. No sum is taken, whose order could
depend on the processor.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.packed import CODES_IN_A_BYTE, INT4_ZERO, Format, PackedWeight

Quantization = Literal["int4", "fp8"]
_GROUPS: dict[Quantization, int] = {"int4": 32, "fp8": 128}
_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
# So many values at a time keep the temporaries in cache.
_CHUNK_VALUES = 1 << 18


def quantize(weight: Tensor, format: Quantization) -> PackedWeight:
    """`weight` is [out, in] or [E, out, in], with any strides. On the meta device it gives only the shapes."""
    packed = empty_packed(weight, format, _GROUPS[format], torch.bfloat16)
    height = max(_CHUNK_VALUES // packed.size_in, 1)
    stacks = [tensor if weight.ndim == 3 else tensor[None] for tensor in (weight, packed.codes, packed.scales)]
    for matrices in () if weight.is_meta else zip(*stacks, strict=True):
        for rows, codes, scales in zip(*(matrix.split(height) for matrix in matrices), strict=True):
            _pack_rows(rows, format, codes, scales)
    return packed


def empty_packed(
    like: Tensor, format: Format, group: int, scale_dtype: torch.dtype, has_zeros: bool = False
) -> PackedWeight:
    *rows, size_in = like.shape
    codes = like.new_empty(*rows, -(-size_in // CODES_IN_A_BYTE[format]), dtype=torch.uint8)
    scales = like.new_empty(*rows, -(-size_in // group), dtype=scale_dtype)
    return PackedWeight(format, codes, scales, codes.new_empty(scales.shape) if has_zeros else None, size_in, group)


def _pack_rows(rows: Tensor, format: Quantization, codes: Tensor, scales: Tensor) -> None:
    group = _GROUPS[format]
    groups = F.pad(rows.float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))
    least, most = groups.amin(dim=2), groups.amax(dim=2)
    farthest = torch.where(-least > most, least, most)
    # int4 reaches from −8 to 7. A scale of either sign gives its longer side to the value that is farthest from zero.
    scales.copy_(farthest / -INT4_ZERO if format == "int4" else farthest.abs() / _LARGEST_FP8)
    steps = groups.div_(scales.float().masked_fill(scales == 0, 1)[..., None]).flatten(1)
    if format == "fp8":
        codes.view(torch.float8_e4m3fn).copy_(steps[:, : codes.shape[1]].clamp_(-_LARGEST_FP8, _LARGEST_FP8))
    else:
        nibbles = steps.round_().add_(INT4_ZERO).clamp_(0, 15)
        codes.copy_(torch.add(nibbles[:, ::2], nibbles[:, 1::2], alpha=16)[:, : codes.shape[1]])
