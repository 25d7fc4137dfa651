"""From folders to sentences and a file, without a browser."""

import re
import subprocess
import sys

import numpy as np
import pytest

from polymoe.errors import UserError
from polymoe.evidence.history import History
from polymoe.report import write_report
from polymoe.report.overview import conclude, facts, score_findings
from polymoe.report.runs import MAX_POINTS, read_metrics, read_runs
from polymoe.store.folder import RunFolder
from polymoe.store.versioned import write_versioned
from tests.report.folders import add_checkpoint, bare_folder, read, scored_folder, training_folder, write_summary


def sentences(path):
    return [finding.fact for finding in score_findings(read(path), [])]


def evaluated(path, **losses):
    lines = [{"step": 10 * i} | {f"eval/loss/{task}": pair[i] for task, pair in losses.items()} for i in (0, 1)]
    return bare_folder(path, lines)


def test_where_the_file_goes(tmp_path):
    first, second = (training_folder(tmp_path / name, steps=2) for name in "ab")
    with RunFolder(first).claimed():  # as while it trains
        assert write_report([first]) == write_report([first, first / "../a"]) == first / "report.html"
    assert write_report([first, second]) == first / "comparison.html"
    assert write_report([second], tmp_path / "new/out.html").read_bytes().startswith(b"<!doctype html>")
    assert not list(tmp_path.rglob("*.unfinished"))


def test_runs_get_the_shortest_names_that_tell_them_apart(tmp_path):
    names = ["a/run", "b/run", "other", "first/inspection/start"]
    assert [run.name for run in read_runs([bare_folder(tmp_path / name, []) for name in names])] == names


def test_it_loads_neither_torch_nor_transformers(tmp_path, history):
    script = (
        "import pathlib, sys, polymoe.report, polymoe.report.heatmaps\n"
        "polymoe.report.write_report([pathlib.Path(sys.argv[1])]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, training_folder(tmp_path, history)]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert modules & {"jinja2", "torch", "transformers"} == {"jinja2"}


def test_mistaken_arguments_are_named(tmp_path):
    run = training_folder(tmp_path / "run", steps=2)
    for arguments, message in (
        (([],), "no run was given"),
        (([run, tmp_path / "typo"],), "typo: not a run folder"),
        (([run], tmp_path), "is a folder"),
        (([run], run / "run.json/report.html"), "run.json: cannot create this folder"),
    ):
        with pytest.raises(UserError, match=message):
            write_report(*arguments)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": 99}', "run.json: has format 99"),
        ("config.yaml", "a: [", "config.yaml.*not valid YAML"),
        ("config.yaml", "", "config.yaml: damaged"),
        ("summary.json", '{"format": 1}', "summary.json: damaged"),
        ("metrics.jsonl", '{"step": 0}\n{"step\n', "metrics.jsonl, line 2: damaged"),
        ("metrics.jsonl", "[1]\n", "metrics.jsonl, line 1: damaged"),
        ("metrics.jsonl", '{"step": 0}\n{"step": 1, "train/loss": "low"}\n', "metrics.jsonl, line 2: damaged"),
        ("checkpoints/step-00000002/monitor.npz", "PK", "monitor.npz: damaged"),
        ("scores/step-00000000.npz", "PK", "step-00000000.npz: damaged. Delete it"),
    ],
)
def test_a_damaged_file_is_named_and_the_old_report_stays(tmp_path, history, name, content, message):
    (tmp_path / "scores").mkdir()
    (training_folder(tmp_path, history, steps=2) / name).write_text(content)
    (tmp_path / "report.html").write_text("old")
    with pytest.raises(UserError, match=message):
        write_report([tmp_path])
    assert (tmp_path / "report.html").read_text() == "old"


def test_a_checkpoint_that_has_lost_its_monitor_file_is_named(tmp_path, history):
    RunFolder(training_folder(tmp_path, history, steps=2)).monitor_file().unlink()
    with pytest.raises(UserError, match=r"monitor\.npz: cannot be read"):
        write_report([tmp_path])


def test_a_killed_run_ignores_its_torn_line_and_stale_summary(tmp_path):
    metrics = RunFolder(training_folder(tmp_path, tasks=["a"])).metrics
    metrics.rewind(90)
    with metrics.path.open("a") as file:
        file.write('{"step": 91, "train/lo')
    write_summary(tmp_path, "stopped", 50, {"a": 0.123})
    assert facts(read(tmp_path)) == ["tiny-moe", "unfinished, at step 90 of 120", "1 task"]
    assert sentences(tmp_path) == ["The eval loss fell on a (2.00 to 1.33)."]

    write_summary(tmp_path, "stopped", 90, {"a": 0.123})
    assert "stopped at step 90" in facts(read(tmp_path))
    assert sentences(tmp_path) == ["The eval loss fell on a (2.00 to 0.123)."]


def test_a_checkpoint_that_is_pruned_while_being_read(tmp_path, history, monkeypatch):
    checkpoints, load = RunFolder(training_folder(tmp_path, history)).checkpoints, History.load

    def load_too_late(path):
        monkeypatch.setattr(History, "load", load)
        add_checkpoint(checkpoints, 121, history)
        checkpoints.prune(keep=1)
        return load(path)

    monkeypatch.setattr(History, "load", load_too_late)
    assert read(tmp_path).diagnosis.tasks == history.tasks


def test_each_trend_gets_a_sentence(tmp_path):
    evaluated(tmp_path, a=(2, 1.5), b=(2, 0.5), c=(1, 1.002), d=(0, 0.2), e=(3, None))
    assert sentences(tmp_path) == [
        "The eval loss was not finite on 1 of 5 tasks: e (3.00 to not finite).",
        "The eval loss rose on 1 of 5 tasks: d (0.00 to 0.200).",
        "The eval loss fell on 2 of 5 tasks: b (2.00 to 0.500) and a (2.00 to 1.50).",
        "The eval loss hardly moved on 1 of 5 tasks: c (1.00 to 1.00).",
    ]
    assert "nan" not in write_report([tmp_path]).read_text(encoding="utf-8").split("<main>")[1].split("<footer>")[0]


def test_a_step_without_a_task_counts_toward_its_share(tmp_path):
    both = {"step": 1, "train/target_share/a": 0.5, "train/target_share/b/c": 0.5}
    bare_folder(tmp_path, [both, {"step": 2, "train/target_share/a": 1}])
    assert sentences(tmp_path) == ["Shares of the targets, the tokens that the model learns to write: a 75%, b/c 25%."]


@pytest.mark.parametrize("examples", [40, None])
def test_a_loss_that_has_turned_is_not_called_better(tmp_path, examples):
    scored_folder(tmp_path, {"a": [6.97, 4.13, 3.40, 6.50]}, examples=examples)
    found = conclude(read(tmp_path)).findings
    assert found[0][:2] == (
        "rising",
        "The eval loss of a was best at step 200, and has been rising since (6.97 to 3.40 to 6.50).",
    )
    assert "better" not in [finding.topic for finding in found]


@pytest.mark.parametrize(
    ("options", "topic"),
    [({}, "better"), ({"noise": 3}, "unclear"), ({"examples": 2}, "lower"), ({"examples": None}, "lower")],
)
def test_only_an_interval_that_leaves_out_0_makes_a_loss_better(tmp_path, options, topic):
    assert conclude(read(scored_folder(tmp_path, {"a": [2, 1.9]}, **options))).findings[0].topic == topic


@pytest.mark.parametrize(
    ("correct", "follows"), [(None, "tasks.w.generate can score them."), ({"w": [9, 9]}, "its answers.")]
)
def test_a_watched_tasks_lower_loss_may_be_only_style(tmp_path, correct, follows):
    scored_folder(tmp_path, {"a": [2, 1], "w": [0.93, 0.72]}, shares={"a": 1}, correct=correct)
    trained, watched, *_ = conclude(read(tmp_path)).findings
    assert (trained.topic, watched.topic) == ("better", "lower")
    assert watched.fact == "The eval loss fell on the watched task w (0.930 to 0.720)."
    assert "may be only style" in watched.follows
    assert watched.follows.endswith(follows)


def test_scores_that_are_not_those_of_the_metrics_give_no_interval(tmp_path):
    """An earlier release may have repeated the step."""
    stale, run = scored_folder(tmp_path / "x", {"a": [2, 1.5]}), scored_folder(tmp_path / "y", {"a": [2, 1]})
    assert read(run).trend("loss", "a").since().is_clear
    RunFolder(stale).scores(100).replace(RunFolder(run).scores(100))
    assert not read(run).trend("loss", "a").since().has_interval


def test_long_curves_keep_their_ends_and_their_level(tmp_path):
    lines = (
        {"step": s, "loss": 2 * s, "other": "text", **({"loss/late": None} if s > 4990 else {})} for s in range(5000)
    )
    metrics = read_metrics(bare_folder(tmp_path, lines) / "metrics.jsonl", ("loss",))
    averaged, sampled = metrics.curves["loss"].averaged(), metrics.curves["loss"].sampled()
    assert (sampled.steps[0], sampled.steps[-1], averaged.values.mean()) == (0, 4999, 4999)
    for steps, values in (averaged, sampled):
        assert len(steps) == MAX_POINTS
        np.testing.assert_array_equal(values, 2 * steps)
    assert metrics.by_task("loss")["late"].steps.tolist() == list(range(4991, 5000))
    assert not len(metrics.curves["loss/late"].sampled().steps)


def test_scores_of_generated_text_are_shown_before_and_after(tmp_path):
    lines = [
        {"step": 0, "eval/loss": 2, "eval/loss/a/b": 2, "eval/exact_match/a/b": 0.125, "eval/dropped/a/b": 7},
        {"step": 5, "eval/loss": 1, "eval/loss/a/b": 1, "eval/exact_match/a/b": 0.25, "eval/<added>/a/b": 3},
        {"step": 6},
    ]
    bare_folder(tmp_path, lines)
    found = [(trend.task, trend.name, trend.values) for trend in read(tmp_path).trends[1:]]
    assert found == [
        ("a/b", "exact_match", {0: 0.125, 5: 0.25}),
        ("a/b", "dropped", {0: 7}),
        ("a/b", "<added>", {5: 3}),
    ]

    task = {"before": 2, "after": 1, "scores": {"exact_match": {"before": 0.125, "after": 0.625}}}
    write_versioned(RunFolder(tmp_path).summary, {"status": "stopped", "step": 6, "tasks": {"a/b": task}})
    table = write_report(tmp_path).read_text(encoding="utf-8").partition('id="scores"')[2].partition("</figure>")[0]
    assert re.findall("<td[^>]*>(.*)</td>", table) == [
        *("exact_match", "0.125", "0.625", "+0.500", "none"),
        *("dropped", "7.00", "–", "–", "none"),
        *("&lt;added&gt;", "–", "3.00", "–", "none"),
    ]
    assert 'id="scores"' not in write_report(evaluated(tmp_path / "plain", a=(2, 1))).read_text(encoding="utf-8")
