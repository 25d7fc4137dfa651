"""Dense models with `polymoe.MoE` in place of their feed-forward blocks."""

import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from polymoe import MoE, UserError
from polymoe.config import ModelConfig
from polymoe.models.architecture import load_architecture
from polymoe.models.formats.stock import NoStockClass, to_stock
from polymoe.models.loading import load_model
from tests.helpers.tiny import VOCAB, some_tokens

SIZES = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON = SIZES | {
    "vocab_size": VOCAB,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
SIGMOID = {"scores": "sigmoid", "correction_bias": True, "groups": 2, "top_groups": 1, "scale": 2.5}


def save_dense(folder, family, **changes):
    config = AutoConfig.for_model(family, **COMMON | {"num_key_value_heads": 1, "head_dim": 8} | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.2 * name.endswith("bias") * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def build(folder, **sections):
    settings = ModelConfig(path=str(folder), **sections)
    return load_model(settings, load_architecture(settings), dtype=torch.float32, seed=0).eval()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"shared_expert_size": 5, "layers": [1]}),
        ("llama", {"shared_expert_size": 5, "gate_shared_expert": True, "top_k": 3}),
        ("qwen3", SIGMOID),
        ("gemma2", {"one_per_group": True}),
        ("phi3", {"shared_expert_size": 5}),  # one projection for the gate and the value
        ("gpt2", {"shared_expert_size": 5, "scale": 2}),  # transposed, with biases and no gate
    ],
)
def test_an_upcycled_model_starts_as_the_dense_one(tmp_path, family, options):
    dense, model = save_dense(tmp_path, family), build(tmp_path, upcycle={"experts": 4} | options)
    assert sum(isinstance(module, MoE) for module in model.modules()) == len(options.get("layers", [0, 1]))
    torch.testing.assert_close(model(some_tokens()).logits, dense(some_tokens()).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "stock_type"),
    [
        ("llama", {"scale": 2, "capacity_factor": 1, "z_coefficient": 0.1}, "mixtral"),
        ("mistral", {"expert_size": 5}, "mixtral"),
        ("llama", {"top_k": 1}, "qwen2_moe"),
        ("llama", {"shared_expert_size": 5, "layers": [1]}, "qwen2_moe"),
        ("qwen2", {"shared_expert_size": 5, "gate_shared_expert": True, "normalize": False}, "qwen2_moe"),
        ("qwen3", {"layers": [0]}, "qwen3_moe"),
        ("granite", {}, "granitemoe"),
        ("granite", {"shared_expert_size": 5}, "granitemoeshared"),
        ("llama", {"scores": "sigmoid"}, "glm4_moe"),
        ("qwen3", SIGMOID | {"shared_expert_size": 20, "layers": [1]}, "glm4_moe"),
        ("llama", {"correction_bias": True, "shared_expert_size": 5}, "ernie4_5_moe"),
        ("ernie4_5", {}, "ernie4_5_moe"),
    ],
)
def test_a_stock_class_is_found_and_gives_the_same_logits(tmp_path, family, options, stock_type):
    changes = {
        "mistral": {"sliding_window": 20},
        "llama": {"sliding_window": 20},
        "granite": {"residual_multiplier": 0.5},
    }.get(family, {})
    save_dense(tmp_path / "dense", family, tie_word_embeddings=family == "llama", **changes)
    model = build(tmp_path / "dense/config.json", moe={"experts": 4} | options)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.2)
    to_stock(model).save_pretrained(tmp_path / "stock")
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", output_loading_info=True)
    assert (stock.config.model_type, any(report.values())) == (stock_type, False)
    tokens = some_tokens(width=40)
    torch.testing.assert_close(stock(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "options", "obstacle"),
    [
        ("llama", {}, {"one_per_group": True}, "one_per_group"),
        ("llama", {}, {"eval_capacity_factor": 1}, "eval_capacity_factor"),
        ("llama", {}, {"groups": 2, "top_groups": 1}, "groups"),
        ("llama", {"attention_bias": True}, {}, "settings of its attention"),
        ("llama", {"hidden_act": "relu2"}, None, "activation"),
        ("mistral", {}, {"shared_expert_size": 4}, "shared_expert_size with sliding_window"),
        ("llama", {}, {"scores": "sigmoid", "layers": [0]}, "choice of layers"),
        ("gemma2", {}, {}, "attention of 'gemma2'"),
    ],
)
def test_what_is_in_the_way_of_a_stock_class_is_named(tmp_path, family, changes, options, obstacle):
    save_dense(tmp_path, family, **changes)
    with pytest.raises(UserError if options is None else NoStockClass, match=obstacle):
        to_stock(build(tmp_path, upcycle=options or {}))


def test_a_setting_that_the_stock_class_lacks_is_not_dropped(tmp_path):
    class Chunked(LlamaConfig):
        attention_chunk_size: int | None = None

    save_dense(tmp_path, "llama", pretraining_tp=2, a_note="of the model's author")
    model = build(tmp_path, upcycle={})
    model.config = Chunked(**model.config.to_dict())
    assert to_stock(model).config.model_type == "mixtral"
    model.config.attention_chunk_size = 8192
    with pytest.raises(NoStockClass, match="the setting attention_chunk_size of 'llama'"):
        to_stock(model)


def test_a_refusal_by_the_layer_has_the_names_of_the_config(tmp_path):
    save_dense(tmp_path, "llama")
    with pytest.raises(UserError, match=r"^model\.upcycle: found experts=8, but no task"):
        build(tmp_path, upcycle={"experts_by_task": {"a": [0, 1]}})


def test_the_layers_refusal_can_be_sent_to_other_ranks():
    with pytest.raises(UserError) as refusal:
        MoE(4, 4, top_k=9)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
