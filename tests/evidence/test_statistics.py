"""Calibration. The budget is 32 steps of 8 examples a task, each with noise three times the size of its mean."""

import io
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import false_discovery_control
from torch import nn

import polymoe
from polymoe.evidence.diagnosis import diagnose
from polymoe.evidence.findings import findings
from polymoe.evidence.history import Group, History
from polymoe.evidence.intervals import _discovery_threshold
from polymoe.evidence.sums import MAX_BLOCKS, Evidence
from polymoe.monitor.labels import ExampleSplit
from tests.helpers.tiny import tiny_model
from tests.monitor.oracle import TASKS, Text
from tests.monitor.synthetic import one_module, simulate, unit_vectors

BUDGET = {"steps": 32, "examples": 8, "noise": 3}


@cache
def over_seeds(cosine):
    return [diagnose(one_module(cosine, seed=seed, **BUDGET))["m"] for seed in range(200)]


@pytest.mark.parametrize("cosine", [0, 0.3, -0.3, 1])
def test_intervals_cover_the_truth_without_being_idle(cosine):
    low, estimate, high = np.array([(c.low[0, 1], c.cosine[0, 1], c.high[0, 1]) for c in over_seeds(cosine)]).T
    print("covered", cosine, covered := np.mean((low <= cosine) & (cosine <= high)))
    assert covered >= 0.9
    assert np.mean(high - low) < 0.25
    assert estimate.mean() == pytest.approx(cosine, abs=0.02)


@pytest.mark.parametrize(("cosine", "verdict"), [(-0.3, "conflict"), (0.3, "agreement"), (0, "no clear effect")])
def test_verdicts_are_right_in_most_seeds(cosine, verdict):
    print(verdict, right := np.mean([comparison.verdict[0, 1] == verdict for comparison in over_seeds(cosine)]))
    assert right >= 0.8


def test_a_task_that_goes_on_alone_with_smaller_gradients_leaves_the_pairs_cosine_as_it_was():
    history = one_module(0.3, seed=0, steps=8, examples=200, noise=1)
    before, halves_GD = diagnose(history)["m"], np.array([[1.0], [1], [0], [0]])
    for step in range(9, 33):
        history.evidence.add(step, (halves_GD @ halves_GD.T)[None] * 50**2, np.array([[100, 100], [0, 0]]))
    assert before.cosine[0, 1] == pytest.approx(0.3, abs=0.02)
    assert diagnose(history)["m"].cosine[0, 1] == pytest.approx(before.cosine[0, 1], abs=0.005)


@pytest.mark.parametrize("with_agreements", [False, True])
def test_few_reports_with_hundreds_of_cells_claim_a_conflict_where_there_is_none(with_agreements):
    groups = [Group("e", "experts", 0, 40), Group("l", "layer", 0), Group("r", "router", 0)]
    means = np.tile(np.eye(5, 16), (42, 1, 1))
    means[:, :3, 15] = with_agreements
    reports = [findings(diagnose(simulate(means, groups, seed=seed, **BUDGET))) for seed in range(100)]
    claims = np.mean([any(finding.topic == "conflict" for finding in report) for report in reports])
    print("false claims", claims)
    assert claims <= 0.05


@pytest.mark.parametrize("exact", [True, False])
def test_the_whole_path_from_a_model_is_calibrated(exact):
    """A linear loss makes each example's input its gradient. Noise has heavy tails, and tasks are uneven."""
    model, outcomes = nn.Linear(64, 1, bias=False), []
    means = torch.tensor(np.concatenate([unit_vectors(-0.3, 64), np.eye(64)[2:3]])).float()
    for seed in range(30):
        monitor = polymoe.Monitor(model, TASKS, exact, watch=[""], buckets=32, seed=seed)
        for step in range(32):
            task_ids = torch.multinomial(torch.tensor([2.0, 1, 1]), 32, replacement=True)
            x = means[task_ids] + torch.randn(32, 64) * torch.empty(32, 1).exponential_() / 4
            with monitor.record(task_ids, example_ids=32 * step + torch.arange(32)):
                model(x).sum().backward()
            monitor.finish()
        outcomes.append(monitor.diagnosis()[""])
    truth = (means @ means.T).numpy()
    assert np.mean([((c.low <= truth) & (truth <= c.high))[[0, 0, 1], [1, 2, 2]] for c in outcomes]) >= 0.9
    assert np.mean([c.verdict[0, 1] == "conflict" for c in outcomes]) >= 0.8


def test_losses_on_the_same_samples_do_not_agree_through_their_shared_noise():
    model = nn.Linear(64, 1, bias=False)
    monitor = polymoe.Monitor(model, ["a", "b"], exact=True, watch=[""])
    for _ in range(64):
        noise = torch.randn(8, 64) / 2
        monitor.record_losses({name: model(noise + torch.eye(64)[task])[:, 0] for task, name in enumerate("ab")})
        raw = monitor.finish().conflict("").mean
    assert raw < -0.4
    assert monitor.diagnosis()[""].verdict[0, 1] == "no clear effect"


def test_a_planted_conflict_is_found_in_the_right_experts():
    """Tasks a and b have opposed targets on tokens that only experts 0 and 1 get, and equal ones on the rest."""
    model = tiny_model("mixtral", num_hidden_layers=1, vocab_size=8)
    layer = model.model.layers[0]
    with torch.no_grad():
        layer.self_attn.o_proj.weight.zero_()
        model.model.embed_tokens.weight[:, 0] = torch.tensor([1.0] * 4 + [-1.0] * 4)
        layer.mlp.gate.weight[:, 0] = torch.tensor([1.0, 1, -1, -1])
        model.lm_head.weight[2:] = 0
        model.lm_head.weight[:2] /= 10
    monitor = polymoe.Monitor(model, ["a", "b"], exact=True)
    task_ids = torch.tensor([0, 1] * 4)
    for _ in range(16):
        tokens = torch.randint(8, (4, 6)).repeat_interleave(2, dim=0)
        targets = (tokens < 4) * task_ids[:, None]
        with monitor.record(task_ids):
            F.cross_entropy(model(input_ids=tokens).logits[..., :2].mT, targets).backward()
        monitor.finish()
    experts = monitor.diagnosis()["model.layers.0.mlp.experts"]
    assert experts.verdict[:, 0, 1].tolist() == ["conflict", "conflict", "agreement", "agreement"]
    assert monitor.findings()[0].startswith("a and b conflict in 2 of 4 single experts")


@pytest.mark.parametrize("budget", [{"steps": 3}, {"noise": 100}, {"examples": 0.05}])
def test_too_little_evidence_is_called_that(budget):
    verdicts = [diagnose(one_module(-0.3, seed=seed, **BUDGET | budget))["m"].verdict[0, 1] for seed in range(20)]
    assert verdicts.count("not enough data") >= 19


def test_the_ceiling_is_the_cosine_between_two_steps_of_one_task():
    history = History(["a"], [Group("m", "module")])
    halves = 4 * np.eye(64)[0] + np.random.default_rng(0).normal(size=(2000, 2, 64)) * 3 / 4
    for step, pair in enumerate(halves):
        history.evidence.add(step, (pair @ pair.T)[None], np.array([[4, 4]]))
    steps = torch.tensor(halves.sum(axis=1))
    comparison = diagnose(history)["m"]
    assert comparison.ceiling[0] == pytest.approx(F.cosine_similarity(steps[::2], steps[1::2]).mean().item(), abs=0.01)
    assert comparison.norm[0] == pytest.approx(steps.norm(dim=1).square().mean().sqrt().item())
    assert len(comparison.periods) == 8


def from_examples(draw, seed, weigh=lambda counts: 1.0, examples=16):
    """32 steps of two tasks. `draw(random, step)` gives each task's examples' gradients, [2, examples, size]."""
    random, history = np.random.default_rng(seed), History(["a", "b"], [Group("m", "module")])
    for step in range(32):
        first = random.binomial(examples, 0.25)
        examples_T2 = np.array([[count // 2, count - count // 2] for count in (first, examples - first)])
        with np.errstate(divide="ignore"):
            weight_T = np.broadcast_to(weigh(examples_T2.sum(axis=1)), 2)
        halves = np.array(
            [
                (weight_T[task] * gradients[half::2][: examples_T2[task, half]]).sum(axis=0)
                for task, gradients in enumerate(draw(random, step))
                for half in range(2)
            ]
        )
        history.evidence.add(step, (halves @ halves.T)[None], examples_T2, weight_T)
    comparison = diagnose(history)["m"]
    return comparison.low[0, 1], comparison.cosine[0, 1], comparison.high[0, 1]


def noisy(random, cosine):
    return unit_vectors(cosine, 64)[:, None] + random.normal(size=(2, 16, 64)) / 4


def test_huge_first_steps_do_not_silence_the_rest():
    results = [from_examples(lambda r, step: noisy(r, -0.3) * (1 + 30 * 0.5**step), seed) for seed in range(20)]
    assert np.mean([high < 0 for _, _, high in results]) >= 0.8


def test_rare_large_examples_are_not_trimmed_into_a_conflict():
    def draw(random, _):
        gradients = noisy(random, 0)
        gradients[1, :, 0] += 30 * ((random.uniform(size=16) < 0.02) - 0.02)
        return gradients

    low, cosine, high = np.array([from_examples(draw, seed) for seed in range(100)]).T
    assert np.mean((low <= 0) & (high >= 0)) >= 0.88
    assert abs(cosine.mean()) < 0.06


def test_a_mean_loss_for_each_task_biases_nothing_if_its_weights_are_given():
    results = [from_examples(lambda r, _: noisy(r, -0.3), seed, lambda counts: 1 / counts) for seed in range(60)]
    assert np.mean([low <= -0.3 <= high for low, _, high in results]) >= 0.9


def test_merging_blocks_loses_nothing():
    evidence = Evidence(1, 1)
    for step in range(1, 301):
        evidence.add(step, np.full((1, 2, 2), step), np.array([[1, 1]]))
    assert MAX_BLOCKS // 2 <= evidence.num_blocks <= MAX_BLOCKS
    assert evidence.products_BCP.sum() / evidence.weights_BP.sum() == 150.5
    assert evidence.last_step_B[: evidence.num_blocks].tolist() == [*range(16, 300, 16), 300]


def test_the_threshold_is_that_of_benjamini_and_hochberg():
    p_values = np.random.default_rng(0).uniform(size=200) ** 3
    expected = false_discovery_control(p_values) <= 0.05
    assert expected.any()
    assert ((p_values <= _discovery_threshold(p_values[p_values < 0.5], 200, 0.05)) == expected).all()


def test_halves_follow_the_example_and_are_even():
    task_ids, example_ids = np.repeat([0, 1], 20), np.arange(40) // 2
    whole, parts = ExampleSplit(2, salt=7), ExampleSplit(2, salt=7)
    groups = whole.label(task_ids.reshape(4, 10), example_ids.reshape(4, 10)).of([4, 10]).flatten()
    for rows in (slice(30, 40), slice(0, 30)):
        assert (
            parts.label(task_ids[None, rows], example_ids[None, rows])
            .of_tokens(rows.stop - rows.start)
            .equal(groups[rows])
        )
    assert groups[::2].equal(groups[1::2])
    assert whole.examples_T2.tolist() == parts.examples_T2.tolist() == [[5, 5], [5, 5]]

    strided, unnamed = ExampleSplit(1, salt=7), ExampleSplit(2, salt=7)
    strided.label([0] * 100, np.arange(100) * 4)
    assert strided.examples_T2.min() > 35
    for task in (0, 1, 0, 1):
        unnamed.label([task], None)
    assert unnamed.examples_T2.tolist() == [[1, 1], [1, 1]]


def test_evidence_survives_saving_and_loading():
    model = tiny_model("mixtral", num_hidden_layers=1)

    def advance(monitor, seeds):
        for text in (Text(seed=seed) for seed in seeds):
            with monitor.record(text.task_ids):
                text.token_losses(model).sum().backward()
            monitor.finish()
        return monitor.state_dict()

    whole, stopped, resumed = (polymoe.Monitor(model, TASKS, buckets=64) for _ in range(3))
    torch.save(advance(stopped, range(13)), file := io.BytesIO())
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    torch.testing.assert_close(advance(resumed, range(13, 36)), advance(whole, range(36)), rtol=0, atol=0)
    with pytest.raises(polymoe.UserError, match="differ in 'lm_head'"):
        polymoe.Monitor(model, TASKS, watch=["lm_head"]).load_state_dict(whole.state_dict())
    with pytest.raises(polymoe.UserError, match="has the tasks"):
        polymoe.Monitor(model, TASKS[::-1]).load_state_dict(whole.state_dict())
