"""Pruning on a device, beside the same on the CPU."""

import torch

from polymoe.config import load_config
from polymoe.run.prune.prune import prune
from tests.device.devices import on_devices
from tests.helpers.bases import stored_in
from tests.run.jobs import steady_project


def prune_on(config, device):
    settings = load_config(config, [f"train.device={device}", "train.precision=fp32"])
    prune(settings, config.parent / device, 0.5)


@on_devices("native")
def test_it_keeps_what_the_cpu_keeps(tmp_path, device):
    project = steady_project(tmp_path, "gpt_oss", num_local_experts=8, intermediate_size=32)
    prune_on(project.config, "cpu")
    device.call(prune_on, project.config, device.name)
    torch.testing.assert_close(stored_in(tmp_path / device.name), stored_in(tmp_path / "cpu"), rtol=0, atol=0)
