"""Frozen weights in 4 or 8 bits. Every format is codes, a table of their values, and a scale for each group of them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Format = Literal["mxfp4", "int4", "fp8"]
CODES_IN_A_BYTE: dict[Format, int] = {"mxfp4": 2, "int4": 2, "fp8": 1}
# The int4 code that stands for zero, in a weight without `zeros`.
INT4_ZERO = 8
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Stands for a matrix [out, in], or a stack of them [E, out, in].

    A value is its code's times its group's scale, rounded once to the dtype of the product that uses it. A group is
    `group` neighbours in a row, and a row's last group may be partial.
    """

    format: Format
    codes: Tensor  # uint8 [..., out, bytes], with the low nibble first. A row may end in padding.
    scales: Tensor  # [..., out, groups] in fp32, bf16 or fp16, or as uint8 exponents, each for 2^(scale − 127)
    zeros: Tensor | None  # uint8 like `scales`: for int4, each group's code for zero
    size_in: int
    group: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.size_in))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, experts: int | slice | Tensor) -> "PackedWeight":
        zeros = None if self.zeros is None else self.zeros[experts]
        return replace(self, codes=self.codes[experts], scales=self.scales[experts], zeros=zeros)

    def widen(self, dtype: torch.dtype) -> Tensor:
        """It needs room for all of the result in fp32, so take a few experts at a time."""
        values = F.embedding(self.codes.int(), _table(self.format, self.device)).flatten(-2)
        num_groups = self.scales.shape[-1]
        if excess := values.shape[-1] - num_groups * self.group:
            values = F.pad(values, (0, -excess))
        groups = values.unflatten(-1, (num_groups, self.group))
        if self.zeros is not None:
            groups -= self.zeros[..., None].float() - INT4_ZERO
        is_exponent = self.scales.dtype == torch.uint8
        groups *= (self.scales.view(torch.float8_e8m0fnu) if is_exponent else self.scales).float()[..., None]
        return values[..., : self.size_in].to(dtype)


@cache
def _table(format: Format, device: torch.device) -> Tensor:
    """Returns the values that each byte holds, as [256, codes in a byte]."""
    byte = torch.arange(256, device="cpu")
    if format == "fp8":
        return byte.byte().view(torch.float8_e4m3fn).float()[:, None].to(device)
    fp4 = torch.tensor(_FP4_SIZES, device="cpu")
    nibbles = torch.cat([fp4, -fp4]) if format == "mxfp4" else byte[:16].float() - INT4_ZERO
    return torch.stack([nibbles[byte % 16], nibbles[byte // 16]], dim=1).to(device)
