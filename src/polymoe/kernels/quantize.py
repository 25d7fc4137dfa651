"""Packs a wide weight by rounding each value to its nearest code.

A run finds its base again by packing it again, so the result must never change. No sum is taken, whose order could
depend on the processor.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.packed import INT4_ZERO, PackedWeight

Quantization = Literal["int4", "fp8"]
GROUPS: dict[Quantization, int] = {"int4": 32, "fp8": 128}
_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


def quantize(weight: Tensor, format: Quantization) -> PackedWeight:
    """`weight` is [..., out, in], and is copied to fp32 as a whole. The scales are in bf16."""
    size_in, group = weight.shape[-1], GROUPS[format]
    groups = F.pad(weight.to(torch.float32, memory_format=torch.contiguous_format), (0, -size_in % group))
    groups = groups.unflatten(-1, (-1, group))
    least, most = groups.amin(dim=-1, keepdim=True), groups.amax(dim=-1, keepdim=True)
    farthest = torch.where(-least > most, least, most)
    # int4 reaches from −8 to 7. A scale of either sign gives its longer side to the value that is farthest from zero.
    scales = (farthest / -INT4_ZERO if format == "int4" else farthest.abs() / _LARGEST_FP8).bfloat16()
    steps = groups.div_(scales.float().masked_fill(scales == 0, 1)).flatten(-2)
    if format == "fp8":
        codes = steps[..., :size_in].clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        nibbles = steps.round_().add_(INT4_ZERO).clamp_(0, 15)
        codes = torch.add(nibbles[..., ::2], nibbles[..., 1::2], alpha=16).byte()
    return PackedWeight(format, codes, scales[..., 0], None, size_in, group)
