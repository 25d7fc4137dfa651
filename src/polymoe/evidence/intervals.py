"""Estimates de-biased cosines with their intervals, and gives verdicts that control false discoveries.

A cosine is a ratio A / S: the pair's mean product over the geometric mean of the two tasks' squared norms. Both are
noisy, so the interval is Fieller's (1954): every r for which A - r·S could be zero. Variances come from leaving out one
block of steps at a time.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from polymoe.evidence.sums import Array

CONFIDENCE = 0.95
FALSE_DISCOVERY_RATE = 0.05
MIN_BLOCKS = 4
# An interval wider than this rules out too little to be called "no clear effect".
MAX_CLEAR_WIDTH = 1.0

CONFLICT, AGREEMENT, NO_CLEAR_EFFECT, NOT_ENOUGH_DATA = range(4)
VERDICTS = ("conflict", "agreement", "no clear effect", "not enough data")


class Cosines(NamedTuple):
    """Each is [C, P]. `p_value` is one-sided, toward the cosine's sign, and NaN where there is no test."""

    cosine: Array
    low: Array
    high: Array
    p_value: Array


@np.errstate(divide="ignore", invalid="ignore")
def estimate_cosines(products_BCP: Array, weights_BP: Array, num_tasks: int) -> Cosines:
    first, second = np.triu_indices(num_tasks)
    (diagonal,) = np.nonzero(first == second)

    # A pair's norms come from the blocks that had both tasks. One task may go on alone, with gradients of another size.
    has_both_BP = weights_BP > 0
    mean_CP, shift_BCP, _ = _mean(products_BCP, weights_BP)
    (first_CP, first_shift_BCP, first_blocks_P), (second_CP, second_shift_BCP, second_blocks_P) = (
        _mean(products_BCP[..., square] * has_both_BP[:, None], weights_BP[:, square] * has_both_BP)
        for square in (diagonal[first], diagonal[second])
    )

    scale_CP = np.sqrt(np.where((first_CP > 0) & (second_CP > 0), first_CP * second_CP, np.nan))
    # From here on, everything is in units of S.
    cosine_CP, shift_BCP = mean_CP / scale_CP, shift_BCP / scale_CP
    scale_shift_BCP = (first_shift_BCP / first_CP + second_shift_BCP / second_CP) / 2
    variance, covariance, scale_variance = (
        np.einsum("bcp,bcp->cp", left, right)
        for left, right in ((shift_BCP, shift_BCP), (shift_BCP, scale_shift_BCP), (scale_shift_BCP, scale_shift_BCP))
    )

    blocks_P = np.minimum(first_blocks_P, second_blocks_P)
    freedom_P = np.where(blocks_P >= MIN_BLOCKS, blocks_P - 1, np.nan)
    quantile_P = stdtrit(freedom_P, (1 + CONFIDENCE) / 2) ** 2
    a, b = 1 - quantile_P * scale_variance, cosine_CP - quantile_P * covariance
    root = np.sqrt((b**2 - a * (cosine_CP**2 - quantile_P * variance)).clip(min=0))
    is_bounded = a > 0
    p_value_CP = stdtr(freedom_P, -np.abs(cosine_CP) / np.sqrt(variance))
    return Cosines(
        cosine_CP.clip(-1, 1),
        np.where(is_bounded, (b - root) / a, -1).clip(-1, 1),
        np.where(is_bounded, (b + root) / a, 1).clip(-1, 1),
        np.where(is_bounded & (first != second), p_value_CP, np.nan),
    )


def _mean(sums_BCP: Array, weights_BP: Array) -> tuple[Array, Array, Array]:
    """Returns it with its jackknife shifts, whose squares add up to its variance, and the number of blocks in it."""
    total_P, blocks_P = weights_BP.sum(axis=0), np.count_nonzero(weights_BP, axis=0)
    mean_CP = sums_BCP.sum(axis=0, dtype=np.float64) / total_P
    shift_BCP = (mean_CP * weights_BP[:, None] - sums_BCP) / (total_P - weights_BP)[:, None]
    return mean_CP, shift_BCP * np.sqrt(1 - 1 / blocks_P), blocks_P


def decide(cosines: Cosines, rate: float) -> Array:
    """Gives a verdict for each of one family's cells. Conflicts and agreements each get half of `rate`, in separate
    tests: tested together, many true agreements would lower the bar for false conflicts."""
    is_tested = np.isfinite(cosines.p_value)
    is_narrow = is_tested & (cosines.high - cosines.low <= MAX_CLEAR_WIDTH)
    verdicts = np.where(is_narrow, NO_CLEAR_EFFECT, NOT_ENOUGH_DATA).astype(np.int8)
    for verdict, has_sign in ((CONFLICT, cosines.high < 0), (AGREEMENT, cosines.low > 0)):
        candidates = is_tested & has_sign
        threshold = _discovery_threshold(cosines.p_value[candidates], int(is_tested.sum()), rate / 2)
        verdicts[candidates & (cosines.p_value <= threshold)] = verdict
    return verdicts


def _discovery_threshold(p_values: Array, num_tests: int, rate: float) -> float:
    """This follows Benjamini and Hochberg (1995). Tests that are left out of `p_values` count as having failed."""
    ordered = np.sort(p_values)
    return ordered[ordered * num_tests <= rate * np.arange(1, len(ordered) + 1)].max(initial=-1.0)
