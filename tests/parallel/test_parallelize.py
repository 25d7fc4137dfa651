from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import polymoe
from polymoe.models.lora import add_token_rows
from polymoe.parallel.exchange.overlap import KINDS
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import MOE_FAMILIES, VOCAB, randomize, tiny_model
from tests.kernels.cases import TRITON_DEVICE, needs_triton
from tests.kernels.interpreter import interpret_without_a_gpu
from tests.parallel.parity import HIDDEN, Net, assert_parity, net_batches, treacherous_exchanges

OPTIONS = {"expert_bias": True, "correction_bias": True, "correction_rate": 0.05, "z_coefficient": 0.01}


def every_overlap(experts, shard, one_by_one):
    kinds = [kind for kind in KINDS if not (shard and kind == "paired")]
    with treacherous_exchanges():
        for overlap in ["none", *kinds] if one_by_one else [kinds]:
            assert_parity(partial(Net, **OPTIONS), experts=experts, shard=shard, overlap=overlap)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(("ranks", "experts"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_every_mesh_matches_one_process(ranks, experts, shard):
    """With uneven and empty microbatches, a head for each rank, an unused head, load balancing and correction bias."""
    run_ranks(ranks, every_overlap, experts, shard, one_by_one=False)


@pytest.mark.parametrize(
    ("ranks", "experts", "shard"),
    [
        (2, 2, False),
        *(pytest.param(*mesh, marks=pytest.mark.slow) for mesh in [(2, 2, True), *product([4], [2, 4], [False, True])]),
    ],
)
def test_each_kind_of_overlap_alone_matches_one_process(ranks, experts, shard):
    run_ranks(ranks, every_overlap, experts, shard, one_by_one=True)


def language_batches(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return [torch.randint(VOCAB, (1 + rank, 5 + i), generator=generator) for i in range(2)]


def language_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss * 10


def language_model(family, implementation="polymoe", lora=False, recompute=False):
    model = tiny_model(family, implementation).train()
    if lora:
        randomize(polymoe.add_lora(model, rank=2), ".b")
    if recompute:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def families(names, lora=False, recompute=False, **settings):
    for family in names:
        build = partial(language_model, family, lora=lora, recompute=recompute)
        reference = None if lora else partial(language_model, family, "eager")
        with treacherous_exchanges():
            assert_parity(build, language_batches, language_loss, reference, experts=2, **settings)


def test_transformers_families_match_their_eager_experts():
    run_ranks(2, families, MOE_FAMILIES, overlap=list(KINDS))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"lora": True, "overlap": list(KINDS)}),
        pytest.param(2, {"lora": True, "shard": True}, marks=pytest.mark.slow),
        (2, {"recompute": True, "overlap": ["auto", "chunks", "resend"]}),
        pytest.param(2, {"recompute": True, "shard": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_transformers_with_lora_sharding_and_recomputation(ranks, settings):
    run_ranks(ranks, families, ["qwen2_moe", "gpt_oss"], **settings)


def with_all_adapters(family, layers):
    model = tiny_model(family, tie_word_embeddings=family == "granitemoeshared").train()
    polymoe.add_lora(model, rank=2, targets=["attention", "experts", "mlp", "router", "embeddings"], layers=layers)
    add_token_rows(model, language_batches(0, 0)[0][0, :3].tolist())
    randomize(model, (".b", "token_rows.weight"))
    return model


def all_adapters():
    for family, layers in (("granitemoeshared", None), ("qwen2_moe", [1])):
        for settings in ({"experts": 2, "overlap": list(KINDS)}, {"shard": True}, {"experts": 2, "shard": True}):
            assert_parity(partial(with_all_adapters, family, layers), language_batches, language_loss, **settings)


@pytest.mark.slow
def test_every_lora_target_and_trained_rows_match_one_process():
    run_ranks(2, all_adapters)


def lopsided(frozen_inputs=False, frozen_experts=False):
    """Everything goes to the first two experts, on rank 0."""
    net = Net(layers=1, top_k=2, correction_bias=True)
    moe = net.layers[0].moe
    moe.router.correction_bias[:2] = 10
    for part in (net.stem, net.layers[0].mix, moe.router) if frozen_inputs else ():
        part.requires_grad_(False)
    moe.experts.requires_grad_(not frozen_experts)
    return net


def starved():
    for frozen in ({}, {"frozen_inputs": True}, {"frozen_experts": True}):
        for settings in ({"overlap": "none"}, {"overlap": list(KINDS)}, {"shard": True}):
            assert_parity(partial(lopsided, **frozen), experts=2, **settings)


def test_a_rank_that_receives_no_tokens_takes_part_in_backward():
    run_ranks(2, starved)


def own_experts():
    return Net(
        num_experts=4, expert_size=None, shared_expert_size=None, experts=[nn.Linear(HIDDEN, HIDDEN) for _ in range(4)]
    )


class BareLayers(Net):
    """Each `MoE` is itself a unit of sharding, and its output is changed in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(layer.moe for layer in self.layers)

    def forward(self, x, head):
        for layer in self.layers:
            x = layer(x).add_(x)
        return self.heads[head](x).square().sum()


def tied_across_layers():
    net = Net()
    net.layers[0].mix.weight = net.stem.weight
    return net


def other_layers():
    assert_parity(tied_across_layers, experts=2, shard=True)
    assert_parity(BareLayers, experts=2, shard=True)
    for backend in ("reference", "grouped_mm"):
        assert_parity(partial(Net, backend=backend, expert_bias=True), experts=2, overlap=list(KINDS))
    assert_parity(partial(Net, recompute=True), experts=2, overlap=["auto", "chunks", "resend"])
    assert_parity(partial(Net, top_k=1, activation="gelu"), experts=2)
    for shard in (False, True):
        assert_parity(own_experts, experts=2, shard=shard)


@needs_triton
@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="the ranks are processes on a CPU")
def test_the_triton_backend_with_postponed_gradients_chunks_and_resend():
    run_ranks(2, on_triton)


def on_triton():
    interpret_without_a_gpu()
    build, reference = (partial(Net, layers=1, num_experts=4, backend=name) for name in ("triton", "reference"))
    assert_parity(build, lambda *place: net_batches(*place)[:1], reference=reference, experts=2, overlap=list(KINDS))


@pytest.mark.slow
def test_other_backends_recomputation_and_lists_of_modules():
    run_ranks(2, other_layers)
