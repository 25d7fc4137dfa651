"""Whole jobs on a GPU, beside the same job on a CPU."""

import json

import pytest

from polymoe.kernels import interface
from tests.helpers.projects import stop_at
from tests.kernels.cases import needs_cuda
from tests.run.jobs import steady_project

pytestmark = needs_cuda

LORA = ["model.lora.rank=8"]
JOBS = {
    "lora": [*LORA, "monitor.mode=exact"],
    "lora, sketched and recomputed": [*LORA, "monitor.mode=sketch", "train.recompute=true"],
    "all weights": ["train.lr=0.002"],
}


@pytest.fixture(params=["triton", "grouped_mm"])
def backend(request, monkeypatch):
    monkeypatch.setattr(
        interface, "_choose_backend", lambda _, device, __: "cpu" if device.type == "cpu" else request.param
    )


def series(project, run, key):
    return [line[key] for line in project.metrics(run) if key in line]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("job", JOBS)
def test_a_job_in_bf16_that_is_stopped_and_resumed_follows_the_cpus_and_exports(tmp_path, command, job):
    project = steady_project(tmp_path, hidden_size=32, intermediate_size=16, initializer_range=0.05)
    settings = [*JOBS[job], "monitor.every=2", "tasks.sums.generate.max_new_tokens=4"]
    project.train(*settings, f"output={tmp_path / 'cpu'}")
    project.train(*settings, "train.device=cuda", callbacks=stop_at(3))
    project.train(*settings, "train.device=cuda")

    assert [line.keys() for line in project.metrics()] == [line.keys() for line in project.metrics("cpu")]
    for key, tolerance in (("train/loss", 0.01), ("eval/loss", 0.01), ("train/grad_norm", 0.1)):
        assert series(project, "run", key) == pytest.approx(series(project, "cpu", key), rel=tolerance), key

    assert command("export", tmp_path / "run", tmp_path / "export")[0] == 0
    exported = f"model.path={tmp_path / 'export'}", "train.device=cuda"
    tasks = json.loads(command("eval", project.config, *exported, "--json")[1])["tasks"]
    for name, scores in tasks.items():
        assert scores["loss"] == pytest.approx(project.metrics()[-1][f"eval/loss/{name}"], rel=0.005)
