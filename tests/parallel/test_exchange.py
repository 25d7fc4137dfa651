"""What is sent, and when."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import polymoe
from polymoe.kernels import cpu
from polymoe.parallel.exchange.overlap import KINDS
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import some_tokens, tiny_model
from tests.parallel.parity import HIDDEN, Net, net_batches, treacherous_exchanges


def split_layer(overlap="none", dropout=0.0, **options):
    """Also returns the same layer, whole."""
    layers = []
    for _ in range(2):
        torch.manual_seed(0)
        layers.append(polymoe.MoE(HIDDEN, **{"expert_size": 6, "num_experts": 8, "top_k": 3} | options))
    parallel = polymoe.parallelize(layers[0], experts=2, overlap=overlap, exchange_dropout=dropout)
    torch.manual_seed(1 + dist.get_rank())
    return *layers, parallel


def naive_experts(experts, x, expert_NK, weight_NK):
    y = torch.zeros_like(x)
    for token, choice in torch.nonzero((expert_NK >= 0) & (expert_NK < len(experts.down_proj))).tolist():
        gate, up = (experts.gate_up_proj[expert_NK[token, choice]] @ x[token]).chunk(2)
        y[token] += (
            weight_NK[token, choice] * experts.down_proj[expert_NK[token, choice]] @ (gate * gate.sigmoid() * up)
        )
    return y


def random_routing():
    layer, whole, _ = split_layer(list(KINDS))
    layer.double(), whole.double()
    for seed in range(12):
        choices = 1 + seed % 5
        tokens = int(torch.randint(9, ()))
        x, weight = (torch.randn(tokens, size, dtype=torch.float64, requires_grad=True) for size in (HIDDEN, choices))
        expert_NK, grad = torch.randint(-1, 10, (tokens, choices)), torch.randn(tokens, HIDDEN, dtype=torch.float64)
        with treacherous_exchanges() as events:
            y = layer.experts(x, expert_NK, weight)
            sent = sum(size[0] for kind, _, size in events[2:] if kind == "start" and size[1] == 2 * choices + 1)
            found = torch.autograd.grad(y, [x, weight, *layer.experts.parameters()], grad)
        reference = naive_experts(whole.experts, x, expert_NK, weight)
        inputs = [x, weight, *whole.experts.parameters()]
        expected = list(torch.autograd.grad((reference * grad).sum() + 0 * sum(t.sum() for t in inputs), inputs))
        for place in (2, 3):
            dist.all_reduce(total := expected[place].contiguous())
            expected[place] = total.chunk(2)[dist.get_rank()]
        torch.testing.assert_close([y, *found], [reference, *expected])
        assert sent == (expert_NK // 4 == 1 - dist.get_rank()).any(dim=1).sum()


def test_any_routing_equals_a_naive_loop_and_sends_a_token_to_a_rank_once():
    """With repeated and out-of-range ids, and with fewer tokens than chunks."""
    run_ranks(2, random_routing)


def timeline(run, modules=()):
    """What runs while tokens (not their counts) are in flight: for each call, in order, whether any are."""
    calls = []
    with treacherous_exchanges() as events:

        def note(name):
            flying = sum({"start": 1, "wait": -1}[kind] for kind, _, size in events if size[2].is_floating_point)
            calls.append((name, flying > 0))

        def noting(name, function):
            return lambda *args, **options: (note(name), function(*args, **options))[1]

        for module in modules:
            module.register_forward_hook(lambda *_: note("module"))
            module.weight.register_hook(lambda _: note("module backward"))
        names = ("forward", "backward", "multiply")
        with mock.patch.multiple(cpu, **{name: noting(name, getattr(cpu, name)) for name in names}):
            run()
    return calls


def hidden_work():
    found = {}
    for overlap in ("none", "shared", "chunks", "weights"):
        layer, _, _ = split_layer(overlap, shared_expert_size=4)
        x = torch.randn(8, HIDDEN, requires_grad=True)
        found[overlap] = timeline(lambda: layer(x).sum().backward(), [layer.shared_expert.up_proj])  # noqa: B023
    net = Net(layers=2)
    parallel, batches = polymoe.parallelize(net, experts=2, overlap="paired"), net_batches(0, 0, [5])[:2]
    found["paired"] = timeline(lambda: parallel.backward(lambda b: net(*b), batches), [net.layers[1].mix])
    for family in ("qwen2_moe", "deepseek_v3", "granitemoeshared", "ernie4_5_moe"):
        model = tiny_model(family)
        polymoe.parallelize(model, experts=2, overlap="shared")
        shared = [
            m for name, m in model.named_modules() if isinstance(m, nn.Linear) and "shared" in name.split(".")[-2:][0]
        ]
        calls = timeline(lambda: model(some_tokens()).logits.sum().backward(), shared)  # noqa: B023
        found[family] = {call for call in calls if call[0].startswith("module")}
    return found


def test_each_kind_of_overlap_runs_its_work_while_tokens_are_in_flight():
    found, _ = run_ranks(2, hidden_work)
    assert not any(is_hidden for _, is_hidden in found["none"])
    shared = {("module", True), ("module backward", True)}
    assert set(found["shared"]) == shared | {("forward", False), ("backward", False)}
    assert [call for call in found["chunks"] if call[1]] == [("forward", True)] * 2 + [("backward", True)] * 2
    assert [call for call in found["weights"] if call[1]] == [("multiply", True)] * 2
    first, paired, last = found["paired"][:3], found["paired"][3:9], found["paired"][9:]
    turns = ["forward", "backward", "module", "module backward", "forward", "backward"]
    assert paired == [(name, True) for name in turns]
    assert not any(is_hidden for _, is_hidden in first + last)
    for family in ("qwen2_moe", "deepseek_v3", "granitemoeshared", "ernie4_5_moe"):
        assert found[family] == shared, family


def multiplied_while_counting():
    net, found, multiply = Net(layers=2), [], cpu.multiply
    parallel = polymoe.parallelize(net, experts=2, overlap=["paired", "weights"])
    with treacherous_exchanges() as events:

        def noting(*args, **options):
            found.append(events[-1][0] == "start" and events[-1][2][2] == torch.int64)
            multiply(*args, **options)

        with mock.patch.object(cpu, "multiply", noting):
            parallel.backward(lambda batch: net(*batch), net_batches(0, 0, [5])[:2])
    return found


def test_a_paired_forward_pass_multiplies_the_weight_gradients_while_it_waits_for_the_counts():
    """That is for one layer's two weights. The other layer has no forward pass left beside it."""
    assert run_ranks(2, multiplied_while_counting) == [[True] * 2 + [False] * 6] * 2


def kept_for_backward(overlap):
    layer, _, _ = split_layer(overlap, num_experts=6, top_k=6)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (saved.append(tensor), tensor.detach())[1], lambda t: t
    ):
        y = layer(torch.randn(50, HIDDEN, requires_grad=True))
    rows = {tuple(tensor.shape): tensor.untyped_storage().nbytes() for tensor in saved}
    y.sum().backward()
    return rows


def memory():
    kept, resent = kept_for_backward("none"), kept_for_backward("resend")
    assert kept[100, HIDDEN] == 100 * HIDDEN * 4
    assert resent[100, HIDDEN] == 0
    assert (300, 12) in kept  # of the 600 choices that come with the tokens, those for this rank's experts


def test_a_rank_keeps_only_its_own_choices_and_with_resend_no_received_tokens():
    run_ranks(2, memory)


def options():
    layer, whole, _ = split_layer()
    x = torch.randn(20, HIDDEN)
    with torch.autocast("cpu", torch.bfloat16), treacherous_exchanges() as events:
        torch.testing.assert_close(layer(x), whole(x), rtol=0.02, atol=0.01)
    assert {size[2] for _, _, size in events if size[1] == HIDDEN} == {torch.bfloat16}

    for sizes in ((7, 3), (7, 0)):  # capacity comes from a rank's own tokens
        layer, whole, _ = split_layer("auto", capacity_factor=0.5)
        x = torch.randn(sizes[dist.get_rank()], HIDDEN, requires_grad=True)
        found, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (layer(x), whole(x)))
        torch.testing.assert_close(found, expected)

    layer, whole, parallel = split_layer(dropout=0.5)
    x, dropped = torch.randn(20, HIDDEN), []
    _, weight_NK, expert_NK, _ = whole.router(x)
    at_home = naive_experts(whole.experts, x, expert_NK % 4 + 4 * dist.get_rank(), weight_NK)
    for _ in range(20):
        with treacherous_exchanges() as events:
            y = layer.train()(x)
        dropped.append(not events)
        torch.testing.assert_close(y, whole(x) if events else at_home)
        torch.testing.assert_close(layer.eval()(x), whole(x))
        parallel.finish()
    return dropped


def test_autocast_capacity_and_exchange_dropout():
    first, second = run_ranks(2, options)
    assert first == second
    assert 4 < sum(first) < 16


def messages_in_lockstep():
    net, (batch, *_) = Net(), net_batches(0, 0)
    parallel = polymoe.parallelize(net, experts=2)
    lockstep, spy = parallel.in_lockstep(idle=lambda: net(*batch)), mock.Mock(wraps=dist.all_reduce)
    with torch.no_grad(), treacherous_exchanges() as events, mock.patch.object(dist, "all_reduce", spy), lockstep:
        for _ in range(1 + 2 * dist.get_rank()):
            net(*batch)
    return spy.call_count, sum(kind == "start" and not size[2].is_floating_point for kind, _, size in events)


def test_ranks_with_unequal_work_keep_in_step_by_the_counts_alone():
    """Three passes of two layers, and one message that ends them."""
    assert run_ranks(2, messages_in_lockstep) == [(0, 7)] * 2


def mistakes():
    net, rank = Net(), dist.get_rank()
    parallel, batches = polymoe.parallelize(net, experts=2), net_batches(0, 0, [5])
    with pytest.raises(polymoe.UserError, match="the ranks have 1 to 2 microbatches"):
        parallel.backward(lambda batch: net(*batch), batches[: 1 + rank])
    with pytest.raises(polymoe.UserError, match="another rank is in another layer"):
        net.layers[rank](batches[0][0])
    with pytest.raises(polymoe.UserError, match="spread over the ranks already"):
        polymoe.parallelize(net)
    with pytest.raises(polymoe.UserError, match=r"does not divide the 5 experts of layers\.0\.moe\.experts"):
        polymoe.parallelize(Net(num_experts=5), experts=2)
    with pytest.raises(polymoe.UserError, match="Linear has no experts"):
        polymoe.parallelize(nn.Linear(2, 2), experts=2)
    with pytest.raises(polymoe.UserError, match="only a part of the adapters"):
        (
            polymoe.parallelize(model := polymoe.add_lora(tiny_model("mixtral")), experts=2),
            polymoe.save_lora(model, "unused"),
        )

    with pytest.raises(polymoe.UserError, match="Call add_lora before parallelize"):
        polymoe.parallelize(model := tiny_model("mixtral")), polymoe.add_lora(model)
    assert polymoe.add_lora(copy.deepcopy(model))
    with pytest.raises(polymoe.UserError, match="cannot be copied or pickled"):
        copy.deepcopy(net)
    with pytest.raises(polymoe.UserError, match="experts of other tasks"):
        split_layer(dropout=0.1, experts_by_task=[[0, 1, 2, 3], [4, 5, 6, 7]])
    layer, whole, _ = split_layer("resend")
    x = torch.randn(5, HIDDEN, requires_grad=True) * 1
    _, weight_NK, expert_NK, _ = whole.router(x.detach().clone())
    y = layer.experts(x, weight_NK=weight_NK, expert_NK=expert_NK)
    torch.testing.assert_close(y, whole(x))
    with pytest.raises(polymoe.UserError, match="changed in place"):
        x.add_(y).sum().backward()

    def with_a_reference_pass(batch):
        return teacher(*batch) + torch.no_grad()(teacher)(*batch)

    polymoe.parallelize(teacher := Net(), experts=2, overlap="paired").backward(with_a_reference_pass, batches)

    recomputing = Net(recompute=True)
    with pytest.raises(polymoe.UserError, match="'paired' cannot work with recomputation"):
        polymoe.parallelize(recomputing, experts=2, overlap="paired").backward(lambda b: recomputing(*b), batches)

    def fail(*_):
        raise KeyError("from the user's code")

    def failing_backward(batch):
        batch[0].requires_grad_().register_hook(fail)
        return net(*batch)

    for loss_of in (lambda batch: net(*batch) if batch is batches[0] else fail(net(*batch)), failing_backward):
        with pytest.raises(KeyError, match="from the user's code"):
            parallel.backward(loss_of, batches)


def test_mistakes_are_named_on_every_rank_and_a_paired_pass_raises_its_own_error():
    run_ranks(2, mistakes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"experts": 2}, "does not divide the number of ranks, 1"),
        ({"overlap": "chunk"}, "Did you mean 'chunks'"),
        ({"overlap": ["none", "shared"]}, "Give it alone"),
        ({"overlap": "paired", "shard": True}, "'paired' cannot work with sharding"),
        ({"exchange_dropout": 2}, "Give a probability"),
    ],
)
def test_settings_that_cannot_work_say_so(settings, message):
    with pytest.raises(polymoe.UserError, match=message):
        polymoe.parallelize(Net(), **settings)
