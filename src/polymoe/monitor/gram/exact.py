"""In exact mode on a CPU, each matrix keeps its rows' factors until per-half sums would be smaller."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, pairwise

import torch
from torch import Tensor

from polymoe.kernels.cpu import is_compiled, multiply
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram.across_ranks import BLOCK, PRODUCT, ROWS, GradientChunk, add_block, as_blocks

_STRIP_ROWS = 96
_TILE_VALUES = 1 << 22
# Sums in bf16 are widened after so many additions, whose rounding errors are then about 0.5% of an entry.
_MOST_ROUNDINGS = 16


class ExactSums:
    """Adds up each half's gradient on a unit, as `SketchSums` does too.

    Tensors may be kept. They are fp32, except that a product's factors may have 16 bits. If it `may_round`, the sums of
    factors in bf16 are bf16 too. Their errors are independent, and so all but cancel in an inner product.
    """

    def __init__(self, unit: Unit, num_halves: int, may_round: bool = False) -> None:
        cells = range(unit.num_cells)
        self._cells = [{slot: _Matrix(slot, num_halves, may_round) for slot in unit.slots} for _ in cells]
        self._pieces = [(slot, cell[slot]) for slot in unit.slots for cell in self._cells]
        self._num_halves, self._device = num_halves, unit.slots[0].weight.device

    def add_product(self, slot: Slot, cell: int, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        """Rows are sorted by half. A half's gradient is `left.T @ right` over its rows."""
        matrix = self._cells[cell][slot]
        matrix.add_product(left_RO, right_RI, list(counts_G))
        if len(self._cells) > 1:
            matrix.limit_views(len(self._cells))

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        """Adds single rows of the gradient, as an embedding has them."""
        self._cells[0][slot].add_rows(half_R, row_R, values_RI)

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        for cell, gradient_OI in zip(self._cells, gradient_COI, strict=True):
            cell[slot].sums()[half] += gradient_OI

    def holds(self, slot: Slot) -> bool:
        return any(cell[slot].holds() for cell in self._cells)

    def weighted_sum(self, slot: Slot, weight_CG: Tensor) -> Tensor | None:
        """Returns this rank's part, if any, of Σ weight · gradient over the halves, shaped like the parameter."""
        if not self.holds(slot):
            return None
        total = torch.zeros(slot.shape, dtype=torch.float32, device=self._device)
        for cell, weight_G, out_OI in zip(self._cells, weight_CG, slot.matrices(total), strict=True):
            cell[slot].add_weighted(weight_G, out_OI)
        return total

    def gram(self) -> Tensor:
        gram_CGG = torch.zeros(len(self._cells), self._num_halves, self._num_halves, device=self._device)
        for gram_GG, cell in zip(gram_CGG, self._cells, strict=True):
            for matrix in cell.values():
                for part_GG in matrix.gram_parts():
                    gram_GG += part_GG
        return gram_CGG

    def piece_sizes(self) -> list[int]:
        return [slot.num_out * slot.num_in for slot, _ in self._pieces]

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        return self._pieces[piece][1].pop_chunks(limit)

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        self._pieces[piece][1].add_chunk(chunk)


class _Matrix:
    def __init__(self, slot: Slot, num_halves: int, may_round: bool) -> None:
        self._roundings_left = _MOST_ROUNDINGS if may_round else 0
        self._shape, self._device = (num_halves, slot.num_out, slot.num_in), slot.weight.device
        self._products: list[tuple[Tensor, Tensor, list[int]]] = []
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []
        self._sums_GOI: Tensor | None = None
        self._kept_values = self._viewed_values = 0

    def add_product(self, left_RO: Tensor, right_RI: Tensor, counts_G: list[int]) -> None:
        self._products.append((left_RO, right_RI, counts_G))
        self._keep(left_RO.numel() + right_RI.numel())

    def limit_views(self, num_experts: int) -> None:
        """An expert's factors are views of all experts' rows, which they keep alive after the busier experts have
        turned to sums. So the latest are copied, once an average expert's rows would take a quarter of its sums."""
        if self._products:
            left_RO, right_RI, counts_G = self._products[-1]
            viewed = sum(rows.untyped_storage().nbytes() // rows.itemsize for rows in (left_RO, right_RI))
            self._viewed_values += viewed // num_experts
            if 4 * self._viewed_values > math.prod(self._shape):
                self._products[-1] = left_RO.clone(), right_RI.clone(), counts_G

    def add_rows(self, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._rows.append((half_R, row_R, values_RI))
        self._keep(values_RI.numel())

    def _keep(self, num_values: int) -> None:
        halves, num_out, num_in = self._shape
        self._kept_values += num_values
        if self._sums_GOI is not None or self._kept_values > halves * num_out * num_in:
            self.sums()

    def holds(self) -> bool:
        return self._kept_values > 0 or self._sums_GOI is not None

    def sums(self) -> Tensor:
        """Returns the sums [G, O, I]. Once they exist, no factors are kept beside them."""
        is_narrow = {rows.dtype for product in self._products for rows in product[:2]} == {torch.bfloat16}
        is_narrow = is_narrow and not self._rows and is_compiled(torch.bfloat16)
        self._roundings_left = self._roundings_left - len(self._products) if is_narrow else -1
        dtype = torch.bfloat16 if self._roundings_left >= 0 else torch.float32
        if self._sums_GOI is None:
            self._sums_GOI = torch.zeros(self._shape, dtype=dtype, device=self._device)
        self._sums_GOI = self._sums_GOI.to(dtype)
        self._multiply_into(self._sums_GOI, 0)
        self._products, self._rows = [], []
        return self._sums_GOI

    def add_weighted(self, weight_G: Tensor, out_OI: Tensor) -> None:
        if self._sums_GOI is not None:
            out_OI += (weight_G @ self._sums_GOI.flatten(1).float()).view_as(out_OI)
        for left_RO, right_RI, counts_G in self._products:
            repeats_G = weight_G.new_tensor(counts_G).long()
            weight_R1 = weight_G.repeat_interleave(repeats_G, output_size=len(left_RO))[:, None]
            if left_RO.shape[1] < right_RI.shape[1]:
                out_OI.addmm_((left_RO * weight_R1).T, right_RI.float())
            else:
                out_OI.addmm_(left_RO.T.float(), right_RI * weight_R1)
        for half_R, row_R, values_RI in self._rows:
            out_OI.index_add_(0, row_R, values_RI * weight_G[half_R, None])

    def _multiply_into(self, tile_GOI: Tensor, start: int) -> None:
        """Adds what is kept, for the weight's rows from `start`."""
        size, tiles = tile_GOI.shape[1], tile_GOI.unbind() if self._products else ()
        for left_RO, right_RI, counts_G in self._products:
            lefts, rights = (rows.T.split(counts_G, dim=1) for rows in (left_RO[:, start : start + size], right_RI))
            multiply(list(compress(zip(lefts, rights, tiles, strict=True), counts_G)), add=True)
        for half_R, row_R, values_RI in self._rows:
            is_inside_R = (row_R >= start) & (row_R < start + size)
            tile_GOI.flatten(0, 1).index_add_(0, (half_R * size + row_R - start)[is_inside_R], values_RI[is_inside_R])

    def costs(self) -> tuple[int, int]:
        """Counts the multiply-adds of the Gram matrix, by pairs of rows and by multiplying out."""
        halves, num_out, num_in = self._shape
        num_rows = sum(len(left_RO) for left_RO, _, _ in self._products)
        num_single = sum(len(row_R) for _, row_R, _ in self._rows)
        multiplied = (num_rows + 4 * halves**2) * num_out * num_in
        if self._sums_GOI is not None:
            return multiplied + 1, multiplied
        by_pairs = num_rows * (num_rows + _STRIP_ROWS) // 2 * (num_out + num_in)
        return by_pairs + num_single * (num_single + num_rows) * num_in, multiplied

    def gram_parts(self) -> Iterator[Tensor]:
        by_pairs, multiplied = self.costs()
        if by_pairs > multiplied:
            yield from (tile_GV @ tile_GV.T for _, tile_GV in self._tiles(_TILE_VALUES))
        elif self._kept_values:
            lower_GG = sum((later.T @ pairs) @ earlier for later, pairs, earlier in self._pairs())
            yield lower_GG + lower_GG.T  # type: ignore[union-attr]

    def pop_chunks(self, limit: int) -> Iterator[GradientChunk]:
        """Yields the factors, unless the sums of the halves that have any are smaller."""
        halves, num_out, num_in = self._shape
        present = {half for _, _, counts_G in self._products for half, count in enumerate(counts_G) if count}
        present.update(*(half_R.unique().tolist() for half_R, _, _ in self._rows))
        if self._sums_GOI is not None or self._kept_values > len(present) * num_out * num_in:
            for start, tile_GV in self._tiles(limit):
                yield from as_blocks(tile_GV, start * num_in, limit)
        else:
            size = max(limit // (num_out + num_in), 1)
            for left_RO, right_RI, counts_G in self._products:
                for start in range(0, len(left_RO), size):
                    ends = [min(max(end - start, 0), size) for end in accumulate(counts_G, initial=0)]
                    rows = torch.cat([left_RO[start : start + size], right_RI[start : start + size]], dim=1)
                    yield GradientChunk(
                        PRODUCT, 0, [high - low for low, high in pairwise(ends)], rows.flatten().float()
                    )
            for half_R, row_R, values_RI in self._rows:
                places_R2 = torch.stack([half_R, row_R], dim=1).int().view(torch.float32)
                for rows in torch.cat([places_R2, values_RI], dim=1).split(max(limit // (2 + num_in), 1)):
                    yield GradientChunk(ROWS, 0, [0] * halves, rows.flatten())
        self._products, self._rows, self._sums_GOI, self._kept_values = [], [], None, 0

    def add_chunk(self, chunk: GradientChunk) -> None:
        if chunk.kind == BLOCK:
            add_block(self.sums().flatten(1), chunk)
            return
        _, num_out, num_in = self._shape
        width = num_out if chunk.kind == PRODUCT else 2
        # These are copies, since a view would keep the whole message alive.
        parts = chunk.values_V.view(-1, width + num_in).split([width, num_in], dim=1)
        left, right_RI = (part.to(self._device, copy=True) for part in parts)
        if chunk.kind == PRODUCT:
            self.add_product(left, right_RI, list(chunk.counts_G))
        else:
            half_R, row_R = left.view(torch.int32).long().unbind(dim=1)
            self.add_rows(half_R, row_R, right_RI)

    def _tiles(self, size: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the sums for a few of the weight's rows at a time, with the first row's number."""
        halves, num_out, num_in = self._shape
        height = max(size // (halves * num_in), 1)
        for start in range(0, num_out, height):
            if self._sums_GOI is None:
                tile_GOI = torch.zeros(halves, min(height, num_out - start), num_in, device=self._device)
                self._multiply_into(tile_GOI, start)
            else:
                tile_GOI = self._sums_GOI[:, start : start + height].float().contiguous()
            yield start, tile_GOI.flatten(1)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Two rows' outer products have the inner product ⟨l, l′⟩·⟨r, r′⟩, so with few rows no gradient need be
        built, and the cost does not grow with the tasks. Yields blocks of the lower triangle, with half of the
        diagonal, between the one-hot halves of their rows and of their columns."""
        identity_GG = torch.eye(self._shape[0], device=self._device)
        products = [
            (left_RO, right_RI, identity_GG.repeat_interleave(torch.tensor(counts_G, device=self._device), dim=0))
            for left_RO, right_RI, counts_G in self._products
        ]
        # Small parts are joined, since each pair of parts takes several operations.
        if len(products) > 1 and sum(len(left_RO) for left_RO, _, _ in products) < _STRIP_ROWS * len(products):
            lefts, rights, halves = zip(*products, strict=True)
            products = [(torch.cat(lefts), torch.cat(rights), torch.cat(halves))]
        for number, (left_RO, right_RI, half_RG) in enumerate(products):
            for start in range(0, len(left_RO), _STRIP_ROWS):
                end = start + _STRIP_ROWS
                pairs = _pair_products(left_RO[start:end], left_RO[:end], right_RI[start:end], right_RI[:end])
                pairs[:, start:] *= 0.5
                yield half_RG[start:end], pairs, half_RG[:end]
            for other_left, other_right, other_half in products[:number]:
                yield half_RG, _pair_products(left_RO, other_left, right_RI, other_right), other_half
        if not self._rows:
            return
        # A single row is an outer product whose left factor is one-hot.
        half_R, row_R, values_RI = map(torch.cat, zip(*self._rows, strict=True))
        for half, row, values in zip(*(part.split(_STRIP_ROWS) for part in (half_R, row_R, values_RI)), strict=True):
            yield identity_GG[half], (values @ values_RI.T).mul_(row[:, None] == row_R).div_(2), identity_GG[half_R]
            for left_RO, right_RI, half_RG in products:
                yield identity_GG[half], (values @ right_RI.T.float()).mul_(left_RO[:, row].T), half_RG


def _pair_products(left: Tensor, other_left: Tensor, right: Tensor, other_right: Tensor) -> Tensor:
    first, second = left.new_empty(2, len(left), len(other_left), dtype=torch.float32)
    multiply([(left, other_left, first), (right, other_right, second)])
    return first.mul_(second)
