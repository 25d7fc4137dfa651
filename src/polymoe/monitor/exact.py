"""Exact mode. Each matrix keeps its rows' factors until per-half sums would be smaller."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from polymoe.kernels.lanes import plan_lanes, run_lanes
from polymoe.monitor.catalog import Slot, Unit

_STRIP_ROWS = 128
_TILE_VALUES = 1 << 22
# Below this many multiply-adds in an average cell, lanes only wait for the interpreter lock.
_MIN_LANE_WORK = 1 << 24


class ExactSums:
    def __init__(self, unit: Unit, num_halves: int) -> None:
        self._cells = [{slot: _Matrix(slot, num_halves) for slot in unit.slots} for _ in range(unit.num_cells)]
        self._num_halves, self._device = num_halves, unit.slots[0].weight.device

    def add_product(self, slot: Slot, cell: int, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        self._cells[cell][slot].add_product(left_RO, right_RI, list(counts_G))

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._cells[0][slot].add_rows(half_R, row_R, values_RI)

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        for cell, gradient_OI in zip(self._cells, gradient_COI, strict=True):
            cell[slot].sums()[half] += gradient_OI

    def gram(self) -> Tensor:
        gram_CGG = torch.zeros(len(self._cells), self._num_halves, self._num_halves, device=self._device)

        def compute(cell: int) -> None:
            for matrix in self._cells[cell].values():
                for part_GG in matrix.gram_parts():
                    gram_CGG[cell] += part_GG

        costs = {
            number: sum(min(matrix.costs()) for matrix in cell.values()) for number, cell in enumerate(self._cells)
        }
        worth_lanes = gram_CGG.is_cpu and sum(costs.values()) > _MIN_LANE_WORK * len(costs)
        one_by_one, side_by_side = plan_lanes(costs) if worth_lanes else (list(costs), [])
        for cell in one_by_one:
            compute(cell)
        if side_by_side:
            run_lanes(side_by_side, compute, lambda *_: None)
        return gram_CGG


class _Matrix:
    def __init__(self, slot: Slot, num_halves: int) -> None:
        self._shape, self._device = (num_halves, slot.num_out, slot.num_in), slot.weight.device
        self._products: list[tuple[Tensor, Tensor, list[int]]] = []
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []
        self._sums_GOI: Tensor | None = None
        self._kept_values = 0

    def add_product(self, left_RO: Tensor, right_RI: Tensor, counts_G: list[int]) -> None:
        self._products.append((left_RO, right_RI, counts_G))
        self._keep(left_RO.numel() + right_RI.numel())

    def add_rows(self, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self._rows.append((half_R, row_R, values_RI))
        self._keep(values_RI.numel())

    def _keep(self, num_values: int) -> None:
        halves, num_out, num_in = self._shape
        self._kept_values += num_values
        if self._sums_GOI is not None or self._kept_values > halves * num_out * num_in:
            self._multiply_into(self.sums(), 0)
            self._products, self._rows = [], []

    def sums(self) -> Tensor:
        if self._sums_GOI is None:
            self._sums_GOI = torch.zeros(self._shape, device=self._device)
        return self._sums_GOI

    def _multiply_into(self, tile_GOI: Tensor, start: int) -> None:
        """Adds what is kept, for the weight's rows from `start`."""
        size, tiles = tile_GOI.shape[1], tile_GOI.unbind()
        for left_RO, right_RI, counts_G in self._products:
            lefts, rights = left_RO[:, start : start + size].T.split(counts_G, dim=1), right_RI.split(counts_G)
            for count, tile_OI, left, right in zip(counts_G, tiles, lefts, rights, strict=True):
                if count:
                    tile_OI.addmm_(left, right)
        for half_R, row_R, values_RI in self._rows:
            is_inside_R = (row_R >= start) & (row_R < start + size)
            tile_GOI.flatten(0, 1).index_add_(0, (half_R * size + row_R - start)[is_inside_R], values_RI[is_inside_R])

    def costs(self) -> tuple[int, int]:
        """Multiply-adds of the Gram matrix, by pairs of rows and by multiplying out."""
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
            yield from self._by_tiles()
        elif self._products or self._rows:
            lower_GG = sum((later.T @ pairs) @ earlier for later, pairs, earlier in self._pairs())
            yield lower_GG + lower_GG.T  # type: ignore[union-attr]

    def _by_tiles(self) -> Iterator[Tensor]:
        halves, num_out, num_in = self._shape
        height = max(_TILE_VALUES // (halves * num_in), 1)
        for start in range(0, num_out, height):
            if self._sums_GOI is None:
                tile_GOI = torch.zeros(halves, min(height, num_out - start), num_in, device=self._device)
            else:
                tile_GOI = self._sums_GOI[:, start : start + height].contiguous()
            self._multiply_into(tile_GOI, start)
            yield tile_GOI.flatten(1) @ tile_GOI.flatten(1).T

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
                pairs = (left_RO[start:end] @ left_RO[:end].T).mul_(right_RI[start:end] @ right_RI[:end].T)
                pairs[:, start:] *= 0.5
                yield half_RG[start:end], pairs, half_RG[:end]
            for other_left, other_right, other_half in products[:number]:
                yield half_RG, (left_RO @ other_left.T).mul_(right_RI @ other_right.T), other_half
        if not self._rows:
            return
        # A single row is an outer product whose left factor is one-hot.
        half_R, row_R, values_RI = map(torch.cat, zip(*self._rows, strict=True))
        for half, row, values in zip(*(part.split(_STRIP_ROWS) for part in (half_R, row_R, values_RI)), strict=True):
            yield identity_GG[half], (values @ values_RI.T).mul_(row[:, None] == row_R).div_(2), identity_GG[half_R]
            for left_RO, right_RI, half_RG in products:
                yield identity_GG[half], (values @ right_RI.T).mul_(left_RO[:, row].T), half_RG
