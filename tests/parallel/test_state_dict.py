"""Clipping, checkpoints and loading, in which each weight must count once wherever it lives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import polymoe
from polymoe.config import ModelConfig
from polymoe.models import loading, pretrained
from polymoe.models.architecture import load_architecture
from polymoe.models.fingerprints import frozen_fingerprint
from polymoe.nn.block import find_blocks
from polymoe.nn.local_experts import split_weights
from polymoe.parallel.gradients import local_part
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import MOE_FAMILIES, tiny_model
from tests.parallel.parity import Net, net_batches, whole


def clipped(shard):
    layer = polymoe.MoE(4, 4, 2, 1)
    parallel, rank = polymoe.parallelize(layer, experts=2, shard=shard), dist.get_rank()
    # FSDP has summed a sharded gradient before `finish`, and the first rank has its first row.
    router = [12.0, 0.0] if shard else [5.0, 7.0]
    values = {"experts.down_proj": [3.0, 4.0][rank], "router.weight": router[rank]}
    weights = [layer.get_parameter(name) for name in values]
    for weight, value in zip(weights, values.values(), strict=True):
        weight.grad = torch.zeros_like(weight)
        local_part(weight.grad).view(-1)[0] = value
    if shard:
        parallel.sharding.used.update(values)
    return parallel.finish(max_norm=6.5).item(), *(whole(weight.grad).sum().item() for weight in weights)


@pytest.mark.parametrize("shard", [False, True])
def test_clipping_does_not_depend_on_where_experts_live(shard):
    assert run_ranks(2, clipped, shard) == [pytest.approx((13, 1.5, 6)), pytest.approx((13, 2, 6))]


def test_without_a_process_group_it_is_a_plain_loop():
    nets = []
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(Net())
    parallel = polymoe.parallelize(nets[0], shard=True)
    parallel.backward(lambda batch: nets[0](*batch), net_batches(0, 0))
    for batch in net_batches(0, 0):
        nets[1](*batch).backward()
    assert parallel.finish(0.5) == torch.nn.utils.clip_grad_norm_(nets[1].parameters(), 0.5) > 0.5
    torch.testing.assert_close(*([weight.grad for weight in net.parameters()] for net in nets))


def trained(seed, **settings):
    torch.manual_seed(seed)
    net = Net(layers=1, num_experts=4, expert_bias=True)
    parallel = polymoe.parallelize(net, **settings)
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    parallel.backward(lambda batch: net(*batch), [(net_batches(0, 0)[0][0], head) for head in range(3)])
    parallel.finish(1.0)
    optimizer.step()
    return net, parallel, optimizer


def gathered(state):
    return {name: whole(tensor).clone() for name, tensor in state.items()}


def save(folder, **settings):
    net, parallel, optimizer = trained(0, **settings)
    dcp.save(parallel.state_dict(optimizer), checkpoint_id=folder)
    state = gathered(parallel.state_dict(optimizer))
    full = get_model_state_dict(net, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(full, {name: state[f"model.{name}"] for name in full})
    other, _, _ = trained(1, **settings)
    other.load_state_dict(net.state_dict() if settings["shard"] else full)
    torch.testing.assert_close(gathered(other.state_dict()), full)
    other, _, _ = trained(1, **settings)
    other.load_state_dict(net.state_dict())
    torch.testing.assert_close(gathered(other.state_dict()), full)
    return state


def load(folder, **settings):
    _, parallel, optimizer = trained(1, **settings)
    dcp.load(parallel.state_dict(optimizer), checkpoint_id=folder)
    return gathered(parallel.state_dict(optimizer))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("shard", [False, True])
def test_distinct_experts_and_their_moments_load_on_other_ranks(tmp_path, shard):
    saved, _ = run_ranks(2, save, tmp_path, experts=2, shard=shard)
    moments = saved["optimizer.layers.0.moe.experts.down_proj.exp_avg"]
    assert len(moments.flatten(1).unique(dim=0)) == 4
    for found in (load(tmp_path), run_ranks(4, load, tmp_path, experts=2 if shard else 4, shard=shard)[3]):
        torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_ranks_that_were_seeded_differently_start_from_the_first_ones_weights():
    first, second = run_ranks(2, differently_seeded)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def differently_seeded():
    torch.manual_seed(dist.get_rank())
    polymoe.parallelize(net := Net())
    return net.state_dict()


def one_value_apart():
    net = Net()
    for name, buffer in {"empty": torch.ones(0), "flag": torch.tensor(True), "turned": torch.eye(3, 2).T}.items():
        net.register_buffer(name, buffer)
    changed = net.layers[1].moe.experts.down_proj.detach()
    changed[-1, -1, -1] = 1 + dist.get_rank() * 2**-23
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        polymoe.parallelize(net)
    net.empty.resize_(3)
    return [call.args[0].shape for call in broadcast.call_args_list], changed[-1, -1, -1].item()


def test_only_the_weights_that_differ_are_broadcast():
    assert run_ranks(2, one_value_apart) == [([(8, 8, 6)], 1)] * 2


def load_share(folder, part):
    settings = ModelConfig(path=str(folder), lora={"rank": 2})
    return loading.load_model(settings, load_architecture(settings), dtype=torch.float32, seed=0, part=part)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_a_rank_reads_only_its_own_experts_and_gets_the_same_adapters(family, tmp_path, monkeypatch):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="20KB")
    model, read, read_share = load_share(tmp_path, (0, 1)), {}, pretrained._read_local_experts
    monkeypatch.setattr(pretrained, "_read_local_experts", lambda *args: read.update(read_share(*args)) or dict(read))
    half = load_share(tmp_path, (1, 2))
    split = {f"{b.experts.name}.{name}" for b in find_blocks(model) for name in split_weights(b.experts.module)}
    expected = {name: tensor[2:] if name in split else tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(half.state_dict(), expected, rtol=0, atol=0)
    assert 0 < sum(map(torch.numel, read.values())) <= sum(t.numel() for n, t in expected.items() if ".lora." not in n)
    assert [block.num_experts for block in find_blocks(half)] == [4] * len(find_blocks(model))


def fingerprint(folder):
    return frozen_fingerprint(load_share(folder, (dist.get_rank(), 2)))


def test_the_fingerprint_of_a_base_does_not_depend_on_the_ranks(tmp_path):
    tiny_model("gpt_oss", intermediate_size=13).save_pretrained(tmp_path)
    assert run_ranks(2, fingerprint, tmp_path) == [frozen_fingerprint(load_share(tmp_path, (0, 1)))] * 2


def save_spread(folder):
    for name, settings in {"split": {"experts": 2}, "sharded": {"shard": True}}.items():
        own_settings = ModelConfig(path=str(folder / "dense"), upcycle={"experts": 4})
        own = loading.load_model(own_settings, load_architecture(own_settings), dtype=torch.float32, seed=0)
        for model in (own, polymoe.load(folder / "moe")):
            polymoe.parallelize(model, **settings)
            full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            # The format for polymoe's own layers is written from the model itself.
            for state in (None, model.state_dict(), *[full] * (model is own)):
                with pytest.raises(polymoe.UserError, match="only a part of the weights"):
                    model.save_pretrained(folder / "partial", state_dict=state)
        model.save_pretrained(folder / name, state_dict=full)
    polymoe.parallelize(replicated := polymoe.load(folder / "moe"))
    replicated.save_pretrained(folder / "replicated")


def test_save_pretrained_writes_the_whole_model_or_nothing(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    (model := tiny_model("mixtral")).save_pretrained(tmp_path / "moe")
    run_ranks(2, save_spread, tmp_path)
    assert not (tmp_path / "partial").exists()
    for name in ("split", "sharded", "replicated"):
        torch.testing.assert_close(polymoe.load(tmp_path / name).state_dict(), model.state_dict(), rtol=0, atol=0)
