"""Small jobs, and how closely a device must follow the CPU in them."""

import pytest
import torch

from tests.helpers.projects import stop_at
from tests.run.jobs import steady_project, stored

LORA = "model.lora.rank=8", "train.lr=0.01"
EVERYWHERE = *LORA, "model.lora.targets=[attention, experts, mlp, router, embeddings]", "model.new_tokens=grows"
_SHORT = "train.steps=3", "train.lr=0.002", "eval.every=0", "monitor.every=2", "tasks.sums.generate.max_new_tokens=3"
_LAYERS = "experts: 4, shared_expert_size: 8, correction_bias: true, z_coefficient: 1, orthogonality_coefficient: 0.1"
# Each has the monitor and an evaluation with generation, and Granite's a load-balancing loss.
JOBS = {
    "lora": ("granitemoe", *LORA, "monitor.mode=exact", "train.microbatch_tokens=auto"),
    "lora-sketched-recomputed": ("qwen2_moe", *EVERYWHERE, "monitor.mode=sketch", "train.recompute=true"),
    "lora-pcgrad-sketched": ("granitemoe", *LORA, "balance={method: pcgrad, mode: sketch}"),
    "lora-int4": ("granitemoeshared", *EVERYWHERE, "model.quantize=int4", "monitor.watch=['']"),
    "full-watched": ("granitemoe", "monitor.mode=exact", "monitor.watch=['']"),
    "full-pcgrad": ("granitemoe", "balance={method: pcgrad, mode: exact}"),
    "full-per-expert": ("deepseek_v3", "balance={method: upgrad, per_expert: true}", "train.correction_rate=0.01"),
    "upcycled": ("llama", f"model.upcycle={{{_LAYERS}}}"),
}
_TOLERANCES = {"train/loss": 0.01, "eval/loss": 0.01, "train/grad_norm": 0.1}


def trained_on_the_cpu(folder, family, *settings):
    """Returns the project, which has this job's run in "cpu", and the settings to repeat it with."""
    # The family's own attention slices its values out of wider heads, and CUDA's kernels fault unless that is aligned.
    heads = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8} if family == "deepseek_v3" else {}
    project = steady_project(folder, family, hidden_size=32, intermediate_size=16, initializer_range=0.05, **heads)
    project.train(*_SHORT, *settings, f"output={folder / 'cpu'}")
    return project, (*_SHORT, *settings)


def train_in_two_parts(project, *settings):
    project.train(*settings, callbacks=stop_at(1))
    project.train(*settings)


def assert_follows(project):
    """Rounding may send a token to another expert, so this compares only figures of a whole step."""
    for expected, found in zip(project.metrics("cpu"), project.metrics(), strict=True):
        assert found.keys() == expected.keys()
        for key in _TOLERANCES.keys() & found.keys():
            assert found[key] == pytest.approx(expected[key], rel=_TOLERANCES[key]), key


def assert_repeats(project, device):
    """For fp32. A GPU sums in other orders, which AdamW magnifies wherever a gradient is all but zero."""
    assert_follows(project)
    if device != "cuda":
        for expected, found in zip(project.metrics("cpu"), project.metrics(), strict=True):
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
        torch.testing.assert_close(stored(project, "run"), stored(project, "cpu"), rtol=1e-3, atol=1e-4)
