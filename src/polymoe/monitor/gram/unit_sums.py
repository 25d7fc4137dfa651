"""Both modes have this interface. They add up each half's gradient on a unit, and give the Gram matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from polymoe.monitor.catalog import Slot

BLOCK, PRODUCT, ROWS = range(3)


class GradientChunk(NamedTuple):
    """A chunk is part of a gradient, on its way to another rank."""

    kind: int
    start: int  # where a block begins
    counts_G: Sequence[int]  # each half's rows in a product; whether it is in a block
    values_V: Tensor


def as_blocks(sums_GV: Tensor, start: int, limit: int) -> Iterator[GradientChunk]:
    """Leaves out the halves that have no gradient here, such as those of other ranks' tasks."""
    is_present_G = sums_GV.any(dim=1).bool().tolist()
    if halves := [half for half, is_present in enumerate(is_present_G) if is_present]:
        width = max(limit // len(halves), 1)
        for first in range(0, sums_GV.shape[1], width):
            yield GradientChunk(BLOCK, start + first, is_present_G, sums_GV[halves, first : first + width].flatten())


def add_block(sums_GV: Tensor, block: GradientChunk) -> None:
    halves = [half for half, is_present in enumerate(block.counts_G) if is_present]
    values = block.values_V.view(len(halves), -1).to(sums_GV.device)
    sums_GV[halves, block.start : block.start + values.shape[1]] += values


class UnitSums(Protocol):
    """Tensors are fp32 and may be kept. Calls for different cells may come from different threads at once."""

    def add_product(self, slot: Slot, cell: int, left_RO: Tensor, right_RI: Tensor, counts_G: Sequence[int]) -> None:
        """Rows are sorted by half. A half's gradient is `left.T @ right` over its rows."""

    def add_rows(self, slot: Slot, half_R: Tensor, row_R: Tensor, values_RI: Tensor) -> None:
        """Adds single rows of the gradient, as an embedding has them."""

    def add_whole(self, slot: Slot, half: int, gradient_COI: Tensor) -> None:
        """Adds one half's gradient, for all cells."""

    def gram(self) -> Tensor:
        """Returns [C, G, G]."""

    def piece_sizes(self) -> list[int]:
        """Counts the values in each piece of one half's gradient. The pieces' Gram matrices add up to their cells'."""

    def pop_chunks(self, piece: int, limit: int) -> Iterator[GradientChunk]:
        """Yields a piece in chunks of about `limit` values at most. The piece is zero afterwards."""

    def add_chunk(self, piece: int, chunk: GradientChunk) -> None:
        """Adds a chunk from another rank."""
