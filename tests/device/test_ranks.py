"""Jobs on two ranks, each with a simulated device or a GPU through cuda, beside the same job on one CPU process."""

from functools import partial

import pytest
import torch

from polymoe.ranks.launch import launch
from tests.device.devices import SIMULATED
from tests.device.jobs import JOBS, assert_follows, assert_repeats, train_in_two_parts, trained_on_the_cpu
from tests.helpers.ranks import TIMEOUT
from tests.helpers.simulated import DEVICE, on_simulated_ranks

# Small microbatches, so that each rank has several to pair.
PAIRED = "parallel={experts: 2, overlap: [paired]}", "train.microbatch_tokens=32"
LAYOUTS = {
    "paired-lora": ("lora", *PAIRED),
    "paired-upcycled": ("upcycled", *PAIRED),
    "split-pcgrad": ("full-pcgrad", "parallel.experts=2"),
    "replicated": ("lora-pcgrad-sketched",),
    "sharded": ("full-watched", "parallel.shard=true"),
    "split-and-sharded": ("lora-sketched-recomputed", "parallel={experts: 2, shard: true}"),
    "tensor": ("full-pcgrad", "parallel={tensor: 2, experts: 2, overlap: [auto, chunks]}", PAIRED[1]),
}
_FAST = "paired-lora", "plain", "fp32"
_SIMULATIONS = [
    (layout, *kind) for layout in LAYOUTS for kind in (("plain", "fp32"), ("native", "bf16"), ("without_fp64", "fp32"))
]


@pytest.mark.parametrize(
    ("layout", "kind", "precision"),
    [pytest.param(*case, marks=() if case == _FAST else pytest.mark.slow) for case in _SIMULATIONS],
)
def test_two_simulated_devices_train_like_the_cpu(tmp_path, layout, kind, precision):
    job, *spread = LAYOUTS[layout]
    project, settings = trained_on_the_cpu(tmp_path, *JOBS[job])
    settings = *settings, *spread, f"train.device={DEVICE}", f"train.precision={precision}"
    on_simulated_ranks(2, train_in_two_parts, project, *settings, **SIMULATED[kind])
    assert_follows(project)
    if precision == "fp32":
        assert_repeats(project, DEVICE)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_cuda_devices_follow_the_cpu(tmp_path, layout):
    job, *spread = LAYOUTS[layout]
    project, settings = trained_on_the_cpu(tmp_path, *JOBS[job])
    train = partial(train_in_two_parts, project, *settings, *spread, "train.device=cuda")
    launch(train, 2, devices="cuda", timeout=5 * TIMEOUT)
    assert_follows(project)
