"""`polymoe inspect` on several ranks leaves the folder that one process does."""

import shutil

import pytest

from polymoe.config import load_config
from polymoe.evidence.history import History
from polymoe.run.inspect import inspect
from tests.helpers.projects import Project
from tests.helpers.ranks import run_ranks
from tests.monitor.cases import assert_same, numbers


def results(project, report):
    files = sorted(path.name for path in report.parent.iterdir() if not path.name.startswith("log.rank"))
    found = files, project.metrics(report.parent), numbers([], History.load(report.parent / "monitor.npz").arrays())
    assert "This rests on" in (report.parent / "log.txt").read_text()
    assert not any("This rests on" in log.read_text() for log in report.parent.glob("log.rank*"))
    shutil.rmtree(report.parent)
    return found


def assert_like_one_process(project, size, layout, *settings, run=None):
    files, lines, evidence = results(project, inspect(load_config(project.config, settings), run))
    (report,) = set(run_ranks(size, inspect, load_config(project.config, [*settings, f"parallel={layout}"]), run))
    found_files, found_lines, found_evidence = results(project, report)
    assert found_files == files
    assert found_lines == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in lines]
    assert_same(found_evidence, evidence, layout)


def test_a_split_and_sharded_model(tmp_path):
    layout = "{experts: 2, shard: true, exchange_dropout: 1, fp8_dispatch: true}"
    assert_like_one_process(Project(tmp_path, attention_dropout=0.0), 2, layout, "inspect.tokens=300")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "layout", "family", "model"),
    [
        (2, "{experts: 1}", "granitemoe", "model.lora={rank: 2}"),
        (4, "{experts: 2, shard: true}", "qwen2_moe", "model.lora={rank: 2}"),
        (4, "{experts: 4, tensor: 2}", "qwen2_moe", "model.lora={rank: 2}"),
        (4, "{experts: 4}", "llama", "model.upcycle={experts: 4, shared_expert_size: 4}"),
    ],
)
def test_a_checkpoint_with_a_sketch_from_the_budget(tmp_path, size, layout, family, model):
    project = Project(tmp_path, family, attention_dropout=0.0)
    project.train(model, "train.steps=2")
    settings = "monitor={watch: [''], memory_gib: 1e-5}", "train.recompute=true"
    assert_like_one_process(project, size, layout, *settings, run=tmp_path / "run")


def test_a_dense_model_of_which_only_the_head_is_watched(tmp_path):
    project = Project(tmp_path, "llama")
    report = inspect(load_config(project.config, ["monitor.watch=[lm_head]", "inspect.tokens=300"]))
    assert [group.name for group in History.load(report.parent / "monitor.npz").groups] == ["lm_head"]
    assert all(line["monitor/grad_norm/sums"] > 0 for line in project.metrics(report.parent))
