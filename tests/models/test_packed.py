"""Quantised checkpoints, and wide ones that are packed as they load, as the library loads them."""

import json
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import polymoe
from polymoe import UserError
from polymoe.config import ModelConfig
from polymoe.kernels.packed import PackedWeight
from polymoe.kernels.quantize import quantize
from polymoe.models.architecture import load_architecture
from polymoe.models.formats.weight_files import StoredTensors
from polymoe.models.loading import load_model
from polymoe.nn.block import expert_stacks
from tests.helpers import bases
from tests.helpers.bases import edit_json, edit_weights, read_json, stock
from tests.helpers.quantized import CASES, ship
from tests.helpers.tiny import MOE_FAMILIES, gradients, randomize, some_tokens, tiny_model

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.down_proj"


def shipped(folder, case, **options):
    family, format, sizes = CASES[case]
    tiny_model(family, **sizes).save_pretrained(folder / "model")
    ship(folder / "model", folder / "twin", format, **options)
    return folder / "model", folder / "twin"


def wide_state(model, dtype=torch.float32):
    """The state that the model stands for."""
    state = {name: t for name, t in model.state_dict().items() if not name.endswith(("proj_scales", "proj_zeros"))}
    for name, (experts, side) in expert_stacks(model).items():
        if isinstance(side.matrix, PackedWeight):
            state[name] = side.matrix.widen(dtype).mT if experts.is_transposed else side.matrix.widen(dtype)
    return state


def packed_names(model):
    return [name for name, (_, side) in expert_stacks(model).items() if isinstance(side.matrix, PackedWeight)]


def adapted(model):
    torch.manual_seed(0)
    randomize(polymoe.add_lora(model, 3, alpha=5), ".b")
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in CASES),
        ("qwen3_moe-fp8", {"block": (128, 128), "scale_dtype": torch.bfloat16}),
        ("qwen3_moe-fp8", {"block": (16, 48), "scale_dtype": torch.float8_e8m0fnu}),
        ("deepseek_v3-int4", {"group": None, "scale_dtype": torch.float16}),
        ("qwen3_moe-int4_zeros", {"group": 16}),
    ],
)
def test_the_values_are_those_of_the_format_s_own_library(tmp_path, case, options, dtype):
    folder, twin = shipped(tmp_path, case, **options)
    model = polymoe.load(folder, dtype)
    assert packed_names(model) == list(expert_stacks(model))
    torch.testing.assert_close(wide_state(model, dtype), polymoe.load(twin, dtype).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_all_gradients_are_those_of_peft_on_the_widened_model(tmp_path, case):
    folder, twin = shipped(tmp_path, case)
    (model := adapted(polymoe.load(folder))).save_pretrained(tmp_path / "adapter")
    assert read_json(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"] == str(folder)
    peer, tokens = PeftModel.from_pretrained(stock(twin), tmp_path / "adapter", is_trainable=True), some_tokens()
    losses = [each(input_ids=tokens, labels=tokens).loss for each in (model, peer)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    # Saved in the place of their weights, both sides' gradients get the same names and layout.
    for each, name in ((model, "ours"), (peer, "theirs")):
        found = gradients(each)
        assert len(found) == sum(weight.requires_grad for weight in each.parameters())
        for key, gradient in found.items():
            each.get_parameter(key).data = gradient
        each.save_pretrained(tmp_path / name)
    ours, theirs = (bases.load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    assert all(gradient.any() for gradient in ours.values())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


def test_experts_that_a_checkpoint_leaves_wide_in_whole_or_in_part_stay_so(tmp_path):
    folder, twin = shipped(tmp_path, "qwen3_moe-fp8", keep_wide=lambda name: ".layers.0." in name or name == EXPERT)
    model = polymoe.load(folder)
    assert packed_names(model) == [FUSED]
    settings = ModelConfig(path=str(folder))
    for rank in range(2):  # only the second holds the wide expert
        share = load_model(settings, load_architecture(settings), dtype=torch.float32, seed=0, part=(rank, 2))
        assert packed_names(share) == [FUSED]
    torch.testing.assert_close(bases.logits(model), bases.logits(stock(twin)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("family", "format"), list(zip(MOE_FAMILIES, cycle(["int4", "fp8"]))))
def test_a_wide_checkpoint_is_packed_as_it_loads(tmp_path, family, format):
    (wide := tiny_model(family, "eager")).save_pretrained(tmp_path, max_shard_size="10KB")
    for _, side in expert_stacks(wide).values():
        side.matrix.data.copy_(quantize(side.matrix.detach(), format).widen(torch.float32))
    model = polymoe.load(tmp_path, quantize=format)
    assert packed_names(model) == list(expert_stacks(model))
    torch.testing.assert_close(wide_state(model), wide.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(bases.logits(model), bases.logits(wide), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_the_text_model_of_a_multimodal_checkpoint_is_packed(tmp_path, family):
    bases.make_multimodal(SimpleNamespace(folder=tmp_path), family)
    model, wide = polymoe.load(tmp_path / "model", quantize="fp8"), polymoe.load(tmp_path / "model")
    assert packed_names(model) == list(expert_stacks(wide))
    torch.testing.assert_close(wide_state(model), wide.state_dict(), rtol=2**-4, atol=1e-5)


def test_packing_holds_one_wide_tensor_at_a_time_and_maps_no_file(tmp_path, monkeypatch):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    read, storages, alive = StoredTensors.read, [], []

    def noting(self, names, mapped=False):
        for name, tensor in read(self, names):
            assert not mapped
            if ".experts." in name:
                alive.append(sum(not storage.expired() for storage in storages))
                storages.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
            yield name, tensor

    monkeypatch.setattr(StoredTensors, "read", noting)
    polymoe.load(tmp_path, quantize="int4")
    assert (len(alive), max(alive)) == (2 * 4 * 3, 1)


def test_merging_widens_the_experts_and_leaves_a_stock_model(tmp_path):
    model = adapted(polymoe.load(shipped(tmp_path, "gpt_oss-mxfp4")[0]))
    expected = bases.logits(model)
    polymoe.merge_lora(model).save_pretrained(tmp_path / "merged")
    model.set_experts_implementation("eager")
    for merged in (model, stock(tmp_path / "merged")):
        torch.testing.assert_close(bases.logits(merged), expected, rtol=1e-4, atol=1e-4)


def test_a_packed_model_is_frozen_and_refuses_what_would_misread_it(tmp_path):
    model = polymoe.load(shipped(tmp_path, "gpt_oss-mxfp4")[0])
    assert not any(weight.requires_grad for weight in model.parameters())
    with pytest.raises(UserError, match="packed experts cannot be saved"):
        model.save_pretrained(tmp_path / "saved")
    model.set_experts_implementation("eager")
    with pytest.raises(UserError, match="'eager' cannot read packed weights"):
        bases.logits(model)
    adapted(model).lm_head.requires_grad_()
    with pytest.raises(UserError, match=r"would lose lm_head\.weight"):
        model.save_pretrained(tmp_path / "saved")


def test_other_spellings_of_fp8_are_read(tmp_path):
    """MiniMax names the format so, and DeepSeek-V4 the scales."""
    folder, twin = shipped(tmp_path, "qwen3_moe-fp8")
    settings = read_json(folder / "config.json")["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | {"fmt": "float8_e4m3fn"})
    edit_weights(
        SimpleNamespace(folder=tmp_path),
        lambda w: w.update({name.replace("weight_scale_inv", "scale"): w.pop(name) for name in list(w)}),
    )
    torch.testing.assert_close(wide_state(polymoe.load(folder)), stock(twin).state_dict(), rtol=0, atol=0)


def test_a_wide_checkpoint_may_have_a_scale_left_over(tmp_path):
    (wide := tiny_model("qwen3_moe")).save_pretrained(tmp_path / "model")
    leftover = {"model.layers.0.self_attn.q_proj.weight_scale_inv": torch.ones(1, 1)}
    edit_weights(SimpleNamespace(folder=tmp_path), lambda weights: weights.update(leftover))
    torch.testing.assert_close(polymoe.load(tmp_path / "model").state_dict(), wide.state_dict(), rtol=0, atol=0)


def test_stock_transformers_reads_the_same_model_from_gpt_oss(tmp_path):
    from transformers import Mxfp4Config

    folder, _ = shipped(tmp_path, "gpt_oss-mxfp4")
    peer = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    torch.testing.assert_close(wide_state(polymoe.load(folder)), peer.state_dict(), rtol=0, atol=0)


def drop(*names):
    return lambda weights: [weights.pop(name) for name in names]


def change(name, function):
    return lambda weights: weights.update({name: function(weights[name])})


@pytest.mark.parametrize(
    ("case", "damage", "message"),
    [
        ("gpt_oss-mxfp4", drop(f"{FUSED}_scales"), f"{FUSED}_scales is missing"),
        ("gpt_oss-mxfp4", drop(f"{FUSED}_blocks"), f"{FUSED}_blocks is missing"),
        ("gpt_oss-mxfp4", drop(f"{FUSED}_blocks", f"{FUSED}_scales"), f"{FUSED} is missing"),
        ("gpt_oss-mxfp4", drop(f"{FUSED}_bias"), f"{FUSED}_bias is missing"),
        ("gpt_oss-mxfp4", change(f"{FUSED}_scales", lambda t: t.mT.contiguous()), f"{FUSED}_scales has the shape"),
        ("gpt_oss-mxfp4", change(f"{FUSED}_scales", torch.Tensor.float), f"{FUSED}_scales is in torch.float32"),
        ("qwen3_moe-fp8", drop(f"{EXPERT}_scale_inv"), f"{EXPERT}_scale_inv is missing"),
        ("qwen3_moe-fp8", drop(EXPERT, f"{EXPERT}_scale_inv"), f"{EXPERT} is missing"),
        ("qwen3_moe-fp8", drop("model.layers.0.self_attn.q_proj.weight_scale_inv"), "q_proj.weight_scale_inv is miss"),
        ("qwen3_moe-fp8", change(f"{EXPERT}_scale_inv", lambda t: t[:, :2]), r"\[2, 2\], but must have \[2, 3\]"),
        ("qwen3_moe-fp8", change(EXPERT, lambda t: t[:-1]), f"{EXPERT} is of another shape"),
        ("qwen3_moe-fp8", change(EXPERT, torch.Tensor.bfloat16), f"{EXPERT} is in torch.bfloat16"),
        ("deepseek_v3-int4", drop(f"{EXPERT}_scale"), f"{EXPERT}_scale is missing"),
        ("deepseek_v3-int4", change(f"{EXPERT}_scale", lambda t: t[:, :1]), f"{EXPERT}_scale has the shape"),
        ("deepseek_v3-int4", change(f"{EXPERT}_packed", lambda t: t[:, 1:]), f"{EXPERT}_packed has the shape"),
        ("deepseek_v3-int4", lambda w: w.update({f"{EXPERT}_g_idx": torch.arange(64)}), "reordered columns"),
        ("qwen3_moe-int4_zeros", drop(f"{EXPERT}_zero_point"), f"{EXPERT}_zero_point is missing"),
        ("qwen3_moe-int4_zeros", change(f"{EXPERT}_zero_point", lambda t: t[1:]), "zero_point has the shape"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(tmp_path, case, damage, message):
    folder, _ = shipped(tmp_path, case)
    edit_weights(SimpleNamespace(folder=tmp_path), damage)
    with pytest.raises(UserError, match=message):
        polymoe.load(folder)


@pytest.mark.parametrize("case", ["qwen3_moe-fp8", "gpt_oss-mxfp4", "deepseek_v3-int4"])
def test_codes_are_never_taken_for_values_when_the_config_hides_them(tmp_path, case):
    folder, _ = shipped(tmp_path, case)
    edit_json(folder / "config.json", quantization_config=None)
    for format in (None, "int4"):
        with pytest.raises(UserError, match=r"is missing|config\.json"):
            polymoe.load(folder, quantize=format)


def test_a_truncated_shard_is_refused_by_name(tmp_path):
    folder, _ = shipped(tmp_path, "qwen3_moe-fp8")
    weights = {name: tensor.clone() for name, tensor in bases.stored_in(folder).items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(sorted(weights))}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert packed_names(polymoe.load(folder))  # although codes and their scales lie in different files
    (shard := folder / "part-1.safetensors").write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"part-1\.safetensors: .* cut short"):
        polymoe.load(folder)
    shard.unlink()
    with pytest.raises(UserError, match=r"lacks part-1\.safetensors"):
        polymoe.load(folder)


def compressed(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        *(({"quant_method": method}, method) for method in ("gptq", "awq", "bitsandbytes", "modelopt", "hqq")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8"}, "fp8 with weight_block_size None"),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
            "fp8 with expert_dtype 'fp4'",
        ),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "compressed-tensors with format 'nvfp4-pack-quantized'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "compressed-tensors with a transform_config"),
        (compressed(num_bits=8), "compressed-tensors with num_bits 8"),
        (compressed(actorder="group"), "compressed-tensors with actorder 'group'"),
    ],
)
def test_another_scheme_is_refused_by_name_before_weights_are_read(tmp_path, settings, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "quantization_config": settings}))
    with pytest.raises(UserError, match=f"is quantised as {name}, which"):
        polymoe.load(tmp_path)


def test_only_the_wide_experts_of_an_moe_can_be_packed(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    folder, twin = shipped(tmp_path, "gpt_oss-mxfp4")
    for path, format, message in [
        (tmp_path / "dense", "int4", "is a dense model"),
        (folder, "int4", "is quantised already, as mxfp4"),
        (twin, "nf4", "Give 'int4', 'fp8' or None"),
    ]:
        with pytest.raises(UserError, match=message):
            polymoe.load(path, quantize=format)
