"""What FSDP holds and gathers."""

import weakref
from functools import partial
from unittest import mock

import torch

import polymoe
from polymoe.parallel import sharding
from polymoe.parallel.gradients import is_sharded
from polymoe.parallel.units import ShardingPolicy
from tests.helpers.ranks import run_ranks
from tests.parallel.parity import Net, assert_parity


def whole_weights_left(experts):
    """Counts, as each unit is sharded, the whole weights of earlier ones that are still alive."""
    net, real, counts = Net(layers=3), sharding.fully_shard, []
    originals = [weakref.ref(weight) for weight in net.parameters()]

    def fully_shard(unit, **options):
        counts.append(
            sum(weight() is not None for weight in originals) - sum(not is_sharded(w) for w in net.parameters())
        )
        real(unit, **options)

    with mock.patch.object(sharding, "fully_shard", fully_shard):
        polymoe.parallelize(net, experts, shard=True)
    return counts


def test_the_device_never_holds_more_than_one_whole_unit():
    assert run_ranks(2, whole_weights_left, 1) == [[0] * 4] * 2
    assert run_ranks(2, whole_weights_left, 2) == [[0] * 7] * 2


def net_with(policy, **options):
    policy.attach(net := Net(**options))
    return net


def on_one_rank_each():
    net = assert_parity(partial(net_with, ShardingPolicy(groups_by_mesh=True)), experts=2, shard=True)
    return {name.split(".")[-2] for name, weight in net.named_parameters() if not is_sharded(weight)}


def test_experts_that_one_rank_holds_are_not_sharded_over_it():
    assert run_ranks(2, on_one_rank_each) == [{"experts"}] * 2


def loss_in_bf16(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(*batch).float()


def gathered_in_bf16():
    build = partial(net_with, ShardingPolicy(casts_experts=True), layers=1, backend="loop", expert_bias=True)
    net = assert_parity(build, loss_of=loss_in_bf16, shard=True)
    moe, seen = net.layers[0].moe, []
    for part in (moe.experts, moe.router):
        part.register_forward_pre_hook(lambda module, _: seen.append({w.dtype for w in module.parameters()}))
    loss_in_bf16(net, (torch.ones(2, 8), 0)).backward()
    return seen, {weight.grad.dtype for weight in moe.parameters()}


def test_experts_are_gathered_in_bf16_with_the_result_of_one_process():
    """With empty microbatches too. The router computes in fp32, and all gradients are summed in it."""
    assert run_ranks(2, gathered_in_bf16) == [([{torch.float32}, {torch.bfloat16}], {torch.float32})] * 2
