"""Sketch mode off the CPU. It fills the same buckets as `sketch.py`, for all of a unit's cells at once.

Triton's kernel folds a gradient without storing it. Other factors are multiplied out, a tile at a time.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from polymoe.kernels.devices import to_device
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram import factors as limits
from polymoe.monitor.gram.across_ranks import BLOCK, GradientChunk
from polymoe.monitor.gram.factors import Factors, Tile, TritonFactors
from polymoe.monitor.gram.sketch import SketchMap, SketchSums


class BatchedSketchSums(SketchSums):
    def __init__(self, unit: Unit, num_halves: int, num_buckets: int, seed: int) -> None:
        super().__init__(unit, num_halves, num_buckets, seed)
        self._landings = {slot: _Landing(slot, sketch_map) for slot, sketch_map in self._maps.items()}

    def add_factors(self, slot: Slot, factors: Factors) -> None:
        if isinstance(factors, TritonFactors):
            from polymoe.kernels.triton_backend.fold import add_folded

            sides = self._maps[slot].sides
            shifts, signs = tuple(side.shift_B for side in sides), tuple(side.sign_BW for side in sides)
            add_folded(factors.lazy, self._buckets(slot, slice(None)), shifts, signs)
            return
        buckets_SD = self._buckets_CGD.flatten(0, 1)
        for tile, bucket_V, sign_OI in self._landings[slot].tiles(len(buckets_SD)):
            gradients_SOI = buckets_SD.new_empty(len(buckets_SD) + 1, *tile.shape)
            factors.add_to(gradients_SOI, tile, is_empty=True)
            buckets_SD.index_add_(1, bucket_V, gradients_SOI[:-1].mul_(sign_OI).flatten(1))

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        for tile, bucket_V, sign_OI in self._landings[slot].tiles(len(gradient_COI)):
            self._buckets_CGD[:, half].index_add_(1, bucket_V, (gradient_COI[:, *tile] * sign_OI).flatten(1))

    def piece_sizes(self) -> list[int]:
        return [self._buckets_CGD[:, 0].numel()]

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        """A chunk has some buckets of every half, since the host would wait to know which halves have any."""
        num_cells, num_halves, num_buckets = self._buckets_CGD.shape
        width = max(limit // (num_cells * num_halves), 1)
        for start in range(0, num_buckets, width):
            values_CGD = self._buckets_CGD[:, :, start : start + width].clone(memory_format=torch.contiguous_format)
            yield GradientChunk(BLOCK, start, [1] * num_halves, values_CGD.flatten())
        self._buckets_CGD.zero_()

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        values_CGD = chunk.values_V.view(*self._buckets_CGD.shape[:2], -1).to(self._buckets_CGD.device)
        self._buckets_CGD.narrow(2, chunk.start, values_CGD.shape[2]).add_(values_CGD)


class _Landing:
    """Says in which bucket each entry of a weight lands, and with which sign. Each joins a row's part to a column's."""

    def __init__(self, slot: Slot, sketch_map: SketchMap) -> None:
        self._map, self._shape, self._device = sketch_map, (slot.num_out, slot.num_in), slot.weight.device
        self._grid = [math.ceil(size / side) for size, side in zip(self._shape, sketch_map.shape, strict=True)]

    @cached_property
    def _parts(self) -> list[tuple[Tensor, Tensor]]:
        """The buckets' and the signs' parts broadcast to [blocks down, height, blocks across, width]."""
        (down, across), (height, width), parts = self._grid, self._map.shape, []
        (row_BW, row_sign_BW), (column_BW, column_sign_BW) = (side.landing() for side in self._map.sides)
        for of_rows, of_columns in ((row_BW * width, column_BW), (row_sign_BW, column_sign_BW)):
            both = torch.cat([of_rows.view(down, across, height).mT.flatten(), of_columns.flatten()])
            rows, columns = to_device(both, self._device).split([of_rows.numel(), of_columns.numel()])
            parts.append((rows.view(down, height, across, 1), columns.view(down, 1, across, width)))
        return parts

    def tiles(self, num_matrices: int) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """Yields tiles of whole blocks, with their entries' buckets and signs."""
        block = self._map.shape
        for blocks in Tile.whole(*self._grid).split(limits.SCRATCH_VALUES // (num_matrices * math.prod(block))):
            spans = zip(blocks, block, self._shape, strict=True)
            tile = Tile(*(slice(span.start * side, min(span.stop * side, size)) for span, side, size in spans))
            (height, width), place = tile.shape, (blocks.rows, slice(None), blocks.columns)
            (row_buckets, column_buckets), (row_signs, column_signs) = self._parts
            joined = row_buckets[place] + column_buckets[place], row_signs[place] * column_signs[place]
            bucket_OI, sign_OI = (part.flatten(2).flatten(0, 1)[:height, :width] for part in joined)
            yield tile, bucket_OI.flatten(), sign_OI
