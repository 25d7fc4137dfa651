"""Faults in a GPU's set-up are named, and the command sets up its allocator."""

import json
import os
import sys

import pytest
import torch

from polymoe import UserError
from polymoe.run import device
from polymoe.run.device import choose_device, unused_gpu_warning

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)"


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize("asked", ["auto", "cuda"])
def test_a_gpu_that_fails_is_refused_with_the_cause_and_without_advice_to_use_auto(monkeypatch, asked):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "zeros", failing("CUDA error: no kernel image is available\nFor debugging consider"))
    with pytest.raises(UserError, match=r"\(CUDA error: no kernel image is available\)\. Mend that, or use 'cpu' or"):
        choose_device(asked)


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", failing(OLD_DRIVER))
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    (tmp_path / "nvidia0").touch()


def test_a_gpu_that_cuda_cannot_use_is_named_apart_from_the_json(project, command, old_driver):
    status, output, errors = command("eval", project.config, "train.device=auto", "--json")
    assert (status, list(json.loads(output)), OLD_DRIVER in errors) == (0, ["tasks"], True)


def test_nothing_is_said_of_a_gpu_that_is_absent_hidden_or_not_asked_for(monkeypatch, tmp_path, old_driver):
    assert unused_gpu_warning("cpu") is None
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert unused_gpu_warning("auto") is None
    (tmp_path / "nvidia0").unlink()
    assert unused_gpu_warning("auto") is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has expandable segments")
@pytest.mark.parametrize("given", [{}, {"PYTORCH_ALLOC_CONF": ""}, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}])
def test_the_command_asks_for_expandable_segments_unless_the_allocator_is_set(command, monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    assert command("--version")[0] == 0
    found = {name: value for name, value in os.environ.items() if "ALLOC" in name}
    assert found == (given or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
