"""Each kind of advice, with its cause planted and where it must stay silent. tests/run/train has real runs."""

import math
import shlex

import numpy as np
import pytest

from polymoe.config import dump_yaml
from polymoe.evidence.changes import ExampleScores
from polymoe.evidence.evaluations import add_evaluation
from polymoe.evidence.history import Group
from polymoe.report.advice import advise
from polymoe.report.overview import MAX_ADVICE, conclude
from polymoe.store.folder import RunFolder, SearchFolder
from polymoe.store.versioned import write_versioned
from tests.monitor.synthetic import simulate, unit_vectors
from tests.report.folders import bare_folder, read, scored_folder, write_summary

SETTLED, FALLING, TURNED, FLAT = [3, 1.2, 1, 1], [3, 2, 1.5, 1.2], [6.97, 4.13, 3.40, 6.50], [3, 3, 3, 3]
LOPSIDED, WATCHING = {"shares": {"a": 0.95, "b": 0.05}}, {"shares": {"a": 1}}


def gradients(overall, in_router=0.0, **budget):
    means = np.stack([unit_vectors(overall, 16), unit_vectors(in_router, 16)])
    budget = {"steps": 32, "examples": 8, "noise": 1, "seed": 0, "tasks": ["a", "b"]} | budget
    return simulate(means, [Group("l", "layer", 0), Group("r", "router", 0)], **budget)


def advice(path, b, **options):
    return advise(read(scored_folder(path, {"a": SETTLED, "b": b}, **options)))


@pytest.mark.parametrize(
    ("b", "options", "statement", "code"),
    [
        (TURNED, {}, "b overfits.", "tasks.b.weight=0.67"),
        (TURNED, LOPSIDED, "b overfits.", "tasks.b.weight=0.67"),
        (TURNED, {"examples": None}, "b overfits.", "tasks.b.weight=0.67"),
        (TURNED, {"training": {"b": (3, 6)}}, "b gets worse, with no sign of overfitting.", "train.lr=0.0001"),
        ([3, 2, 1, math.nan], {}, "b gets worse, with no sign of overfitting.", "train.lr=0.0001"),
        ([1, 5, 2.9, 2.9], {}, "b gets worse, with no sign of overfitting.", "train.lr=0.0001"),
        (FALLING, {"correct": {"b": [30, 20, 12, 9]}}, "b gets worse.", "train.lr=0.0001"),
        ([1, 1, 1, math.nan], WATCHING, "The watched task b gets worse.", "train.lr=0.0001"),
        (FLAT, LOPSIDED, "b is starved of targets.", "tasks.b.weight=4"),
        (FALLING, {}, "b still improves.", "train.steps=600"),
        (FALLING, {"train": {"epochs": 1.5}}, "b still improves.", "train.epochs=3"),
        ([1, 1.2, 1.3, 1.3], WATCHING, "The watched task b gets worse.", "train.lr=0.0001"),
        (SETTLED, WATCHING | {"correct": {"b": [30, 9, 9, 9]}}, "The watched task b gets worse.", "train.lr=0.0001"),
        (SETTLED, {"history": gradients(-0.5)}, "The gradients of a and b conflict.", "balance.method=pcgrad"),
        (
            SETTLED,
            {"history": gradients(-0.5), "balance": {"method": "cagrad", "options": {"c": 1}, "per_expert": True}},
            "The gradients of a and b conflict.",
            "balance.method=sum 'balance.options={}' balance.per_expert=false",
        ),
        (TURNED, {"examples": 5}, "There are too few eval examples to judge a and b.", ""),
        (
            SETTLED,
            {"history": gradients(-0.5, steps=3)},
            "Whether tasks conflict is not known.",
            "polymoe inspect CONFIG --checkpoint RUN",
        ),
    ],
)
def test_a_planted_cause_gets_its_advice_and_no_other(tmp_path, b, options, statement, code):
    assert [(each.statement, each.code) for each in advice(tmp_path, b, **options)] == [(statement, code)]


@pytest.mark.parametrize(
    ("b", "options"),
    [
        pytest.param(SETTLED, {"history": gradients(0)}, id="all is well"),
        pytest.param([3, 1.2, 1, 1.05], {"noise": 1}, id="overfits: a rise within the noise"),
        pytest.param([3, 1.2, 1, 1.005], {"noise": 0}, id="overfits: a clear but tiny rise"),
        pytest.param([3, 1.2, 1, 1.05], {"examples": None}, id="overfits: a small rise without an interval"),
        pytest.param([3, 1, 1.5, 1.1], {}, id="overfits: it only swings"),
        pytest.param(TURNED, {"correct": {"b": [0, 5, 10, 35]}}, id="overfits: its answers improve"),
        pytest.param(SETTLED, LOPSIDED, id="starved: it has learnt on its small share"),
        pytest.param([0.01] * 4, LOPSIDED, id="starved: it has nothing to learn"),
        pytest.param(FLAT, {}, id="starved: it has an even share"),
        pytest.param(FLAT, LOPSIDED | {"balance": {"method": "imtl"}}, id="starved: a balancer sets its weight"),
        pytest.param([3, 1.2, 1.05, 1], {"noise": 1}, id="improves: a fall within the noise"),
        pytest.param([3, 0.1, 0.004, 0.001], {"noise": 0}, id="improves: nothing is left to learn"),
        pytest.param(FALLING, WATCHING, id="watched: its loss falls"),
        pytest.param([1, 1, 1, 1.05], WATCHING | {"noise": 1}, id="watched: a rise within the noise"),
        pytest.param(FLAT, WATCHING | {"correct": {"b": [20, 20, 20, 17]}}, id="watched: three answers flip"),
        pytest.param(SETTLED, {"history": gradients(0.2, in_router=-0.8)}, id="conflict: only in a part"),
        pytest.param(SETTLED, {"history": gradients(0.5)}, id="conflict: they agree"),
        pytest.param(SETTLED, {"examples": 6, "noise": 0}, id="too little data: just enough"),
    ],
)
def test_without_its_cause_there_is_no_advice(tmp_path, b, options):
    assert advice(tmp_path, b, **options) == []


def test_overfitting_has_its_evidence_and_names_the_best_checkpoint(tmp_path):
    (found,) = advise(read(scored_folder(tmp_path, {"a": TURNED})))
    assert found.evidence[0].startswith(
        "The eval loss of a was best at step 200. It rose from 3.40 at step 200 to 6.50 at step 300 (95% interval of "
        "the change +3.09"
    )
    assert found.remedy.startswith(
        "The best checkpoint over all tasks, of step 200, is kept: polymoe export takes it with --best."
    )
    assert found.code == "train.steps=200"
    RunFolder(tmp_path).checkpoints.path(300).rmdir()
    assert "--best" not in advise(read(tmp_path))[0].remedy


def test_a_trial_of_a_search_is_not_told_to_go_on(tmp_path):
    (search := SearchFolder(tmp_path)).open()
    (found,) = advise(read(scored_folder(search.trial(0).path, {"a": FALLING})))
    assert found.remedy == "In a new run, with another output, train for longer:"


@pytest.mark.parametrize(
    ("status", "planned", "remedies"),
    [("stopped", 400, ["The run was stopped early. The same command resumes it."]), ("finished", 400, [])],
)
def test_a_run_that_ended_early_is_not_told_to_raise_its_steps(tmp_path, status, planned, remedies):
    folder = RunFolder(scored_folder(tmp_path, {"a": FALLING}))
    folder.note(steps=planned)
    write_versioned(folder.summary, {"status": status, "step": 300, "tasks": {}})
    assert [each.remedy + each.code for each in advise(read(tmp_path))] == remedies


def test_two_evaluations_show_no_trend(tmp_path):
    (found,) = advise(read(scored_folder(tmp_path, {"a": [3, 1]})))
    assert (found.statement, found.code) == ("Whether tasks overfit or still improve is not known.", "eval.every=25")


def test_a_task_that_overfits_is_not_also_called_unknown(tmp_path):
    found = advise(read(scored_folder(tmp_path, {"a": [3, 4], "b": [3, 1]})))
    assert [each.statement for each in found] == ["a overfits.", "Whether b overfits or still improves is not known."]


@pytest.mark.parametrize(
    ("losses", "statement"),
    [
        ({0: 5.57, 50: 4.59, 100: 4.296, 103: 4.288}, "a still improves."),
        ({0: 5.57, 50: 4.84, 52: 4.835}, "Whether tasks overfit or still improve is not known."),
    ],
)
def test_an_evaluation_just_before_the_last_does_not_hide_progress(tmp_path, losses, statement):
    folder = RunFolder(bare_folder(tmp_path, [{"step": step, "eval/loss/a": loss} for step, loss in losses.items()]))
    for step, loss in losses.items():
        add_evaluation(folder, step, {"a": {"loss": ExampleScores("d", np.full(8, loss), np.ones(8))}}, ())
    folder.config.write_text(dump_yaml({"train": {"steps": max(losses)}, "eval": {"every": 50}}))
    write_summary(tmp_path, "finished", max(losses), {})
    assert [each.statement for each in advise(read(tmp_path))] == [statement]


def test_a_stopped_run_is_shortened_from_where_it_stands(tmp_path):
    folder = RunFolder(scored_folder(tmp_path, {"a": TURNED}, train={"steps": 3000}))
    folder.note(steps=3000)
    write_summary(tmp_path, "stopped", 300, {})
    assert [each.code for each in advise(read(tmp_path))] == ["train.steps=200"]


def test_a_run_that_has_not_finished_is_not_called_well(tmp_path):
    folder = RunFolder(scored_folder(tmp_path, {"a": SETTLED}))
    folder.note(steps=3000)
    write_summary(tmp_path, "stopped", 300, {})
    assert conclude(read(tmp_path)).otherwise.endswith("so far calls for a change. The same command resumes it.")
    folder.summary.unlink()
    folder.metrics.append(301, {"train/loss": 1.0})
    folder.metrics.append(302, {"train/loss": math.nan})
    assert (advise(run := read(tmp_path)), conclude(run).otherwise[:21]) == ([], "The run has not ended")
    folder.metrics.append(303, {"train/loss": math.nan})
    (found,) = advise(read(tmp_path))
    assert (found.evidence, found.code) == (
        ["The training loss has not been finite since step 302."],
        "train.lr=0.0001",
    )


@pytest.mark.parametrize(
    ("key", "statement"), [("eval/loss/a", "a gets worse."), ("eval/loss", "The eval loss gets worse.")]
)
def test_another_trainers_rising_loss_may_be_overfitting(tmp_path, key, statement):
    lines = [{"step": 100 * (n + 1), "train/loss": 3 - n / 2, key: loss} for n, loss in enumerate(TURNED)]
    (found,), findings, _ = conclude(read(bare_folder(tmp_path, lines)))
    assert found.statement == statement
    assert found.remedy.endswith("train for less long, or try a lower learning rate.")
    assert findings[0].follows == "See the advice."
    assert not any("Earlier releases" in finding.text for finding in findings)


def test_a_rising_loss_with_better_answers_points_to_the_answers(tmp_path):
    found = conclude(read(scored_folder(tmp_path, {"a": TURNED}, correct={"a": [0, 5, 10, 35]})))
    assert found.findings[0].follows.endswith("so go by exact_match.")


def test_a_name_that_no_override_can_hold_is_set_in_the_config(tmp_path):
    (found,) = advise(read(scored_folder(tmp_path, {"a": SETTLED, "k=5": TURNED})))
    assert found.code == ""
    assert found.remedy.endswith("In the config, set tasks.k=5.weight to 0.67.")


def test_a_finding_on_many_tasks_names_a_few(tmp_path):
    found = conclude(read(scored_folder(tmp_path, dict.fromkeys("abcdefg", TURNED))))
    assert found.findings[0].fact.endswith("6.50). The same holds for 3 other tasks.")


def test_an_inspection_is_to_read_more_than_the_run_measured(tmp_path):
    settings = {"train": {"tokens_per_step": 4096}, "inspect": {"tokens": 32768}}
    (found,) = advice(tmp_path, SETTLED, history=gradients(0, noise=100), **settings)
    assert found.code == f"polymoe inspect CONFIG --checkpoint RUN inspect.tokens={4 * 32 * 4096}"


def test_a_monitor_that_is_off_is_named_as_the_cause_and_gets_no_advice(tmp_path):
    scored_folder(tmp_path, {"a": SETTLED, "b": SETTLED}, history=gradients(0, steps=0), monitor={"every": 0})
    found = conclude(read(tmp_path))
    assert found.advice == []
    (follows,) = (finding.follows for finding in found.findings if finding.topic == "too little data")
    assert follows.startswith("monitor.every is 0, which turns measuring off.")


@pytest.mark.parametrize(
    ("budget", "remedy"), [(1000, "inspect.tokens=4000"), (9000, "All examples of a and b were used")]
)
def test_an_inspection_is_told_to_read_more_only_if_there_is_more(tmp_path, budget, remedy):
    history = gradients(0, steps=4, noise=100)
    history.evidence.examples_T[:] = 32
    bare_folder(tmp_path, [{"step": s, "inspect/loss/a": 1, "inspect/tokens": 240} for s in range(1, 5)], history)
    RunFolder(tmp_path).config.write_text(dump_yaml({"inspect": {"tokens": budget}}))
    (found,) = advise(read(tmp_path))
    assert remedy in found.remedy + found.code


def test_the_lack_of_a_conflict_is_not_taken_for_safety(tmp_path):
    found = conclude(read(bare_folder(tmp_path, [{"step": 32, "inspect/loss/a": 1}], gradients(0))))
    assert found.advice == []
    assert found.otherwise.endswith("only those can show what training does to a task.")
    (follows,) = (finding.follows for finding in found.findings if finding.topic == "no conflict")
    assert "one task can harm another without a conflict" in follows


def test_at_most_five_lead_and_the_rest_are_not_lost(tmp_path):
    losses = {"a": TURNED, "b": FALLING, "it's; $x": FLAT, "d": TURNED, "w": [1, 2, 2, 2]}
    shares = {"a": 0.33, "b": 0.33, "it's; $x": 0.01, "d": 0.33}
    scored_folder(tmp_path, losses, shares=shares, training={"d": (1, 7)}, history=gradients(-0.5))
    found = conclude(read(tmp_path))
    assert len(found.advice) == MAX_ADVICE == 5
    assert [each.topic for each in found.advice] == ["watched task", "worse", "overfits", "starved", "still improves"]
    assert shlex.split(found.advice[3].code) == ["tasks.it's; $x.weight=4"]
    assert found.advice[4].remedy.startswith(
        "More steps may further harm w and d. This run would go on to overfit a. In a new run"
    )
    assert found.findings[0].text.endswith("balance.method=pcgrad")


@pytest.mark.parametrize(
    ("b", "options", "is_warned"),
    [([1, 1.2, 1.3, 1.3], WATCHING, True), ([3, 1.2, 1, 1.05], {"noise": 1}, True), (SETTLED, {}, False)],
)
def test_training_for_longer_names_the_tasks_that_it_may_harm(tmp_path, b, options, is_warned):
    found = advise(read(scored_folder(tmp_path, {"a": [12, 9, 6, 2], "b": b}, **options)))
    remedies = [each.remedy for each in found if each.topic == "still improves"]
    assert [remedy.startswith("More steps may further harm b.") for remedy in remedies] == [is_warned]
