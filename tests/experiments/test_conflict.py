import json
import math
from functools import partial

import numpy as np
import pytest
import torch

from experiments.arms import Snapshot, active_parameters, at_same_loss, make_arms, total_parameters, train
from experiments.conflict import Design, main
from experiments.conflict_tables import values
from experiments.intervals import mean_interval
from experiments.probe import over_pairs, overlap, probe
from experiments.problems import batch_of, language_problem, world_problem


def test_the_interval_is_students():
    interval = mean_interval([1, 2, 3, 4, 5])
    assert interval == pytest.approx((3, 2.776445 * math.sqrt(2.5 / 5)))  # the quantile for 4 degrees of freedom
    assert f"{interval:+.2f}" == "+3.00 ± 1.96"
    with pytest.raises(ValueError, match="at least 2"):
        mean_interval([1])


def test_differences_are_paired_and_leave_out_the_start():
    def seed(level):
        return {"points": [{"step": {"dense": {"x": level}, "moe": {"x": level + gap}}} for gap in (100, 1, 3)]}

    assert mean_interval(values([seed(0), seed(10), seed(50)], "difference", "x")) == (2, 0)


def test_conflict_is_minus_the_cosine_over_the_pairs_that_have_one():
    cosine_TT = np.array([[1, -0.5, 0.1], [-0.5, 1, np.nan], [0.1, np.nan, 1]])
    assert over_pairs(cosine_TT) == pytest.approx({"mean": 0.2, "max": 0.5, "agreement": 0.1, "missing": 1 / 3})


def test_tasks_on_disjoint_experts_have_no_overlap():
    norm_ET = np.array([[3.0, 0, 6], [4, 0, 8], [0, 1, 0]])
    np.testing.assert_allclose(overlap(norm_ET)[0], [1, 0, 1])


def test_the_arm_that_is_ahead_goes_back_to_the_same_loss():
    losses = {"dense": [9, 6, 4, 3], "moe": [9, 4.2, 2, 4]}
    runs = {arm: [Snapshot(step, loss, None) for step, loss in enumerate(run)] for arm, run in losses.items()}
    assert {arm: snapshot.step for arm, snapshot in at_same_loss(runs, 2).items()} == {"dense": 2, "moe": 1}


def test_the_arms_differ_only_in_blocks_of_the_same_active_size():
    dense, moe = make_arms(world_problem(0, transitions=50), seed=0).values()
    assert active_parameters(moe.layers[0]) == 3 * 64 * (2 * 32 + 32) + 8 * 64
    assert total_parameters(dense.layers[0]) == pytest.approx(active_parameters(moe.layers[0]), rel=0.005)
    for name, weight in dense.named_parameters():
        assert name.startswith("layers.") or torch.equal(weight, moe.get_parameter(name))


@pytest.mark.parametrize("arm", ["dense", "moe"])
def test_the_probe_finds_the_cosines_of_the_whole_training_set(arm):
    problem = world_problem(0, transitions=200)
    model = train(make_arms(problem, 0)[arm], problem, steps=20, per_task=8, every=20, seed=0)[-1].model
    examples, task_ids = batch_of(problem.train)

    def exact(block):
        losses = [problem.loss(model, examples[task_ids == task], task_ids[task_ids == task]) for task in range(5)]
        gradients = [torch.autograd.grad(loss, list(block.parameters())) for loss in losses]
        flat = torch.stack([torch.nn.utils.parameters_to_vector(gradient) for gradient in gradients])
        cosine = torch.cosine_similarity(flat[:, None], flat, dim=-1)[tuple(torch.triu_indices(5, 5, 1))]
        return [-cosine.mean(), -cosine.min(), cosine.max()]

    figures = probe(model, problem, raw_per_task=2, per_task=100, seed=0)
    expected = np.mean([exact(block) for block in model.layers], axis=0)
    assert [figures[f"block/{key}"] for key in ("mean", "max", "agreement")] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "make_problem",
    [partial(world_problem, transitions=50), pytest.param(language_problem, marks=pytest.mark.slow)],
    ids=["world", "language"],
)
def test_the_experiment_runs(make_problem, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("experiments.probe.BATCHES", 2)
    main({"Tiny": Design(make_problem, 4, 4, 16, every=2, probed_steps=(0, 4))}, 2, tmp_path / "figures.json")
    printed = capsys.readouterr().out
    assert "dense 19,008; MoE 18,944 active of 55,808" in printed
    assert all(f"| {label} | " in printed for label in ("Δ at the same loss", "Router", "Routed experts", "4"))
    first, second = json.loads((tmp_path / "figures.json").read_text())["Tiny"]
    assert first["points"][1]["step"]["moe"]["loss"] < first["points"][0]["step"]["moe"]["loss"]
    assert first["points"][0]["step"]["moe"]["loss"] != second["points"][0]["step"]["moe"]["loss"]
