"""A task with `eval` and no `train` is scored, and changes nothing else."""

import pytest
import torch

from polymoe import UserError
from polymoe.config import load_config
from polymoe.evidence.history import History
from polymoe.run.inspect import inspect
from polymoe.store.folder import RunFolder
from tests.helpers.projects import Project, edit, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.texts import jsonl
from tests.run.jobs import assert_close_runs, steady_project

WATCHED = "{eval: products.jsonl, prompt: '{q}', response: '{a}', generate: {max_new_tokens: 2}}"
SHORT = "train.steps=3", "eval.every=1", "monitor.every=1"


def watch(project):
    """It comes first in the config, where it would shift the others' ids."""
    records = [{"q": f"{a}*{b}=", "a": str(a * b)} for a in range(3) for b in range(6)]
    (project.folder / "products.jsonl").write_text(jsonl(*records))
    edit(project.config, "tasks:\n", f"tasks:\n  products: {WATCHED}\n")
    return project


@pytest.mark.parametrize("method", ["sum", pytest.param("pcgrad", marks=pytest.mark.slow)])
def test_it_is_scored_and_has_no_say(tmp_path, method):
    project, settings = Project(tmp_path, num_hidden_layers=1), (*SHORT, f"balance.method={method}")
    alone = project.train(*settings, "output=alone")
    watch(project).train(*settings, callbacks=stop_at(1))
    summary = project.train(*settings)

    torch.testing.assert_close(project.weights(), project.weights("alone"), rtol=0, atol=0)
    for line, expected in zip(project.metrics(), project.metrics("alone"), strict=True):
        assert line.keys() - expected.keys() == {"eval/loss/products", "eval/exact_match/products"}
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert summary["best_step"] == alone["best_step"]
    assert [name for name, task in summary["tasks"].items() if task.get("trained") is False] == ["products"]
    assert "products (not trained)" in (tmp_path / "run/log.txt").read_text()
    assert "products is not trained, only watched." in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_run_keeps_which_tasks_it_trains(tmp_path, change):
    project = watch(Project(tmp_path, num_hidden_layers=1))
    before, after = ("null", "products.jsonl") if change == "added" else ("products.jsonl", "null")
    project.train("train.steps=1", "monitor.every=0", f"tasks.products.train={before}")
    with pytest.raises(UserError, match=f"tasks.products.train: was {change}"):
        project.train("monitor.every=0", f"tasks.products.train={after}")


def test_inspect_compares_its_gradients_with_the_others_and_shows_the_time_left(tmp_path):
    project = watch(Project(tmp_path, num_hidden_layers=1))
    report = inspect(load_config(project.config, ["inspect.tokens=500"]))
    assert list(History.load(report.parent / "monitor.npz").tasks) == ["sums", "words", "products"]
    assert project.metrics(report.parent)[0]["monitor/grad_norm/products"] > 0
    log = (report.parent / "log.txt").read_text()
    assert "Not trained, and so inspected on eval examples: products." in log
    assert " left\n" in log
    assert "products is not trained" in report.read_text()


@pytest.mark.slow
def test_it_cannot_choose_the_best_checkpoint_even_if_nothing_else_is_evaluated(tmp_path):
    project = watch(Project(tmp_path, num_hidden_layers=1))
    project.train(*SHORT, "tasks.sums.eval=null", "tasks.sums.holdout=0", "tasks.words.holdout=0")
    assert RunFolder(tmp_path / "run").checkpoints.best() is None
    assert "eval/loss/products" in project.metrics()[-1]


@pytest.mark.slow
def test_on_two_ranks_and_over_an_epoch(tmp_path):
    project = watch(steady_project(tmp_path, num_hidden_layers=1))
    settings = "train.steps=null", "train.epochs=1", "model.lora.rank=2", "monitor.every=2"
    project.train(*settings, "output=one")
    run_ranks(2, project.train, *settings, "parallel.experts=2")
    assert_close_runs(project, "one", "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["tasks.products.weight=2"], "tasks.products: has a 'weight', but without 'train'"),
        (["tasks.products.target.loss=1"], "tasks.products: has a 'target'"),
        (["tasks.products.eval=null"], "tasks.products: has no records"),
        (["tasks.sums.train=null", "tasks.words={eval: words.txt}"], "all are only watched"),
        (["balance={method: score, score: eval/exact_match}"], "no task has eval/exact_match"),
    ],
)
def test_what_would_need_it_to_train(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        watch(Project(tmp_path, num_hidden_layers=1)).train(*settings)
