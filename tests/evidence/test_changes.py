"""Paired intervals, on simulated examples whose true change is known."""

import math

import numpy as np
import pytest

from polymoe.evidence.changes import MIN_EXAMPLES, ExampleScores, paired_change


def losses(random, size):
    """Lengths and difficulties vary widely. Short examples gain more, so the mean over targets is not theirs."""
    counts = np.ceil(random.lognormal(3, 1, size))
    before = counts * random.lognormal(0.5, 0.6, size)
    return before, before - 1 + counts * 0.1 * random.standard_t(4, size) + random.normal(size=size), counts


@pytest.mark.parametrize("size", [MIN_EXAMPLES, 20, 200])
def test_a_loss_interval_covers_the_truth_19_times_in_20(size):
    random = np.random.default_rng(0)
    truth = -1 / losses(random, 1_000_000)[2].mean()
    changes = [paired_change(*losses(random, size)) for _ in range(2000)]
    assert 0.93 <= np.mean([change.low <= truth <= change.high for change in changes]) <= 0.975


@pytest.mark.parametrize("size", [MIN_EXAMPLES, 20, 200])
@pytest.mark.parametrize(("gained", "lost"), [(0.02, 0.02), (0.2, 0.2), (0.05, 0.15), (0.6, 0)])
def test_an_interval_of_right_answers_covers_the_truth(size, gained, lost):
    flips = np.random.default_rng(0).choice([1, -1, 0], (1000, size), p=[gained, lost, 1 - gained - lost])
    changes = [paired_change(row == -1, row == 1) for row in flips]
    assert np.mean([change.low <= gained - lost <= change.high for change in changes]) >= 0.93


def test_pairing_finds_a_change_that_is_far_smaller_than_the_spread_of_the_examples():
    before, _, counts = losses(random := np.random.default_rng(0), 50)
    change = paired_change(before, before + counts * random.normal(0.02, 0.02, 50), counts)
    assert change.before == pytest.approx(before.sum() / counts.sum())
    assert 0 < change.low < change.difference < change.high < 0.04
    assert not paired_change(before, before, counts).is_clear


def test_a_few_answers_that_flip_alike_prove_nothing():
    assert not paired_change(np.zeros(50), np.arange(50) < 4).is_clear
    assert paired_change(np.zeros(50), np.arange(50) < 10).is_clear


def test_where_there_is_no_interval():
    ones, scores = np.ones(8), ExampleScores("a", np.arange(8.0), np.ones(8))
    for change in (
        paired_change([2, 2], [1, 1], [1, 1]),
        paired_change([], [], []),
        paired_change(ones, 2 * ones, np.arange(8) < MIN_EXAMPLES - 1),
        paired_change(ones, np.full(8, math.inf), ones),
        scores.change_to(ExampleScores("other tokens", np.arange(8.0) + 1, ones)),
    ):
        assert not change.has_interval
        assert not change.is_clear
    assert scores.change_to(scores._replace(values=np.arange(8.0) + 1)).is_clear
