"""Whole models with attention by document, against each document alone under stock eager attention."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from polymoe.models import attention
from polymoe.models.language_model import LanguageModel
from polymoe.nn.attention import tiled
from tests.helpers.tiny import VOCAB, gradients, some_tokens, tiny_model

# The second document shares 6 tokens with the first, and the third shares 2.
POSITIONS = torch.tensor([[*range(9), *range(6, 11), *range(2, 5), *range(7)]])
PATHS = [[*range(9)], [*range(6), *range(9, 14)], [0, 1, 14, 15, 16], [*range(17, 24)]]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "granitemoe": GROUPED | {"attention_multiplier": 0.3},
    "gpt_oss": GROUPED,
    "deepseek_v3": {"v_head_dim": 6},
    "mixtral": {"sliding_window": 3},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
}


def capped_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": VOCAB}
    settings = {"attn_logit_softcapping": 0.05, "sliding_window": 3, "initializer_range": 0.2}
    config = AutoConfig.for_model("gemma2", **sizes | GROUPED | settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(("family", "recompute"), [*((f, f == "gpt_oss") for f in FAMILIES), ("gemma2", True)])
def test_a_row_equals_its_documents_alone(family, recompute, monkeypatch):
    monkeypatch.setattr(tiled, "_TILE_CPU", 4)
    if family == "gemma2":
        ours, stock = capped_model(), capped_model()
    else:
        ours, stock = (tiny_model(family, kind, **FAMILIES[family]) for kind in ("polymoe", "eager"))
        stock.set_attn_implementation("eager")
    model, tokens, grad = LanguageModel(ours), some_tokens(1, 24), torch.randn(24, 16)
    assert model.can_pack
    if recompute:
        model.enable_recomputation()
    ours.train()
    hidden = model.hidden(tokens, POSITIONS)[0]
    sum((hidden[path] * grad[path]).sum() for path in PATHS).backward()
    for path in PATHS:
        alone = stock.base_model(input_ids=tokens[:, path])[0][0]
        torch.testing.assert_close(hidden[path], alone, rtol=1e-4, atol=1e-5)
        alone.backward(grad[path])
    torch.testing.assert_close(gradients(ours), gradients(stock), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_other_calls_and_saved_files_are_as_without_it(family, tmp_path):
    ours, stock = (tiny_model(family, **FAMILIES[family]) for _ in range(2))
    assert [LanguageModel(ours).can_pack for _ in range(2)] == [True, True]
    inputs = {"input_ids": some_tokens(), "attention_mask": (torch.arange(11) >= torch.tensor([[0], [4]])).long()}
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(m.generate(**inputs, **options).logits for m in (ours, stock)), rtol=0, atol=0)
    for name, module in (("ours", ours), ("stock", stock)):
        module.save_pretrained(tmp_path / name)
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "stock/config.json").read_text()


def test_no_mask_is_built_for_the_row():
    model, masks = LanguageModel(tiny_model("gpt_oss")), []
    for layer in model.module.model.layers:
        layer.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True)
    model.hidden(some_tokens(1, 24), POSITIONS)
    assert [mask.window for mask in masks] == [4, None]


def changing(module, change):
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, change(kwargs)), with_kwargs=True)


def chunked(kwargs):
    rule = kwargs["attention_mask"]
    if isinstance(rule, attention._MaskRule):
        rule.arguments["mask_function"] = lambda _, __, query, key: (key <= query) & (key // 100 == query // 100)
    return kwargs


ODDITIES = {
    "goes by places": lambda body, _: changing(body, lambda kwargs: kwargs | {"position_ids": None}),
    "drops the documents": lambda _, last: changing(last, lambda kwargs: kwargs | {"polymoe_documents": None}),
    "biases its scores": lambda _, last: changing(
        last, lambda kwargs: kwargs | {"position_bias": torch.arange(float(kwargs["hidden_states"].shape[1]))}
    ),
    "attends in chunks": lambda _, last: changing(last, chunked),
    "shifts tokens": lambda body, _: body.norm.register_forward_hook(lambda _, __, y: y + y.cumsum(1)),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_family_that_cannot_be_served_exactly_keeps_its_own_attention(oddity):
    module = tiny_model("mixtral", sliding_window=100)
    ODDITIES[oddity](module.model, module.model.layers[-1].self_attn)
    assert not LanguageModel(module).can_pack
    assert module.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_the_probe_passes_in_bf16(family):
    assert LanguageModel(tiny_model(family).bfloat16(), autocast=True).can_pack
