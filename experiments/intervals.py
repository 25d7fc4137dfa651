"""A mean over seeds with its 95% interval, and tables of such means."""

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


def difference(by_seed: Iterable[float]) -> str:
    """It is bold if its interval leaves out 0."""
    interval = mean_interval(by_seed)
    return f"**{interval:+.3f}**" if abs(interval.mean) > interval.half_width else f"{interval:+.3f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])
