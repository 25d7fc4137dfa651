"""Checks that the tasks' gradients add up to the one that autograd found.

Whatever reaches a weight by a path that the monitor did not see is missing from the sum. Both sides are multiplied by
one vector of random signs, so the check keeps a column of each weight and not a copy.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from polymoe.kernels.devices import to_device
from polymoe.monitor.catalog import Slot
from polymoe.monitor.transfer import to_host
from polymoe.ranks.collectives import Ranks

# Several times the rounding of bf16.
_TOLERANCE = 0.03


@lru_cache(maxsize=256)
def _probe(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) * 2 - 1
    return to_device(signs.to(dtype), device)


def _probed(matrices: Tensor) -> Tensor:
    return matrices @ _probe(matrices.shape[-1], matrices.device, matrices.dtype)


def _norm(values: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(values, dim=dim, dtype=torch.promote_types(values.dtype, torch.float32)).float()


class Audit:
    """A weight's residual is judged by its scale: half the norm of each of its terms, plus their floors."""

    def __init__(self) -> None:
        self._residuals: dict[Slot, Tensor] = {}
        self._scales: dict[Slot, float] = {}
        self._unread: dict[torch.device, list[tuple[Slot, float, Tensor]]] = {}  # parts of scales, with their factors
        self._differentiated: dict[Slot, None] = {}

    def attributed_product(self, slot: Slot, left_RO: Tensor, right_RI: Tensor) -> None:
        probed_R = _probed(right_RI)
        # Rows may cancel, as in a key's bias, and rounding follows their own size.
        self._add(slot, (probed_R @ left_RO)[None], _norm(_norm(left_RO, dim=1) * probed_R))

    def attributed_rows(self, slot: Slot, row_R: Tensor, values_RI: Tensor) -> None:
        probed_R = _probed(values_RI)
        self._add(slot, probed_R.new_zeros(1, slot.num_out).index_add_(1, row_R, probed_R[None]), _norm(probed_R))

    def attributed_whole(self, slot: Slot, gradient_COI: Tensor, floor: Tensor | None = None) -> None:
        self._add(slot, _probed(gradient_COI), floor)

    def differentiated(self, slot: Slot, gradient: Tensor) -> None:
        with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
            # Rounding follows the gradient's own size, also where the signs happen to cancel on all its rows.
            self._add(slot, _probed(slot.matrices(dense := slot.whole(gradient))), None, sign=-1, size=_norm(dense))
        self._differentiated[slot] = None

    def _add(
        self, slot: Slot, probed_CO: Tensor, floor: Tensor | None, sign: int = 1, size: Tensor | None = None
    ) -> None:
        unread = self._unread.setdefault(probed_CO.device, [])
        unread.append((slot, 0.5, _norm(probed_CO) if size is None else size))
        if floor is not None:
            unread.append((slot, 1.0, floor))
        if slot in self._residuals:
            self._residuals[slot].add_(probed_CO, alpha=sign)
        else:
            self._residuals[slot] = probed_CO.float() if sign > 0 else -probed_CO.float()

    def _read(self) -> None:
        """Brings everything to the host, which waits once."""
        unread, self._unread = self._unread, {}
        stacked = {device: torch.stack([part for _, _, part in parts]) for device, parts in unread.items()}
        found = to_host(stacked | self._residuals)
        self._residuals = {slot: found[slot] for slot in self._residuals}
        for device, parts in unread.items():
            for (slot, factor, _), value in zip(parts, found[device].tolist(), strict=True):
                self._scales[slot] = self._scales.get(slot, 0.0) + factor * value

    def sum_over(self, world: Ranks, slots: Sequence[Slot]) -> None:
        """A rank with hardly any tokens must not be judged by its own small gradient."""
        self._read()
        parts: list[Tensor] = []
        for slot in slots:
            zero_CO = torch.zeros(slot.unit.num_cells, slot.num_out, dtype=torch.float32, device="cpu")
            scale_and_use = zero_CO.new_tensor([self._scales.get(slot, 0.0), slot in self._differentiated])
            parts += [self._residuals.get(slot, zero_CO).flatten(), scale_and_use]
        totals = world.sum(torch.cat(parts), "the monitor's audit").split([len(part) for part in parts])
        self._differentiated = {}
        for slot, residual, scale_and_use in zip(slots, totals[::2], totals[1::2], strict=True):
            self._residuals[slot], (self._scales[slot], num_users) = residual, scale_and_use.tolist()
            if num_users:
                self._differentiated[slot] = None

    def unexplained(self) -> list[str]:
        """A gradient that is not finite passes: the loss scaler is about to skip that step."""
        self._read()
        slots = self._differentiated
        return [slot.name for slot in slots if self._residuals[slot].norm() > _TOLERANCE * self._scales[slot]]
