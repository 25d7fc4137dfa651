"""Scores, trial models and pruned checkpoints, each beside stock transformers."""

import random

import pytest
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

import polymoe
from polymoe import UserError
from polymoe.models.pruning.checkpoint import PrunedCheckpoint
from polymoe.models.pruning.scores import Importance, select
from polymoe.models.pruning.shapes import Prunable, Shape
from polymoe.models.pruning.trial import as_pruned
from polymoe.nn.block import find_blocks
from tests.helpers import bases
from tests.helpers.bases import edit_weights, logits, read_json, stock, stored_in
from tests.helpers.projects import Project
from tests.helpers.quantized import ship
from tests.helpers.tiny import MOE_FAMILIES, some_tokens, tiny_config, tiny_model

GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}


def prunable_in(folder):
    return Prunable(read_json(folder / "config.json"))


def prunable_of(family, **changes):
    return Prunable(tiny_config(family, **changes).to_dict())


def prune_at_random(source, folder, shape, like=None):
    """`like` is another checkpoint, whose grouping of units is taken."""
    prunable, generator = prunable_in(like or source), torch.Generator().manual_seed(2)
    units_LEI = torch.rand(len(prunable.blocks), *prunable.whole, generator=generator)
    selections = select(units_LEI[..., 0], units_LEI, prunable, shape)
    folder.mkdir()
    PrunedCheckpoint(str(source), prunable_in(source)).write(folder, selections)
    return selections


def assert_trial_equals(pruned, source, selections):
    whole = polymoe.load(source)
    before = logits(whole)
    with as_pruned(whole, prunable_in(source), selections):
        trial = logits(whole)
    torch.testing.assert_close(trial, logits(pruned), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(trial, before, atol=1e-3)
    assert torch.equal(logits(whole), before)


@pytest.mark.parametrize(
    ("family", "changes", "shape"),
    [
        *((family, {}, Shape(3, 8)) for family in (*MOE_FAMILIES, "glm4_moe")),
        ("deepseek_v3", GROUPED, Shape(6, 8)),
        ("deepseek_v3", GROUPED | {"n_shared_experts": 2}, Shape(4, 12)),
        ("gpt_oss", {"intermediate_size": 16}, Shape(4, 8)),  # as wide as the hidden size, like the real one
    ],
)
def test_the_checkpoint_loads_in_stock_transformers_and_computes_what_the_trial_did(tmp_path, family, changes, shape):
    model = tiny_model(family, **changes)
    for name, weight in model.state_dict().items():
        if name.endswith(("router.bias", "gate.weight", "router.weight")):
            weight.normal_()
    model.save_pretrained(source := tmp_path / "model")
    selections = prune_at_random(source, tmp_path / "pruned", shape)
    pruned = stock(tmp_path / "pruned")
    assert type(pruned) is type(model)
    assert prunable_in(tmp_path / "pruned").whole == shape
    assert_trial_equals(pruned, source, selections)


def test_a_pruned_layer_is_the_formula_on_what_was_kept(tmp_path):
    (whole := tiny_model("qwen3_moe", "eager", norm_topk_prob=False)).save_pretrained(tmp_path / "model")
    (kept_E, units_EI), _ = prune_at_random(tmp_path / "model", tmp_path / "pruned", Shape(3, 8))
    layer, x_NH = whole.model.layers[0].mlp, torch.randn(9, 16)
    weight_NK, place_NK = (x_NH @ layer.gate.weight[kept_E].T).softmax(dim=1).topk(2)
    expected = torch.zeros_like(x_NH)
    for token, choice in torch.ones(9, 2).nonzero():
        expert, units = kept_E[place_NK[token, choice]], units_EI[place_NK[token, choice]]
        gate, up = (layer.experts.gate_up_proj[expert] @ x_NH[token]).chunk(2)
        output = layer.experts.down_proj[expert][:, units] @ (F.silu(gate) * up)[units]
        expected[token] += weight_NK[token, choice] * output
    torch.testing.assert_close(stock(tmp_path / "pruned").model.layers[0].mlp(x_NH[None])[0], expected)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "nemotron_h"])
@torch.no_grad()
def test_scores_are_the_sums_that_define_them(family):
    model, prunable, tokens = tiny_model(family), prunable_of(family), some_tokens()
    weight_N, blocks, calls = torch.rand(tokens.numel()), find_blocks(model), []
    importance = Importance(blocks, prunable.whole, model.device)
    with importance.record(weight_N):
        found = model(tokens).logits
    importance.finish_task()

    plain = tiny_model(family, "eager")
    hooks = [b.experts.module.register_forward_pre_hook(lambda *call: calls.append(call)) for b in find_blocks(plain)]
    torch.testing.assert_close(found, plain(tokens).logits, rtol=1e-4, atol=1e-4)
    for hook in hooks:
        hook.remove()
    for layer, (experts, (x_NH, expert_NK, routing_NK)) in enumerate(calls):
        down = experts.down_proj.mT if experts.is_transposed else experts.down_proj
        expected_E, expected_EI = torch.zeros(4), torch.zeros(4, 12)
        for expert in range(4):
            alone = x_NH, expert_NK, routing_NK * (expert_NK == expert)
            expected_E[expert] = weight_N @ (y_NH := experts(*alone)).square().sum(dim=1)
            for unit in range(12):  # a unit's part of the output is what goes when its column is zero
                column = down[expert, :, unit].clone()
                down[expert, :, unit] = 0
                expected_EI[expert, unit] = weight_N @ (y_NH - experts(*alone)).square().sum(dim=1)
                down[expert, :, unit] = column
        for scores, expected in ((importance.experts_LE, expected_E), (importance.units_LEI, expected_EI)):
            torch.testing.assert_close(scores[layer], expected / expected.sum(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("gpt_oss", "mxfp4", {"hidden_size": 96, "intermediate_size": 96}),
        ("qwen3_moe", "fp8", {"hidden_size": 80, "moe_intermediate_size": 96, "head_dim": 8}),
        ("deepseek_v3", "fp8", {"hidden_size": 80, "moe_intermediate_size": 96}),
        ("qwen3_moe", "int4_zeros", {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 8}),
        ("deepseek_v3", "int4", {"hidden_size": 64, "moe_intermediate_size": 96}),
    ],
)
def test_a_packed_checkpoint_stays_packed_and_no_value_is_rounded_again(tmp_path, family, format, sizes):
    tiny_model(family, **sizes | {"initializer_range": 0.1}).save_pretrained(source := tmp_path / "model")
    ship(source, tmp_path / "twin", format)
    assert prunable_in(source).shapes_within(0.5) == [Shape(2, 96), Shape(3, 64), Shape(4, 32)]
    selections = prune_at_random(source, tmp_path / "pruned", Shape(3, 64))
    prune_at_random(tmp_path / "twin", tmp_path / "pruned-twin", Shape(3, 64), like=source)
    twin = stock(tmp_path / "pruned-twin")
    torch.testing.assert_close(logits(polymoe.load(tmp_path / "pruned")), logits(twin), rtol=1e-4, atol=1e-4)
    assert_trial_equals(twin, source, selections)
    before, after = stored_in(source), stored_in(tmp_path / "pruned")
    assert {name: before[name].dtype for name in after} == {name: tensor.dtype for name, tensor in after.items()}
    assert sum(t.nbytes for t in after.values()) < sum(t.nbytes for t in before.values())


def test_a_vision_tower_is_kept_and_a_prediction_layer_is_disclaimed(tmp_path):
    bases.make_multimodal(Project(tmp_path), "qwen3_5_moe")
    selections = prune_at_random(tmp_path / "model", tmp_path / "pruned", Shape(3, 8))
    before, after = stored_in(tmp_path / "model"), stored_in(tmp_path / "pruned")
    assert before.keys() - after.keys() == {"mtp.layers.0.mlp.experts.0.gate_proj.weight"}
    assert read_json(tmp_path / "pruned/config.json")["text_config"]["mtp_num_hidden_layers"] == 0
    stock(tmp_path / "pruned", AutoModelForImageTextToText)
    assert_trial_equals(stock(tmp_path / "pruned"), tmp_path / "model", selections)


def test_gemma_4_has_its_router_in_the_decoder_layer(tmp_path):
    bases.make_multimodal(project := Project(tmp_path), "gemma4")
    edit_weights(project, lambda weights: [w.uniform_(0.5, 2) for n, w in weights.items() if "per_expert_scale" in n])
    selections = prune_at_random(tmp_path / "model", tmp_path / "pruned", Shape(3, 8))
    assert_trial_equals(stock(tmp_path / "pruned"), tmp_path / "model", selections)


def test_a_prediction_layer_after_the_last_one_is_left_out(tmp_path):
    bases.add_prediction_layer(Project(tmp_path, "deepseek_v3"))
    prune_at_random(tmp_path / "model", tmp_path / "pruned", Shape(2, 12))
    assert not [name for name in stored_in(tmp_path / "pruned") if name.startswith("model.layers.2.")]
    assert read_json(tmp_path / "pruned/config.json")["num_nextn_predict_layers"] == 0


def test_shapes_fit_the_budget_and_the_router_and_none_could_be_larger():
    chance = random.Random(0)
    for _ in range(12):
        groups, width = chance.choice([1, 2, 4]), chance.choice([16, 40, 256, 352])
        total, keep, multiple = 4 * groups * chance.randint(1, 3), chance.uniform(0.5, 1), chance.choice([1, 2])
        sizes = {"n_routed_experts": total, "n_group": groups, "moe_intermediate_size": width}
        shapes = prunable_of("deepseek_v3", **sizes, num_experts_per_tok=3).shapes_within(keep, multiple)
        for experts, units in shapes:
            assert experts * units <= keep * total * width
            assert experts % groups == experts % multiple == units % 8 == 0
            assert experts // groups >= 3
            assert experts == total or (experts + max(groups, multiple)) * units > keep * total * width
        assert shapes == sorted(shapes, key=lambda shape: shape.experts) == sorted(shapes, key=lambda s: -s.width)


def test_no_shape_costs_a_token_more_than_the_whole_model():
    """GLM-4.5-Air has these sizes. At 1,280 units, its two padded shared experts would outweigh what the eight save."""
    sizes = {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    assert prunable_of("glm4_moe", **sizes).shapes_within(0.5)[:2] == [Shape(64, 1408), Shape(72, 1248)]


def test_each_group_keeps_its_best_experts():
    scores_LE = torch.tensor([[9.0, 8, 7, 6, 1, 2, 0, 3]])
    (selection,) = select(scores_LE, torch.ones(1, 8, 12), prunable_of("deepseek_v3", **GROUPED), Shape(4, 12))
    assert selection.experts_E.tolist() == [0, 1, 5, 7]


def test_what_cannot_shrink_is_named():
    with pytest.raises(UserError, match=r"--keep: found 0\.2, .* 2 experts of 8 units\. Keep at least 0\.334"):
        prunable_of("mixtral").shapes_within(0.2)
    with pytest.raises(UserError, match="dense model"):
        prunable_of("llama")
    with pytest.raises(UserError, match="computes its experts itself"):
        prunable_of("jetmoe")
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    partial = prunable_of("qwen3_moe", moe_intermediate_size=40, **blocks)
    assert "keeps their width, because 40 units do not fill the quantised blocks of 32" in next(partial.limits())
    assert partial.shapes_within(0.5) == [Shape(2, 40)]
    with pytest.raises(UserError, match=r"cannot prune this Qwen3MoeForCausalLM\..*each token needs them all"):
        prunable_of("qwen3_moe", moe_intermediate_size=40, num_experts_per_tok=4, **blocks)


@pytest.mark.parametrize(
    ("family", "limit"),
    [
        ("jamba", r"keeps their width, because intermediate_size is also the width of .*feed_forward"),
        ("deepseek_v4", r"keeps all its experts, because .*tid2eid names experts by their numbers"),
        ("longcat_flash", r"keeps all its experts"),
    ],
)
def test_other_families_say_what_they_must_keep(family, limit):
    if family not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    with pytest.raises(UserError, match=limit):
        Prunable(CONFIG_MAPPING[family]().to_dict()).shapes_within(1e-6)
