"""Adds up the Triton backend's gradients, with one launch for all experts and no wait for the device."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from polymoe.kernels import GradientFactors
from polymoe.kernels.triton_backend.factors import LazyFactors
from polymoe.monitor.catalog import Slot, Unit
from polymoe.monitor.gram.exact import ExactSums
from polymoe.monitor.gram.sketch import SketchSums
from polymoe.monitor.gram.unit_sums import UnitSums

if TYPE_CHECKING:
    from polymoe.kernels.triton_backend.grams import GroupGradients


class FusedProducts:
    """A sketch goes straight into its unit's buckets. Exact gradients wait here, beside the unit's sums."""

    def __init__(self, sums: Mapping[Unit, UnitSums], num_halves: int) -> None:
        self._sums, self._num_halves = sums, num_halves
        self._exact: dict[Slot, GroupGradients] = {}

    def try_add(self, slot: Slot, factors: GradientFactors) -> bool:
        """Returns False for the factors of other backends."""
        if not isinstance(factors, LazyFactors):
            return False
        from polymoe.kernels.triton_backend.fold import add_folded
        from polymoe.kernels.triton_backend.grams import GroupGradients

        if isinstance(sums := self._sums[slot.unit], SketchSums):
            add_folded(factors, *sums.layout(slot))
        else:
            self._exact.setdefault(slot, GroupGradients(factors, self._num_halves)).add(factors)
        return True

    def pop_gram(self, unit: Unit) -> Tensor | int:
        """Returns what to add to the Gram matrix of the unit's sums, which must be taken after this."""
        sums = self._sums[unit]
        # Gradients that reached one weight in two ways must be summed before any inner product.
        if isinstance(sums, ExactSums) and any(sums.holds(slot) for slot in unit.slots if slot in self._exact):
            self.move_to_sums(unit)
        return sum(gradients.gram() for _, gradients in self._pop(unit))

    def move_to_sums(self, unit: Unit) -> None:
        """Moves the unit's exact gradients into its sums, expert by expert."""
        sums = self._sums[unit]
        for slot, gradients in self._pop(unit):
            if gradients.sums_EGOI is not None:
                for half, gradient_COI in enumerate(gradients.sums_EGOI.unbind(1)):
                    sums.add_whole(slot, half, gradient_COI)
            for factors in gradients.kept:
                for cell, bounds in enumerate(factors.bounds[:, : self._num_halves + 1].tolist()):
                    left, right = (rows[bounds[0] : bounds[-1]].float() for rows in (factors.left, factors.right))
                    sums.add_product(slot, cell, left, right, [end - start for start, end in pairwise(bounds)])

    def _pop(self, unit: Unit) -> list[tuple[Slot, "GroupGradients"]]:
        return [(slot, self._exact.pop(slot)) for slot in unit.slots if slot in self._exact]
