"""One measured step: takes attributed gradients as backward finds them, and gives each group's Gram matrix."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from polymoe.monitor.audit import Audit
from polymoe.monitor.catalog import Catalog, Slot, Unit
from polymoe.monitor.exact import ExactSums
from polymoe.monitor.history import Group
from polymoe.monitor.sketch import SketchSums
from polymoe.monitor.sums import Sums


def is_folded(unit: Unit, buckets: int | None) -> bool:
    """Weights that fit in the buckets stay exact."""
    return buckets is not None and sum(slot.num_out * slot.num_in for slot in unit.slots) > buckets


class Ledger:
    """Group ids come from `Labels`: the last is padding, whose gradient is audited but belongs to no task."""

    def __init__(self, catalog: Catalog, num_halves: int, buckets: int | None, seed: int, refusals: list[str]) -> None:
        self.catalog, self.num_halves, self.audit = catalog, num_halves, Audit()
        self.sums: dict[Unit, Sums] = {
            unit: SketchSums(unit, num_halves, buckets, seed + number)
            if buckets is not None and is_folded(unit, buckets)
            else ExactSums(unit, num_halves)
            for number, unit in enumerate(catalog.units)
        }
        self._inputs: dict[Group, Tensor] = {}
        self.refusals = refusals
        self.has_backward = False

    def add_products(
        self, group_R: Tensor, products: Callable[..., Sequence[tuple[Slot, Tensor, Tensor]]], *rows: Tensor
    ) -> None:
        """`products` gets `rows` sorted by group, and returns the two factors of each weight's gradient."""
        *counts_G, padding = group_R.bincount(minlength=self.num_halves + 1).tolist()
        order, real = group_R.argsort(stable=True).to(rows[0].device), slice(len(group_R) - padding)
        for slot, left_RO, right_RI in products(*(tensor.index_select(0, order).float() for tensor in rows)):
            self.audit.attributed_product(slot, left_RO, right_RI)
            self.sums[slot.unit].add_product(slot, 0, left_RO[real], right_RI[real], counts_G)

    def add_rows(self, slot: Slot, group_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self.audit.attributed_rows(slot, row_R, values_RI)
        is_real_R = group_R < self.num_halves
        self.sums[slot.unit].add_rows(slot, group_R[is_real_R], row_R[is_real_R], values_RI[is_real_R])

    def add_vectors(self, slot: Slot, group_R: Tensor, rows_RO: Tensor) -> None:
        """Each row's own gradient of a vector."""
        sums_GO = rows_RO.new_zeros(self.num_halves + 1, slot.num_out).index_add_(0, group_R, rows_RO)
        ones_G1 = sums_GO.new_ones(len(sums_GO), 1)
        self.audit.attributed_whole(slot, sums_GO.sum(dim=0)[None, :, None], rows_RO.norm())
        self.sums[slot.unit].add_product(slot, 0, sums_GO[:-1], ones_G1[:-1], [1] * self.num_halves)

    def add_whole(self, slot: Slot, group: int, gradient: Tensor, floor: Tensor | float = 0.0) -> None:
        gradient_COI = slot.matrices(gradient.to_dense()).float()
        self.audit.attributed_whole(slot, gradient_COI, floor)
        if group < self.num_halves:
            self.sums[slot.unit].add_whole(slot, group, gradient_COI)

    def add_input(self, group: Group, group_R: Tensor, gradient_RH: Tensor) -> None:
        sums_GH = gradient_RH.new_zeros(self.num_halves + 1, gradient_RH.shape[1], dtype=torch.float32)
        self._inputs[group] = self._inputs.get(group, 0) + sums_GH.index_add_(0, group_R, gradient_RH.float())

    def grams(self) -> dict[Group, Tensor]:
        """[C, G, G] on the CPU. Each unit's sums are freed as soon as they are used."""

        @cache
        def of_unit(unit: Unit) -> Tensor:
            with torch.no_grad(), torch.autocast(unit.slots[0].weight.device.type, enabled=False):
                return self.sums.pop(unit).gram().cpu()

        zero_1GG, grams = torch.zeros(1, self.num_halves, self.num_halves), {}
        for group, cells in self.catalog.parts.items():
            if len(cells) == 1 and group.kind == "experts":
                grams[group] = sum(map(of_unit, cells[0]), zero_1GG)
            else:
                grams[group] = torch.cat([sum((of_unit(unit).sum(0) for unit in cell), zero_1GG) for cell in cells])
        for group in self.catalog.inputs.values():
            sums_GH = self._inputs[group][:-1].cpu().double() if group in self._inputs else zero_1GG[0]
            grams[group] = (sums_GH @ sums_GH.T).float()[None]
        return grams
