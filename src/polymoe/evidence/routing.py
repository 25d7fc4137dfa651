"""Counts how often each task chooses each expert, over windows of steps, and derives statistics from that."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import entr

from polymoe.evidence.sums import Array

WINDOWS = (100, 1_000, 10_000, 100_000)
# A window's start moves in this many jumps to its length, so it covers between 90% and all of its steps.
_JUMPS = 10


@dataclass(frozen=True, eq=False)
class Routing:
    """Describes one layer's choices. Entropies and divergences are in nats. A task without tokens has NaN.

    Tasks are described by their own tokens. The load, the imbalance and the idle experts include the common prefix.
    """

    half_counts: Array  # [T, 2, E]
    prefix_counts: Array | int = 0  # [E], of all tasks together

    @cached_property
    def counts(self) -> Array:
        """[T, E]"""
        return self.half_counts.sum(axis=1)

    @cached_property
    def frequency(self) -> Array:
        """[T, E]: each expert's share of a task's choices."""
        return _shares(self.counts)

    @cached_property
    def entropy(self) -> Array:
        """[T]"""
        return _entropy(self.frequency)

    @cached_property
    def divergence(self) -> Array:
        """[T, T]: Jensen-Shannon."""
        (present,) = np.nonzero(self.counts.any(axis=1))
        first, second = (present[side] for side in np.triu_indices(len(present)))
        mixed = _entropy((self.frequency[first] + self.frequency[second]) / 2)
        divergence_TT = np.full((len(self.counts),) * 2, np.nan)
        pairs = (mixed - (self.entropy[first] + self.entropy[second]) / 2).clip(min=0)
        divergence_TT[first, second] = divergence_TT[second, first] = pairs
        return divergence_TT

    @cached_property
    def noise_floor(self) -> Array:
        """[T, T]: the divergence that sampling alone gives. Between two samples of one task it is proportional to
        1/n + 1/m, so the divergence between a task's halves yields its own term."""
        shares_T2E = _shares(self.half_counts)
        halves_T = (_entropy(shares_T2E.mean(axis=1)) - _entropy(shares_T2E).mean(axis=1)).clip(min=0)
        term_T = halves_T * _shares(self.half_counts.sum(axis=2)).prod(axis=1)
        return term_T[:, None] + term_T

    @cached_property
    def wasserstein(self) -> Array:
        """[T, T]: the summed distance between cumulative frequencies. It depends on the order of the experts."""
        cumulative_TE = self.frequency.cumsum(axis=1)
        return np.abs(cumulative_TE[:, None] - cumulative_TE).sum(axis=2)

    @property
    def load(self) -> Array:
        """[E]: each expert's share of all choices."""
        return _shares(self.counts.sum(axis=0) + self.prefix_counts)

    @property
    def imbalance(self) -> float:
        """The busiest expert's load over the mean."""
        return float(self.load.max() * len(self.load))

    @property
    def idle_experts(self) -> int:
        return int((self.counts.sum(axis=0) + self.prefix_counts == 0).sum())


@np.errstate(invalid="ignore")
def _shares(counts: Array) -> Array:
    return counts / counts.sum(axis=-1, keepdims=True)


def _entropy(shares: Array) -> Array:
    return entr(shares).sum(axis=-1)


class RoutingWindows:
    """Keeps a running total, and its values where a window may start. All layers' experts lie side by side."""

    def __init__(self, *shape: int) -> None:
        self.num_steps = 0
        self._total = np.zeros(shape, np.int64)
        self._earlier = {0: self._total}

    def add(self, counts: Array) -> None:
        self.num_steps += 1
        self._total = self._earlier[self.num_steps] = self._total + counts
        self._earlier = {step: total for step, total in self._earlier.items() if self._may_start_window(step)}

    def _may_start_window(self, step: int) -> bool:
        return step == 0 or any(step % (size // _JUMPS) == 0 and self.num_steps - step <= size for size in WINDOWS)

    def window(self, size: int | None) -> tuple[int, Array]:
        """Returns the number of steps that it covers, and their counts."""
        start = min(step for step in self._earlier if size is None or self.num_steps - step <= size)
        return self.num_steps - start, self._total - self._earlier[start]

    def arrays(self) -> dict[str, Array]:
        totals = self._earlier | {self.num_steps: self._total}
        return {"steps": np.array(list(totals)), "totals": np.stack(list(totals.values()))}

    def restore(self, saved: Mapping[str, Array]) -> None:
        totals = dict(zip(saved["steps"].tolist(), saved["totals"].copy(), strict=True))
        if saved["totals"].shape[1:] != self._total.shape:
            raise ValueError("counts of another shape")
        self.num_steps = max(totals)
        self._total = totals[self.num_steps]
        self._earlier = {step: total for step, total in totals.items() if self._may_start_window(step)}
