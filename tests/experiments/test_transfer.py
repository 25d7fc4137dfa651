import numpy as np
import pytest
from scipy.stats import spearmanr

from experiments.transfer_tables import (
    between_seeds,
    difference,
    finds_harm,
    jackknife,
    pooled,
    ranking_table,
    verdict_table,
    within_sources,
    within_targets,
)


def noise(seed, tasks=8):
    return np.where(np.eye(tasks), np.nan, np.random.default_rng(seed).normal(size=(tasks, tasks)))


def test_the_correlation_is_spearmans_on_the_pairs_that_count():
    predictor, gains = np.nan_to_num(noise(0)).round(), noise(1)
    others = ~np.isnan(gains)
    assert pooled(predictor, gains) == pytest.approx(spearmanr(predictor[others], gains[others]).statistic)
    assert pooled(np.ones((8, 8)), gains) == 0


def test_knowing_which_targets_move_easily_ranks_no_sources():
    ease = 100.0 * np.arange(8)
    predictor, gains = ease - noise(0), ease + noise(0)
    assert pooled(predictor, gains) > 0.9
    assert within_sources(predictor, gains) == pytest.approx(1)
    assert within_targets(predictor, gains) == pytest.approx(-1)


def test_the_jackknife_of_a_mean_over_tasks_is_students_interval():
    assert jackknife(lambda m: m.diagonal().mean(), np.diag([1.0, 2, 3, 4, 5])) == pytest.approx((3, 1.963243))


def test_intervals_hold_where_pairs_share_their_tasks_effects():
    random, misses, misses_by_pairs = np.random.default_rng(0), 0, 0
    for seed in range(100):
        size, strength = random.normal(size=(2, 8, 1))
        predictor, gains = size + size.T, strength + 0.3 * noise(seed)
        mean, half_width = jackknife(within_targets, predictor, gains)
        misses += abs(mean) > half_width
        misses_by_pairs += spearmanr(predictor[~np.isnan(gains)], gains[~np.isnan(gains)]).pvalue < 0.05
    assert misses <= 10
    assert misses_by_pairs >= 15  # where 5 are allowed


def test_differences_are_paired_and_seeds_predict_each_other():
    assert difference(within_targets, noise(0), 2 * noise(0), noise(1)) == (0, 0)
    assert between_seeds(within_targets, np.stack([noise(0), -noise(0)])) == pytest.approx((-1, 0))


def test_harm_is_found_by_low_values():
    gains = noise(0)
    assert [finds_harm(predictor, gains) for predictor in (gains, -gains, np.ones((8, 8)))] == [1, 0, 0.5]
    assert np.isnan(finds_harm(gains, abs(gains)))


@pytest.mark.parametrize(("known", "column"), [(([0, 1], [1, 0]), 2), (np.s_[5, :], 3)])
def test_the_table_shows_a_result_that_hangs_on_one_pair_or_one_task(known, column):
    predictor = np.zeros((8, 8))
    predictor[known] = 1
    gains = np.nan_to_num(noise(0)) + 100 * predictor
    table = ranking_table({"Mine": predictor}, np.stack([gains, gains]), related=(0, 1), outsider=5)
    cells = table.splitlines()[2].strip("| ").replace("*", "").split(" | ")
    assert float(cells[1].split()[0]) > 0.1
    assert cells[column] == "+0.00 ± 0.00"


def test_verdicts_are_counted_by_ordered_pair_without_a_tasks_own_gain():
    verdicts = np.array([["", "agree", "conflict"], ["agree", "", "agree"], ["conflict", "agree", ""]])
    gains = np.ones((2, 3, 3))
    gains[:, 0, 2] = gains[0, 1, 0] = -1
    assert verdict_table(verdicts, gains).splitlines()[2:] == ["| agree | 3 | 0 | 1 |", "| conflict | 1 | 1 | 0 |"]
