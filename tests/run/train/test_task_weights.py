"""The `balance` section and tasks' targets, through `polymoe.train`."""

import json

import pytest
import torch
import torch.nn.functional as F

import polymoe
from polymoe.balance.balancer import Balancer
from polymoe.monitor.gram.accumulator import Accumulator
from polymoe.monitor.monitor import Monitor
from tests.balance.oracle import assert_update, expected_update, gradients, jacobians
from tests.helpers.projects import At, Project, stop_at
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import tiny_model
from tests.run.jobs import assert_close_runs, steady_project
from tests.run.train.steps import SAMPLES, TASKS, batches_of, trainer_for

SHORT = "train.steps=4", "eval.every=2", "checkpoint.every=0", "monitor.every=3"
RARE = "tasks.sums.weight=0.15"  # absent from some steps
OWN = """
import torch, polymoe

class Mine(polymoe.BalanceMethod):
    uses_gradients = False

    def __init__(self, start=0):
        self.total = start

    def weights(self, situation):
        self.total += torch.rand(1, generator=situation.generator).item()
        return self.total + torch.arange(len(situation.tasks))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
"""


def backward_with(module, method, exact, **options):
    monitor = Monitor(module, TASKS, exact, every=0, buckets=1 << 17)
    trainer = trainer_for(module, monitor=monitor, **options.pop("settings", {}))
    step = trainer.passes.start(batches_of(SAMPLES, 32))
    for weights_T in Balancer(monitor, method, **options).passes([TASKS[task] for task in step.tasks]):
        losses = trainer.passes.run(step, weights_T)
    return trainer.passes.metrics(losses, step), gradients(module)


@pytest.mark.parametrize("exact", [True, False])
def test_the_step_equals_torchjd_on_stock_transformers(exact):
    plain, losses = tiny_model("granitemoe", "eager", tie_word_embeddings=True), []
    for item in SAMPLES:
        tokens, is_target = torch.tensor(item.example.tokens), torch.tensor(item.example.is_target[1:])
        logits = plain(tokens[None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits[is_target], tokens[1:][is_target], reduction="sum") / 43)
    by_name = jacobians(plain, torch.stack(losses), torch.tensor([item.task for item in SAMPLES]))
    ours = tiny_model("granitemoe", tie_word_embeddings=True)
    metrics, found = backward_with(ours, "imtl", exact, settings={"balance_coefficient": 0})
    assert metrics["train/loss"] == pytest.approx(sum(losses).item())
    assert_update(found, expected_update(plain, by_name, "imtl"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("granitemoe", []), ("llama", ["model.upcycle={experts: 4, z_coefficient: 1, orthogonality_coefficient: 1}"])],
)
def test_two_passes_equal_one_with_dropout_and_router_losses(tmp_path, family, settings):
    project = Project(tmp_path, family)
    common = *SHORT, *settings, "train.lr=1e-3", "train.balance_coefficient=1", "balance.method=imtl"
    project.train(*common, "output=one")
    project.train(*common, "balance.mode=sketch", "balance.buckets=131072", "output=two")
    assert_close_runs(project, "one", "two")
    assert abs(project.metrics("two")[1]["balance/weight/sums"] - 1) > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        "{method: pcgrad}",
        pytest.param("{method: mgda, mode: sketch, buckets: 256}", marks=pytest.mark.slow),
        pytest.param("{method: cagrad, options: {c: 0.3}}", marks=pytest.mark.slow),
        pytest.param("{method: upgrad, per_expert: true, sampling: {every: 1}}", marks=pytest.mark.slow),
        pytest.param("{method: imtl}", marks=pytest.mark.slow),
        "{method: score, sampling: {every: 1, rate: 0.5}, mode: sketch}",
        pytest.param("{method: score, score: eval/loss, options: {temperature: [1, 0.1]}}", marks=pytest.mark.slow),
        pytest.param("{method: 'mine.py:Mine', options: {start: 1}}", marks=pytest.mark.slow),
    ],
)
def test_every_method_resumes_exactly_with_a_task_that_comes_and_goes(project, settings):
    (project.folder / "mine.py").write_text(OWN)
    common = *SHORT, RARE, "train.steps=5", f"balance={settings}"
    project.train(*common, "output=whole")
    project.train(*common, callbacks=stop_at(3))
    project.train(*common)
    project.assert_same_runs("whole", "run")
    steps = project.metrics()[1:]
    assert [("balance/weight/sums" in line) for line in steps] == [("train/loss/sums" in line) for line in steps]
    assert {"train/loss/sums" in line for line in steps} == {True, False}


def test_the_monitor_changes_no_sketched_weight(project):
    for every in (0, 1):
        balance = "balance={method: mgda, mode: sketch, buckets: 256}"
        project.train(*SHORT, balance, "model.lora.rank=4", f"monitor.every={every}", f"output=run{every}")
    torch.testing.assert_close(project.weights("run0"), project.weights("run1"))


def test_the_worse_task_weighs_more(project):
    project.train(*SHORT, "balance={method: score, options: {temperature: [0.5, 0.5]}}")
    _, first, second, *_ = project.metrics()
    losses = torch.tensor([first["train/loss/sums"], first["train/loss/words"]])
    assert first["balance/weight/sums"] == 1
    assert second["balance/weight/sums"] == pytest.approx(2 * (losses / 0.5).softmax(0)[0].item(), rel=1e-4)


def test_sampling_follows_the_shares_down_to_the_floor(project):
    sampling = "balance.sampling={every: 1, rate: 1, sharpness: 100, floor: 0.1}"
    project.train("train={steps: 4, lr: 0, tokens_per_step: 1500, seq_len: 32}", "monitor.every=0", sampling)
    _, first, *later = project.metrics()
    assert first["balance/mixture/sums"] == 0.5
    assert [line["balance/mixture/words"] for line in later] == pytest.approx([0.1] * 3)
    taken = [
        (later[-1][f"train/epochs/{n}"] - first[f"train/epochs/{n}"]) * size
        for n, size in (("words", 11), ("sums", 20))
    ]
    assert 0.04 < taken[0] / sum(taken) < 0.16


def test_a_task_leaves_at_its_target_and_returns_when_it_slips(project):
    reached = project.train("output=probe", callbacks=stop_at(2))["tasks"]["sums"]["after"]
    first = {}

    def remember(run):
        first.update({name: weight.clone() for name, weight in run.model.state_dict().items()})

    def callbacks():
        return [At(0, remember), At(3, lambda run: run.model.load_state_dict(first))]

    common = "eval.every=2", f"tasks.sums.target={{loss: {reached + 1e-3}}}"
    project.train(*common, "output=whole", callbacks=callbacks())
    lines = project.metrics("whole")
    assert [line["balance/mixture/sums"] for line in lines[1:7]] == [0.5, 0.5, 0, 0, 0.5, 0.5]
    assert [line["step"] for line in lines[1:7] if "train/loss/sums" not in line] == [3, 4]
    log = (project.folder / "whole/log.txt").read_text()
    assert log.index("sums has reached its target") < log.index("sums has slipped")
    project.train(*common, callbacks=callbacks() + stop_at(3))
    project.train(*common)
    project.assert_same_runs("whole", "run")


def test_the_run_finishes_when_all_tasks_are_at_their_targets(project):
    before = project.train("train.steps=1", "output=probe")["tasks"]
    targets = [f"tasks.{name}.target.loss={task['before'] - 0.05}" for name, task in before.items()]
    summaries = [project.train("eval.every=3", "checkpoint.every=0", *targets) for _ in range(2)]
    assert summaries[0] == summaries[1]
    assert (summaries[0]["status"], summaries[0]["step"], len(project.metrics())) == ("finished", 3, 4)
    with pytest.raises(polymoe.UserError, match="has ended with every task at its target"):
        project.train("eval.every=3", "train.steps=20", *targets)


def test_a_score_can_be_a_target(project):
    generate = "tasks.sums.generate={max_new_tokens: 1}"
    project.train(
        *SHORT, generate, "tasks.sums.target={exact_match: 0}", "balance={method: score, score: eval/exact_match}"
    )
    assert not any("train/loss/sums" in line for line in project.metrics())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["balance.method=pcgard"], "Did you mean 'pcgrad'"),
        (["balance.per_expert=true"], "per_expert, which sum cannot do"),
        (["balance={method: mgda, per_expert: true, mode: sketch}"], "Remove 'mode: sketch'"),
        (["balance={method: mgda, options: {c: 1}}"], "mgda does not take"),
        (["balance={method: 'mine.py:Mine', options: {stop: 1}}"], "balance.options: Mine does not take"),
        (["balance={method: mgda, per_expert: true}", "model.lora.targets=[attention]"], "no weight of the experts"),
        (["balance.sampling={every: 1, floor: 0.6}"], "2 tasks cannot all have"),
        (["balance={method: score, score: eval/f1}"], "no task has eval/f1"),
        (["balance={method: score, score: eval/loss}", "eval.every=0"], "never be renewed"),
        (["balance={method: score, score: loss}"], "Give train/loss"),
        (["tasks.sums.target={f1: 1}"], "needs a `generate` section"),
        (["tasks.sums.target={f1: 1}", "tasks.sums.generate={max_new_tokens: 1}"], "has no score 'f1'"),
        (["tasks.sums.target={loss: 1}", "eval.every=0"], "never be checked"),
        (["tasks.sums.target={loss: 99}", "tasks.words.target={loss: 99}"], "nothing to train"),
    ],
)
def test_mistakes_are_named_before_the_first_step(project, settings, message):
    (project.folder / "mine.py").write_text(OWN)
    with pytest.raises(polymoe.UserError, match=message):
        project.train(*settings, callbacks=[At(1, lambda _: pytest.fail("it trained"))])


@pytest.mark.parametrize("steering", ["balance={method: score, score: eval/loss}", "tasks.sums.target={loss: 0}"])
def test_evaluation_that_steers_cannot_change_on_resume(project, steering):
    project.train(*SHORT, steering, callbacks=stop_at(1))
    with pytest.raises(polymoe.UserError, match=r"eval\.every: found 1"):
        project.train(*SHORT, steering, "eval.every=1")


def test_frozen_experts_keep_to_the_monitors_mode_beside_an_exact_balancer(project, monkeypatch):
    kinds, grams = set(), Accumulator.grams

    def spy(accumulator, *arguments):
        kinds.update(
            (unit.slots[0].weight.requires_grad, type(sums).__name__) for unit, sums in accumulator.sums.items()
        )
        return grams(accumulator, *arguments)

    monkeypatch.setattr(Accumulator, "grams", spy)
    settings = "train.steps=2", "balance.method=imtl", "model.lora.targets=[attention]"
    project.train(*settings, "monitor={every: 1, mode: sketch, buckets: 8}")
    assert kinds == {(True, "ExactSums"), (False, "SketchSums")}
    project.train(*settings, "monitor.every=0", "output=unwatched")
    torch.testing.assert_close(project.weights("run"), project.weights("unwatched"))


def test_the_report_has_weights_and_shares(project):
    project.train(*SHORT, "balance={method: pcgrad, sampling: {every: 2}}")
    page = (project.folder / "run/report.html").read_text()
    assert all(json.dumps(f"balance/{kind}/words") in page for kind in ("weight", "mixture"))


LAYOUT_CASES = [
    "{method: imtl, sampling: {every: 2}}",
    "{method: upgrad, per_expert: true}",
    "{method: imtl, mode: sketch}",
]


def train_cases(project, *settings):
    for number, case in enumerate(LAYOUT_CASES):
        project.train(
            *SHORT, "train.lr=1e-3", "cache=cache", f"balance={case}", *settings[1:], f"output={settings[0]}{number}"
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["{experts: 2}", "{experts: 2, shard: true}", "{tensor: 2}", "{tensor: 2, experts: 2, shard: true}"]
)
def test_two_ranks_equal_one_process(tmp_path, layout):
    project = steady_project(tmp_path)
    train_cases(project, "one")
    run_ranks(2, train_cases, project, "two", f"parallel={layout}")
    for number in range(len(LAYOUT_CASES)):
        assert_close_runs(project, f"one{number}", f"two{number}")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("balance.method=pcgrad", "set balance.mode=sketch"),
        ("balance={method: pcgrad, per_expert: true}", "set balance.per_expert=false"),
        ("balance={method: pcgrad, mode: sketch}", "lower balance.buckets"),
    ],
)
def test_too_little_memory_is_named_before_the_first_step(project, monkeypatch, settings, advice):
    monkeypatch.setattr("polymoe.run.train.monitoring.free_bytes", lambda *_: 1000)
    with pytest.raises(polymoe.UserError, match=f"the tasks' gradients need .* {advice}"):
        project.train(settings, callbacks=[At(1, lambda _: pytest.fail("it trained"))])


def test_a_dry_run_counts_the_balancers_memory(project, command):
    assert "Balancing" in command("train", project.config, "balance.method=mgda", "--dry-run")[1]
    assert "Balancing" not in command("train", project.config, "balance.method=score", "--dry-run")[1]
