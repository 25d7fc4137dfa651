"""What the two modes have in common: they add up each half's gradient on a unit, and give the Gram matrix."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from polymoe.monitor.catalog import Slot


class Sums(Protocol):
    """Tensors are fp32 and may be kept. Calls for different cells may come from different threads at once."""

    def add_product(self, slot: Slot, cell: int, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        """Rows are sorted by half. A half's gradient is `left.T @ right` over its rows."""

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        """Single rows of the gradient, as an embedding has them."""

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        """One half's gradient, for all cells."""

    def gram(self) -> Tensor:
        """[C, G, G]"""
