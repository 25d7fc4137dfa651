"""examples/multitask_rl.py, and the experiment on it."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from examples import multitask_rl as rl
from experiments import stages as experiment
from experiments.arms import active_parameters
from polymoe.ranks.collectives import Ranks
from tests.docs.manual import ROOT
from tests.helpers.ranks import run_ranks


def test_planning_finds_the_best_sequence_of_actions():
    def model(states, actions, task_ids):
        """Action 2 pays most at once, and ends the task. Two times action 0 lead to a state of great value."""
        value = 10.0 * (states[:, 0] == 2)
        return states + (actions == 0)[:, None], actions.float(), 100.0 * (actions == 2) - 50, value

    found = rl.plan(model, torch.zeros(1, rl.STATE), torch.zeros(1, dtype=torch.long), depth=3)
    assert found[0].tolist() == pytest.approx([10 * rl.DISCOUNT**2, 1 + 2 * rl.DISCOUNT, 2])


def learn_given_batches():
    """Takes ten steps on the same batches of each task, whichever rank owns it. Two are solved halfway."""
    world = Ranks.world()
    torch.manual_seed(0)
    learner, teacher, results = rl.Learner(rl.WorldModel(), 0, min_steps=0), rl.WorldModel(), []
    actors = [rl.Actor(task, 0) for task in rl.TASKS[world.rank :: world.size]]
    learner.optimizer.param_groups[0]["eps"] = 1e-3  # Adam would blow up the rounding of tiny gradients
    learner.balancer.observe(rl.from_all_ranks({actor.task.name: 5.0 * actor.number for actor in actors}))
    for step in range(1, 11):
        result = learner.learn([actor.sample(teacher) for actor in actors])
        learner.stages.step([actor.task.name for actor in actors if step == 6 and actor.number < 2])
        routing = {name: layer.counts for name, layer in result.routing.items()}
        results.append((result.present, dict(result.gram), dict(result.input_gram), routing))
    return learner.stages.stage, results, learner.monitor.diagnosis().of_kind("all")[0].cosine


def test_two_ranks_with_different_tasks_get_the_monitors_result_of_one_process():
    stage, expected, cosine = learn_given_batches()
    assert stage == 1
    assert expected[-1][0].tolist() == [False, False, True, True, True]
    assert all(expected[step][1]["layers.0"].diagonal()[2:].min() > 0 for step in (4, 9))
    for found_stage, found, found_cosine in run_ranks(2, learn_given_batches):
        assert found_stage == stage
        np.testing.assert_allclose(found_cosine, cosine, atol=1e-3)
        for (present, *grams, routing), (expected_present, *expected_grams, counts) in zip(
            found, expected, strict=True
        ):
            torch.testing.assert_close((present, routing), (expected_present, counts))
            for kind, expected_kind in zip(grams, expected_grams, strict=True):
                assert kind.keys() == expected_kind.keys()
                for name, gram in expected_kind.items():
                    torch.testing.assert_close(kind[name], gram, rtol=0, atol=1e-4 * gram.max().item())


@pytest.mark.slow
def test_under_torchrun_the_example_solves_a_task_and_ends_with_its_report(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [ROOT / "examples/multitask_rl.py", "--rounds=7", f"--report={tmp_path / 'report.html'}"]
    printed = subprocess.run([*launch, *script], check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout
    assert re.fullmatch(r"Solved [1-5] of 5", printed.splitlines()[-1])
    assert printed.count("Step 100,") == 1
    assert "Acrobot-v1" in (tmp_path / "report.html").read_text()


def test_the_experiments_dense_block_has_the_active_size_of_the_moe():
    dense, moe = (active_parameters(rl.WorldModel(**options).layers[0]) for options in (experiment.DENSE, {}))
    assert dense == pytest.approx(moe, rel=0.005)


@pytest.mark.slow
def test_the_experiment_runs_and_its_probes_leave_training_as_it_was(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rl, "ROUND", 2)
    monkeypatch.setattr(rl.Actor, "test", lambda actor, *_: float(actor.task.random_return))
    monkeypatch.setattr(experiment, "PROBED_EXAMPLES", 64)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    experiment.main(2, 2, tmp_path / "figures.json")
    printed, runs = capsys.readouterr().out, json.loads((tmp_path / "figures.json").read_text())
    assert all(f"| {name} | " in printed for name in experiment.ARMS)
    assert printed.count("| Last, ") == 2

    monkeypatch.setattr(experiment, "PROBED_ROUNDS", ())
    unprobed = experiment.run_arm(2, "MoE, stages", 0)["probes"]["Last"]
    assert unprobed == pytest.approx(runs["MoE, stages"][0]["probes"]["Last"], nan_ok=True)
