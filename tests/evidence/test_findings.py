"""Each sentence says what is so, and no more."""

import numpy as np
import pytest

from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.findings import findings
from polymoe.evidence.history import Group, History
from tests.monitor.synthetic import simulate
from tests.report.folders import moe_groups, small_history, with_prefix

BUDGET = {"steps": 32, "examples": 8, "noise": 1, "seed": 0}


def by_topic(history):
    return {finding.topic: finding for finding in reversed(findings(diagnose(history)))}


def test_each_says_what_follows():
    found = findings(diagnose(small_history()))
    assert len({finding.topic for finding in found}) >= 7
    assert all(finding.follows and finding.figure for finding in found)


@pytest.mark.parametrize(
    ("last", "tie"),
    [([101, 101, 0, 0], "the 5 busiest experts, in 4 layers, each"), ([60, 60, 41, 41], "the 3 busiest")],
)
def test_a_tie_at_the_most_possible_load_is_called_that(last, tie):
    """101 tokens choose two experts each, and 100 in the other half."""
    history, counts_E = History(["a"], moe_groups([4] * 4)), np.array([101, 41, 30, 30] * 3 + last)
    history.add_step(np.stack([counts_E, counts_E - np.tile([1, 1, 0, 0], 4)])[None])
    fact = by_topic(history)["load"].fact
    assert tie in fact
    assert "2.0 times an even share of the tokens. That is the most that is possible" in fact


@pytest.mark.parametrize(("counts", "is_most"), [([600, 300, 200, 100], True), ([596, 304, 200, 100], False)])
def test_the_most_possible_load_is_told_even_if_the_numbers_of_tokens_have_a_common_factor(counts, is_most):
    history = History(["a"], moe_groups([4]))
    history.add_step(np.array([[counts, counts]]))
    assert ("the most that is possible" in by_topic(history)["load"].fact) == is_most


def test_a_single_busiest_expert_is_named():
    history = History(["a"], moe_groups([4]))
    history.add_step(np.array([[[80, 42, 40, 40], [80, 40, 40, 40]]]))
    assert by_topic(history)["load"].fact == (
        "Over 1 step, the busiest expert, number 0 of model.layers.1.mlp.experts, got 1.6 times an even share of the "
        "tokens. No expert was idle."
    )


def test_no_conflict_is_claimed_only_for_the_pairs_that_were_measured():
    means, group = np.eye(4, 16)[None], [Group("l", "layer", 0)]
    assert by_topic(simulate(means, group, **BUDGET))["no conflict"].fact.startswith("No conflict was found between")
    found = by_topic(simulate(means * [[1], [1], [1], [0]], group, tasks=list("abcd"), **BUDGET))
    assert "no conflict" not in found
    assert found["partly known"].fact.startswith("No conflict was found in the 3 of 6 pairs with enough data.")
    assert found["too little data"].fact.endswith("3 of 6 pairs of tasks: a and d; b and d; c and d.")


def test_a_single_expert_is_never_the_clearest_place():
    means = np.tile(np.eye(2, 16), (6, 1, 1))
    means[0, 1], means[5, 1, 0] = means[0, 0], 0.5
    history = simulate(means, [Group("e", "experts", 0, 4), Group("l", "layer", 0), Group("r", "router", 0)], **BUDGET)
    assert diagnose(history)["e"].cosine[0, 0, 1] > 0.99
    fact = by_topic(history)["parts agree"].fact
    assert "agree in 1 of 4 single experts" in fact
    assert "The clearest group is r: cosine +0.4" in fact


def test_a_monitor_that_never_measured_is_not_told_to_lower_its_interval():
    finding = by_topic(small_history(measured=0))["too little data"]
    assert finding.follows == "Give the monitor an `every` from 1 to 30, or run more steps."


def test_the_prefix_is_accounted_for():
    assert by_topic(with_prefix())["prefix"].fact == (
        "Tasks are compared on their own tokens, which follow a common prefix of 54 tokens. That prefix carries 80% of "
        "a task's gradient. With it, a and b have a cosine of +0.80, and without it +0.00."
    )
    history = small_history()
    assert "prefix" not in by_topic(history)
    history.includes_prefix = True
    assert "includes any leading tokens that the tasks share" in by_topic(history)["prefix"].fact


def test_an_interval_that_reaches_far_below_0_is_no_reassurance():
    diagnosis = diagnose(simulate(np.eye(2, 16)[None], [Group("l", "layer", 0)], **BUDGET))
    for low, words in ((-0.1, "none of their intervals reaches below −0.10"), (-0.9, "one is not ruled out for")):
        diagnosis.of_kind("all")[0].low[0, 1] = low
        assert words in next(finding.fact for finding in findings(diagnosis) if finding.topic == "no conflict")
