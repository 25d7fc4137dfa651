"""The monitor knows the factors of every kind of adapter, also under dropout."""

import pytest
import torch

import polymoe
from polymoe.kernels import interface
from polymoe.models.lora import add_token_rows
from polymoe.monitor.capture.replay import Replay
from tests.helpers.tiny import randomize, tiny_model
from tests.kernels.cases import TRITON_DEVICE, needs_triton
from tests.monitor.oracle import Text, assert_grams, measure, task_gradients

TARGETS = ["attention", "experts", "mlp", "router", "embeddings"]
# Everything that trains, and each module in which something does.
WATCH = ["", "model.embed_tokens", "lm_head", "model.layers.?.self_attn"]


def adapted(family, dropout, targets=TARGETS, **changes):
    model = polymoe.add_lora(tiny_model(family, **changes), rank=2, alpha=3, targets=targets, dropout=dropout)
    add_token_rows(model, Text().tokens[0, :2].tolist())
    randomize(model, (".b", "token_rows.weight"))
    return model.train()


def assert_measured(model, text=None):
    text = text or Text()
    torch.manual_seed(5)
    result = text.measure(model, watch=WATCH)
    torch.manual_seed(5)
    assert_grams(model, result, text.gradients(model))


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


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("device", [TRITON_DEVICE])  # which puts "cuda" into its name on a GPU
def test_dropout_on_the_triton_backend(device, monkeypatch):
    monkeypatch.setattr(interface, "choose_backend", lambda *_: "triton")
    assert_measured(adapted("mixtral", 0.3, ["experts"], num_hidden_layers=1).to(device), Text((0, 1, 2), 3, 0, device))


def test_the_router_of_polymoes_own_layer():
    model = torch.nn.Sequential(polymoe.MoE(8, expert_size=4, num_experts=4, top_k=2, shared_expert_size=4))
    randomize(polymoe.add_lora(model, 2, targets=["experts", "mlp", "router"], dropout=0.3), ".b")
    x, task_ids = torch.randn(3, 5, 8), torch.arange(3)

    def losses():
        torch.manual_seed(5)
        return model(x).square().sum((1, 2))

    assert_grams(model, measure(model, lambda: losses().sum(), task_ids), task_gradients(model, losses))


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
