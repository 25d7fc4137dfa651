"""Tensor parallelism gives what one process does, and refuses what it cannot split."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import polymoe
from polymoe.nn.slices import Slice, sliced_weights
from polymoe.parallel.exchange.overlap import KINDS
from polymoe.parallel.tensor.plan import read_plan
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import VOCAB, randomize, some_tokens, tiny_config, tiny_model
from tests.parallel.parity import Net, assert_parity, treacherous_exchanges, whole
from tests.parallel.test_parallelize import language_batches, language_loss

LAYOUTS = [(2, 2, 1), (2, 2, 2), (4, 2, 2), (4, 2, 4)]  # ranks, tensor, experts
# A dense layer, a split shared expert, and biases in both kinds of split layer.
GLM = partial(tiny_model, "glm4_moe", attention_bias=True, use_qk_norm=True)
FAMILIES = [
    "granitemoe",
    "granitemoeshared",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "deepseek_v3",
    "ernie4_5_moe",
]


def prepared(build, implementation="polymoe", lora=False, recompute=False):
    model = build(implementation).train()
    randomize(model, ".bias")
    if lora:
        targets = ["attention", "experts", "router"] + ["mlp"] * (model.config.model_type == "glm4_moe")
        randomize(polymoe.add_lora(model, rank=2, targets=targets), ".b")
    if recompute:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def matches(build, lora=False, recompute=False, loss_of=language_loss, **settings):
    """The batches have 5, 6, 10 and 12 tokens, so some do not divide."""
    reference = partial(prepared, build, lora=True) if lora else partial(prepared, build, "eager")
    with treacherous_exchanges():
        model = assert_parity(
            partial(prepared, build, lora=lora, recompute=recompute), language_batches, loss_of, reference, **settings
        )
    assert sliced_weights(model)


def on_layout(tensor, experts, shard):
    kinds = [kind for kind in KINDS if not (shard and kind == "paired")]
    for overlap, lora in ((kinds, False), ("none", False), (kinds, True)):
        matches(GLM, lora, tensor=tensor, experts=experts, shard=shard, overlap=overlap)


@pytest.mark.parametrize(
    ("layout", "shard"),
    [
        pytest.param(
            layout, shard, marks=() if (layout, shard) in [((2, 2, 1), False), ((4, 2, 2), True)] else pytest.mark.slow
        )
        for layout, shard in product(LAYOUTS, [False, True])
    ],
    ids=str,
)
def test_every_layout_matches_one_process(layout, shard):
    run_ranks(layout[0], on_layout, *layout[1:], shard)


def with_balance_loss(model, tokens):
    output = model(tokens, labels=tokens, use_cache=False, output_router_logits=True, output_hidden_states=True)
    return 10 * (output.loss + output.aux_loss) + output.hidden_states[1].square().mean()


def only_a_bias_trains(implementation):
    model = tiny_model("qwen3_moe", implementation, attention_bias=True).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.bias.requires_grad_()
    return model


def families():
    for family, overlap in zip(FAMILIES, [list(KINDS), "none"] * 4, strict=True):
        matches(partial(tiny_model, family), tensor=2, experts=2, overlap=overlap)
    matches(partial(tiny_model, "olmoe"), lora=True, tensor=2, overlap="chunks")
    matches(partial(tiny_model, "llama"), tensor=2, shard=True)
    matches(partial(tiny_model, "qwen3_moe"), loss_of=with_balance_loss, tensor=2)
    matches(only_a_bias_trains, tensor=2)
    for shard in (False, True):
        matches(GLM, recompute=True, tensor=2, experts=2, shard=shard, overlap=["auto", "chunks"])


@pytest.mark.slow
def test_every_family_with_a_plan_matches_one_process():
    run_ranks(2, families)


@pytest.mark.slow
def test_four_tensor_ranks_match_one_process():
    build = partial(GLM, num_attention_heads=8, num_key_value_heads=4)
    run_ranks(4, matches, build, tensor=4, experts=2, overlap=["auto", "chunks"])


def tensor_messages(overlap):
    """For one forward and backward pass: when attention's rows are in flight, and when its layers multiply."""
    model = tiny_model("mixtral", num_hidden_layers=1).train()
    with treacherous_exchanges() as events:
        for name in ("q_proj", "o_proj"):
            linear = getattr(model.model.layers[0].self_attn, name)
            linear.forward = partial(_noted, events, name, linear.forward)
        polymoe.parallelize(model, tensor=2, overlap=overlap)
        model(some_tokens(), use_cache=False).logits.sum().backward()
    return " ".join(event[0] for event in events[2:])  # after the comparison of the batches


def _noted(events, name, forward, x):
    events.append((name[0],))
    (y := forward(x)).register_hook(lambda _: events.append((f"d{name[0]}",)))
    return y


def test_a_chunk_is_multiplied_while_another_is_in_flight_in_both_directions():
    result = "start wait start wait"  # the body's result is gathered, and its gradient comes back
    for blocking, chunked in run_ranks(2, in_both_modes):
        assert blocking == f"start wait q o start wait {result} start wait do dq start wait"
        assert chunked == f"start q wait q o start o wait {result} start do wait do dq start dq wait"


def in_both_modes():
    return [tensor_messages(overlap) for overlap in ("none", "chunks")]


def state_moves(folder):
    plain, model = GLM(), GLM()
    randomize(plain, "weight")
    parallel = polymoe.parallelize(model, tensor=2, experts=2)
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(some_tokens()).logits, plain(some_tokens()).logits)
    assert model.model.layers[0].self_attn.q_proj.weight.untyped_storage().nbytes() == 8 * 16 * 4

    dcp.save(parallel.state_dict(), checkpoint_id=folder)
    other = polymoe.parallelize(sharded := GLM(), tensor=2, shard=True)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    torch.testing.assert_close({name: whole(t) for name, t in sharded.state_dict().items()}, dict(plain.state_dict()))


def predictions(model, prompts):
    settings = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    return [model.generate(torch.tensor([prompt]), **settings)[0].tolist() for prompt in prompts]


def evaluates():
    plain, model, prompts = GLM(), GLM(), [[3], [4, 5, 6], [7, 8]]
    polymoe.parallelize(model, tensor=2)
    found = polymoe.evaluate(partial(predictions, model), prompts, lambda all_, _: {"all": all_}, model=model)
    assert found["all"] == predictions(plain, prompts)

    torch.manual_seed(dist.get_rank())

    def sample(prompts):
        return [model.generate(torch.tensor([p]), max_new_tokens=4, do_sample=True, pad_token_id=0) for p in prompts]

    assert polymoe.evaluate(sample, prompts, lambda all_, _: {"count": len(all_)}, model=model) == {"count": 3}


def balances():
    """The balancer adds to the gradients before `finish` divides them by the copies of the loss."""
    gradients, tokens, task_ids = [], some_tokens(rows=3), torch.tensor([0, 1, 0])
    for settings in ({}, {"tensor": 2}, {"tensor": 2, "shard": True}):
        parallel = polymoe.parallelize(model := GLM().train(), **settings)
        monitor = polymoe.Monitor(model, ["a", "b"], exact=True)
        for weights in polymoe.Balancer(monitor, "mgda").passes():
            with monitor.record(task_ids):
                losses = model(tokens, use_cache=False).logits.square().mean(dim=(1, 2))
                (weights[task_ids] * losses).sum().div(parallel.mesh.data.size).backward()
        parallel.finish()
        gradients.append({name: whole(parallel.whole(name, w.grad)) for name, w in model.named_parameters()})
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2, rtol=1e-4, atol=1e-5)


def with_own_layer():
    model = tiny_model("llama")
    model.model.layers[0].mlp = polymoe.MoE(16, 4, num_experts=2)
    return model


def refuses(folder):
    model = polymoe.add_lora(GLM(), rank=2)
    polymoe.parallelize(model, tensor=2)
    mistakes = {
        "different batches": lambda: model(some_tokens() // (1 + dist.get_rank())),
        "Choose each rank's data": lambda: model(some_tokens(rows=1 + dist.get_rank())),
        "compute one together": lambda: model(
            some_tokens(), attention_mask=torch.arange(22).view(2, 11) > dist.get_rank()
        ),
        "seed any sampling": lambda: model(some_tokens(), labels=some_tokens() * dist.get_rank()),
        "Give a number of ranks": lambda: polymoe.parallelize(GLM(), tensor=True),
        "Give True or False": lambda: polymoe.parallelize(GLM(), fp8_dispatch="false"),
        "only some of the heads": lambda: model(some_tokens(), output_attentions=True),
        "only inside its model": lambda: model.model.layers[0](torch.zeros(1, 2, 16)),
        "only in its model": lambda: model.model.layers[0].mlp(torch.zeros(1, 2, 16)),
        "cannot be copied": lambda: copy.deepcopy(model),
        "save_pretrained": lambda: model.save_pretrained(folder),
        "save_lora": lambda: polymoe.save_lora(model, folder),
        "merge_lora": lambda: polymoe.merge_lora(model),
        "Watch that whole block": lambda: polymoe.Monitor(model, ["a"], watch_inputs=["*.o_proj"]),
        "has no tp_plan": lambda: polymoe.parallelize(Net(), tensor=2),
        "does not divide the number of ranks": lambda: polymoe.parallelize(GLM(), tensor=3),
        "cannot label the tokens": lambda: polymoe.parallelize(with_own_layer(), tensor=2),
    }
    model.set_attn_implementation("eager")
    for message, mistake in mistakes.items():
        with pytest.raises(polymoe.UserError, match=message):
            mistake()
    assert model(some_tokens()).logits.shape == (2, 11, VOCAB)


def merges_split_experts():
    randomize(model := polymoe.add_lora(GLM(), rank=2), ".b")
    expected = polymoe.merge_lora(copy.deepcopy(model)).state_dict()
    polymoe.parallelize(model, experts=2)
    polymoe.merge_lora(model)
    torch.testing.assert_close({name: whole(t) for name, t in model.state_dict().items()}, dict(expected))


def fails_on_one_example():
    polymoe.parallelize(model := GLM(), tensor=2)
    with pytest.raises(Exception, match="index out of range"):
        polymoe.evaluate(partial(predictions, model), [[3], [VOCAB]], lambda *_: {}, model=model)


@pytest.mark.slow
def test_an_example_that_fails_on_some_tensor_ranks_ends_the_evaluation_on_all():
    run_ranks(4, fails_on_one_example)


def in_a_users_program(folder):
    state_moves(folder / "state")
    merges_split_experts()
    evaluates()
    balances()
    refuses(folder / "refused")


@pytest.mark.slow
def test_state_evaluation_balancing_and_mistakes_in_a_users_program(tmp_path):
    run_ranks(2, in_a_users_program, tmp_path)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {}, "GptOssForCausalLM has no tp_plan for its layers"),
        ("qwen3_moe", {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 4}, "the 3 attention heads"),
        ("qwen3_moe", {"num_key_value_heads": 1}, "the 1 key-value heads"),
        ("qwen3_moe", {"hc_mult": 4}, "more than one hidden state for each token"),
        ("deepseek_v3", {"num_attention_heads": 3, "num_key_value_heads": 3}, "the 3 attention heads"),
        ("glm4_moe", {"intermediate_size": 9}, "the 9 outputs of model.layers.0.mlp.gate_proj"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_without_its_weights(family, changes, message):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with pytest.raises(polymoe.UserError, match=message):
        read_plan(model, 2, "parallel.tensor")


@pytest.mark.parametrize(("style", "message"), [("packed_colwise", "does not know"), ("colwise", "do not pair up")])
def test_a_plan_that_would_give_other_results_is_refused(style, message):
    model = tiny_model("mixtral")
    model.tp_plan["model.layers.*.self_attn.o_proj"] = style
    with pytest.raises(polymoe.UserError, match=message):
        read_plan(model, 2, "parallel.tensor")


@given(st.integers(0, 1), st.integers(1, 9), st.integers(1, 5))
def test_the_slices_of_any_size_are_equal_and_add_up_to_the_whole(dim, size, parts):
    x = torch.arange(1.0, size * size + 1).view(size, size)
    slices = [Slice(dim, part, parts) for part in range(parts)]
    total = sum(kept.among_zeros(kept.of(x)) for kept in slices)
    assert total.shape == slices[0].whole_shape(slices[-1].of(x).shape)
    assert torch.equal(total.narrow(dim, 0, size), x)
    assert total.sum() == x.sum()
