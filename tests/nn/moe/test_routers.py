import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from polymoe import UserError
from polymoe.nn.moe import MoE, Routers
from tests.nn.moe.small import HIDDEN, LOSSES, Stack, assert_identical, assert_same, tokens, train_step


def test_the_state_dict_is_all_that_resuming_needs():
    model, batches = Stack(**LOSSES), [[(tokens(2, 9, seed=seed), {})] for seed in range(3)]
    routers = Routers(model)
    steps = [train_step(model, routers, batch) for batch in batches]
    resumed = Stack(**LOSSES)
    resumed.load_state_dict(steps[1]["state"])
    assert_identical(train_step(resumed, Routers(resumed), batches[2]), steps[2])


@pytest.mark.parametrize("in_place", [False, True])
def test_one_reduction_makes_every_rank_equal_one_process_even_if_a_layer_did_not_run(in_place):
    def run(calls, reduce=None):
        model = Stack(**LOSSES)
        routers = Routers(model, reduce)
        with routers.record():
            for block, seed in calls:
                model.blocks[block](tokens(5 + seed, seed=seed))
        return routers.finish(), model.state_dict()

    first, second, sent = [(0, 1), (1, 2)], [(0, 3)], []
    for calls in (first, second):
        run(calls, lambda local: sent.append(local.clone()))
    total = sum(sent)

    def reduce(local):
        if not in_place:
            return total
        local.copy_(total)
        return None

    assert len(sent) == 2
    assert_same(run(second, reduce), run(first + second))


def test_layers_are_averaged_and_so_are_several_calls_of_one():
    def loss(model, *inputs):
        routers = Routers(model)
        with routers.record():
            for x in inputs:
                model(x)
        return routers.loss()

    model, x = Stack(z_coefficient=1), tokens(12)
    first, second = model.blocks
    assert_same(loss(model, x), (loss(first, x) + loss(second, x + first(x))) / 2)
    assert_same(loss(model, x[:2], x[2:]), loss(model, x))


def test_a_skipped_step_and_a_failed_microbatch_leave_no_trace():
    model = Stack(**LOSSES)
    routers, before = Routers(model), copy.deepcopy(model.state_dict())
    with routers.record():
        model(tokens(7) * torch.nan)
    assert routers.finish(update=False)["blocks.0.0"]["tokens"] == 7

    def fail():
        with routers.record():
            model(tokens(7))
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    assert routers.finish()["blocks.0.0"] == {"tokens": 0}
    assert_identical(model.state_dict(), before)


def test_a_task_that_misses_a_step_keeps_its_shares():
    layer = MoE(HIDDEN, 6, 4, 2, experts_by_task=[[0, 1], [2, 3]])
    routers = Routers(layer)
    for task, count in ((0, 5), (1, 3)):
        with routers.record(torch.full((count,), task)):
            layer(tokens(count))
        routers.finish()
    assert layer.balance.previous_counts.tolist() == [[5, 5, 0, 0], [0, 0, 3, 3]]


def test_nothing_of_a_microbatch_outlives_its_loss():
    layer, alive = MoE(HIDDEN, 6, **LOSSES), []
    layer.router.register_forward_hook(lambda _, __, output: alive.append(weakref.ref(output[0])))
    routers = Routers(layer)
    layer(tokens(5))
    with routers.record():
        (layer(tokens(5)).sum() + routers.loss()).backward()
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_labels_fit_flattened_tokens_and_yield_to_the_layers_own():
    layer, x, mask = MoE(HIDDEN, 6), tokens(2, 3), torch.tensor([[1, 1, 0], [1, 0, 0]])
    with Routers(layer).record(mask=mask):
        assert layer(x.flatten(0, 1)).any(dim=-1).tolist() == mask.flatten().bool().tolist()
        assert layer(x, 1 - mask).any(dim=-1).tolist() == (mask == 0).tolist()


def test_a_loop_that_would_silently_not_balance_is_refused():
    with pytest.raises(UserError, match=r"no polymoe\.MoE in Linear"):
        Routers(nn.Linear(2, 2))
    with pytest.raises(UserError, match="nothing recorded"):
        Routers(Stack()).loss()
