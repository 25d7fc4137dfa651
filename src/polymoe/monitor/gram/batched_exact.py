"""Exact mode off the CPU. Each operator serves all of a unit's cells, and a tile of their matrices if those are large.

As in `exact.py`, a weight keeps its factors until the halves' sums would be smaller.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import islice

import torch
from torch import Tensor

from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram import factors as limits
from polymoe.monitor.gram.across_ranks import BLOCK, PRODUCT, ROWS, GradientChunk
from polymoe.monitor.gram.factors import Factors, Segments, Tile, TritonFactors

# Sums of up to this many bytes are made at once, which takes fewer operators than keeping factors does.
_SMALL_SUMS = 1 << 21
# Longer inner products are cut into parts: a few tiny results would leave a GPU idle.
_DEEPEST_PRODUCT = 1 << 15
_PART_DEPTH = 1 << 12
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class BatchedExactSums:
    """Tensors may be kept."""

    def __init__(self, unit: Unit, num_halves: int) -> None:
        self._stacks = {slot: _Stack(slot, num_halves) for slot in unit.slots}
        self._pieces = list(self._stacks.values())

    def add_factors(self, slot: Slot, factors: Factors) -> None:
        self._stacks[slot].add_factors(factors)

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._stacks[slot].add_rows(half_R, row_R, values_RI)

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        self._stacks[slot].sums()[:, half].add_(gradient_COI)

    def weighted_sum(self, slot: Slot, weight_CG: Tensor) -> Tensor | None:
        """Returns this rank's part, if any, of Σ weight · gradient over the halves, shaped like the parameter."""
        if (total_COI := self._stacks[slot].weighted_sum(weight_CG)) is None:
            return None
        return (total_COI.mT if slot.transposed else total_COI).contiguous().view(slot.shape)

    def counts_to_read(self) -> list[Segments]:
        """Lists the segments whose row counts `gram` needs on the host."""
        return [factors.segments for stack in self._pieces for factors in stack.for_pairs()]

    def gram(self) -> Tensor:
        parts = [gram_CGG for stack in self._pieces for gram_CGG in stack.gram_parts()]
        return reduce(Tensor.add_, parts) if parts else self._pieces[0].zero_gram()

    def piece_sizes(self) -> list[int]:
        return [slot.shape.numel() for slot in self._stacks]

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        return self._pieces[piece].pop_chunks(limit)

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        self._pieces[piece].add_chunk(chunk)


class _Stack:
    """Holds one weight's gradient, [C, G, O, I]."""

    def __init__(self, slot: Slot, num_halves: int) -> None:
        self._shape_CG, self._whole = (slot.unit.num_cells, num_halves), Tile.whole(slot.num_out, slot.num_in)
        self._num_matrices, self._device = math.prod(self._shape_CG), slot.weight.device
        self._sums_bytes = self._num_matrices * slot.num_out * slot.num_in * torch.float32.itemsize
        self._clear()

    def _clear(self) -> None:
        self._kept: list[Factors] = []
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []
        self._arrived: list[tuple[Tensor, Tensor]] = []  # other ranks' keys and factors, not yet sorted
        self._sums_SOI: Tensor | None = None
        self._kept_bytes = 0

    def add_factors(self, factors: Factors) -> None:
        self._kept.append(factors)
        self._keep(factors.nbytes)

    def add_rows(self, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._rows.append((half_R, row_R, values_RI))
        self._keep(values_RI.nbytes)

    def _keep(self, num_bytes: int) -> None:
        self._kept_bytes += num_bytes
        if self._sums_SOI is not None or self._sums_bytes <= max(self._kept_bytes, _SMALL_SUMS):
            self.sums()

    def sums(self) -> Tensor:
        """Once they exist, no factors are kept beside them."""
        self._sums_SOI = self._multiplied(self._whole, self._sums_SOI)
        self._kept, self._rows, self._kept_bytes = [], [], 0
        return self._by_cell(self._sums_SOI)

    def _by_cell(self, matrices_SOI: Tensor) -> Tensor:
        return matrices_SOI[:-1].unflatten(0, self._shape_CG)

    def _multiplied(self, tile: Tile, out_SOI: Tensor | None = None) -> Tensor:
        """Adds a tile of what is kept to `out_SOI`, or else returns it alone."""
        is_empty = out_SOI is None
        if out_SOI is None:
            out_SOI = torch.empty(self._num_matrices + 1, *tile.shape, dtype=torch.float32, device=self._device)
        for factors in self._kept:
            factors.add_to(out_SOI, tile, is_empty)
            is_empty = False
        if is_empty:
            out_SOI.zero_()
        for half_R, row_R, values_RI in self._rows:
            height, place_R = tile.shape[0], row_R - tile.rows.start
            inside_R = place_R.clamp(0, height - 1)
            matrix_R = half_R.masked_fill(inside_R != place_R, self._num_matrices)
            out_SOI.flatten(0, 1).index_add_(0, inside_R.add_(matrix_R, alpha=height), values_RI[:, tile.columns])
        return out_SOI

    def _tiles(self, num_values: int) -> Iterator[Tile]:
        return self._whole.split(num_values // self._num_matrices)

    def _gradients(self, tile: Tile) -> Tensor:
        return self._by_cell(self._multiplied(tile) if self._sums_SOI is None else self._sums_SOI[:, *tile])

    def for_pairs(self) -> list[TritonFactors]:
        """Returns the factors if the Triton kernel can take their inner products without building a gradient."""
        lazy = [factors for factors in self._kept if isinstance(factors, TritonFactors)]
        is_uniform = len({factors.sides[0].values.dtype for factors in lazy}) == 1
        return lazy if is_uniform and len(lazy) == len(self._kept) and not (self._rows or self._arrived) else []

    def gram_parts(self) -> Iterator[Tensor]:
        self._sort_arrived()
        if lazy := self.for_pairs():
            from polymoe.kernels.triton_backend.grams import gram_by_pairs

            rows_ME = torch.stack([factors.segments.count_rows() for factors in lazy])
            if (gram_CGG := gram_by_pairs([factors.lazy for factors in lazy], self._shape_CG[1], rows_ME)) is not None:
                yield gram_CGG
                return
        if self._kept or self._rows or self._sums_SOI is not None:
            yield from (_inner_products(self._gradients(tile)) for tile in self._tiles(limits.SCRATCH_VALUES))

    def zero_gram(self) -> Tensor:
        return torch.zeros(*self._shape_CG, self._shape_CG[1], dtype=torch.float32, device=self._device)

    def weighted_sum(self, weight_CG: Tensor) -> Tensor | None:
        if self._sums_SOI is not None:
            total_C1V = torch.bmm(weight_CG[:, None], self._by_cell(self._sums_SOI).flatten(2))
            return total_C1V.view(-1, *self._whole.shape)
        if not self._kept and not self._rows:
            return None
        total_SOI = weight_CG.new_zeros(len(weight_CG) + 1, *self._whole.shape)
        for factors in self._kept:
            factors.weighted(weight_CG).add_to(total_SOI, self._whole)
        for half_R, row_R, values_RI in self._rows:
            total_SOI[0].index_add_(0, row_R, values_RI * weight_CG[0, half_R, None])
        return total_SOI[:-1]

    def pop_chunks(self, limit: int) -> Iterator[GradientChunk]:
        """Yields the factors, unless the sums are smaller. No half is left out, since the host would wait to know."""
        unused_G, width = [0] * self._shape_CG[1], sum(self._whole.shape)
        num_values = sum(factors.segments.num_rows * width for factors in self._kept)
        num_values += sum(values_RI.numel() for _, _, values_RI in self._rows)
        if self._sums_SOI is not None or num_values * torch.float32.itemsize > self._sums_bytes:
            for number, tile in enumerate(self._tiles(limit)):
                yield GradientChunk(BLOCK, number, unused_G, self._gradients(tile).flatten(), limit)
        else:
            for factors in self._kept:
                sides = [side.gathered()[: factors.segments.num_rows] for side in factors.sides]
                dtype = torch.promote_types(sides[0].dtype, sides[1].dtype)
                form = _DTYPES.index(dtype) if dtype in _DTYPES else 0
                for values_V in _in_chunks([factors.segments.key_R], sides, limit):
                    yield GradientChunk(PRODUCT, 0, unused_G, values_V, form)
            for half_R, row_R, values_RI in self._rows:
                for values_V in _in_chunks([half_R, row_R], [values_RI], limit):
                    yield GradientChunk(ROWS, 0, unused_G, values_V)
        self._clear()

    def add_chunk(self, chunk: GradientChunk) -> None:
        values_V, (num_out, num_in) = chunk.values_V.to(self._device), self._whole.shape
        if chunk.kind == BLOCK:
            tile = next(islice(self._tiles(chunk.form), chunk.start, None))
            self.sums()[:, :, *tile].add_(values_V.view(*self._shape_CG, *tile.shape))
        elif chunk.kind == ROWS:
            # These are copies, since a view would keep the whole message alive.
            places_R2, values_RI = values_V.view(-1, 2 + num_in).split([2, num_in], dim=1)
            half_R, row_R = places_R2.view(torch.int32).long().unbind(dim=1)
            self.add_rows(half_R, row_R, values_RI.clone())
        else:
            key_R1, rows = values_V.view(-1, 1 + num_out + num_in).split([1, num_out + num_in], dim=1)
            self._arrived.append((key_R1.view(torch.int32)[:, 0].long(), rows.to(_DTYPES[chunk.form], copy=True)))
            if 2 * sum(rows.nbytes for _, rows in self._arrived) > self._sums_bytes:
                self._sort_arrived()

    def _sort_arrived(self) -> None:
        """Chunks are joined first, since multiplying out a few rows costs nearly as much as many do."""
        if self._arrived:
            (keys, rows), self._arrived = map(torch.cat, zip(*self._arrived, strict=True)), []
            (key_R, order_R), (num_cells, num_halves) = keys.sort(stable=True), self._shape_CG
            every_key = torch.arange(num_cells * (num_halves + 1), device=self._device)
            segments = Segments(torch.searchsorted(key_R, every_key, right=True).view(num_cells, -1), len(key_R))
            left_RO, right_RI = rows.index_select(0, order_R).split(self._whole.shape, dim=1)
            self.add_factors(Factors(left_RO, right_RI, segments))


def _in_chunks(integers: list[Tensor], sides: list[Tensor], limit: int) -> Iterator[Tensor]:
    """Joins the columns in fp32. The first have the bits of the integers."""
    columns = [torch.stack(integers, dim=1).int().view(torch.float32), *sides]
    size = max(limit // sum(part.shape[1] for part in columns), 1)
    for parts in zip(*(part.split(size) for part in columns), strict=True):
        yield torch.cat([part.float() for part in parts], dim=1).flatten()


def _inner_products(gradients_CGOI: Tensor) -> Tensor:
    flat_CGV = gradients_CGOI.flatten(2)
    if (depth := flat_CGV.shape[2]) <= _DEEPEST_PRODUCT:
        return torch.bmm(flat_CGV, flat_CGV.mT)
    num_parts = math.gcd(depth, 1 << (depth // _PART_DEPTH).bit_length())
    parts_CPGV = flat_CGV.unflatten(2, (num_parts, -1)).transpose(1, 2).contiguous()
    return (parts_CPGV @ parts_CPGV.mT).sum(dim=1)
