"""Faults that comparable layers have had."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from polymoe import UserError
from polymoe.nn.moe import MoE, Routers
from tests.nn.moe.small import HIDDEN, LOSSES, Stack, assert_identical, assert_same, tokens, train_step

SCOPES = ["step", "microbatch", "example"]


def train(model, microbatches, steps=3):
    routers = Routers(model)
    return [train_step(model, routers, microbatches) for _ in range(steps)]


def with_router(rows, top_k, **options):
    weight = torch.as_tensor(rows, dtype=torch.float32)
    layer = MoE(weight.shape[1], 4, len(weight), top_k, **options)
    layer.router.weight.data.copy_(weight)
    return layer


@pytest.mark.parametrize("scope", SCOPES)
def test_twenty_more_pads_change_no_loss_count_or_gradient(scope):
    options = LOSSES | {"balance_scope": scope, "capacity_factor": 0.8, "shared_expert_size": 4, "expert_bias": True}
    x = tokens(2, 9)
    padded = torch.cat([torch.full((2, 10, HIDDEN), torch.nan), x.detach()], dim=1)
    labels = {"mask": torch.arange(19).expand(2, -1) >= 10}

    def model():
        return Stack(lambda block, x: block[0](x), **options)

    assert_same(train(model(), [(padded, labels)]), train(model(), [(x, {})]))


@pytest.mark.parametrize("scope", SCOPES)
def test_one_microbatch_once_and_four_times_gives_equal_router_gradients_that_follow_the_loss_scale(scope):
    def gradient(times, scale=1):
        model, x = Stack(balance_scope=scope), tokens(2, 9)
        routers = Routers(model)
        for _ in range(2):  # the first step has no shares to go by
            model.zero_grad()
            for _ in range(times):
                with routers.record():
                    model(x)
                (routers.loss(18 * times) * scale).backward()
            routers.finish()
        return model.blocks[0][0].router.weight.grad

    assert gradient(1).abs().max() > 1e-5
    torch.testing.assert_close(gradient(4), gradient(1), rtol=1e-4, atol=1e-9)
    torch.testing.assert_close(gradient(1, scale=1024), 1024 * gradient(1))


@pytest.mark.parametrize("scope", ["step", "example"])
def test_uneven_microbatches_train_like_one(scope):
    options = LOSSES | {"balance_scope": scope, "experts_by_task": [[0, 1, 2], [1, 2, 3]]}
    x, tasks, mask = tokens(6, 5), torch.tensor([0, 0, 1, 0, 1, 1]), torch.rand(6, 5) < 0.7
    mask[1] = False

    def split(*rows):
        return [(x[part], {"task_ids": tasks[part], "mask": mask[part]}) for part in rows]

    whole = train(Stack(**options), split(slice(6)))
    assert_same(train(Stack(**options), split(slice(1), slice(1, 2), slice(2, 6))), whole)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("scope", SCOPES)
def test_the_balance_loss_is_one_when_uniform_at_any_k_and_four_when_collapsed(scope, scores):
    def losses(layer):
        routers = Routers(layer)
        for _ in range(2):
            with routers.record():
                layer(torch.ones(2, 3, 1))
            loss, logged = routers.loss().item(), routers.finish()[""]["balance_loss"]
        return loss, logged

    options = {"balance_coefficient": 1, "balance_scope": scope, "scores": scores}
    for top_k in (1, 2, 4):
        assert losses(with_router(torch.zeros(4, 1), top_k, **options)) == pytest.approx((1, 1))
    rest = 0 if scores == "softmax" else -20
    assert losses(with_router([[20], [rest], [rest], [rest]], 1, **options)) == pytest.approx((4, 4))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["option", "checkpoint", "both", "reentrant"])
def test_recomputation_gives_identical_logs_bias_and_gradients(kind, tied):
    options = LOSSES | {"capacity_factor": 1.0, "batch_priority": True, "shared_expert_size": 4}
    if kind == "reentrant":
        options |= {"balance_coefficient": 0, "z_coefficient": 0, "orthogonality_coefficient": 0}
    wrap = {} if kind == "option" else {"wrap": partial(checkpoint, use_reentrant=kind == "reentrant")}
    models = Stack(**options), Stack(**options, **wrap, recompute=kind in ("option", "both"))
    for model in models if tied else ():
        for block in model.blocks:
            block[0].router.weight.data.fill_(0.1)
    calls = []
    models[1].blocks[0][0].experts.register_forward_pre_hook(lambda *_: calls.append(1))

    plain, recomputed = (train(model, [(tokens(2, 9), {"mask": tokens(2, 9)[..., 0] < 1})]) for model in models)
    assert len(calls) >= 2 * len(recomputed)
    # A reentrant checkpoint sums an input's gradients in another order.
    (assert_same if kind == "reentrant" else assert_identical)(recomputed, plain)


def test_a_reentrant_checkpoint_is_refused_rather_than_losing_the_losses():
    with pytest.raises(UserError, match=r"blocks\.0\.0 ran without gradients.*use_reentrant=False"):
        train(Stack(partial(checkpoint, use_reentrant=True)), [(tokens(2, 9), {})])


@pytest.mark.parametrize("how", ["autocast", "cast"])
def test_the_router_tells_apart_what_bf16_cannot(how):
    for rows in ([[1, 0], [1, 2**-10]], [[1, 2**-10], [1, 0]]):
        layer, x, chosen = with_router(rows, 1), torch.ones(1, 2), []
        if how == "cast":
            layer, x = layer.bfloat16(), x.bfloat16()
        layer.experts.register_forward_pre_hook(lambda _, inputs, chosen=chosen: chosen.append(inputs[1].item()))
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            assert layer(x).dtype == x.dtype
        assert rows[chosen[0]] == [1, 2**-10]


def test_counts_stay_exact_under_autocast():
    layer = with_router([[1], [0]], 1)
    routers = Routers(layer)
    with routers.record(), torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(1001, 1))
        assert routers.loss().dtype == torch.float32
    routers.finish()
    assert layer.balance.previous_counts.tolist() == [[1001, 0]]


def test_the_correction_bias_moves_in_fp32_in_a_bf16_model_and_survives_a_reload():
    layer = with_router([[0], [0]], 1, correction_bias=True)
    layer.router.correction_bias.copy_(torch.tensor([8.0, 20.001]))
    routers = Routers(layer.to(torch.bfloat16))
    for _ in range(100):
        with routers.record():
            layer(torch.ones(1, 1, dtype=torch.bfloat16))
        routers.finish()
    reloaded = with_router([[0], [0]], 1, correction_bias=True).bfloat16()
    reloaded.load_state_dict(layer.state_dict())
    assert reloaded.router.correction_bias.tolist() == pytest.approx([8.1, 19.901], abs=2e-4)


@pytest.mark.parametrize("how", ["eval", "no_grad", "unrecorded"])
def test_evaluating_every_step_or_never_gives_identical_training(how):
    model, batch = Stack(**LOSSES), [(tokens(2, 9), {})]
    expected, routers = train(copy.deepcopy(model), batch), Routers(model)
    for step in expected:
        model.train(how != "eval")
        if how == "unrecorded":
            model(tokens(3, 4, seed=2))
        else:
            with torch.set_grad_enabled(how != "no_grad"), routers.record(mask=torch.ones(3, 4)):
                model(tokens(3, 4, seed=2))
                assert routers.loss() == 0
        assert_identical(train_step(model.train(), routers, batch), step)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_a_top_1_router_learns_from_the_task_alone_and_renormalising_it_is_refused(scores):
    layer = MoE(HIDDEN, 6, 4, 1, scores=scores, balance_coefficient=0)
    layer(tokens(20)).square().sum().backward()
    assert layer.router.weight.grad.abs().max() > 1e-3
    with pytest.raises(UserError, match="cannot learn"):
        MoE(HIDDEN, 6, 4, 1, scores=scores, normalize=True)
