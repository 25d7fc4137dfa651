"""Runs that lack something, several runs, and a very large one, in a real browser."""

import shutil

import numpy as np
import pytest

from benchmarks.large_run import large_folder
from polymoe.evidence.history import History
from polymoe.report import figures as payload
from polymoe.report import write_report
from polymoe.report.search_page import Trial, render_search
from polymoe.store.folder import RunFolder
from tests.report.folders import (
    TASKS,
    bare_folder,
    inspection_folder,
    moe_groups,
    scored_folder,
    small_history,
    training_folder,
)

LOSSES = {"loss-curves", "before-and-after"}
ROUTING = {"frequency", "divergence", "load-map"}
EXPERTS = {"conflict-by-depth", "expert-map", "clearest-experts"}
CONFLICT = {"conflict-matrix", "conflict-over-time"}


def callback_lines():
    return ({"step": step, "train/loss": 3 - step / 100} for step in range(1, 121))


@pytest.mark.parametrize(
    ("options", "figures", "explanation"),
    [
        (None, set(), "This run has no monitor data"),
        ({}, ROUTING | EXPERTS | CONFLICT | {"norms"}, "The training loss fell (2.94 to 1.85)."),
        ({"tasks": ["__proto__"]}, {"frequency", "load-map", "norms"}, "There is only one task"),
        ({"sizes": ()}, CONFLICT | {"norms"}, "No choices of experts were recorded"),
        ({"measured": 0}, ROUTING, "Gradients were measured on 0 steps"),
        ({"measured": 3}, ROUTING | {"norms"}, "Gradients were measured on 3 steps"),
        ({"steps": 64}, ROUTING | EXPERTS | CONFLICT | {"norms"}, "last saved at step 64"),
    ],
)
def test_what_has_no_data_is_left_out_and_explained(show, tmp_path, options, figures, explanation):
    history = None if options is None else small_history(**options)
    page = show(write_report([bare_folder(tmp_path, callback_lines(), history)]))
    assert page.figures() == LOSSES | figures
    assert explanation in page.texts(".findings")[0]
    assert all(page.each("section.figures", "!!element.querySelector('figure')"))


def test_a_run_that_has_just_started(show, tmp_path):
    page = show(write_report([bare_folder(tmp_path, [], History(TASKS, moe_groups([4])))]))
    assert page.texts("h2") == ["What to do next", "Findings"]
    assert "no step recorded yet" in page.texts(".facts")[0]


def test_an_inspection_has_nothing_over_time(show, tmp_path, history):
    page = show(write_report([inspection_folder(tmp_path, history)]))
    assert page.figures() == ROUTING | EXPERTS | {"inspected-losses", "conflict-matrix", "norms"}
    assert page.rows("inspected-losses") == [[task, f"{t + 1}.00"] for t, task in enumerate(TASKS)]
    assert page.texts("select[name=Window] option") == ["All steps"]


def test_a_task_without_tokens_and_a_layer_that_fell_silent(show, tmp_path):
    history = History(["busy", "absent"], moe_groups([4, 4]))
    for step in range(150):
        counts_T2E = np.zeros((2, 2, 8), np.int64)
        counts_T2E[0, :, 0 if step < 10 else 4 :] = 5
        history.windows.add(counts_T2E)
    page = show(write_report([bare_folder(tmp_path, [], history)]))
    page.choose("Layer", "Layer 0")
    assert page.texts("#frequency .plot") == ["This layer routed no tokens in this window."]
    page.choose("Window", "All steps")
    assert page.hover(page.cell("frequency", 1, 0)) == ["absent, expert 0", "no tokens"]
    assert page.hover(page.cell("divergence", 0, 1))[-1] == "not enough data"


def test_runs_stand_side_by_side(show, tmp_path, history):
    runs = [
        training_folder(tmp_path / "a/run", history),
        training_folder(tmp_path / "b/run", small_history(["数学", "chat"], (16, 16), seed=1), lr=3e-4),
        training_folder(tmp_path / "old", tasks=["chat"]),
    ]
    page = show(write_report(runs), width=1400)
    assert page.texts("#findings h4") == page.texts("#frequency h4") == ["a/run", "b/run", "old"]
    assert len(set(page.each("#frequency .panel", "element.offsetTop"))) == 1
    assert page.rows("differences")[-2:] == [
        ["tasks.chat", "–", "trained", "trained"],
        ["train.lr", "0.0001", "0.0003", "0.0001"],
    ]
    verdict = "No winner. b/run and old kept no scores of single examples."
    assert page.rows("scores-by-run")[-1] == ["chat", "loss", "–", "2.50", "1.00", verdict]
    assert page.texts(".wins") == []
    assert page.texts("#loss-curves h5") == ["All tasks", *TASKS, "chat"]
    assert page.each("#loss-curves .chart", "element.querySelectorAll('polyline').length") == [3, 1, 1, 2, 1, 2]
    assert page.texts("#frequency .panel")[2].endswith("This run has no data for this figure.")
    assert len(set(page.texts("#frequency .ticks"))) == 1

    page.choose("Layer", "Layer 1")
    assert page.texts("#frequency .subject") == ["Layer 1. Last 100 steps."] * 2
    page.choose("Pair", "数学 and chat")
    assert page.texts("#expert-map .plot")[0] == "This run has no data for this choice."
    assert page.texts("#expert-map .subject") == ["数学 and chat"]


def test_one_table_has_every_task_and_its_winner(show, tmp_path):
    tasks = [*TASKS, "e", "f", "g"]
    runs = [
        scored_folder(tmp_path / name, {task: [2, 1 + (t + r) % 2 / 2] for t, task in enumerate(tasks)})
        for r, name in enumerate(["<i>x", "y"])
    ]
    page = show(write_report(runs), width=360)
    winners = [(row[0], row[-1].partition(" is lowest.")[0]) for row in page.rows("scores-by-run")]
    assert winners == [(task, "y" if t % 2 else "<i>x") for t, task in enumerate(tasks)]
    assert page.each(".wins", "element.cellIndex") == [2 + t % 2 for t in range(7)]
    assert page.texts("b, i") == []
    assert page.fits()


def test_the_page_works_with_every_detail_left_out(show, tmp_path, history, monkeypatch):
    monkeypatch.setattr(payload, "MAX_BYTES", 1000)
    page = show(write_report([training_folder(tmp_path, history)]))
    assert len(page.figures()) == 15
    assert page.texts(".left-out")[0].count(";") == 3
    assert page.texts("select[name=Window] option") == ["Last 100 steps"]
    page.choose("Pair", f"{TASKS[0]} and {TASKS[1]}")
    page.choose("Layer", "Layer 1")
    assert page.texts("#expert-map .subject")[0] == "All pairs: how many are in conflict"
    assert page.texts("#conflict-over-time .plot")[0].endswith("only for all layers together.")


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    try:
        return write_report([large_folder(root / "run")], root / "report.html")
    finally:
        shutil.rmtree(root / "run")  # nearly a gigabyte


@pytest.mark.slow
def test_a_large_run_stays_under_10_mb(large_report, show):
    assert 5_000_000 < large_report.stat().st_size < 10_000_000
    page = show(large_report)
    assert page.fits()
    assert page.texts(".left-out")[0].endswith("run: intervals on the map of single experts.")
    assert len(page.texts("select[name=Window] option")) == 5
    assert len(page.texts("#frequency [data-cell]")) == 26 * 128
    page.choose("Pair", "a-task-with-a-name-24 and a-task-with-a-name-25")
    name, _, cosine, *_ = page.hover(page.cell("expert-map", 47, 127))
    assert name == "Expert 127 of model.layers.48.mlp.experts"
    assert abs(float(cosine.removeprefix("cosine ").replace("−", "-"))) <= 1
    page.choose("Task", "a-task-with-a-name-7")
    assert page.texts("#entropy-over-time .legend span") == ["a-task-with-a-name-7", "other tasks"]


def test_scores_of_different_steps_say_so(show, tmp_path):
    runs = [scored_folder(tmp_path / name, {"a": losses}) for name, losses in (("x", [3, 2]), ("y", [3, 2, 1]))]
    assert show(write_report(runs)).rows("scores-by-run")[0][2:4] == ["2.00 at step 100", "1.00 at step 200"]


def test_a_search_says_whether_its_best_trial_is_clearly_ahead(show, tmp_path):
    ends = [{"a": [3, 1], "b": [3, 1]}, {"a": [3, 2], "b": [3, 1.001]}]
    folders = {number: RunFolder(scored_folder(tmp_path / str(number), each)) for number, each in enumerate(ends)}
    trials = [Trial(number, "finished", {}, 100, {"eval/loss": 1 + number / 2}, {}, "") for number in folders]
    options = {"space": [], "objective": {"eval/loss": "min"}, "tasks": [], "watched": [], "importance": {}}
    (tmp_path / "search.html").write_text(render_search("s", trials, leaders=folders, **options), encoding="utf-8")
    verdicts = [row[2].partition(".")[0] for row in show(tmp_path / "search.html").rows("leads")]
    assert verdicts == ["trial 0 is lowest", "No clear winner"]
