"""A mean over seeds, with its 95% interval."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Interval(NamedTuple):
    mean: float
    half_width: float

    def __format__(self, spec: str) -> str:
        """`f"{interval:+.2f}"` gives "+0.12 ± 0.03"."""
        return f"{self.mean:{spec}} ± {self.half_width:{spec.lstrip('+')}}"


def mean_interval(values: Iterable[float]) -> Interval:
    """Student's t, for one value a seed. To compare two arms, pass each seed's difference."""
    sample = np.array(list(values), dtype=float)
    if len(sample) < 2:
        raise ValueError(f"An interval needs at least 2 values, and found {len(sample)}.")
    standard_error = sample.std(ddof=1) / np.sqrt(len(sample))
    return Interval(float(sample.mean()), float(stdtrit(len(sample) - 1, 0.975) * standard_error))
