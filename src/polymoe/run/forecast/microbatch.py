"""Decides what `train.microbatch_tokens: auto` comes to."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from polymoe.config import Config
from polymoe.data import TokenStore
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.run.forecast.passes import PassEstimate
from polymoe.run.placement import Placement
from polymoe.run.train.batches import CPU_MICROBATCH_TOKENS

_SMALLEST, _MULTIPLE = 256, 128
# Each pass costs the host the same, so halves smaller than this are not made just to be paired.
_SMALLEST_TO_PAIR = 1024
# The estimate is multiplied by these on an accelerator, which has no swap to fall back on. A size that a run has used
# gets the lower one, so that a little less free memory does not change it.
MARGIN, _MARGIN_TO_KEEP = 1.5, 1.25


@dataclass(frozen=True)
class MicrobatchSizes:
    """The sizes that suit a job, and what they take."""

    estimate: PassEstimate
    placement: Placement
    stores: Sequence[TokenStore]  # of the examples that are packed
    step_tokens: int  # over all ranks
    needs_gradients: bool = True
    pairs: bool = False

    def choose(self, room: float, kept: int | None = None) -> int:
        """Returns the largest that fits into a rank's `room`, or the size that a run has `kept` while that fits."""
        on_cpu = self.placement.device.type == "cpu"
        if kept is not None and self._size(kept) * (1 if on_cpu else _MARGIN_TO_KEEP) <= room:
            return kept
        # The longest example takes its memory anyway, so smaller microbatches would save none.
        enough = max(_SMALLEST, self._longest)
        chosen = next(
            tokens
            for tokens in self._largest_first()
            if tokens <= enough or self._size(tokens) * (1 if on_cpu else MARGIN) <= room
        )
        return min(chosen, kept or chosen)

    @cached_property
    def _longest(self) -> int:
        return max(int(store.lengths.max(initial=1)) for store in self.stores)

    def _size(self, tokens: int) -> float:
        ranks, longest = self.placement.data_ranks, self._longest
        most = min(self.step_tokens, math.ceil(self.step_tokens / ranks) + longest)
        return self.estimate.total(min(tokens, most), longest, self.needs_gradients)

    def _largest_first(self) -> Iterator[int]:
        """Divides a rank's share of a step into more and more equal parts, without end."""
        if self.placement.device.type == "cpu":
            yield from (CPU_MICROBATCH_TOKENS >> halvings for halvings in count())
        share = self.step_tokens / self.placement.data_ranks
        # Examples are not cut, so ranks and parts are uneven by about one. Without room for it, a further part follows.
        usual = max((store.lengths.mean() for store in self.stores if len(store)), default=0)
        for parts in count(2 if self.pairs and share >= 2 * _SMALLEST_TO_PAIR else 1):
            tokens = min(share / parts + min(usual, share / parts), self.step_tokens)
            yield math.ceil(tokens / _MULTIPLE) * _MULTIPLE


def pairs_passes(config: Config) -> bool:
    """Says whether a run overlaps one microbatch's forward pass with another's backward pass."""
    overlap = Overlap(config.parallel.overlap, config.parallel.shard, "parallel.overlap")
    return (
        max(config.parallel.experts, config.parallel.tensor) > 1
        and overlap.uses("paired")
        and not config.train.recompute
    )
