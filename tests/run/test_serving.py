"""Exports against the rules by which vLLM 0.36.0 loads them, stated anew here. See docs/reference/export.md."""

import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import polymoe
from polymoe.nn.block import find_blocks, stacked_weights
from polymoe.run.export import export
from tests.helpers.bases import LORA, QUICK, assert_as_trained, read_json, stock, stored_in
from tests.helpers.projects import Project
from tests.helpers.tiny import tiny_model

ONE_BY_ONE = "gate_proj", "up_proj", "down_proj"
# What its classes call the experts' module, and the tensors below that: for each expert, or else for all.
RULES = {
    "qwen3_moe": ("mlp.experts", ONE_BY_ONE),
    "glm4_moe": ("mlp.experts", ONE_BY_ONE),
    "deepseek_v3": ("mlp.experts", ONE_BY_ONE),
    "mixtral": ("block_sparse_moe.experts", ("w1", "w3", "w2")),
    "gpt_oss": ("mlp.experts", None),
    "granitemoe": ("block_sparse_moe.experts", None),
}
FUSED = {
    "gpt_oss": [f"mlp.experts.{side}_proj{bias}" for side in ("gate_up", "down") for bias in ("", "_bias")],
    "granitemoe": [f"block_sparse_moe.{side}_linear.weight" for side in ("input", "output")],
}
QUICK_FAMILIES = "mixtral", "gpt_oss"


def served_updates(folder, module, projections, experts=4):
    """The changes to layer 1's gate-and-up and down weights, each as [experts, out, in]."""
    config, factors = read_json(folder / "adapter_config.json"), {}
    assert config.keys() >= {"r", "lora_alpha", "target_modules"}
    for key, tensor in load_file(folder / "adapter_model.safetensors").items():
        name, letter = re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", key).groups()
        factors[name.removeprefix(f"model.layers.1.{module}"), letter] = tensor
    scale = config["lora_alpha"] / config["r"]
    if projections is None:
        return [
            scale * b.reshape(len(b), -1, experts).permute(2, 0, 1) @ a.reshape(experts, -1, a.shape[-1])
            for a, b in ((factors[name, "A"], factors[name, "B"]) for name in (".base_layer", ""))
        ]
    assert ("", "A") not in factors  # refused by default
    gate, up, down = (
        scale * torch.stack([factors[f".{n}.{name}", "B"] @ factors[f".{n}.{name}", "A"] for n in range(experts)])
        for name in projections
    )
    return [torch.cat([gate, up], dim=1), down]


def assert_serves_as(merged, base, updates):
    after, before = (stacked_weights(find_blocks(model)[-1].experts.module) for model in (merged, base))
    for new, old, update in zip(after, before, updates, strict=True):
        assert update.abs().max() > 1e-3
        torch.testing.assert_close(new.matrix - old.matrix, update)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow) for name in RULES]
)
def test_vllm_finds_the_experts_of_a_model_and_of_an_adapter(tmp_path, family):
    project, (module, projections) = Project(tmp_path, family), RULES[family]
    project.train(*QUICK, LORA)
    export(tmp_path / "run", merged := tmp_path / "merged")
    export(tmp_path / "run", adapter := tmp_path / "adapter", adapter=True)
    wanted = FUSED.get(family) or [f"{module}.{n}.{name}.weight" for n in range(4) for name in projections]
    assert stored_in(merged).keys() >= {f"model.layers.1.{name}" for name in wanted}
    assert_serves_as(stock(merged), stock(tmp_path / "model"), served_updates(adapter, module, projections))
    assert_as_trained(PeftModel.from_pretrained(stock(tmp_path / "model"), adapter), project)


def test_vllm_finds_mixtrals_experts_in_an_adapter_of_the_library(tmp_path):
    model = polymoe.add_lora(tiny_model("mixtral"), 2)
    for name, weight in model.named_parameters():
        if name.endswith(".b"):
            torch.nn.init.normal_(weight)
    polymoe.save_lora(model, tmp_path)
    updates = served_updates(tmp_path, RULES["mixtral"][0], None)
    assert_serves_as(polymoe.merge_lora(model), tiny_model("mixtral"), updates)
