"""The monitor knows the factors of every kind of adapter, also under dropout."""

import pytest
import torch

import polymoe
from polymoe.kernels import interface
from polymoe.models.lora import add_token_rows
from polymoe.monitor.capture.replay import Replay
from tests.helpers.tiny import randomize, tiny_model
from tests.monitor.oracle import Text, assert_grams

TARGETS = ["attention", "experts", "mlp", "router", "embeddings"]
# Everything that trains, and each module in which something does.
WATCH = ["", "model.embed_tokens", "lm_head", "model.layers.?.self_attn"]


def adapted(family, dropout, targets=TARGETS, **changes):
    model = polymoe.add_lora(tiny_model(family, **changes), rank=2, alpha=3, targets=targets, dropout=dropout)
    add_token_rows(model, Text().tokens[0, :2].tolist())
    randomize(model, (".b", "token_rows.weight"))
    return model.train()


def assert_measured(model, **options):
    torch.manual_seed(5)
    result = Text().measure(model, watch=WATCH, **options)
    torch.manual_seed(5)
    assert_grams(model, result, Text().gradients(model))


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoeshared", {"tie_word_embeddings": True, "pad_token_id": int(Text().tokens[1, 0])}),
        ("deepseek_v3", {}),
        ("gpt_oss", {"targets": ["attention", "experts", "router", "embeddings"]}),
    ],
)
def test_all_adapters_are_measured_without_a_replay(family, changes, dropout, monkeypatch):
    monkeypatch.setattr(Replay, "attribute", None)
    assert_measured(adapted(family, dropout, **changes))


@pytest.mark.parametrize("backend", ["reference", "grouped_mm", "loop"])
def test_dropout_on_the_kernels_other_backends(backend, monkeypatch):
    monkeypatch.setattr(interface, "choose_backend", lambda *_: backend)
    assert_measured(adapted("qwen2_moe", 0.3))


def test_a_replayed_router_drops_the_same_inputs(monkeypatch):
    monkeypatch.setattr("polymoe.monitor.capture.tracer.routes_each_token", lambda _: False)
    assert_measured(adapted("qwen2_moe", 0.3))


def test_a_sketch_is_near_the_exact_matrix():
    model, grams = adapted("qwen2_moe", 0.3, tie_word_embeddings=True), []
    for exact in (True, False):
        torch.manual_seed(5)
        grams.append(Text().measure(model, watch=WATCH, exact=exact).gram)
    for name in ("", "model.embed_tokens", "model.layers.1.mlp.gate"):
        assert (grams[1][name] - grams[0][name]).norm() < 0.25 * grams[0][name].norm()
