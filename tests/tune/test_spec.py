import pytest

from polymoe import UserError
from polymoe.config import load_config
from polymoe.tune.local import share_devices
from tests.tune.studies import RATES, spec_of


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tune=", "tune: no such section"),
        ("tune.trails=3", "tune.trails: unknown key. Did you mean 'trials'?"),
        ("tune.space={}", "tune.space: found {}"),
        ("tune.space={train.lrr: [1]}", "tune.space: train.lrr: unknown key. Did you mean 'lr'?"),
        ("tune.space={train.lr: 1}", "tune.space.train.lr: found 1. Give a range"),
        ("tune.space={train.lr: {low: 1}}", "has no complete range"),
        ("tune.space={train.lr: {low: 2, high: 1}}", "Make 'low' the smaller"),
        ("tune.space={train.lr: {low: 0, high: 1, log: true}}", "has no logarithm"),
        ("tune.space={train.lr: {low: -1, high: 1}}", "tune.space: train.lr: found -1"),
        ("tune.space={train.lr: {choices: [1], log: true}}", "has both choices and a range"),
        ("tune.space={train.steps: {low: 1, high: 2.5}}", "train.steps: found 2.5"),
        ("tune.space={train.recompute: {low: 0, high: 1}}", "this setting is no number"),
        ("tune.space={train.decay: [linear, cosin]}", "train.decay: found 'cosin'"),
        ("tune.space={train.lr.x: [1]}", "'lr' is a value, not a section"),
        ("tune.space={tasks.sum.weight: [1]}", "there is no task 'sum'. Did you mean 'sums'?"),
        ("tune.space={output: [a, b]}", "output cannot differ between trials"),
        ("tune.space={model.lora: [null], model.lora.rank: [2]}", "is a part of model.lora"),
        ("tune.space={model.config.hiden_size: [8]}", "Did you mean 'hidden_size'?"),
        ("tune.objective=eval/exact_match/loss", "which is no loss. Give its direction"),
        ("tune.objective={eval/loss: lowest}", "tune.objective.eval/loss: found 'lowest'"),
        ("tune.storage='sqlite://'", "cannot read a database in memory"),
    ],
)
def test_a_mistake_gets_one_message_before_any_trial(project, command, override, message):
    status, output, errors = command("tune", project.config, RATES, override)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not list(project.folder.glob("run/search/trial-*"))


def test_the_schema_decides_which_ranges_are_whole(project):
    space = "tune.space={tasks.sums.weight: {low: 1, high: 4}, model.lora.rank: {low: 1.0, high: 4.0}}"
    weight, rank = spec_of(project, space).settings.space.values()
    assert (type(weight.low), type(weight.high), type(rank.low), type(rank.high)) == (float, float, int, int)


def test_overrides_and_the_space_reach_names_with_dots(project):
    tasks = "tasks={v1.5: {train: words.txt}}"
    more = "tune.space.train.lr.high=0.5", "tune.space.tasks={v1.5.weight: [2, 3]}"
    spec = spec_of(project, tasks, RATES, *more)
    assert {key: d.corners for key, d in spec.settings.space.items()} == {
        "train.lr": [1e-6, 0.5],
        "tasks.v1.5.weight": [2, 3],
    }
    assert spec.trial_config(0, {"tasks.v1.5.weight": 3}).tasks["v1.5"].weight == 3


def test_own_values_are_those_inside_the_space(project):
    space = "{train.lr: {low: 0.1, high: 1}, train.steps: {low: 2, high: 9}, tasks.words.train: [a.txt, words.txt]}"
    spec = spec_of(project, f"tune.space={space}")
    assert spec.configured_values() == {"train.steps": 8, "tasks.words.train": "words.txt"}
    assert spec.trial_config(3, {"tasks.words.train": "a.txt"}).tasks["words"].train == project.folder / "a.txt"


def test_concurrent_trials_get_gpus_of_their_own(project):
    def share(device, gpus):
        return share_devices(spec_of(project, RATES, "tune.concurrent=2", f"train.device={device}", ranks=2), gpus)

    assert share("auto", 5) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    assert share("cpu", 4) == ["cpu", "cpu"]
    with pytest.raises(UserError, match="2 trials need 4 GPUs, and this host has 3"):
        share("cuda", 3)
    with pytest.raises(UserError, match="need GPUs of their own"):
        share("cuda:1", 4)


def test_training_ignores_the_section_and_stores_none_of_it(project):
    project.train("train.steps=1", "tune={storage: 'postgresql://me:hunter2@db/x', nonsense: 1}")
    assert project.train("train.steps=1", RATES, "ray.restarts=0")["status"] == "finished"
    assert "hunter2" not in repr(load_config(project.config, ["tune.storage=postgresql://me:hunter2@db/x"]))
    files = [path for path in (project.folder / "run").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert load_config(project.folder / "run/config.yaml").tune is None


@pytest.mark.parametrize(("arguments", "extra"), [(["tune"], "tune"), (["train", "--ray", "local"], "ray")])
def test_a_missing_extra_names_its_install_command(project, command, monkeypatch, arguments, extra):
    monkeypatch.setattr("polymoe.errors.find_spec", lambda _: None)
    status, _, errors = command(*arguments, project.config, RATES)
    assert status == 2
    assert f"[{extra}] extra, run: " in errors


def test_moe_options_can_be_searched(project):
    space = "{model.upcycle.top_k: {low: 1, high: 4}, model.upcycle.scores: [softmax, sigmoid]}"
    spec = spec_of(project, "model.upcycle={experts: 4}", f"tune.space={space}")
    upcycle = spec.trial_config(0, {"model.upcycle.top_k": 3, "model.upcycle.scores": "sigmoid"}).model.upcycle
    assert (spec.configured_values(), upcycle.experts, upcycle.top_k) == ({"model.upcycle.top_k": 2}, 4, 3)
    assert upcycle.scores == "sigmoid"
