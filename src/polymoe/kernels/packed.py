"""Frozen weights in 4 or 8 bits. Every format is codes, a table of their values, and a scale for each group of them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError, suggest
from polymoe.kernels import memory
from polymoe.kernels.devices import to_device

Format = Literal["mxfp4", "int4", "fp8"]
CODES_IN_A_BYTE: dict[Format, int] = {"mxfp4": 2, "int4": 2, "fp8": 1}
# The int4 code that stands for zero, in a weight without `zeros`.
INT4_ZERO = 8
_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Those that the codes, the scales and the zeros may have.
_DTYPES = (torch.uint8,), (torch.float32, torch.bfloat16, torch.float16, torch.uint8), (torch.uint8,)
# A backend that multiplies several experts at once widens no more than this, or else one expert.
MOST_WIDENED_VALUES = 1 << 25
_LEAST_TURNS = 4
_PIECE_VALUES = 1 << 18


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

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.codes, self.scales, self.zeros

    @property
    def mT(self) -> "Transposed":
        return Transposed(self)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, experts: int | slice | Tensor) -> "PackedWeight":
        zeros = None if self.zeros is None else self.zeros[experts]
        return replace(self, codes=self.codes[experts], scales=self.scales[experts], zeros=zeros)

    def check(self, name: str) -> None:
        """Refuses parts that do not fit together. The compiled kernel goes by their addresses alone."""
        if self.format not in CODES_IN_A_BYTE:
            raise UserError(f"{name} has the unknown format {self.format!r}. {suggest(self.format, CODES_IN_A_BYTE)}")
        if not (isinstance(self.size_in, int) and isinstance(self.group, int)) or self.size_in < 0 or self.group < 1:
            raise UserError(f"{name} has size_in {self.size_in} and group {self.group}, but both must be counts.")
        if self.zeros is not None and self.format != "int4":
            raise UserError(f"{name} has zeros, which only int4 takes, but its format is {self.format}.")
        for part, tensor, dtypes in zip(("codes", "scales", "zeros"), self.tensors, _DTYPES, strict=True):
            if tensor is None and part == "zeros":
                continue
            if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
                found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise UserError(f"{name}.{part} is {found}, but must be a tensor of {' or '.join(map(str, dtypes))}.")
            if tensor.device != self.device:
                raise UserError(f"{name}.{part} is on {tensor.device} and its codes on {self.device}.")
            if part != "codes" and tensor.shape != (shape := (*self.codes.shape[:-1], -(-self.size_in // self.group))):
                found = f"{name}.{part} has shape {list(tensor.shape)}"
                raise UserError(f"{found}, but must be {list(shape)}, with one for every {self.group} values of a row.")
        least = -(-self.size_in // CODES_IN_A_BYTE[self.format])
        if not self.codes.ndim or self.codes.shape[-1] < least:
            found = f"{name}.codes has shape {list(self.codes.shape)}"
            raise UserError(f"{found}, but a row of {self.size_in} values in {self.format} takes {least} bytes.")

    def widen(self, dtype: torch.dtype) -> Tensor:
        """Off the CPU it needs up to 8 more bytes for each value of the result, so take a few experts at a time."""
        from polymoe.kernels.cpu import library  # which imports this file

        self.check("weight")
        if not library.are_plain(*self.tensors):
            return self._values().to(dtype)
        out = memory.empty(self.shape, dtype, self.device)
        # The kernel for fp32 rounds to any dtype. The instruction for bf16 would drop subnormal values.
        if dtype in library.TYPES and library.can_widen(self) and (kernel := library.library_for(torch.float32)):
            kernel.widen(self, out)
        else:
            self._widen_in_pieces(out)
        return out

    def _widen_in_pieces(self, out: Tensor) -> None:
        """Temporaries then stay in cache."""
        if out.ndim == 1 or out.numel() <= _PIECE_VALUES:
            out.copy_(self._values())
        elif len(out) == 1:
            self[0]._widen_in_pieces(out[0])
        else:
            step = max(_PIECE_VALUES // out[0].numel(), 1)
            for first in range(0, len(out), step):
                self[first : first + step]._widen_in_pieces(out[first : first + step])

    def _values(self) -> Tensor:
        values = F.embedding(self.codes.int(), byte_values(self.format, self.device)).flatten(-2)[..., : self.size_in]
        scales, whole = self.scales.detach(), self.size_in // self.group
        if scales.dtype == torch.uint8:
            scales = F.embedding(scales.int(), byte_values("exponent", self.device))[..., 0]
        parts = [(values[..., : whole * self.group].unflatten(-1, (whole, self.group)), slice(whole))]
        if self.size_in % self.group:
            parts.append((values[..., None, whole * self.group :], slice(whole, None)))
        for groups, span in parts:
            if self.zeros is not None:
                groups -= self.zeros[..., span, None].float() - INT4_ZERO
            groups *= scales[..., span, None]
        return values


@dataclass(frozen=True, eq=False)
class Transposed:
    """Stands for a packed weight's transpose, as a product takes it."""

    mT: PackedWeight

    @property
    def shape(self) -> torch.Size:
        *stack, size_out, size_in = self.mT.shape
        return torch.Size((*stack, size_in, size_out))

    def __getitem__(self, experts: int | slice) -> "Transposed":
        return self.mT[experts].mT

    def widen(self, dtype: torch.dtype) -> Tensor:
        return self.mT.widen(dtype).mT


Weight = Tensor | PackedWeight
Operand = Weight | Transposed


def values_of(weight: Operand, dtype: torch.dtype) -> Tensor:
    """Widens a packed weight, and leaves any other as it is."""
    return weight if isinstance(weight, Tensor) else weight.widen(dtype)


def few_at_a_time(weight: Operand) -> list[slice]:
    """Divides the experts into those that are widened together. It goes by the shape alone, so the host never waits."""
    count = weight.shape[0]
    step = max(min(MOST_WIDENED_VALUES // max(weight.shape[1:].numel(), 1), count // _LEAST_TURNS), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


@cache
def byte_values(format: Format | Literal["exponent"], device: torch.device) -> Tensor:
    """Returns the values that each byte holds, as [256, codes in a byte]. Not every device has 8-bit floats."""
    byte = torch.arange(256, device="cpu")
    if format in ("fp8", "exponent"):
        dtype = torch.float8_e4m3fn if format == "fp8" else torch.float8_e8m0fnu
        return to_device(byte.byte().view(dtype).float()[:, None], device)
    fp4 = torch.tensor(_FP4_SIZES, dtype=torch.float32, device="cpu")
    nibbles = torch.cat([fp4, -fp4]) if format == "mxfp4" else byte[:16].float() - INT4_ZERO
    return to_device(torch.stack([nibbles[byte % 16], nibbles[byte // 16]], dim=1), device)
