"""Works out the memory that a measured step would keep, in exact mode or with a sketch."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from polymoe.monitor.capture.layers import known_weights
from polymoe.monitor.catalog import Catalog, Unit
from polymoe.monitor.gram.accumulator import is_sketched

_MIN_BUCKETS = 256
_FP32_BYTES = 4


class StepSize(NamedTuple):
    tasks: int
    tokens: int
    choices: int  # experts for each token
    has_prefix: bool = False  # which has sums of its own, but adds no rows

    @property
    def halves(self) -> int:
        return 2 * self.tasks * (1 + self.has_prefix)


def kept_bytes(catalog: Catalog, step: StepSize, buckets: int | None, units: Collection[Unit]) -> int:
    """It assumes even routing, which needs the most, and one process, so that the mode never depends on the ranks."""
    factored = {weight for module in catalog.traced for weight in known_weights(module)}

    def values(unit: Unit) -> float:
        halves = step.halves * (unit.num_cells if unit.local is None else unit.local.total)
        if buckets is not None and is_sketched(unit, buckets):
            return halves * buckets
        total = 0.0
        for slot in unit.slots:
            by_kernel = slot.weight not in catalog.traced_weights
            rows = step.tokens * step.choices if by_kernel else step.tokens if slot.weight in factored else float("inf")
            total += min(halves * slot.num_out * slot.num_in, rows * (slot.num_out + slot.num_in))
        return total

    return round(_FP32_BYTES * sum(map(values, units)))


def most_buckets(bytes_with: Callable[[int], int], buckets: int, budget: float) -> int:
    while buckets // 2 >= _MIN_BUCKETS and bytes_with(buckets) > budget:
        buckets //= 2
    return buckets
