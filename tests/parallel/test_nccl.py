"""Ranks on real GPUs. The slow cases without one run the same code, so that it stays right."""

from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor

import polymoe
from polymoe.models.language_model import LanguageModel
from polymoe.parallel.exchange.exchange import Savings
from polymoe.parallel.exchange.overlap import KINDS
from polymoe.parallel.gradients import is_sharded, local_part
from polymoe.parallel.sharding import Sharding
from polymoe.parallel.splitting import split_experts
from polymoe.parallel.units import ShardingPolicy
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.launch import launch
from tests.helpers.simulated import DEVICE, on_simulated_ranks
from tests.helpers.tiny import some_tokens, tiny_model
from tests.parallel.parity import Net, net_batches

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TIMEOUT = timedelta(seconds=120)


class Insistent(Ranks):
    """A group of one rank would skip its collectives. This one runs them."""

    def exchange(self, *args):
        with mock.patch.object(self, "size", 2):
            return super().exchange(*args)

    def _in_place(self, *args):
        with mock.patch.object(self, "size", 2):
            return super()._in_place(*args)


def check_collectives(device):
    """Also on a group that NCCL splits off, as the mesh's are, and beside one like that which saves checkpoints."""
    size, rank = dist.get_world_size(), dist.get_rank()
    split_off, _ = dist.new_subgroups_by_enumeration([list(range(size))], TIMEOUT)
    for ranks in (Insistent(dist.group.WORLD), Insistent(split_off)):
        for place in (device, "cpu"):
            own = partial(torch.full, (3,), rank + 1.0, device=place)
            found = ranks.sum(own()), ranks.max(own(), "a maximum"), ranks.copy_first(own(), "a copy")
            assert [part.tolist() for part in found] == [[value] * 3 for value in (size * (size + 1) / 2, size, 1)]
    saving = dist.new_group(backend="gloo", timeout=TIMEOUT)
    assert Insistent(saving).sum(torch.ones(1)).item() == size
    dist.destroy_process_group(saving)


def spread(model, device, split, shard, overlap):
    """`parallelize` leaves the model of a lone rank as it is, so that one gets its exchanges and its units here."""
    size = dist.get_world_size()
    parallel = polymoe.parallelize(model, size if split else 1, shard=shard, overlap=overlap, device=device)
    if size == 1 and split:
        ranks, savings = Insistent(dist.group.WORLD), Savings(lambda: False, fp8_dispatch=False)
        parallel._exchanges = split_experts(model, ranks, parallel.overlap, savings, ())
    if size == 1 and shard:
        parallel.sharding = Sharding(model, parallel.mesh, device, ())
    return parallel


def assert_close(found, expected, tolerance, name):
    assert (found.float() - expected.float()).norm() <= tolerance * expected.float().norm() + 1e-6, name


def check_step(device, split, shard, bf16=False, overlap="auto"):
    """Compares the losses, each rank's part of every gradient, and an evaluation of unequal length with one process."""
    nets, rank, tolerance = [], dist.get_rank(), 5e-2 if bf16 else 1e-4
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(Net(layers=1 if bf16 else 2, expert_size=16))  # rounding would change a second layer's choices
    whole, net = nets[0].to(device), nets[1]
    ShardingPolicy(casts_experts=bf16, groups_by_mesh=bf16).attach(net)
    parallel, losses = spread(net, device, split, shard, overlap), {whole: [], net: []}

    def loss_of(model, batch):
        with torch.autocast(device.type, torch.bfloat16) if bf16 else nullcontext():
            loss = model(batch[0].to(device), batch[1]).float()
        losses[model].append(loss.detach())
        return loss

    for other in range(dist.get_world_size()):
        for batch in net_batches(0, other):
            loss_of(whole, batch).backward()
    parallel.backward(partial(loss_of, net), net_batches(0, rank))
    parallel.finish()
    assert_close(torch.stack(losses[net]), torch.stack(losses[whole][3 * rank : 3 * rank + 3]), tolerance, "losses")
    for name, weight in parallel.named_parameters().items():
        expected = whole.get_parameter(name).grad
        assert (weight.grad is None) == (expected is None), name
        if expected is not None:
            expected = expected if expected.shape == weight.shape else expected.chunk(2)[rank]
            if is_sharded(weight):
                expected = distribute_tensor(expected, weight.device_mesh, weight.placements, src_data_rank=None)
            assert_close(local_part(weight.grad), local_part(expected), tolerance, name)

    batch = net_batches(0, 0)[0]
    with torch.no_grad(), parallel.in_lockstep(idle=lambda: loss_of(net, batch)):
        found = [loss_of(net, batch) for _ in range(1 + 2 * rank)]
    assert_close(found[-1], losses[whole][0], tolerance, "evaluation")


def check_probes(device):
    """The model is still on the host while it is probed."""
    model = LanguageModel(tiny_model("qwen2_moe"), device=device, shard=True)
    assert (model.can_pack, model.choices_per_token, len(model.score_functions)) == (True, 2, 2)
    tokens, positions = some_tokens(1), torch.arange(11)[None]
    with torch.no_grad():
        expected = tiny_model("qwen2_moe", "eager").model(tokens)[0]
        assert_close(model.hidden(tokens.to(device), positions.to(device)).cpu(), expected, 1e-3, "hidden states")


def check_all(kind, shards=(False, True)):
    device = torch.zeros(1, device=kind).device
    check_collectives(device)
    if False in shards:
        for overlap in ("none", list(KINDS)):
            check_step(device, split=True, shard=False, overlap=overlap)
        check_step(device, split=True, shard=False, bf16=True)
    if True in shards:
        for split in (False, True):
            for bf16 in (False, True):
                check_step(device, split, shard=True, bf16=bf16)
        check_probes(device)
    return dist.get_backend_config(), dist.group.WORLD.bound_device_id


def launched(function, ranks, devices):
    """The ranks are spawned, since CUDA does not survive a fork."""
    return launch(partial(_as_texts, function), ranks, devices=devices, timeout=TIMEOUT)


def _as_texts(function):
    return [str(part) for part in function()]


@needs_gpu
def test_cuda_ranks_on_nccl_match_one_process():
    found = launched(partial(check_all, "cuda"), min(torch.cuda.device_count(), 2), "cuda")
    assert found == ["cpu:gloo,cuda:nccl", "cuda:0"]


@needs_gpu
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_that_share_a_cuda_device_through_gloo_match_one_process(shard):
    """NCCL refuses that. With one GPU, it is the only way for tokens and gradients on it to change ranks."""
    launched(partial(check_all, "cuda", [shard]), 2, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_same_checks_pass_on_a_cpu(ranks):
    launched(partial(check_all, "cpu"), ranks, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_same_checks_pass_on_a_simulated_device(ranks):
    on_simulated_ranks(ranks, check_all, DEVICE)
