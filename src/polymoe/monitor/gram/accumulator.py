"""Adds up one step's gradients by half as the backward pass finds them, and gives each group's Gram matrix."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError
from polymoe.evidence.history import Group
from polymoe.kernels import GradientFactors
from polymoe.kernels.triton_backend import LazyFactors
from polymoe.monitor.capture.audit import Audit
from polymoe.monitor.catalog import Catalog, Slot, Unit
from polymoe.monitor.gram.across_ranks import reduce_pieces
from polymoe.monitor.gram.exact import ExactSums
from polymoe.monitor.gram.sketch import SketchSums
from polymoe.ranks.collectives import Ranks

if TYPE_CHECKING:
    from polymoe.kernels.triton_backend.grams import GroupGradients


class Buckets(NamedTuple):
    """The sketch has one size for the weights that a balancer needs, and one for the rest. None means exact."""

    balanced: int | None
    others: int | None


def is_sketched(unit: Unit, buckets: int) -> bool:
    """Weights that fit in the buckets stay exact."""
    return sum(slot.num_out * slot.num_in for slot in unit.slots) > buckets


class Accumulator:
    """Halves come from `MicrobatchLabels`. Padding's gradient counts in the audit, but belongs to no task."""

    def __init__(self, catalog: Catalog, num_halves: int, buckets: Buckets, seed: int, refusals: list[str]) -> None:
        self.catalog, self.num_halves, self.audit = catalog, num_halves, Audit()
        self.sums: dict[Unit, ExactSums | SketchSums] = {}
        for unit in catalog.units:
            size = buckets.balanced if unit in catalog.balanced_units else buckets.others
            if size is not None and is_sketched(unit, size):
                self.sums[unit] = SketchSums(unit, num_halves, size, seed + unit.number)
            else:
                self.sums[unit] = ExactSums(unit, num_halves)
        self._fused: dict[Slot, GroupGradients] = {}  # the Triton backend's exact gradients wait beside the sums
        self._inputs: dict[Group, Tensor] = {}
        self.refusals = refusals
        self.has_backward = False
        self.packed: set[str] = set()  # language models that were trusted to keep a row's tasks apart

    def note_backward(self) -> None:
        self.has_backward = True

    def add_expert_factors(self, slot: Slot, factors: GradientFactors) -> None:
        """The kernel's rows are sorted by expert and half already."""
        self.note_backward()
        if isinstance(factors, LazyFactors):
            self._add_fused(slot, factors)
        else:
            self._add_by_expert(slot, factors)

    def add_products(
        self, half_R: Tensor, products: Callable[..., Sequence[tuple[Slot, Tensor, Tensor]]], *rows: Tensor
    ) -> None:
        """`products` gets `rows` sorted by half, and returns the two factors of each weight's gradient."""
        *counts_G, padding = half_R.bincount(minlength=self.num_halves + 1).tolist()
        order, real = half_R.argsort(stable=True).to(rows[0].device), slice(len(half_R) - padding)
        for slot, left_RO, right_RI in products(*(tensor.index_select(0, order).float() for tensor in rows)):
            self.audit.attributed_product(slot, left_RO, right_RI)
            self.sums[slot.unit].add_product(slot, 0, left_RO[real], right_RI[real], counts_G)

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self.audit.attributed_rows(slot, row_R, values_RI)
        is_real_R = half_R < self.num_halves
        if is_real_R.any():
            self.sums[slot.unit].add_rows(slot, half_R[is_real_R], row_R[is_real_R], values_RI[is_real_R])

    def add_vectors(self, slot: Slot, half_R: Tensor, rows_RO: Tensor) -> None:
        """Each row is one token's gradient of a weight that is a vector."""
        sums_GO = rows_RO.new_zeros(self.num_halves + 1, slot.num_out).index_add_(0, half_R, rows_RO)
        ones_G1 = sums_GO.new_ones(len(sums_GO), 1)
        self.audit.attributed_whole(slot, sums_GO.sum(dim=0)[None, :, None], rows_RO.norm())
        self.sums[slot.unit].add_product(slot, 0, sums_GO[:-1], ones_G1[:-1], [1] * self.num_halves)

    def add_whole(self, slot: Slot, half: int, gradient: Tensor, floor: Tensor | float = 0.0) -> None:
        gradient_COI = slot.matrices(gradient.to_dense()).float()
        self.audit.attributed_whole(slot, gradient_COI, floor)
        if half < self.num_halves:
            self.sums[slot.unit].add_whole(slot, half, gradient_COI)

    def add_loss(self, half: int, loss: Tensor) -> None:
        """A backward pass for one half's loss alone leaves nothing to audit."""
        slots = [slot for slot in self.catalog.slots.values() if slot.weight.requires_grad]
        if not slots:
            raise UserError("record_losses: all the watched weights are frozen. Watch some that train.")
        gradients = torch.autograd.grad(loss, [slot.weight for slot in slots], retain_graph=True, allow_unused=True)
        self.note_backward()
        with torch.autocast(loss.device.type, enabled=False):
            for slot, gradient in zip(slots, gradients, strict=True):
                if gradient is not None:
                    self.sums[slot.unit].add_whole(slot, half, slot.matrices(gradient.to_dense()).float())

    def add_input(self, group: Group, half_R: Tensor, gradient_RH: Tensor) -> None:
        sums_GH = gradient_RH.new_zeros(self.num_halves + 1, gradient_RH.shape[1], dtype=torch.float32)
        self._inputs[group] = self._inputs.get(group, 0) + sums_GH.index_add_(0, half_R, gradient_RH.float())

    def grams(self, world: Ranks, keep: bool = False) -> dict[Group, Tensor]:
        """Returns [C, G, G] on the CPU, of all ranks' gradients. Without `keep`, a unit is freed once used."""
        if world.size > 1:
            self._sum_over(world)

        @cache
        def of_unit(unit: Unit) -> Tensor:
            with torch.no_grad(), torch.autocast(unit.slots[0].weight.device.type, enabled=False):
                gram_CGG = self._unit_gram(unit, keep).cpu()
            if not keep:
                del self.sums[unit]
            if (local := unit.local) is None:
                return gram_CGG
            return F.pad(gram_CGG, (0, 0, 0, 0, local.first, local.total - local.held.stop))

        zero_1GG, grams = torch.zeros(1, self.num_halves, self.num_halves), {}
        for group, cells in self.catalog.parts.items():
            if len(cells) == 1 and group.kind == "experts":
                grams[group] = sum(map(of_unit, cells[0]), zero_1GG)
            else:
                grams[group] = torch.cat([sum((of_unit(unit).sum(0) for unit in cell), zero_1GG) for cell in cells])
        grams = _summed(world, grams, "the monitor's Gram matrices")
        for group in self.catalog.inputs.values():
            sums_GH = self._inputs[group][:-1].cpu().double() if group in self._inputs else zero_1GG[0]
            grams[group] = (sums_GH @ sums_GH.T).float()[None]
        return grams

    def _add_by_expert(self, slot: Slot, factors: GradientFactors) -> None:
        start, both = (
            0,
            [rows.float() if rows.dtype == torch.float64 else rows for rows in (factors.left, factors.right)],
        )
        for expert, (*ends_G, padding_end) in enumerate(factors.ends.tolist(), start=factors.first_expert):
            if ends_G[-1] > start:
                left_RO, right_RI = (rows[start : ends_G[-1]] for rows in both)
                counts_G = [end - begin for begin, end in pairwise([start, *ends_G])]
                self.sums[slot.unit].add_product(slot, expert, left_RO, right_RI, counts_G)
            start = padding_end

    def _add_fused(self, slot: Slot, factors: LazyFactors) -> None:
        """The Triton backend's factors take one launch for all experts, and no wait for the device."""
        from polymoe.kernels.triton_backend.fold import add_folded
        from polymoe.kernels.triton_backend.grams import GroupGradients

        if isinstance(sums := self.sums[slot.unit], SketchSums):
            add_folded(factors, *sums.layout(slot))
        else:
            self._fused.setdefault(slot, GroupGradients(factors, self.num_halves)).add(factors)

    def _move_fused_to_sums(self, unit: Unit) -> None:
        for slot in unit.slots:
            if (gradients := self._fused.pop(slot, None)) is None:
                continue
            if gradients.sums_EGOI is not None:
                for half, gradient_COI in enumerate(gradients.sums_EGOI.unbind(1)):
                    self.sums[unit].add_whole(slot, half, gradient_COI)
            for factors in gradients.kept:
                self._add_by_expert(slot, factors)

    def _unit_gram(self, unit: Unit, keep: bool) -> Tensor:
        sums, fused = self.sums[unit], [slot for slot in unit.slots if slot in self._fused]
        # Gradients that reached one weight in two ways must be summed before any inner product.
        if keep or (isinstance(sums, ExactSums) and any(map(sums.holds, fused))):
            self._move_fused_to_sums(unit)
            return sums.gram()
        return sum(self._fused.pop(slot).gram() for slot in fused) + sums.gram()

    def _sum_over(self, world: Ranks) -> None:
        for is_split in (False, True):
            units = [unit for unit in self.sums if (unit.local is not None) == is_split]
            if units and (ranks := self.catalog.layout.holders(is_split)).size > 1:
                device = units[0].slots[0].weight.device
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    for unit in units:
                        self._move_fused_to_sums(unit)
                    reduce_pieces(ranks, [self.sums[unit] for unit in units], self.num_halves, device)
        # A rank may never have run a module whose input the others saw.
        seen = world.gather({group: sums.shape for group, sums in self._inputs.items()}, "the monitor's inputs")
        shapes = {group: shape for of_rank in seen for group, shape in of_rank.items()}
        inputs = {group: self._inputs.get(group, torch.zeros(shape)).cpu() for group, shape in shapes.items()}
        self._inputs = _summed(world, inputs, "the gradients at the monitor's inputs")


def _summed(world: Ranks, tensors: dict[Group, Tensor], what: str) -> dict[Group, Tensor]:
    if world.size == 1 or not tensors:
        return tensors
    total = world.sum(torch.cat([tensor.flatten() for tensor in tensors.values()]), what)
    parts = total.split([tensor.numel() for tensor in tensors.values()])
    return {group: part.view_as(tensor) for (group, tensor), part in zip(tensors.items(), parts, strict=True)}
