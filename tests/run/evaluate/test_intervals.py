"""A run keeps the scores of single examples, and they stay right when it is stopped, killed or spread over ranks."""

import json

import numpy as np
import pytest

from polymoe import UserError
from polymoe.evidence.evaluations import read_evaluations
from polymoe.report.comparison import compare_scores
from polymoe.store.folder import RunFolder
from tests.helpers.projects import SUMS, At, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import jsonl
from tests.report.folders import read
from tests.run.jobs import steady_project

SHORT = "train.steps=4", "eval.every=2", "monitor.every=0", "tasks.sums.generate.max_new_tokens=2"


@pytest.fixture
def project(tmp_path):
    project = steady_project(tmp_path, num_hidden_layers=1)
    (tmp_path / "sums_eval.jsonl").write_text(jsonl(*SUMS[:9]))
    return project


def kept(project, run="run"):
    return {
        (step, task, name, scores.digest): scores.values.astype(float)
        for step, tasks in read_evaluations(RunFolder(project.folder / run)).items()
        for task, by_name in tasks.items()
        for name, scores in by_name.items()
    }


def crash(run):
    raise RuntimeError("killed")


def test_they_add_up_to_the_metrics_and_outlast_a_stop_and_a_crash(project):
    project.train(*SHORT, "output=whole")
    project.train(*SHORT, callbacks=stop_at(1))
    assert read(project.folder / "run").trend("loss", "sums").since().has_interval
    with pytest.raises(RuntimeError, match="killed"):
        project.train(*SHORT, "eval.every=1", callbacks=[At(3, crash)])
    project.train(*SHORT)
    np.testing.assert_equal(kept(project), kept(project, "whole"))

    run = read(project.folder / "run")
    assert [list(trend.examples) for trend in run.trends] == [[0, 2, 4]] * 3
    assert run.trend("loss", "sums").since().high < 0
    lines = (project.folder / "run/predictions/step-00000004.jsonl").read_text().splitlines()
    assert run.trend("exact_match", "sums").examples[4].values.tolist() == [json.loads(x)["correct"] for x in lines]


def test_only_the_same_examples_and_rules_compare(project):
    project.train(*SHORT, "train.steps=2")
    project.train(*SHORT, "tasks.sums.generate.max_new_tokens=3")
    run = read(project.folder / "run")
    assert [list(run.trend(name, "sums").values) for name in ("loss", "exact_match")] == [[0, 2, 4], [4]]

    (project.folder / "longer.jsonl").write_text(jsonl(*SUMS[:12]))
    for name, examples in (("same", 9), ("other", 10)):
        settings = "train.steps=1", "train.lr=0", "tasks.sums.eval=longer.jsonl", f"eval.max_examples={examples}"
        project.train(*SHORT, *settings, f"output={name}")
    row, *_ = compare_scores({name: read(project.folder / name).trends for name in ("run", "same", "other")})
    assert row.verdict.startswith("run is lowest among run and same.")
    assert row.steps_differ


def test_a_damaged_file_is_named_before_any_step(project):
    project.train(*SHORT, callbacks=stop_at(1))
    RunFolder(project.folder / "run").scores(0).write_bytes(b"PK")
    with pytest.raises(UserError, match=r"step-00000000\.npz: damaged"):
        project.train(*SHORT, "eval.every=0", callbacks=[At(2, crash)])
    RunFolder(project.folder / "run").scores(0).unlink()
    assert project.train(*SHORT)["step"] == 4
    assert not read(project.folder / "run").trend("loss", "sums").since().has_interval


@pytest.mark.slow
def test_two_ranks_keep_the_same_ones(project):
    project.train(*SHORT, "output=one")
    run_ranks(2, project.train, *SHORT, "parallel.experts=2")
    expected, found = kept(project, "one"), kept(project)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=1e-4)
