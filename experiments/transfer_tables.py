"""How well predictors rank what training on one task does to another. Every matrix is [source, target].

A pair that does not count is NaN. Pairs that share a task are not independent, so intervals leave out whole tasks.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from experiments.intervals import Interval, bold_if_clear, markdown, mean_interval

Matrix = NDArray[np.float64]
Statistic = Callable[[Matrix, Matrix], float]  # of a predictor and the gains


def pooled(predictor: Matrix, gains: Matrix) -> float:
    """Spearman's correlation. It is 0 for a predictor that tells no pairs apart."""
    counted = ~np.isnan(gains)
    first, second = (rankdata(values[counted]) - (counted.sum() + 1) / 2 for values in (predictor, gains))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def within_targets(predictor: Matrix, gains: Matrix) -> float:
    """The mean over targets of how well their sources are ranked."""
    return float(np.mean([pooled(*columns) for columns in zip(predictor.T, gains.T, strict=True)]))


def within_sources(predictor: Matrix, gains: Matrix) -> float:
    return within_targets(predictor.T, gains.T)


def finds_harm(predictor: Matrix, gains: Matrix) -> float:
    """The chance that a pair that got worse has a lower predictor than one that did not. Guessing has 0.5."""
    signs = np.sign(predictor[gains >= 0][:, None] - predictor[gains < 0])
    return float(signs.mean() + 1) / 2 if signs.size else np.nan


def without(task: int, matrix: Matrix) -> Matrix:
    return np.delete(np.delete(matrix, task, axis=-1), task, axis=-2)


def jackknife(statistic: Callable[..., float], *matrices: Matrix) -> Interval:
    """Leaves out each task in turn, as a source and as a target."""
    count = matrices[0].shape[-1]
    values = [statistic(*(without(task, matrix) for matrix in matrices)) for task in range(count)]
    return Interval(statistic(*matrices), (count - 1) * mean_interval(values).half_width)


def difference(statistic: Statistic, first: Matrix, second: Matrix, gains: Matrix) -> Interval:
    return jackknife(lambda a, b, gains: statistic(a, gains) - statistic(b, gains), first, second, gains)


def between_seeds(statistic: Statistic, gains_by_seed: Matrix) -> Interval:
    """One seed's gains are the predictor of another's."""

    def mean(seeds: Matrix) -> float:
        return float(np.mean([(statistic(a, b) + statistic(b, a)) / 2 for a, b in combinations(seeds, 2)]))

    return jackknife(mean, gains_by_seed)


def changes_table(tasks: Sequence[str], before: Matrix, gains_by_seed: Matrix) -> str:
    rows = [
        [task, *(f"{-100 * gain:+.0f}" for gain in row)]
        for task, row in zip(tasks, gains_by_seed.mean(axis=0), strict=True)
    ]
    start = ["Loss at the start", *(f"{loss:.2f}" for loss in before)]
    return markdown(["Change in loss, %, after training on", *tasks], [*rows, start])


def ranking_table(
    predictors: Mapping[str, Matrix], gains_by_seed: Matrix, related: tuple[int, int], outsider: int
) -> str:
    """The first column is the main result. Two others repeat it without a related pair, and without one task."""
    others = np.where(np.eye(gains_by_seed.shape[-1], dtype=bool), np.nan, gains_by_seed)
    unrelated = others.copy()
    unrelated[:, related, related[::-1]] = np.nan
    fewer = {name: without(outsider, predictor) for name, predictor in predictors.items()}
    columns = {
        "Within a target": _column(within_targets, predictors, others),
        "Without the related pair": _column(within_targets, predictors, unrelated),
        "Chat tasks only": _column(within_targets, fewer, without(outsider, others)),
        "Within a source": _column(within_sources, predictors, others),
        "Pooled": _column(pooled, predictors, others),
        "Finds harm": _column(finds_harm, predictors, others, chance=0.5),
    }
    labels = [*predictors, *(f"{a} − {b.lower()}" for a, b in combinations(predictors, 2)), "Another seed"]
    return markdown(["Predictor", *columns], zip(labels, *columns.values(), strict=True))


def verdict_table(verdicts: NDArray[np.str_], gains_by_seed: Matrix) -> str:
    outcomes = {
        "Loss fell in every seed": (gains_by_seed > 0).all(axis=0),
        "Rose in every seed": (gains_by_seed < 0).all(axis=0),
    }
    outcomes["Mixed"] = ~np.any(list(outcomes.values()), axis=0)
    others = ~np.eye(len(verdicts), dtype=bool)
    rows = [
        [verdict, *(str((outcome & others & (verdicts == verdict)).sum()) for outcome in outcomes.values())]
        for verdict in np.unique(verdicts[others])
    ]
    return markdown(["Verdict", *outcomes], rows)


def _column(
    statistic: Statistic, predictors: Mapping[str, Matrix], gains_by_seed: Matrix, chance: float = 0.0
) -> list[str]:
    gains = gains_by_seed.mean(axis=0)
    return [
        *(_cell(jackknife(statistic, predictor, gains), chance) for predictor in predictors.values()),
        *(_cell(difference(statistic, a, b, gains), 0.0) for a, b in combinations(predictors.values(), 2)),
        _cell(between_seeds(statistic, gains_by_seed), chance),
    ]


def _cell(interval: Interval, chance: float) -> str:
    """It is bold if the interval leaves out chance. There is no interval if all harm involves one task."""
    if np.isnan(interval.half_width):
        return "" if np.isnan(interval.mean) else f"{interval.mean:+.2f}"
    return bold_if_clear(interval, "+.2f", chance)
