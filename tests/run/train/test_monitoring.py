import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from polymoe import UserError
from polymoe.config import MonitorConfig, TrainConfig, load_config
from polymoe.data import Mixture, microbatches
from polymoe.evidence.history import History
from polymoe.run.inspect import _plan_steps
from polymoe.run.model_spec import ModelSpec
from polymoe.run.placement import Placement
from polymoe.run.train.monitoring import build_monitor
from polymoe.run.train.step import ForwardBackward
from polymoe.store.folder import RunFolder
from tests.helpers.projects import At, Project, stop_at
from tests.helpers.tiny import tiny_model
from tests.monitor.oracle import assert_grams, task_gradients


def history(project, run="run"):
    return History.load(RunFolder(project.folder / run).monitor_file())


def log(project):
    return (project.folder / "run/log.txt").read_text()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe", "nemotron_h"])
def test_the_trainers_step_equals_a_backward_pass_per_task(tmp_path, family, recompute):
    """With packing, several microbatches, and a head that is backpropagated before the body, tied or not."""
    config = load_config(Project(tmp_path, family, attention_dropout=0).config)
    spec = ModelSpec.read(config.model, seed=0)
    model, tasks = Placement.choose(config.train).place(spec.build(torch.float32)), spec.tasks(config)
    samples = Mixture(tasks, seed=0, tokens_per_step=96).next_step()
    monitor, _ = build_monitor(model, list(config.tasks), MonitorConfig(every=1, watch=["*"]), tokens=96, seed=0)
    settings = TrainConfig(balance_coefficient=0, recompute=recompute)
    ForwardBackward(model, settings, monitor.tasks, monitor)(
        microbatches(samples, microbatch_tokens=64, pack=model.can_pack)
    )
    result = monitor.finish()

    def losses():
        totals, num_targets = [0, 0], sum(sample.example.is_target[1:].sum() for sample in samples)
        for sample in samples:
            tokens, is_target = torch.tensor(sample.example.tokens).long(), torch.tensor(sample.example.is_target)
            logits = model.module.eval()(input_ids=tokens[None], use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none")[is_target[1:]]
            totals[sample.task] += loss.sum() / num_targets
        return totals

    assert_grams(model.module, result, task_gradients(model.module, losses))


def test_monitoring_does_not_alter_training_and_evidence_does_not_depend_on_the_layout(tmp_path):
    project = Project(tmp_path, attention_dropout=0)
    project.train("monitor.every=0", "output=off")
    project.train("monitor.every=1")
    project.train("monitor.every=1", "train.microbatch_tokens=32", "train.recompute=true", "output=split")
    torch.testing.assert_close(project.weights(), project.weights("off"), rtol=1e-4, atol=1e-5)
    assert (history(project).evidence.num_steps, history(project, "off").evidence.num_steps) == (8, 0)
    for name, array in history(project).arrays().items():
        np.testing.assert_allclose(history(project, "split").arrays()[name], array, rtol=1e-2, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("mode", ["exact", "sketch"])
def test_evidence_survives_a_resume(project, mode):
    settings = "monitor.every=2", f"monitor.mode={mode}", "monitor.buckets=64"
    project.train(*settings, "output=whole")
    project.train(*settings, callbacks=stop_at(3))
    project.train(*settings)
    np.testing.assert_equal(history(project).arrays(), history(project, "whole").arrays())
    assert [line["step"] for line in project.metrics() if "monitor/grad_norm/words" in line] == [2, 4, 6, 8]
    assert all("routing/imbalance" in line for line in project.metrics()[1:])
    with pytest.raises(UserError, match=r"monitor\.watch: .* other modules"):
        project.train("monitor.watch=[lm_head]")


@pytest.mark.parametrize(
    ("memory_gib", "sentence"),
    [
        (1, "in exact mode"),
        (0.001, "sketch of 8,192 buckets, in 1.0 MiB. Exact mode would take 2.3 MiB"),
        (1e-9, " 256 buckets"),
    ],
)
def test_the_budget_picks_the_mode(memory_gib, sentence):
    model = Placement.choose(TrainConfig(device="cpu")).place(tiny_model("mixtral", intermediate_size=400))
    _, said = build_monitor(model, ["a", "b"], MonitorConfig(memory_gib=memory_gib), tokens=4096, seed=0)
    assert sentence in said


def test_a_refusal_ends_the_measuring_but_not_the_run(project, monkeypatch):
    monkeypatch.setattr("polymoe.monitor.step.MonitorStep._refusal", lambda *_: "It cannot be done.")
    assert project.train("monitor.every=1")["status"] == "finished"
    assert log(project).count("counts only routing from here on. It cannot be done.") == 1
    assert history(project).windows.num_steps == 8


def test_a_run_ends_with_findings_a_report_and_heatmaps(project):
    seen = []
    project.train("monitor.every=1", callbacks=[At(5, lambda run: seen.append(run.monitor.diagnosis().steps))])
    assert seen == [5]
    assert "- This rests on 8 measured steps" in log(project)
    assert "This rests on 8 measured steps" in (project.folder / "run/report.html").read_text()
    tags = EventAccumulator(str(project.folder / "run/tensorboard")).Reload().Tags()
    assert "routing/frequency" in tags["images"]
    assert {"routing/entropy/sums", "monitor/conflict_mean"} < set(tags["scalars"])


def test_wandb_gets_scalars_and_heatmaps_in_one_run_across_a_resume(project, monkeypatch):
    lines, ids = [], []

    def init(id, **_):
        ids.append(id)
        return SimpleNamespace(log=lines.append, define_metric=lambda *_, **__: None, finish=lambda: ids.append("end"))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, Image=np.asarray))
    project.train("wandb.project=p", callbacks=stop_at(3))
    project.train("wandb.project=p")
    assert ids == [ids[0], "end"] * 2
    assert [line["step"] for line in lines if "train/loss" in line] == list(range(1, 9))
    assert lines[-1]["heatmaps/routing/frequency"].ndim == 3


def test_mistakes_are_found_before_any_weights_load(project, command, monkeypatch):
    (project.folder / "model/model.safetensors").unlink()
    monkeypatch.setitem(sys.modules, "wandb", None)
    for arguments, message in (
        (["train", "monitor.watch=[lm_haed]"], "monitor.watch: no module is called 'lm_haed'. Did you mean 'lm_head'?"),
        (["train", "wandb.project=p"], "-m pip install 'wandb>="),
        (["inspect", "inspect.tokens=50"], "inspect.tokens: found 50, but error bars take 4 steps"),
        (["inspect", "--best"], "Add --checkpoint RUN"),
    ):
        status, _, error = command(arguments[0], project.config, *arguments[1:])
        assert (status, message in error) == (2, True), error


def test_inspect_diagnoses_a_model_or_a_checkpoint_and_changes_neither(project, command):
    status, output, _ = command("inspect", project.config, "monitor.watch=['*.self_attn']")
    assert status == 0
    assert "- This rests on 10 measured steps" in output
    assert "model.layers.1.self_attn" in {group.name for group in history(project, "run/inspection/start").groups}

    project.train("model.lora={rank: 2}")
    before = project.weights()
    status, output, _ = command("inspect", project.config, "--checkpoint", project.folder / "run")
    assert (status, "Inspecting the LoRA adapters" in output) == (0, True)
    torch.testing.assert_close(project.weights(), before, rtol=0, atol=0)

    folders = sorted((project.folder / "run/inspection").iterdir())
    assert [folder.name for folder in folders] == ["start", "step-00000008"]
    assert command("report", *folders, "--output", project.folder / "both.html")[0] == 0
    assert (project.folder / "both.html").exists()
    assert "is no report" in command("report", folders[0], "--output", folders[0] / "metrics.jsonl")[2]


@pytest.mark.parametrize("budget", [250, 10_000])
def test_inspect_keeps_to_its_budget_and_repeats_no_example(project, budget):
    config = load_config(project.config, [f"inspect.tokens={budget}"])
    steps = _plan_steps(ModelSpec.read(config.model, seed=0).tasks(config), config)
    samples = [sample for step in steps for sample in step]
    assert sum(len(sample.example) for sample in samples) <= budget
    assert len({(sample.task, sample.example_id) for sample in samples}) == len(samples)
    assert all([sample.task for sample in step] == [0, 0, 1, 1] for step in steps[:4])
