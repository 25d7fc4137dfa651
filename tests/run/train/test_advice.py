"""Causes planted in real runs get their advice, and following it works as it says."""

import random

import pytest

from polymoe import UserError
from polymoe.config import dump_yaml
from polymoe.report.overview import conclude
from tests.helpers.projects import Project
from tests.helpers.texts import jsonl
from tests.report.folders import read


def letters(alphabet, length, records, seed):
    """Only the alphabet can be learnt, and all else only remembered."""
    draw = random.Random(seed)
    return [{"q": f"{draw.randrange(10**4)}:", "a": "".join(draw.choices(alphabet, k=length))} for _ in range(records)]


def job(folder, steps, lr=0.01, **tasks):
    """A task is its alphabet, the length of an answer, and its number of training records."""
    project, sections = Project(folder, num_hidden_layers=1, attention_dropout=0.0), {}
    for name, (alphabet, length, records) in tasks.items():
        sections[name] = {"prompt": "{q}", "response": "{a}"}
        for side, size in (("train", records), ("eval", 16)):
            if size:
                (folder / f"{name}.{side}.jsonl").write_text(jsonl(*letters(alphabet, length, size, name + side)))
                sections[name][side] = f"{name}.{side}.jsonl"
    config = {
        "model": {"path": "model"},
        "tasks": sections,
        "train": {"steps": steps, "tokens_per_step": 256, "lr": lr, "device": "cpu"},
        "eval": {"every": steps // 4},
        "monitor": {"every": 0},
        "output": "run",
    }
    project.config.write_text(dump_yaml(config))
    return project


def advised(project, *overrides, run="run"):
    project.train(*overrides, f"output={run}")
    return {advice.topic: advice for advice in conclude(read(project.folder / run)).advice}


def final_loss(project, task, run="run"):
    return project.metrics(run)[-1][f"eval/loss/{task}"]


def test_a_short_run_still_improves_and_goes_on_as_advised(tmp_path):
    project = job(tmp_path, 8, a=("ab", 8, 200), w=("ab", 8, 0))
    found = advised(project)
    assert list(found) == ["still improves"]
    log, before = (tmp_path / "run/log.txt").read_text(), final_loss(project, "a")
    assert log.index("95% interval  ") < log.index("What to do next\n1. a still improves.") < log.index("Findings")
    assert "watched task w" in log
    assert "may be only style" in log
    assert project.train(*found["still improves"].arguments)["step"] == 16
    assert "Resuming after step 8" in (tmp_path / "run/log.txt").read_text()
    assert final_loss(project, "a") < before


def test_a_few_records_overfit_and_a_shorter_run_does_better(tmp_path):
    project = job(tmp_path, 40, lr=0.06, a=("abcdefgh", 8, 4))
    found = advised(project)
    assert list(found) == ["overfits"]
    assert "--best" in found["overfits"].remedy
    with pytest.raises(UserError, match="another output"):
        project.train(*found["overfits"].arguments)
    project.train(*found["overfits"].arguments, "output=next")
    assert final_loss(project, "a", "next") < final_loss(project, "a")


def test_short_answers_starve_and_a_higher_weight_helps(tmp_path):
    project = job(tmp_path, 12, lr=0.03, long=("ab", 24, 200), short=("xy", 2, 200))
    arguments = advised(project)["starved"].arguments
    assert arguments == ["tasks.short.weight=4"]
    with pytest.raises(UserError, match="another output"):
        project.train(*arguments)
    assert "starved" not in advised(project, *arguments, run="next")
    assert final_loss(project, "short", "next") < final_loss(project, "short")


def test_a_watched_task_gets_worse_until_its_data_is_mixed_in(tmp_path):
    project = job(tmp_path, 16, lr=0.1, a=("ab", 8, 200), w=("xy", 16, 200))
    assert "tasks.w.train" in advised(project, "tasks.w.train=null")["watched task"].remedy
    with pytest.raises(UserError, match="another output"):
        project.train()
    assert not {"watched task", "worse"} & advised(project, run="next").keys()


def test_opposed_answers_conflict_and_the_run_to_compare_with_can_be_trained(tmp_path, command):
    project = job(tmp_path, 64, lr=0.05, a=("a", 1, 200), b=("b", 1, 200))
    found = advised(project, "monitor.every=2")
    assert "no proof of harm" in found["conflict"].remedy
    output = command("inspect", project.config, "--checkpoint", tmp_path / "run", "inspect.tokens=2000")[1]
    assert "What to do next\n1. The gradients of a and b conflict.\n" in output
    project.train(*found["conflict"].arguments, "train.steps=1", "output=next")
    assert "balance/weight/a" in project.metrics("next")[-1]


def test_a_run_that_has_settled_says_that_nothing_follows(tmp_path):
    assert advised(job(tmp_path, 24, lr=0.2, a=("a", 1, 200))) == {}
    assert (
        "What to do next\nNothing in these measurements calls for a change.\n" in (tmp_path / "run/log.txt").read_text()
    )


def test_too_little_data_is_said_before_the_first_step_and_after_the_last(project, command):
    project.train("train.steps=4", "eval.every=2", "monitor.every=3")
    log = (project.folder / "run/log.txt").read_text()
    warning = "With monitor.every=3, gradients are measured on 1 of the run's 4 steps, and comparing tasks takes 4."
    assert log.index(f"{warning} To compare them, set monitor.every=1") < log.index("step 0/4")
    assert warning in command("train", project.config, "train.steps=4", "monitor.every=3", "output=dry", "--dry-run")[1]
    few_examples, few_gradients = conclude(read(project.folder / "run")).advice
    assert few_examples.remedy.endswith("use more records in tasks.sums.eval and a higher tasks.words.holdout.")
    assert few_gradients.statement == "Whether tasks conflict is not known."

    project.train("train.steps=7", "eval.every=2", "monitor.every=1")
    assert (project.folder / "run/log.txt").read_text().count("With monitor.every=") == 1
