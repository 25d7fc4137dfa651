"""Gives the change in an eval score a paired interval, from both evaluations' values on the same examples.

The interval says how the change would vary with other examples of the same kind. It knows nothing of other seeds.
N is the number of examples.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from polymoe.evidence.intervals import CONFIDENCE

# Fewer examples all move the same way by chance more than once in twenty.
MIN_EXAMPLES = 6


class Change(NamedTuple):
    """`low` and `high` bound `after - before`. They are NaN where there is no interval."""

    before: float
    after: float
    low: float = math.nan
    high: float = math.nan

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low + self.high)

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0


@np.errstate(divide="ignore", invalid="ignore")
def paired_change(before_N: ArrayLike, after_N: ArrayLike, counts_N: ArrayLike | None = None) -> Change:
    """Compares two ratios of sums, such as each example's summed loss over its number of targets.

    Without counts, each example is right (1) or wrong (0), and the score is the share that is right. The interval is
    Student's, with the variance from leaving out one example at a time.
    """
    before_N, after_N = np.asarray(before_N, np.float64), np.asarray(after_N, np.float64)
    weights_N = np.ones(len(before_N)) if counts_N is None else np.asarray(counts_N, np.float64)
    change = Change(float(before_N.sum() / weights_N.sum()), float(after_N.sum() / weights_N.sum()))
    differences_N, weights_N = (after_N - before_N)[weights_N > 0], weights_N[weights_N > 0]
    if len(weights_N) < MIN_EXAMPLES or not math.isfinite(change.difference):
        return change
    if counts_N is None:
        # One more flip each way (Bonett and Price, 2012), or a few answers that all flip alike would seem certain.
        differences_N, weights_N = np.append(differences_N, [1, -1]), np.append(weights_N, [1, 1])
    total, weight = differences_N.sum(), weights_N.sum()
    error = math.sqrt((len(weights_N) - 1) * np.var((total - differences_N) / (weight - weights_N)))
    # A few long examples may carry most of the targets, so the degrees of freedom go by Kish's effective size.
    freedom = min(weight**2 / np.square(weights_N).sum(), len(weights_N) - 1)
    middle, reach = float(total / weight), float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * error
    limit = 1.0 if counts_N is None else math.inf
    return change._replace(low=max(middle - reach, -limit), high=min(middle + reach, limit))


class ExampleScores(NamedTuple):
    """One score of one task, on each of its eval examples."""

    digest: str  # of all that must be equal for two evaluations to compare, but the model
    values: np.ndarray  # [N]: summed losses, or whether each answer is right
    counts: np.ndarray | None = None  # [N]: for a loss, the targets

    @property
    def mean(self) -> float:
        total = len(self.values) if self.counts is None else int(self.counts.sum())
        return float(self.values.sum()) / total if total else math.nan

    def change_to(self, after: "ExampleScores") -> Change:
        if after.digest != self.digest:
            return Change(self.mean, after.mean)
        return paired_change(self.values, after.values, self.counts)


# By task, and then by the score's name: "loss", and "exact_match" where a task has that.
TaskExamples = dict[str, dict[str, ExampleScores]]
