import pytest
import torch

from polymoe import UserError
from polymoe.nn.context import checkpoint_contexts
from polymoe.nn.load_balancing import update_correction_bias
from polymoe.nn.moe import MoE, Routers
from tests.helpers.tiny import gradients, some_tokens, tiny_model
from tests.nn.moe.small import LOSSES, assert_identical

DEEPSEEK = {"scores": "sigmoid", "correction_bias": True, "groups": 4, "top_groups": 2, "scale": 2.5}
# A family, changes to its config, and the options that match it.
CASES = [
    ("mixtral", {"num_local_experts": 12, "num_experts_per_tok": 3}, {}),
    (
        "qwen2_moe",
        {"num_experts": 12, "num_experts_per_tok": 3},
        {"normalize": False, "shared_expert_size": 8, "gate_shared_expert": True},
    ),
    (
        "deepseek_v3",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
        DEEPSEEK | {"shared_expert_size": 12},
    ),
    ("ernie4_5_moe", {"moe_num_experts": 12, "moe_k": 3}, {"correction_bias": True, "shared_expert_size": 24}),
]


def our_name(name):
    if name.endswith("correction_bias"):
        return "router.correction_bias"
    return name.replace("shared_experts.", "shared_expert.") if name != "gate.weight" else "router.weight"


def output_and_gradients(block, rename=str):
    x = torch.randn(3, 17, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    block.zero_grad()
    y = block(x)
    y.sin().sum().backward()
    return {"y": y, "x": x.grad} | {rename(name): grad for name, grad in gradients(block).items()}


@pytest.mark.parametrize(("family", "changes", "options"), CASES, ids=[case[0] for case in CASES])
def test_the_same_weights_give_the_same_block(family, changes, options):
    theirs, ours = tiny_model(family, "eager", **changes).model.layers[-1].mlp, MoE(16, 12, 12, 3, **options)
    state = {our_name(name): v.squeeze() if "bias" in name else v for name, v in theirs.state_dict().items()}
    assert ours.load_state_dict(state, strict=False) == (["balance.previous_counts"], [])
    torch.testing.assert_close(output_and_gradients(ours), output_and_gradients(theirs, our_name))


def test_transformers_router_and_experts_fit_as_parts():
    theirs = tiny_model("mixtral", "eager").model.layers[-1].mlp
    ours = MoE(16, num_experts=4, router=theirs.gate, experts=theirs.experts)
    torch.testing.assert_close(output_and_gradients(ours), output_and_gradients(theirs, our_name))


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_the_bias_update_works_on_their_routers_even_after_a_cast(family):
    router = tiny_model(family).model.layers[-1].mlp.gate.bfloat16()
    bias = getattr(router, "moe_statics", router).e_score_correction_bias.fill_(8)
    update_correction_bias(bias, torch.tensor([9, 3, 0, 0]), 0.001)
    (saved,) = (value for name, value in router.state_dict().items() if "correction" in name)
    assert saved.flatten().tolist() == pytest.approx([7.999, 8, 8.001, 8.001])


def two_live_microbatches(checkpointing):
    """Both run forward before either runs backward, in a model that calls its layers as `mlp(hidden)`."""
    model = tiny_model("llama").train()
    for block in model.model.layers:
        block.mlp = MoE(16, 12, 6, 2, experts_by_task=[[0, 1, 2], [3, 4, 5]], capacity_factor=1.0, **LOSSES)
    routers, loss = Routers(model), 0
    if checkpointing is not None:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False} | checkpointing(model, routers))
    for tasks in ([0, 1], [1, -1]):
        with routers.record(torch.tensor(tasks)):
            loss += model(some_tokens(), labels=some_tokens(), use_cache=False).loss + routers.loss()
    loss.backward()
    return gradients(model), routers.finish()


def test_labels_reach_the_layers_of_a_language_model_and_survive_its_checkpointing():
    def by_experts(model, _):
        return {"context_fn": lambda: checkpoint_contexts([block.mlp.experts for block in model.model.layers])}

    plain = two_live_microbatches(None)
    assert [(layer["tokens/task0"], layer["tokens/task1"]) for layer in plain[1].values()] == [(11, 22)] * 2
    assert_identical(two_live_microbatches(lambda _, routers: {"context_fn": routers.checkpoint_contexts}), plain)
    assert_identical(two_live_microbatches(by_experts), plain)


def test_a_recomputation_that_lost_its_labels_is_refused():
    with pytest.raises(UserError, match="recomputed without its mask or ids"):
        two_live_microbatches(lambda *_: {})
