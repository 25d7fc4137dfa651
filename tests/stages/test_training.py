"""What trains in each stage, and what it computes."""

import io
import json
import re
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import polymoe
from tests.helpers.tiny import some_tokens, tiny_model
from tests.stages.cases import LAYERS, TASK_IDS, TASKS, Training, inputs, losses_of, plain_call, plain_gram, trained

KINDS = [*LAYERS, "list"]


def assert_same_with_gradients(found, expected, model):
    assert_close(found, expected)
    weights = list(trained(model).values())
    assert_close(*(torch.autograd.grad(losses_of(y).sum(), weights) for y in (found, expected)), atol=1e-4, rtol=1e-4)


def in_stage(model, stage, **options):
    """Returns stages in which all that has trained so far is far from its start."""
    stages = polymoe.Stages(model, TASKS, torch.optim.SGD(model.parameters()), max_steps=1, **options)
    for _ in range(stage):
        stages.step()
        for name, weight in trained(model).items():
            if "staged" in name:
                nn.init.normal_(weight, std=1 if "thetas" in name else 0.1)
    return stages


@pytest.mark.parametrize("layer", KINDS)
def test_a_stage_begins_with_the_same_outputs_and_moves_just_its_own_weights(layer):
    training = Training(layer)
    model, x = training.model, inputs(99)
    for stage in range(4):
        before = deepcopy(model.state_dict())
        training.run([2 * stage]).update(2 * stage + 1)
        moved = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
        own = (f"adapters.{stage - 1}.", *(f"thetas.{j}" for j in range(stage)), "head.")
        expected = {name for name in before if (any(part in name for part in own) if stage else "staged" not in name)}
        assert {name for name in moved ^ expected if "moe.balance" not in name} == set()  # that holds no weights
        assert set(training.optimizer.state) == set(trained(model).values())

        y = model(x)
        assert training.stages.step() == (stage < 3)
        assert_close(model(x), y, atol=1e-6, rtol=1e-6)
    assert not any("router.staged" in name or "head.staged" in name for name in before)


@pytest.mark.parametrize("layer", KINDS)
@pytest.mark.parametrize("backend", ["cpu", "loop", "reference"])
def test_outputs_gradients_and_the_monitor_match_the_plain_arithmetic(layer, backend):
    training = Training(layer, **({} if layer == "list" else {"backend": backend}))
    model = training.model
    for step in range(8):
        x = inputs(step)
        assert_same_with_gradients(model(x), plain_call(training.plain, model, x), model)
        losses = losses_of(plain_call(training.plain, model, x))
        expected = {
            name: plain_gram(losses, TASK_IDS, list(trained(model.get_submodule(name)).values()), "experts" in name)
            for name in ["", "first", "moe"] + ["moe.experts"] * (layer != "list")
        }
        found = training.update(step).gram
        assert_close({name: found[name] for name in expected}, expected, atol=1e-5, rtol=1e-3)
        training.stages.step()
    assert training.monitor.diagnosis().steps == 8


@given(st.integers(0, 3), st.integers(1, 5), st.sampled_from([(7,), (0, 7), (3, 7), (2, 3, 7)]), st.booleans())
@settings(max_examples=20, derandomize=True, deadline=None)
def test_a_linear_layer_matches_for_any_shape(stage, rank, shape, has_bias):
    model = nn.Sequential(nn.Linear(7, 4, has_bias))
    plain, x = deepcopy(model), torch.randn(shape)
    stages = in_stage(model, stage, rank=rank, adapters=3)
    expected = plain_call(plain, model, x)
    assert_same_with_gradients(model(x).reshape(-1, 4), expected.reshape(-1, 4), model)
    assert_close(stages.merge()(x), expected)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_transformers_model_matches_and_merges(family):
    model, tokens, task_ids = tiny_model(family, "eager"), some_tokens(3), torch.arange(3)
    plain, monitor = deepcopy(model), polymoe.Monitor(model, TASKS, exact=True)
    stages = in_stage(model, 2)
    assert_same_with_gradients(model(tokens).logits, plain_call(plain, model, tokens).logits, model)

    expected, name = plain_call(plain, model, tokens).logits, "model.layers.0.mlp.experts"
    with monitor.record(task_ids):
        losses_of(model(tokens).logits).sum().backward()
    gram = plain_gram(losses_of(expected), task_ids, list(trained(model.get_submodule(name)).values()), True)
    assert_close(monitor.finish().gram[name], gram, atol=1e-4 * gram.max().item(), rtol=1e-3)

    plain.load_state_dict(stages.merge().state_dict())
    assert_close(plain(tokens).logits, expected)


@pytest.mark.parametrize("dtype", ["autocast", "bf16"])
def test_in_16_bits_the_adapters_stay_wide(dtype):
    training = Training()
    model, x = training.run(range(5)).model, inputs(0)
    expected = plain_call(training.plain, model, x)
    for weight in (weight for name, weight in model.named_parameters() if dtype == "bf16" and "staged" not in name):
        weight.data = weight.data.bfloat16()
    model.zero_grad()
    with training.monitor.record(TASK_IDS):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "autocast"):
            found = model(x if dtype == "autocast" else x.bfloat16())
        losses_of(found.float()).sum().backward()
    assert found.dtype == torch.bfloat16
    assert (found - expected).abs().median() < 0.02
    squared_norm = sum(weight.grad.square().sum() for weight in trained(model.moe).values())
    assert training.monitor.finish().gram["moe"].sum().item() == pytest.approx(squared_norm.item(), rel=0.03)


def test_a_monitor_that_is_made_later_and_watches_every_module_follows_too():
    training = Training()
    training.monitor = polymoe.Monitor(training.model, TASKS, exact=True, watch=["*"], every=5)
    model = training.run(range(4)).model

    def assert_measured():
        expected = plain_gram(losses_of(model(inputs(0))), TASK_IDS, list(trained(model).values()))
        assert_close(training.update(0).gram[""], expected, atol=1e-5, rtol=1e-3)

    assert_measured()
    training.stages.merge()
    for step in range(4):
        training.update(step)
    assert_measured()


def test_a_layer_that_is_frozen_in_a_later_stage_shows_the_gradient_that_it_would_get():
    training = Training("biased").run(range(5))
    training.model.moe.requires_grad_(False)
    model = deepcopy(training.model).requires_grad_()
    in_use = [weight for name, weight in model.moe.named_parameters() if not re.search(r"(adapters|thetas)\.2", name)]
    expected = plain_gram(losses_of(plain_call(training.plain, model, inputs(5))), TASK_IDS, in_use)
    assert_close(training.update(5).gram["moe"], expected, atol=1e-5, rtol=1e-3)


def test_a_balancer_weighs_the_weights_of_the_stage():
    class Fixed(polymoe.BalanceMethod):
        def weights(self, situation):
            return torch.tensor([0.5, 2.0, -1.0])

    training = Training()
    balancer, model, x = polymoe.Balancer(training.monitor, Fixed()), training.run(range(5)).model, inputs(5)
    model.zero_grad()
    for weights in balancer.passes():
        with training.monitor.record(TASK_IDS):
            (weights[TASK_IDS] * losses_of(model(x))).sum().backward()
    loss = (Fixed().weights(None)[TASK_IDS] * losses_of(plain_call(training.plain, model, x))).sum()
    weights = list(trained(model).values())
    assert_close([weight.grad for weight in weights], list(torch.autograd.grad(loss, weights)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("steps", range(1, 8))
@pytest.mark.parametrize("order", [1, -1])
def test_resuming_is_exact_in_any_stage_and_order(steps, order):
    names = ["model", "optimizer", "schedule", "monitor", "stages"][::order]
    whole, resumed, file = Training().run(range(steps)), Training(seed=1), io.BytesIO()
    torch.save({name: getattr(whole, name).state_dict() for name in names}, file)
    for name, state in torch.load(io.BytesIO(file.getvalue())).items():
        getattr(resumed, name).load_state_dict(state)
    for training in (whole, resumed):
        training.run(range(steps, 9))
    for name in ("model", "monitor"):
        assert_close(getattr(resumed, name).state_dict(), getattr(whole, name).state_dict(), rtol=0, atol=0)
    assert json.loads(json.dumps(resumed.stages.state_dict())) == whole.stages.state_dict()


def test_the_weights_alone_decide_the_outputs_of_a_copy_or_a_loaded_model():
    training, loaded = Training(), Training(seed=1)
    target = deepcopy(training.model)
    model = training.run(range(6)).model
    loaded.model.load_state_dict(model.state_dict())
    for copy, weight in zip(target.state_dict().values(), model.state_dict().values(), strict=True):
        copy.copy_(weight)
    assert_close([target(inputs(0)), loaded.model(inputs(0))], [model(inputs(0))] * 2)
    with pytest.raises(polymoe.UserError, match="weights are from stage 2, and this is stage 0"):
        loaded.stages.step()
    assert_close(loaded.stages.merge()(inputs(0)), model(inputs(0)))


@pytest.mark.parametrize("layer", KINDS)
@pytest.mark.parametrize("steps", [1, 5])
def test_merging_leaves_the_model_as_it_was_built_with_all_that_it_learnt(layer, steps):
    training = Training(layer).run(range(steps))
    model, plain, x = training.model, training.plain, inputs(0)
    expected = model(x)
    plain.load_state_dict(training.stages.merge().state_dict())
    assert_close([model(x), plain(x)], [expected] * 2)
    assert repr(model) == repr(plain)
    assert not any(part._forward_pre_hooks for part in model.modules())
    assert training.optimizer.param_groups[0]["params"] == list(trained(model).values()) == list(model.parameters())
    gram = plain_gram(losses_of(model(x)), TASK_IDS, list(model.parameters()))
    assert_close(training.update(0).gram[""], gram, atol=1e-5, rtol=1e-3)


def test_merging_a_copy_leaves_the_original_in_its_stage():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    stages = in_stage(model, 2)
    expected, merged = model(x), deepcopy(stages).merge()
    assert type(merged[0]) is nn.Linear
    assert not merged[0]._forward_pre_hooks
    assert model[0]._forward_pre_hooks
    assert_close([merged(x), model(x)], [expected] * 2)


def test_pytorchs_transformer_uses_the_adapters_in_evaluation_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), 2)
    x, is_padding = torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[2], [4], [3]])
    in_stage(model, 2)
    expected = model(x, src_key_padding_mask=is_padding)
    with torch.no_grad():
        assert_close(model.eval()(x, src_key_padding_mask=is_padding), expected)


def test_a_tied_weight_gets_no_adapter_so_that_merging_cannot_change_its_other_use():
    model, tokens = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)), torch.arange(9)
    model[2].weight = model[0].weight
    stages = in_stage(model, 2)
    expected = model(tokens)
    assert {name[0] for name in trained(model)} == {"1"}
    assert_close(stages.merge()(tokens), expected)


def test_an_adapter_joins_the_group_of_its_weight_and_a_layer_that_does_not_train_gets_none():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[2].requires_grad_(False)
    groups = [{"params": model[n].named_parameters(str(n)), "lr": 0.1 + n} for n in range(3)]
    optimizer, state, before = torch.optim.Adam(groups), torch.get_rng_state(), deepcopy(model[2:].state_dict())
    stages = polymoe.Stages(model, TASKS, optimizer, max_steps=1)
    assert torch.equal(state, torch.get_rng_state())
    for number, group in enumerate(optimizer.param_groups):
        assert group["param_names"] == [name for name, _ in model[number].named_parameters(str(number))]
        assert group["params"] == list(model[number].parameters())
    for _ in range(3):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        stages.step()
    assert_close(stages.merge()[2:].state_dict(), before, rtol=0, atol=0)
    assert {name[0] for name in trained(model)} == set("013")
    assert [len(group["param_names"]) for group in optimizer.param_groups] == [2, 2, 2]
