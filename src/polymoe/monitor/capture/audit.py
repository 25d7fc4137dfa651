"""Checks that the tasks' gradients add up to the one that autograd found.

Whatever reaches a weight by a path that the monitor did not see is missing from the sum. Both sides are multiplied by
one vector of random signs, so the check keeps a column of each weight and not a copy.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from polymoe.monitor.catalog import Slot
from polymoe.ranks.collectives import Ranks

# Several times the rounding of bf16.
_TOLERANCE = 0.03


@lru_cache(maxsize=256)
def _probe(size: int, device: torch.device) -> Tensor:
    return (torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) * 2 - 1).to(device, torch.float32)


class Audit:
    def __init__(self) -> None:
        self._residuals: dict[Slot, Tensor] = {}
        self._scales: dict[Slot, Tensor] = {}
        self._differentiated: dict[Slot, None] = {}

    def attributed_product(self, slot: Slot, left_RO: Tensor, right_RI: Tensor) -> None:
        probed_R = right_RI @ _probe(slot.num_in, right_RI.device)
        # Rows may cancel, as in a key's bias, and rounding follows their own size.
        self._add(slot, (probed_R @ left_RO)[None], (left_RO.norm(dim=1) * probed_R).norm())

    def attributed_rows(self, slot: Slot, row_R: Tensor, values_RI: Tensor) -> None:
        probed_R = values_RI @ _probe(slot.num_in, values_RI.device)
        self._add(slot, probed_R.new_zeros(1, slot.num_out).index_add_(1, row_R, probed_R[None]), probed_R.norm())

    def attributed_whole(self, slot: Slot, gradient_COI: Tensor, floor: Tensor | float = 0.0) -> None:
        self._add(slot, gradient_COI @ _probe(slot.num_in, gradient_COI.device), floor)

    def differentiated(self, slot: Slot, gradient: Tensor) -> None:
        with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
            gradient_COI = slot.matrices(gradient.to_dense())
            self._add(slot, -(gradient_COI @ _probe(slot.num_in, gradient.device).to(gradient.dtype)).float(), 0.0)
        self._differentiated[slot] = None

    def _add(self, slot: Slot, probed_CO: Tensor, floor: Tensor | float) -> None:
        self._residuals[slot] = self._residuals.get(slot, 0) + probed_CO
        self._scales[slot] = self._scales.get(slot, 0) + probed_CO.norm() / 2 + floor

    def sum_over(self, world: Ranks, slots: Sequence[Slot]) -> None:
        """A rank with hardly any tokens must not be judged by its own small gradient."""
        parts: list[Tensor] = []
        for slot in slots:
            zero_CO = torch.zeros(slot.unit.num_cells, slot.num_out, device=slot.weight.device)
            residual_CO, scale = self._residuals.get(slot, zero_CO), self._scales.get(slot, zero_CO[0, 0])
            parts += [residual_CO.flatten(), scale[None], zero_CO.new_full([1], slot in self._differentiated)]
        message = world.sum(torch.cat([part.to(parts[0]) for part in parts]), "the monitor's audit").cpu()
        totals = message.split([len(part) for part in parts])
        self._residuals, self._scales = (dict(zip(slots, totals[first::3], strict=True)) for first in (0, 1))
        self._differentiated = {slot: None for slot, ranks in zip(slots, totals[2::3], strict=True) if ranks}

    def unexplained(self) -> list[str]:
        """A gradient that is not finite passes: the loss scaler is about to skip that step."""
        slots = list(self._differentiated)
        fails = [self._residuals[slot].norm() > _TOLERANCE * self._scales[slot] for slot in slots]
        return [slot.name for slot, failed in zip(slots, fails, strict=True) if failed]
