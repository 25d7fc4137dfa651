"""Each target, chosen layers and dropout, beside stock PEFT and plain references."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import polymoe
from polymoe.models.lora import adaptable_weights, adapted_weights
from polymoe.models.new_tokens import NewTokens, start_new_tokens
from polymoe.models.precision import keep_norms_and_routers_in_fp32
from polymoe.nn.lora import LoraLinear
from polymoe.nn.probing import draws_in_training
from tests.helpers.tiny import MOE_FAMILIES, randomize, some_tokens, tiny_config, tiny_model

TARGETS = ["attention", "experts", "mlp", "router", "embeddings"]
# Their routers differ, and so do their dense parts. The first has a tied head.
FAMILIES = {
    "granitemoeshared": {"tie_word_embeddings": True},
    "qwen2_moe": {"mlp_only_layers": [0], "pad_token_id": int(some_tokens()[0, 0])},
    "deepseek_v3": {},
}
CHOICES = {
    "mlp": {"targets": ["mlp"]},
    "router": {"targets": ["router"]},
    "embeddings": {"targets": ["embeddings"]},
    "layers": {"targets": TARGETS, "layers": [1], "dropout": 0.2},
}


def logits(model):
    return model(input_ids=some_tokens(), use_cache=False).logits


def adapted(model, **options):
    randomize(polymoe.add_lora(model, rank=3, alpha=5, **options), ".b")
    return model


def all_targets(model):
    return sorted({target for target, _ in adaptable_weights(model).values()})


def assert_as_in_peft(model, base, folder):
    """Saving the gradients in the adapters' place names them as PEFT does."""
    ours = logits(model)
    assert not torch.allclose(ours, logits(base), atol=1e-2)
    polymoe.save_lora(model, folder / "adapter")
    peft = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    torch.testing.assert_close(theirs := logits(peft), ours, rtol=1e-4, atol=1e-4)
    merged = polymoe.merge_lora(copy.deepcopy(model))
    merged.save_pretrained(folder / "merged")
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged", experts_implementation="eager")
    torch.testing.assert_close(logits(merged), ours, rtol=1e-4, atol=1e-4)

    for each, result in ((model, ours), (peft, theirs)):
        result.square().mean().backward()
        for weight in (weight for weight in each.parameters() if weight.requires_grad):
            assert weight.grad.any()
            weight.data = weight.grad
    polymoe.save_lora(model, folder / "gradients")
    found = PeftModel.from_pretrained(merged, folder / "gradients", is_trainable=True).state_dict()
    expected = {name: weight for name, weight in peft.state_dict().items() if ".lora_" in name}
    if json.loads((folder / "adapter/adapter_config.json").read_text()).get("ensure_weight_tying"):
        # PEFT shares their memory, but gives each use a gradient of its own.
        for own, of_head in (("embedding_A", "B"), ("embedding_B", "A")):
            total = expected[f"base_model.model.model.embed_tokens.lora_{own}.default"]
            total += expected.pop(f"base_model.model.lm_head.lora_{of_head}.default.weight").T
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_choice_equals_peft_and_the_merged_model(family, choice, tmp_path):
    model = adapted(tiny_model(family, **FAMILIES[family]), **CHOICES[choice])
    assert_as_in_peft(model, tiny_model(family, "eager", **FAMILIES[family]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*MOE_FAMILIES, "glm4_moe"])
def test_all_targets_of_each_family_equal_peft(family, tmp_path):
    base = tiny_model(family, "eager")
    assert_as_in_peft(adapted(tiny_model(family), targets=all_targets(base)), base, tmp_path)


def other_family(family, **changes):
    """Takes the sizes of a family that the helpers know."""
    known, own = vars(tiny_config("qwen2_moe", head_dim=8, n_routed_experts=4)), vars(AutoConfig.for_model(family))
    sizes = {key: value for key, value in known.items() if key in own and isinstance(value, int)}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | {"pad_token_id": None, "initializer_range": 0.2} | changes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


@pytest.mark.parametrize(("family", "target"), [("laguna", "mlp"), ("ergo", "router")])
def test_a_renamed_shared_expert_and_a_router_with_its_own_linear_layer_equal_peft(family, target, tmp_path):
    polymoe.save_lora(model := adapted(other_family(family), targets=[target]), tmp_path)
    peft = PeftModel.from_pretrained(other_family(family), tmp_path)
    torch.testing.assert_close(logits(peft), logits(model), rtol=1e-4, atol=1e-4)


def test_an_embedding_that_normalises_its_rows_is_refused():
    model = tiny_model("mixtral")
    model.model.embed_tokens.norm = torch.nn.RMSNorm(16)
    with pytest.raises(polymoe.UserError, match="has no embedding that is a plain table"):
        polymoe.add_lora(model, targets=["embeddings"])
    with pytest.raises(polymoe.UserError, match="is no plain table"):
        start_new_tokens(polymoe.add_lora(model), NewTokens([3], {}, {}, 4, 4), fill=True)


def test_targets_and_layers_reach_these_weights_and_no_others():
    model = polymoe.add_lora(tiny_model("deepseek_v3"), targets=["mlp", "router", "embeddings"], layers=[1])
    names = {name for name, weight in model.named_parameters() if weight in adapted_weights(model)}
    parts = ["gate", "shared_experts.gate_proj", "shared_experts.up_proj", "shared_experts.down_proj"]
    assert names == {"model.embed_tokens.weight", "lm_head.weight", *(f"model.layers.1.mlp.{p}.weight" for p in parts)}
    assert sum(weight.requires_grad for weight in model.parameters()) == 2 * len(names)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "nemotron_h", "laguna", "ergo"])
def test_all_adapters_load_back_from_save_pretrained_as_trainer_does_it(family, tmp_path):
    """The first has a tied head. The others save a block, the body, a shared expert and all modules under old names."""
    fresh = tiny_model(family) if family in MOE_FAMILIES else other_family(family)
    model = adapted(copy.deepcopy(fresh), targets=(targets := all_targets(fresh)))
    model.save_pretrained(tmp_path)
    polymoe.add_lora(fresh, rank=3, alpha=5, targets=targets)
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(logits(fresh), logits(model))


def test_a_router_merges_also_after_a_job_has_prepared_it_for_bf16():
    keep_norms_and_routers_in_fp32(model := adapted(tiny_model("mixtral"), targets=["router"]))
    expected = logits(model)
    torch.testing.assert_close(logits(polymoe.merge_lora(model)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_each_target_drops_in_training_alone_and_a_seed_repeats_it(target):
    model, plain = (adapted(tiny_model("qwen2_moe"), targets=[target], dropout=chance) for chance in (0.5, 0))
    assert torch.equal(logits(model), logits(plain))
    assert not draws_in_training(plain, plain.device, lambda: logits(plain))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(logits(model.train()))
    assert torch.equal(results[0], results[1])
    assert not torch.allclose(results[0], results[2], atol=1e-3)


def test_a_linear_layer_drops_only_its_adapters_input():
    layer, x = LoraLinear(torch.nn.Linear(6, 4), rank=2, alpha=3, dropout=0.25), torch.randn(5, 6)
    randomize(layer, ".b")
    torch.manual_seed(1)
    expected = F.linear(x, layer.weight, layer.bias) + 1.5 * F.dropout(x, 0.25) @ layer.lora.a.T @ layer.lora.b.T
    torch.manual_seed(1)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("backend", ["cpu", "grouped_mm", "loop", "reference"])
def test_each_expert_drops_inputs_of_both_its_adapters(backend):
    experts = adapted(tiny_model("mixtral"), targets=["experts"], dropout=0.25).train().model.layers[0].mlp.experts
    experts.backend, x_NH = backend, torch.randn(9, 16, requires_grad=True)
    expert_NK, weight_NK = torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)
    torch.manual_seed(1)
    masks = {key: F.dropout(torch.ones(4, size), 0.25) for key, size in (("gate_up_proj", 16), ("down_proj", 12))}

    def project(key, x_NKI):
        lora, dropped_NKI = experts.lora[key], x_NKI * masks[key][expert_NK]
        update = torch.einsum("nkor,nkri,nki->nko", lora.b[expert_NK], lora.a[expert_NK], dropped_NKI)
        return torch.einsum("nkoi,nki->nko", getattr(experts, key)[expert_NK], x_NKI) + 5 / 3 * update

    gate, up = project("gate_up_proj", x_NH[:, None].expand(-1, 2, -1)).chunk(2, dim=-1)
    expected = (project("down_proj", F.silu(gate) * up) * weight_NK[..., None]).sum(dim=1)
    torch.manual_seed(1)
    found, inputs = experts(x_NH, expert_NK, weight_NK), [x_NH, *experts.lora.parameters()]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(y.sin().sum(), inputs) for y in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("targets", "stated"), [(["attention", "embeddings"], 0.2), (["mlp", "router"], None)])
def test_the_file_states_the_dropout_wherever_peft_takes_it(targets, stated, tmp_path):
    polymoe.save_lora(adapted(tiny_model("qwen2_moe"), targets=targets, dropout=0.2), tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text()).get("lora_dropout") == stated


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("granitemoe", {"targets": ["experts", "mlp"]}, "'mlp' reaches nothing, since GraniteMoeForCausalLM has no"),
        ("granitemoe", {"layers": [1, 2]}, "layers has 2, but the model's layers are 0 to 1"),
        ("deepseek_v3", {"layers": [0]}, r"'experts' reaches nothing in the layers \[0\].*one of the layers \[1\]"),
        ("deepseek_v3", {"targets": ["router"], "layers": [0, 1]}, "layers has 0, where none of the targets"),
        ("granitemoe", {"targets": ["embeddings"], "layers": [0]}, "layers has 0, where none of the targets"),
        ("granitemoe", {"layers": [-1]}, "found layers="),
        ("granitemoe", {"layers": 1}, "found layers="),
        ("granitemoe", {"dropout": 1}, "found dropout="),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_alone(family, options, message):
    model = tiny_model(family)
    learning = [weight.requires_grad for weight in model.parameters()]
    with pytest.raises(polymoe.UserError, match=message):
        polymoe.add_lora(model, **options)
    assert [weight.requires_grad for weight in model.parameters()] == learning
