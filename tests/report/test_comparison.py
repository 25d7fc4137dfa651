"""Which run wins on a task, and in which settings runs differ."""

import math

import pytest

from polymoe.report.comparison import compare_scores, differences
from polymoe.report.runs import read_runs
from polymoe.store.folder import RunFolder
from tests.report.folders import scored_folder


def rows(*paths):
    found = compare_scores({run.name: run.trends for run in read_runs(paths)})
    return {(row.task, row.score): ([bool(cell and cell.wins) for cell in row.cells], row.verdict) for row in found}


def test_a_clear_lead_wins(tmp_path):
    x = scored_folder(tmp_path / "x", {"a": [2, 1], "b": [2, 1.001], "own": [2, 1]}, correct={"a": [0, 10]})
    y = scored_folder(tmp_path / "y", {"a": [2, 1.1], "b": [2, 1]}, correct={"a": [0, 30]})
    found = rows(x, y)
    assert found["a", "loss"] == ([True, False], "x is lowest. x minus y: −0.109 to −0.091, on 40 examples.")
    assert found["a", "exact_match"] == ([False, True], "y is highest. y minus x: +0.30 to +0.65, on 40 examples.")
    assert found["b", "loss"][0] == [False, False]
    assert found["b", "loss"][1].startswith("No clear winner. y minus x: −0.0")
    assert found["own", "loss"] == ([False, False], "Only one run has it.")


@pytest.mark.parametrize(
    ("both", "second", "reason"),
    [
        ({"examples": 2}, {}, "an interval takes 6 eval examples, and there are 2."),
        ({}, {"digest": "another tokenizer"}, "Runs with other eval examples or tokens do not compare."),
        ({}, {"examples": None}, "y kept no scores of single examples."),
        ({"noise": 5}, {}, "No clear winner. x minus y"),
    ],
)
def test_a_lower_loss_alone_does_not_win(tmp_path, both, second, reason):
    x = scored_folder(tmp_path / "x", {"a": [2, 1]}, **both)
    wins, verdict = rows(x, scored_folder(tmp_path / "y", {"a": [2, 1.5]}, **both | second))["a", "loss"]
    assert wins == [False, False]
    assert reason in verdict


def test_a_winner_beats_every_run_that_it_compares_with(tmp_path):
    ends = {"best": 1, "close": 1.001, "far": 2, "broken": math.nan}
    best, close, far, broken = (scored_folder(tmp_path / name, {"a": [2, end]}) for name, end in ends.items())
    other = scored_folder(tmp_path / "other", {"a": [2, 0.1]}, digest="other data")
    assert rows(best, close, far)["a", "loss"][0] == [False] * 3
    wins, verdict = rows(other, far, best, broken)["a", "loss"]
    assert wins == [False, False, True, False]
    assert verdict.startswith("best is lowest among far and best.")
    assert verdict.endswith("do not compare. It is not finite in broken.")


def test_a_lead_on_a_watched_task_may_be_only_style(tmp_path):
    runs = [scored_folder(tmp_path / str(end), {"a": [3, end], "w": [3, end]}, shares={"a": 1}) for end in (1, 2)]
    assert ["may be only style" in verdict for _, verdict in rows(*runs).values()] == [False, True]


def test_settings_show_an_added_task_and_what_auto_came_to(tmp_path):
    def run(name, tasks, given, came_to):
        train = {"microbatch_tokens": given, "precision": "auto"}
        folder = RunFolder(scored_folder(tmp_path / name, {"a": [2, 1]}, tasks=tasks, train=train))
        folder.note(defaults={"train": {"microbatch_tokens": 1024, "precision": came_to}})
        return folder.path

    x = run("x", {"a": {"train": "t"}}, "auto", "bf16")
    y = run("y", {"a": {"train": "t", "system": "Be brief."}, "a.b": {"eval": "e", "prompt": "p"}}, 1024, "fp32")
    assert differences(read_runs([x, y])) == {
        "tasks.a.b": ["–", "watched"],
        "tasks.a.system": ["–", "Be brief."],
        "train.precision": ["bf16", "fp32"],
    }
