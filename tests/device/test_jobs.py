"""Whole jobs on a simulated device and on cuda, each beside the same job on the CPU."""

import pytest
import torch

from polymoe.config import load_config
from polymoe.run.evaluate.commands import evaluate_config, predict_file
from polymoe.run.export import export
from polymoe.run.inspect import inspect
from tests.device.devices import SIMULATED, cases_on_devices, on_devices
from tests.device.jobs import (
    EVERYWHERE,
    JOBS,
    LORA,
    assert_follows,
    assert_repeats,
    train_in_two_parts,
    trained_on_the_cpu,
)
from tests.helpers.projects import Project
from tests.helpers.simulated import DEVICE, on_simulated_device
from tests.helpers.tiny import MOE_FAMILIES
from tests.run.jobs import steady_project, stored


@cases_on_devices(
    "job", JOBS, ["plain", "without_fp64"], {"lora-pcgrad-sketched": "plain", "full-pcgrad": "without_fp64"}
)
def test_a_resumed_job_in_fp32_repeats_the_cpus(tmp_path, job, device):
    project, settings = trained_on_the_cpu(tmp_path, *JOBS[job])
    device.call(train_in_two_parts, project, *settings, f"train.device={device.name}", "train.precision=fp32")
    assert_repeats(project, device.name)


def train_export_and_score(project, device, *settings):
    train_in_two_parts(project, *settings, f"train.device={device}", "train.precision=bf16")
    export(project.folder / "run", exported := project.folder / "export")
    return evaluate_config(load_config(project.config, [f"model.path={exported}", f"train.device={device}"]))


@cases_on_devices("job", JOBS, SIMULATED, {"lora": "native"})
def test_a_resumed_job_in_bf16_follows_the_cpus_and_exports(tmp_path, job, device):
    project, settings = trained_on_the_cpu(tmp_path, *JOBS[job])
    scores = device.call(train_export_and_score, project, device.name, *settings)
    assert_follows(project)
    for name, score in scores.items():
        assert score["loss"] == pytest.approx(project.metrics()[-1][f"eval/loss/{name}"], rel=0.005)


@cases_on_devices("family", sorted({*MOE_FAMILIES} - {"granitemoe"}), ["native", "without_fp64"], {})
def test_each_family_follows_the_cpu_in_bf16(tmp_path, family, device):
    project, settings = trained_on_the_cpu(tmp_path, family, *LORA, "train.steps=2")
    device.call(project.train, *settings, f"train.device={device.name}", "train.precision=bf16")
    assert_follows(project)


def train_whole_and_in_parts(project, device, *settings):
    state, settings = torch.get_device_module(device).get_rng_state(), (*settings, f"train.device={device}")
    project.train(*settings, "monitor.every=0", f"output={project.folder / 'whole'}")
    train_in_two_parts(project, *settings, "monitor={every: 1, watch: ['']}", "train.recompute=true", "eval.every=1")
    assert torch.equal(state, torch.get_device_module(device).get_rng_state())


@pytest.mark.slow
def test_dropout_on_the_device_does_not_depend_on_resuming_measuring_or_recomputing(tmp_path):
    project = Project(tmp_path)
    on_simulated_device(train_whole_and_in_parts, project, DEVICE, "train.steps=3", "train.precision=fp32")
    torch.testing.assert_close(project.weights(), project.weights("whole"), rtol=1e-3, atol=1e-4)


@cases_on_devices("family", ["qwen2_moe"], ["native"], {})
def test_the_adapters_dropout_does_not_depend_on_those_either(tmp_path, family, device):
    """Another mask would change the gradients by about their own size."""
    project = steady_project(tmp_path, family, hidden_size=32, moe_intermediate_size=16, initializer_range=0.05)
    settings = *EVERYWHERE, "model.lora.dropout=0.5", "train.steps=2", "train.lr=0.002", "train.precision=bf16"
    device.call(train_whole_and_in_parts, project, device.name, *settings)
    expected, found = (stored(project, run) for run in ("whole", "run"))
    for name in (name for name in expected if name.endswith(".b.exp_avg")):
        assert (found[name] - expected[name]).norm() <= 0.1 * expected[name].norm(), name


def use_the_run(project, device, *settings):
    """Returns what `eval`, `predict` and `inspect` give for the CPU's run."""
    output = project.folder / f"on-{device}"
    config = load_config(
        project.config, [*settings, f"train.device={device}", "train.precision=fp32", f"output={output}"]
    )
    run, answers = project.folder / "cpu", project.folder / f"{device}.jsonl"
    scores = evaluate_config(config, run)
    predict_file(config, project.folder / "sums_eval.jsonl", answers, "sums", run)
    return scores, answers.read_text(), project.metrics(inspect(config, run).parent)


@on_devices("without_fp64")
def test_the_other_commands_give_what_they_do_on_the_cpu(tmp_path, device):
    project, settings = trained_on_the_cpu(tmp_path, *JOBS["lora"], "train.steps=1", "inspect.tokens=200")
    scores, answers, measurements = use_the_run(project, "cpu", *settings)
    assert device.call(use_the_run, project, device.name, *settings) == (
        {name: pytest.approx(score, rel=1e-3) for name, score in scores.items()},
        answers,
        [pytest.approx(line, rel=0.01, abs=0.01) for line in measurements],
    )
