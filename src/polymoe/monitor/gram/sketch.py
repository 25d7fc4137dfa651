"""Sketch mode takes a CountSketch (Charikar et al., 2002) of each half's gradient, straight from its factors.

The buckets form a small matrix, and the weight is cut into blocks of that size. Each block lands on the buckets with
its own random cyclic shifts and signs, one set for its rows and one for its columns. Entries of different blocks
then collide with probability 1/d and with independent signs, which is all that CountSketch's variance needs. Both
operations apply to the factors, so a whole gradient never exists. Sharing signs between blocks would be cheaper, but
is the two-sided projection, whose error on a low-rank gradient is that of √d buckets.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.kernels.devices import to_device
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram.across_ranks import GradientChunk, add_block, as_blocks

# Values in one factor's spread-out rows, so that they stay in cache.
_CHUNK_VALUES_CPU = 1 << 19
_CHUNK_VALUES_GPU = 1 << 25
_MIN_CHUNK_ROWS = 16


class _FactorMap:
    """Says how each block reads one factor: which piece of its width, from where on, and with which signs."""

    def __init__(
        self, size: int, width: int, piece_B: Tensor, generator: torch.Generator, device: torch.device
    ) -> None:
        self.width, self._padding, self._piece_B, self._device = width, -size % width, piece_B, device
        self._drawn_shift_B = torch.randint(width, piece_B.shape, generator=generator)
        self._drawn_sign_BW = (torch.randint(2, (len(piece_B), width), generator=generator) * 2.0 - 1).float()

    # The device gets only what its way of sketching reads.
    @cached_property
    def shift_B(self) -> Tensor:
        return to_device(self._drawn_shift_B, self._device)

    @cached_property
    def sign_BW(self) -> Tensor:
        return to_device(self._drawn_sign_BW, self._device)

    @cached_property
    def _start_B(self) -> Tensor:
        return to_device(self._piece_B * 2 * self.width + self._drawn_shift_B, self._device)

    def landing(self) -> tuple[Tensor, Tensor]:
        """Returns, on the host, where each place of each block lands, and its sign."""
        place_BW = (torch.arange(self.width) - self._drawn_shift_B[:, None]) % self.width
        return place_BW, self._drawn_sign_BW.gather(1, place_BW)

    def doubled(self, rows: Tensor) -> Tensor:
        """Repeats each piece twice in a row, so that a cyclic shift is a plain window."""
        pieces = (F.pad(rows, (0, self._padding)) if self._padding else rows).unflatten(1, (-1, self.width))
        return torch.cat([pieces, pieces], dim=2).flatten(1)

    def spread(self, doubled: Tensor, blocks: slice | Tensor) -> Tensor:
        """Returns [R, blocks, width]. `blocks` are the same for all rows, or given for each."""
        row_R1 = torch.arange(0, doubled.numel(), doubled.shape[1], device=doubled.device)[:, None]
        windows = doubled.view(-1).unfold(0, self.width, 1).index_select(0, (row_R1 + self._start_B[blocks]).flatten())
        return windows.view(len(doubled), -1, self.width).mul_(self.sign_BW[blocks])


class SketchMap:
    """Maps one weight onto the buckets at random."""

    def __init__(self, slot: Slot, num_buckets: int, generator: torch.Generator) -> None:
        num_out, num_in, device = slot.num_out, slot.num_in, slot.weight.device
        width = min(num_in, max(1 << (num_buckets.bit_length() - 1) // 2, num_buckets // num_out))
        height = min(num_out, num_buckets // width)
        down, self._across = math.ceil(num_out / height), math.ceil(num_in / width)
        block_B = torch.arange(down * self._across)
        self._left = _FactorMap(num_out, height, block_B // self._across, generator, device)
        self._right = _FactorMap(num_in, width, block_B % self._across, generator, device)
        self.shape, self.sides, self._num_blocks = (height, width), (self._left, self._right), len(block_B)
        self._max_rows = (_CHUNK_VALUES_CPU if device.type == "cpu" else _CHUNK_VALUES_GPU) // max(height, width)

    def add_product(self, buckets: Tensor, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        """A run of rows may hold several halves, so the number of operations hardly grows with the tasks."""
        num_rows = max(self._max_rows // self._num_blocks, _MIN_CHUNK_ROWS)
        num_blocks, ends, targets = max(self._max_rows // num_rows, 1), list(accumulate(counts_G)), buckets.unbind()
        for start in range(0, len(left_RO), num_rows):
            rows = slice(start, start + num_rows)
            left, right = self._left.doubled(left_RO[rows]), self._right.doubled(right_RI[rows])
            bounds = [0, *(min(max(end - start, 0), len(left)) for end in ends)]
            for first in range(0, self._num_blocks, num_blocks):
                blocks = slice(first, first + num_blocks)
                lefts, rights = self._left.spread(left, blocks), self._right.spread(right, blocks)
                for target, low, high in zip(targets, bounds, bounds[1:], strict=False):
                    if low < high:
                        target.addmm_(lefts[low:high].flatten(0, 1).T, rights[low:high].flatten(0, 1))

    def add_rows(self, buckets: Tensor, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        height, across = self._left.width, torch.arange(self._across, device=row_R.device)
        num_rows = max(self._max_rows // self._across, 1)
        for half, row, values in zip(*(t.split(num_rows) for t in (half_R, row_R, values_RI)), strict=True):
            blocks = (row // height * self._across)[:, None] + across
            place = (row[:, None] - self._left.shift_B[blocks]) % height
            spread = self._right.spread(self._right.doubled(values), blocks)
            spread *= self._left.sign_BW[blocks, place, None]
            buckets.index_put_((half[:, None].expand_as(place), place), spread, accumulate=True)


class SketchSums:
    def __init__(self, unit: Unit, num_halves: int, num_buckets: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._maps = {slot: SketchMap(slot, num_buckets, generator) for slot in unit.slots}
        self._buckets_CGD = torch.zeros(unit.num_cells, num_halves, num_buckets, device=unit.slots[0].weight.device)

    def _buckets(self, slot: Slot, cell: int | slice) -> Tensor:
        shape = self._maps[slot].shape
        return self._buckets_CGD[cell, :, : math.prod(shape)].unflatten(-1, shape)

    def add_product(self, slot: Slot, cell: int, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        self._maps[slot].add_product(self._buckets(slot, cell), left_RO.float(), right_RI.float(), counts_G)

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._maps[slot].add_rows(self._buckets(slot, 0), half_R, row_R, values_RI)

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        row_O = torch.arange(slot.num_out, device=gradient_COI.device)
        for cell, gradient_OI in enumerate(gradient_COI):
            self._maps[slot].add_rows(self._buckets(slot, cell), torch.full_like(row_O, half), row_O, gradient_OI)

    def gram(self) -> Tensor:
        return self._buckets_CGD @ self._buckets_CGD.mT

    def piece_sizes(self) -> list[int]:
        return [self._buckets_CGD.shape[2]] * len(self._buckets_CGD)

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        yield from as_blocks(self._buckets_CGD[piece], 0, limit)
        self._buckets_CGD[piece] = 0

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        add_block(self._buckets_CGD[piece], chunk)
