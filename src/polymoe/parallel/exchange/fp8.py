"""Tokens as they travel in FP8: e4m3, with a power-of-two scale for each 128 values (DeepSeek-V3, arXiv 2412.19437).

A token is one row of bytes: its codes, and then each scale's exponent as fp32 has it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
_E4M3 = torch.float8_e4m3fn
_MANTISSA_BITS = 23  # of fp32


def encode(x_NH: Tensor) -> Tensor:
    """A block with a value that is not finite gets an infinite scale, so it comes back as NaN."""
    x_NBV = _in_blocks(x_NH.float())
    least_NB1 = (x_NBV.abs().amax(dim=-1, keepdim=True) / torch.finfo(_E4M3).max).nan_to_num(torch.inf, torch.inf)
    exponent_NB1 = ((least_NB1.view(torch.int32) + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS).clamp(min=1)
    codes_NH = (x_NBV / _scale(exponent_NB1)).flatten(1)[:, : x_NH.shape[1]].to(_E4M3)
    return torch.cat([codes_NH.view(torch.uint8), exponent_NB1[..., 0].to(torch.uint8)], dim=1)


def decode(bytes_NW: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    codes_NBV = _in_blocks(bytes_NW[:, :size].view(_E4M3).float())
    return codes_NBV.mul_(_scale(bytes_NW[:, size:, None].int())).flatten(1)[:, :size].to(dtype).contiguous()


def _in_blocks(x_NH: Tensor) -> Tensor:
    missing = -x_NH.shape[1] % BLOCK
    return (F.pad(x_NH, (0, missing)) if missing else x_NH).unflatten(1, (-1, BLOCK))


def _scale(exponent: Tensor) -> Tensor:
    return (exponent << _MANTISSA_BITS).view(torch.float32)
