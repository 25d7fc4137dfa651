"""Multiplies out the halves' gradients of all a weight's cells at once, with no loop over them and no wait.

The Triton kernels do that for the factors of their backend. For all others, each half's rows are padded to blocks of
one size, so that one batched product serves. There are enough blocks for any routing, so the host needs no counts.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.devices import nvidia_generation
from polymoe.kernels.triton_backend import LazyFactors, Rows
from polymoe.monitor.transfer import to_host

# The most values in a temporary tensor. A larger gradient is worked through in tiles.
SCRATCH_VALUES = 1 << 26
_ROW_MULTIPLE = 8
_NARROWEST_STRIP = 64


class Tile(NamedTuple):
    """A part of a weight's matrix."""

    rows: slice
    columns: slice

    @classmethod
    def whole(cls, num_out: int, num_in: int) -> "Tile":
        return cls(slice(0, num_out), slice(0, num_in))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def split(self, area: int, longest: float = math.inf) -> Iterator["Tile"]:
        """The parts are near to squares, which read their factors least often. Their sides are powers of two."""
        height, width = self.shape
        if height * width > area or max(height, width) > longest:
            height = min(height, _power_of_two(min(max(math.isqrt(area), area // width), longest)))
            width = min(width, _power_of_two(min(area // height, longest)))
        sides = (
            [slice(start, min(start + step, side.stop)) for start in range(side.start, side.stop, step)]
            for side, step in zip(self, (height, width), strict=True)
        )
        return (Tile(*pair) for pair in product(*sides))

    def within(self, outer: "Tile") -> "Tile":
        pairs = zip(self, outer, strict=True)
        return Tile(*(slice(own.start - other.start, own.stop - other.start) for own, other in pairs))


def _power_of_two(most: float) -> int:
    return 1 << max(int(most), 1).bit_length() - 1


class _Blocks(NamedTuple):
    row_BR: Tensor
    is_filler_BR1: Tensor
    matrix_B: Tensor  # cell * G + half; a spare block has the number after the unit's last


class Segments:
    """Says which rows belong to each half of each cell. The weights of a layer share it, and what follows from it.

    `ends` is [cells, G + 1] as in `GradientFactors`, with padding last. It may cover only some of a unit's cells.
    """

    def __init__(self, ends: Tensor, num_rows: int, first_cell: int = 0, all_cells: int | None = None) -> None:
        self.ends, self.num_rows, self.first_cell = ends, num_rows, first_cell
        self.all_cells, self.num_halves = all_cells or len(ends), ends.shape[1] - 1
        self._ends_on_host: Tensor | None = None

    @cached_property
    def blocks(self) -> _Blocks:
        """A block is as long as the average half, so the padded rows are about twice the real ones at most."""
        num_matrices, device = len(self.ends) * self.num_halves, self.ends.device
        size = math.ceil(self.num_rows / num_matrices / _ROW_MULTIPLE) * _ROW_MULTIPLE
        count = min((self.num_rows + num_matrices * (size - 1)) // size, self.num_rows)
        start_S = F.pad(self.ends.flatten(), (1, -1)).view_as(self.ends)[:, :-1]
        last_S = self.ends[:, :-1] - 1
        blocks_S = (last_S - start_S).div_(size, rounding_mode="floor").add_(1).flatten()
        after_S, block_B = blocks_S.cumsum(0), torch.arange(count, device=device)
        matrix_B = torch.searchsorted(after_S, block_B, right=True)
        shift_S = start_S.add((blocks_S - after_S).view_as(start_S), alpha=size).flatten()
        # A spare block reads any rows. Its product goes to a matrix of its own, which nothing reads.
        shift_B1, last_B1 = F.pad(torch.stack([shift_S, last_S.flatten()]), (0, 1))[:, matrix_B, None]
        row_BR = torch.arange(count * size, device=device).view(count, size).add_(shift_B1)
        if len(self.ends) < self.all_cells:
            is_spare_B, first = matrix_B == num_matrices, self.first_cell * self.num_halves
            matrix_B = (matrix_B + first).masked_fill_(is_spare_B, self.all_cells * self.num_halves)
        # A filler repeats its half's last row, since any other may be NaN.
        return _Blocks(torch.minimum(row_BR, last_B1), (row_BR > last_B1)[..., None], matrix_B)

    @cached_property
    def key_R(self) -> Tensor:
        """Each row has cell * (G + 1) + half. Those past the last end count as padding."""
        row_R = torch.arange(self.num_rows, device=self.ends.device)
        key_R = torch.searchsorted(self.ends.flatten()[:-1], row_R, right=True)
        return key_R + self.first_cell * (self.num_halves + 1) if self.first_cell else key_R

    @cached_property
    def as_one_half(self) -> "Segments":
        return Segments(self.ends[:, -2:].contiguous(), self.num_rows, self.first_cell, self.all_cells)

    def count_rows(self) -> Tensor:
        """Returns each cell's rows without padding, on the host, which waits unless `read_ends` came first."""
        read_ends([self])
        assert self._ends_on_host is not None
        return self._ends_on_host[:, -2] - F.pad(self._ends_on_host[:, -1], (1, -1))


def read_ends(many: Sequence[Segments]) -> None:
    """The host waits once for all of them."""
    for segments, ends in to_host({one: one.ends for one in many if one._ends_on_host is None}).items():
        segments._ends_on_host = ends


class Factors:
    """A half's gradient is `left.T @ right` over its rows."""

    def __init__(self, left_RO: Tensor, right_RI: Tensor, segments: Segments) -> None:
        self.sides, self.segments = (Rows(left_RO), Rows(right_RI)), segments

    @property
    def nbytes(self) -> int:
        return sum(side.values.nbytes for side in self.sides)

    def add_to(self, out_SOI: Tensor, tile: Tile, is_empty: bool = False) -> None:
        """`out_SOI` is a tile of each of the unit's C * G matrices, and a spare one. If empty, it may hold anything."""
        row_BR, is_filler_BR1, matrix_B = self.segments.blocks
        if is_empty:
            out_SOI.zero_()
        longest = max(SCRATCH_VALUES // row_BR.numel(), _NARROWEST_STRIP)
        for part in tile.split(SCRATCH_VALUES // len(row_BR), longest):
            left_BRO, right_BRI = (
                side.values[:, span].index_select(0, row_BR.flatten()).unflatten(0, row_BR.shape)
                for side, span in zip(self.sides, part, strict=True)
            )
            min(left_BRO, right_BRI, key=Tensor.numel).masked_fill_(is_filler_BR1, 0)
            out_SOI[:, *part.within(tile)].index_add_(0, matrix_B, _products_in_fp32(left_BRO.mT, right_BRI))

    def weighted(self, weight_CG: Tensor) -> "Factors":
        """Returns the factors of Σ weight · gradient, as those of a single half."""
        key_R, sides = self.segments.key_R, list(self.sides)
        narrow = int(sides[1].width < sides[0].width)
        rows = sides[narrow].gathered()[: len(key_R)]
        weight_R1 = F.pad(weight_CG, (0, 1)).flatten()[key_R, None]
        sides[narrow] = Rows(torch.mul(rows, weight_R1, out=rows.new_empty(rows.shape)))
        return self._with(sides[0], sides[1], self.segments.as_one_half)

    def _with(self, left: Rows, right: Rows, segments: Segments) -> "Factors":
        return Factors(left.values, right.values, segments)


def _products_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype and left.itemsize == 2 and nvidia_generation(left.device) >= 8:
        return torch.bmm(left, right, out_dtype=torch.float32)  # on tensor cores; other devices lack this form
    return torch.bmm(left.float(), right.float())


class TritonFactors(Factors):
    """The kernels need no blocks, and no gathered copy of a token."""

    def __init__(self, lazy: LazyFactors, segments: Segments) -> None:
        self.lazy, self.segments = lazy, segments
        left, right = lazy.sides
        self.sides = left, right

    def add_to(self, out_SOI: Tensor, tile: Tile, is_empty: bool = False) -> None:
        from polymoe.kernels.triton_backend.outer import add_group_gradients

        left, right = (side.columns(span) for side, span in zip(self.sides, tile, strict=True))
        out_CGOI = out_SOI[:-1].unflatten(0, (-1, self.segments.num_halves))
        add_group_gradients(left, right, self.lazy.bounds[:, :-1], out_CGOI, is_empty)

    def _with(self, left: Rows, right: Rows, segments: Segments) -> Factors:
        return TritonFactors(LazyFactors(self.lazy.weight, 0, left, right, segments.ends), segments)
