"""What the experiments over seeds share: a mean with its 95% interval, its tables, and the command line."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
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


def bold_if_clear(interval: Interval, spec: str, chance: float = 0.0) -> str:
    """It is bold if the interval leaves out chance."""
    return f"**{interval:{spec}}**" if abs(interval.mean - chance) > interval.half_width else f"{interval:{spec}}"


def difference(by_seed: Iterable[float]) -> str:
    return bold_if_clear(mean_interval(by_seed), "+.3f")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def seeds_and_output(description: str | None, output: str) -> tuple[int, Path]:
    """Reads them from an experiment's command line."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path(output), help="for every seed's figures")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds: found {arguments.seeds}. An interval needs at least 2.")
    return arguments.seeds, arguments.output
