"""What the ranks tell each other on every step, in one message: their counts, and whether they agree."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from polymoe.errors import UserError
from polymoe.monitor.evidence import Array
from polymoe.parallel.ranks import Ranks


class Tally(NamedTuple):
    examples_T2: Array
    counts_T2E: Array
    weight_T: Array  # an example's factor in the loss
    shares_samples: bool  # between tasks, as in `record_losses`
    has_refusal: bool

    def over(self, world: Ranks, settings: Mapping[str, object]) -> "Tally":
        """All ranks' together. Their `settings` must be equal."""
        examples_T, checksum_P = self.examples_T2.sum(axis=1), np.zeros(world.size)
        checksum_P[world.rank] = zlib.crc32(repr(settings).encode())
        weight_T = np.where(examples_T > 0, self.weight_T, 0) * examples_T
        parts = [self.examples_T2, self.counts_T2E, weight_T, [self.shares_samples, self.has_refusal], checksum_P]
        message = torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.float64))  # exact for any count
        totals = world.sum(message, "the monitor's counts").split([np.size(part) for part in parts])
        examples, counts, weight_T, (shares_samples, has_refusal), checksum_P = (part.numpy() for part in totals)
        if (checksum_P != checksum_P[0]).any():
            require_same(world, settings)
        examples_T2 = examples.astype(np.int64).reshape(-1, 2)
        return Tally(
            examples_T2,
            counts.astype(np.int64).reshape(self.counts_T2E.shape),
            weight_T / examples_T2.sum(axis=1).clip(min=1),
            bool(shares_samples),
            bool(has_refusal),
        )


def require_same(world: Ranks, settings: Mapping[str, object]) -> None:
    first, *others = world.gather(settings, "the monitor's settings")
    for rank, other in enumerate(others, start=1):
        for key in (key for key in first if repr(first[key]) != repr(other[key])):
            raise UserError(
                f"Monitor: found {key}={first[key]!r:.200} on rank 0, but {other[key]!r:.200} on rank {rank}. Make, "
                "restore and finish the monitor in the same way on every rank."
            )
