import json
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polymoe
from polymoe.config import load_config
from polymoe.kernels import triton_backend
from polymoe.monitor import monitor
from polymoe.report import runs as source
from tests.helpers.projects import At, Project, stop_at
from tests.kernels.cases import TRITON_DEVICE, needs_triton


def test_a_run_learns_every_task_and_records_every_step(project):
    summary = project.train()
    lines = project.metrics()
    assert [line["step"] for line in lines] == list(range(9))
    assert [line["step"] for line in lines if "eval/loss" in line] == [0, 4, 8]
    for task, losses in summary["tasks"].items():
        assert losses == {"before": lines[0][f"eval/loss/{task}"], "after": lines[8][f"eval/loss/{task}"]}
        assert losses["after"] < losses["before"] - 0.2
    for line in lines[1:]:
        parts = [line.get(f"train/loss/{task}", 0) * line[f"train/target_share/{task}"] for task in summary["tasks"]]
        assert line["train/loss"] == pytest.approx(sum(parts))

    run = project.folder / "run"
    assert json.loads((run / "summary.json").read_text()) == {"format": 1, **summary}
    assert load_config(run / "config.yaml") == load_config(project.config)
    assert "Eval loss before" in (run / "log.txt").read_text()
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([line["train/loss"] for line in lines[1:]])


def test_evaluating_every_step_or_never_gives_identical_weights(project):
    project.train("output=always", "eval.every=1")
    project.train("output=never", "eval.every=0", "checkpoint.every=0")
    torch.testing.assert_close(project.weights("always"), project.weights("never"), rtol=0, atol=0)


def test_the_microbatch_size_and_recomputation_do_not_change_the_run(tmp_path):
    project = Project(tmp_path, attention_dropout=0.0)
    project.train("output=whole", "train.microbatch_tokens=256")
    project.train("output=split", "train.microbatch_tokens=16", "train.recompute=true")
    for whole, split in zip(project.metrics("whole"), project.metrics("split"), strict=True):
        assert split == pytest.approx(whole, abs=1e-4)


def test_the_seed_decides_the_run_and_the_callers_generator_is_left_alone(project):
    state = torch.get_rng_state()
    project.train("output=first", "model.lora.rank=2")
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    project.train("output=again", "model.lora.rank=2")
    project.train("output=other", "model.lora.rank=2", "train.seed=1")
    project.assert_same_runs("first", "again")
    assert project.metrics("first")[1:] != project.metrics("other")[1:]


@pytest.mark.parametrize("overrides", [[], ["model.lora.rank=2"]])
def test_from_an_inline_config_in_bf16(project, overrides):
    settings = "{model_type: olmoe, hidden_size: 32, intermediate_size: 8, num_hidden_layers: 1, num_experts: 8}"
    summary = project.train(f"model={{tokenizer: model, config: {settings}}}", "train.precision=bf16", *overrides)
    assert all(task["after"] < task["before"] for task in summary["tasks"].values())
    assert project.weights()["lm_head.weight"].shape == (261, 32)


def test_a_family_that_cannot_be_packed_trains_unpacked(tmp_path):
    project, positions = Project(tmp_path, "nemotron_h"), []

    def watch(run):
        run.model.base_model.register_forward_pre_hook(
            lambda _, __, kw: positions.append(kw["position_ids"]), with_kwargs=True
        )

    project.train("train.steps=2", callbacks=[At(0, watch)])
    assert max((row == 0).sum() for batch in positions for row in batch) <= 2  # one example, and its padding
    assert "cannot keep packed documents apart" in (tmp_path / "run/log.txt").read_text()


def test_a_task_without_eval_examples_has_no_eval_loss(project):
    summary = project.train("tasks.words.holdout=0", "train.steps=1")
    assert summary["tasks"]["words"] == {"before": None, "after": None}
    assert project.metrics()[1]["eval/loss"] == summary["tasks"]["sums"]["after"]


def test_callbacks_see_the_run_in_order(project):
    events = []

    class Recorder(polymoe.Callback):
        def on_start(self, run):
            events.append(f"start {run.step}")

        def on_step(self, run, metrics):
            events.append(f"step {run.step} {'eval/loss' in metrics}")

        def on_checkpoint(self, run, path):
            events.append(path.name)

        def on_end(self, run, summary):
            events.append(summary["status"])

    project.train(callbacks=[Recorder(), *stop_at(1)])
    assert events == ["start 0", "step 0 True", "step 1 False", "step-00000001", "stopped"]


def test_a_run_that_stays_non_finite_ends_with_a_message_and_valid_json(project):
    def poison(run):
        run.model.model.norm.register_forward_hook(lambda _, __, output: output * torch.nan)

    with pytest.raises(polymoe.UserError, match="10 steps in a row, up to step 12"):
        project.train("train.steps=20", callbacks=[At(2, poison)])
    assert project.metrics()[4] | {"train/loss": None, "train/skipped": 1, "eval/loss": None} == project.metrics()[4]
    assert all(weight.isfinite().all() for weight in project.weights().values())


@needs_triton
def test_the_triton_backend_is_checked_first_and_gives_the_same_run(tmp_path, monkeypatch):
    project = Project(tmp_path, num_hidden_layers=1)
    short = ["train.steps=1", "eval.max_examples=1", "train.tokens_per_step=24", f"train.device={TRITON_DEVICE}"]
    with mock.patch.object(triton_backend, "backward", wraps=triton_backend.backward) as backward:
        project.train(*short, "train.precision=fp32", "train.backend=loop")
        assert not backward.called
        project.train(*short, "train.precision=fp32", "train.backend=triton", "output=fused")
        assert backward.called
    torch.testing.assert_close(project.metrics("fused"), project.metrics(), rtol=1e-5, atol=1e-5)
    monkeypatch.setattr("polymoe.kernels.triton_backend.blocks.INTERPRETED", False)
    with pytest.raises(polymoe.UserError, match=r"train\.backend: .* needs an Ampere"):
        project.train("train.backend=triton", "output=refused")


def test_a_callback_hears_of_a_checkpoint_before_the_next_step(project):
    class Stopping(polymoe.Callback):
        def on_checkpoint(self, run, path):
            assert path.name == f"step-{run.step:08d}"
            assert (path / "checkpoint.json").exists()
            run.stop()

    assert project.train(callbacks=[Stopping()])["step"] == 2


def test_the_report_and_the_printed_findings_share_one_diagnosis(project):
    runs, diagnose = [], mock.Mock(wraps=source.diagnose)
    with (
        mock.patch.object(source, "diagnose", diagnose),
        mock.patch.object(monitor, "diagnose", diagnose),
    ):
        project.train("monitor.every=1", callbacks=[At(1, runs.append)])
    assert diagnose.call_count == 1
    log = (project.folder / "run/log.txt").read_text()
    assert runs[0].monitor.findings()[-1] in log
    assert runs[0].monitor.findings()[-1].partition(". ")[0] in (project.folder / "run/report.html").read_text()
