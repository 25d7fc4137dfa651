"""Adds up one step's gradients by half as the backward pass finds them, and gives each group's Gram matrix."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError
from polymoe.evidence.history import Group
from polymoe.kernels import GradientFactors
from polymoe.kernels.devices import to_device
from polymoe.kernels.triton_backend import LazyFactors
from polymoe.monitor.capture.audit import Audit
from polymoe.monitor.catalog import Catalog, Slot, Unit
from polymoe.monitor.gram.across_ranks import reduce_pieces
from polymoe.monitor.gram.batched_exact import BatchedExactSums
from polymoe.monitor.gram.batched_sketch import BatchedSketchSums
from polymoe.monitor.gram.exact import ExactSums
from polymoe.monitor.gram.factors import Factors, Segments, TritonFactors, read_ends
from polymoe.monitor.gram.sketch import SketchSums
from polymoe.monitor.transfer import to_host
from polymoe.ranks.collectives import Ranks


class Buckets(NamedTuple):
    """The sketch has one size for the weights that a balancer needs, and one for the rest. None means exact."""

    balanced: int | None
    others: int | None


def is_sketched(unit: Unit, buckets: int) -> bool:
    """Weights that fit in the buckets stay exact."""
    return sum(slot.num_out * slot.num_in for slot in unit.slots) > buckets


def is_batched(device: torch.device) -> bool:
    """A CPU is fastest on one expert at a time, which fits its cache. Other devices are fastest with few operators."""
    return device.type != "cpu"


class _RowHalves:
    """Holds the halves of a module's rows. Most modules have the same ones, and share what is sent to the device."""

    def __init__(self, half_R: Tensor, num_halves: int, device: torch.device) -> None:
        self._half_R, self._device = half_R, device
        self._counts = half_R.bincount(minlength=num_halves + 1)
        self.counts_G: list[int] = self._counts[:-1].tolist()

    @cached_property
    def half_R(self) -> Tensor:
        return to_device(self._half_R, self._device)

    @cached_property
    def order_R(self) -> Tensor:
        return to_device(self._half_R.argsort(stable=True), self._device)

    @cached_property
    def segments(self) -> Segments:
        return Segments(to_device(self._counts.cumsum(0)[None], self._device), len(self._half_R))


class Accumulator:
    """Halves come from `MicrobatchLabels`, on the host. Padding's gradient counts in the audit, but for no task."""

    def __init__(self, catalog: Catalog, num_halves: int, buckets: Buckets, seed: int, refusals: list[str]) -> None:
        self.catalog, self.num_halves, self.audit = catalog, num_halves, Audit()
        self.sums: dict[Unit, ExactSums | SketchSums | BatchedExactSums] = {}
        for unit in catalog.units:
            size = buckets.balanced if unit in catalog.balanced_units else buckets.others
            batched = is_batched(unit.slots[0].weight.device)
            if size is not None and is_sketched(unit, size):
                self.sums[unit] = (BatchedSketchSums if batched else SketchSums)(
                    unit, num_halves, size, seed + unit.number
                )
            elif batched:
                self.sums[unit] = BatchedExactSums(unit, num_halves)
            else:  # a balancer's sums go into the weights' gradients
                self.sums[unit] = ExactSums(unit, num_halves, may_round=unit not in catalog.balanced_units)
        self._row_halves: dict[tuple[bytes, torch.device], _RowHalves] = {}
        self._segments: Segments | None = None  # of the latest experts
        self._inputs: dict[Group, Tensor] = {}
        self.refusals = refusals
        self.has_backward = False
        self.packed: set[str] = set()  # language models that were trusted to keep a row's tasks apart

    def note_backward(self) -> None:
        self.has_backward = True

    def add_expert_factors(self, slot: Slot, factors: GradientFactors) -> None:
        """The kernel's rows are sorted by expert and half already."""
        self.note_backward()
        sums = self.sums[slot.unit]
        if not isinstance(sums, BatchedExactSums | BatchedSketchSums):
            _add_by_expert(sums, slot, factors)
        elif isinstance(factors, LazyFactors):
            if num_rows := min(side.num_rows for side in factors.sides):
                sums.add_factors(slot, TritonFactors(factors, self._segments_of(slot, factors, num_rows)))
        elif num_rows := min(len(factors.left), len(factors.right)):
            # The reference backend delivers from a tensor's hook, in whatever modes backward was called in.
            with torch.no_grad(), torch.autocast(factors.ends.device.type, enabled=False):
                sums.add_factors(slot, Factors(factors.left, factors.right, self._segments_of(slot, factors, num_rows)))

    def _segments_of(self, slot: Slot, factors: GradientFactors, num_rows: int) -> Segments:
        """A layer's weights come one after the other, with the same ends."""
        if (last := self._segments) is None or last.ends is not factors.ends or last.num_rows != num_rows:
            self._segments = last = Segments(factors.ends, num_rows, factors.first_expert, slot.unit.num_cells)
        return last

    def halves_on(self, device: torch.device, half_R: Tensor) -> Tensor:
        return self._halves(half_R.flatten(), device).half_R.view(half_R.shape)

    def _halves(self, half_R: Tensor, device: torch.device) -> _RowHalves:
        if (key := (half_R.numpy().tobytes(), device)) not in self._row_halves:
            self._row_halves[key] = _RowHalves(half_R, self.num_halves, device)
        return self._row_halves[key]

    def add_products(
        self, half_R: Tensor, products: Callable[..., Sequence[tuple[Slot, Tensor, Tensor]]], *rows: Tensor
    ) -> None:
        """`products` gets `rows` sorted by half, and returns the two factors of each weight's gradient.

        The first of `rows` is the gradient. Off the CPU, the factors stay in bf16 if the backward pass works in that.
        """
        halves, is_narrow = self._halves(half_R, rows[0].device), rows[0].dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_narrow and is_batched(rows[0].device) else torch.float32
        for slot, *factors in products(*(tensor.index_select(0, halves.order_R).to(dtype) for tensor in rows)):
            left_RO, right_RI = slot.whole_factors(*factors)
            self.audit.attributed_product(slot, left_RO, right_RI)
            self._add_sorted(slot, left_RO, right_RI, halves)

    def _add_sorted(self, slot: Slot, left_RO: Tensor, right_RI: Tensor, halves: _RowHalves) -> None:
        sums, real = self.sums[slot.unit], slice(sum(halves.counts_G))
        if not isinstance(sums, BatchedExactSums | BatchedSketchSums):
            sums.add_product(slot, 0, left_RO[real], right_RI[real], halves.counts_G)
        elif real.stop:
            sums.add_factors(slot, Factors(left_RO, right_RI, halves.segments))

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        self.audit.attributed_rows(slot, row_R, values_RI)
        if len(real_R := (half_R < self.num_halves).nonzero()[:, 0]):
            half_R, real_R = to_device(torch.stack([half_R[real_R], real_R]), row_R.device)
            self.sums[slot.unit].add_rows(slot, half_R, row_R[real_R], values_RI[real_R])

    def add_vectors(self, slot: Slot, half_R: Tensor, rows_RO: Tensor) -> None:
        """Each row is one token's gradient of a weight that is a vector."""
        sums_GO, device = rows_RO.new_zeros(self.num_halves + 1, slot.num_out), rows_RO.device
        sums_GO.index_add_(0, self.halves_on(device, half_R), rows_RO)
        self.audit.attributed_whole(slot, sums_GO.sum(dim=0)[None, :, None], rows_RO.norm())
        each_half = self._halves(torch.arange(len(sums_GO), device="cpu"), device)
        self._add_sorted(slot, sums_GO, sums_GO.new_ones(len(sums_GO), 1), each_half)

    def add_whole(self, slot: Slot, half: int, gradient: Tensor, floor: Tensor | None = None) -> None:
        gradient_COI = slot.matrices(slot.whole(gradient)).float()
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
                    self.sums[slot.unit].add_whole(slot, half, slot.matrices(slot.whole(gradient)).float())

    def add_input(self, group: Group, half_R: Tensor, gradient_RH: Tensor) -> None:
        if group not in self._inputs:
            self._inputs[group] = gradient_RH.new_zeros(self.num_halves + 1, gradient_RH.shape[1], dtype=torch.float32)
        self._inputs[group].index_add_(0, self.halves_on(gradient_RH.device, half_R), gradient_RH.float())

    def grams(self, world: Ranks, keep: bool = False) -> dict[Group, Tensor]:
        """Returns [C, G, G] on the CPU, of all ranks' gradients. Without `keep`, a unit is freed once used."""
        self._row_halves, self._segments = {}, None
        if world.size > 1:
            self._sum_over(world)
        batched = (sums for sums in self.sums.values() if isinstance(sums, BatchedExactSums))
        read_ends([segments for sums in batched for segments in sums.counts_to_read()])
        on_device: dict[Unit | Group, Tensor] = dict(self._inputs.items())
        for unit in list(self.sums):
            with torch.no_grad(), torch.autocast(unit.slots[0].weight.device.type, enabled=False):
                on_device[unit] = (self.sums[unit] if keep else self.sums.pop(unit)).gram()
        found = to_host(on_device)

        def of_unit(unit: Unit) -> Tensor:
            if (local := unit.local) is None:
                return found[unit]
            return F.pad(found[unit], (0, 0, 0, 0, local.first, local.total - local.held.stop))

        zero_1GG, grams = torch.zeros(1, self.num_halves, self.num_halves), {}
        for group, cells in self.catalog.parts.items():
            if len(cells) == 1 and group.kind == "experts":
                grams[group] = sum(map(of_unit, cells[0]), zero_1GG)
            else:
                grams[group] = torch.cat([sum((of_unit(unit).sum(0) for unit in cell), zero_1GG) for cell in cells])
        grams = _summed(world, grams, "the monitor's Gram matrices")
        for group in self.catalog.inputs.values():
            sums_GH = found[group][:-1].double() if group in found else zero_1GG[0]
            grams[group] = (sums_GH @ sums_GH.T).float()[None]
        copies = self.catalog.layout.loss_copies
        return grams if copies == 1 else {group: gram / copies**2 for group, gram in grams.items()}

    def _sum_over(self, world: Ranks) -> None:
        for is_split in (False, True):
            units = [unit for unit in self.sums if (unit.local is not None) == is_split]
            if units and (ranks := self.catalog.layout.holders(is_split)).size > 1:
                device = units[0].slots[0].weight.device
                with torch.no_grad(), torch.autocast(device.type, enabled=False):
                    reduce_pieces(ranks, [self.sums[unit] for unit in units], self.num_halves, device)
        # A rank may never have run a module whose input the others saw.
        seen = world.gather({group: sums.shape for group, sums in self._inputs.items()}, "the monitor's inputs")
        shapes = {group: shape for of_rank in seen for group, shape in of_rank.items()}
        own = to_host(self._inputs)
        inputs = {group: own.get(group, torch.zeros(shape)) for group, shape in shapes.items()}
        self._inputs = _summed(world, inputs, "the gradients at the monitor's inputs")


def _add_by_expert(sums: ExactSums | SketchSums, slot: Slot, factors: GradientFactors) -> None:
    start, both = 0, [rows.float() if rows.dtype == torch.float64 else rows for rows in (factors.left, factors.right)]
    for expert, (*ends_G, padding_end) in enumerate(factors.ends.tolist(), start=factors.first_expert):
        if ends_G[-1] > start:
            left_RO, right_RI = (rows[start : ends_G[-1]] for rows in both)
            counts_G = [end - begin for begin, end in pairwise([start, *ends_G])]
            sums.add_product(slot, expert, left_RO, right_RI, counts_G)
        start = padding_end


def _summed(world: Ranks, tensors: dict[Group, Tensor], what: str) -> dict[Group, Tensor]:
    if world.size == 1 or not tensors:
        return tensors
    total = world.sum(torch.cat([tensor.flatten() for tensor in tensors.values()]), what)
    parts = total.split([tensor.numel() for tensor in tensors.values()])
    return {group: part.view_as(tensor) for (group, tensor), part in zip(tensors.items(), parts, strict=True)}
