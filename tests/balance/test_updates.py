"""Gram-based updates against TorchJD on an explicit Jacobian."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import polymoe
from tests.balance.oracle import (
    AGGREGATORS,
    WIDTH,
    assert_update,
    balanced_step,
    examples,
    expected_update,
    gradients,
    jacobians,
    net,
    split,
)
from tests.helpers.ranks import run_ranks
from tests.helpers.tiny import randomize, tiny_model
from tests.monitor.oracle import TASKS, Text
from tests.parallel.parity import whole


def reference(batch, method, per_expert=False, **options):
    model = net(**options).double()
    return expected_update(model, jacobians(model, model(*batch[:2]), batch[2]), method, per_expert)


def balanced(model, microbatches, method, per_expert=False, **options):
    monitor = polymoe.Monitor(model, TASKS, **{"exact": True} | options)
    balancer = polymoe.Balancer(monitor, method, per_expert=per_expert)
    passes = balanced_step(model, monitor, balancer, microbatches)
    return passes, balancer, monitor.finish()


@pytest.mark.parametrize("task_ids", [(0, 1, 2, 0, 1, 2, 1, 0), (0, 2, 2, 0), (1, 1)], ids=["all", "absent", "lone"])
@pytest.mark.parametrize("per_expert", [False, True])
@pytest.mark.parametrize("method", AGGREGATORS)
def test_one_pass_equals_torchjd(method, per_expert, task_ids):
    batch, model = examples(task_ids), net()
    passes, balancer, _ = balanced(model, split(batch, 3), method, per_expert, every=0)
    assert (passes, model.unused.weight.grad) == (1, None)
    assert list(balancer.weights) == [TASKS[task] for task in sorted(set(task_ids))]
    assert (max(abs(weight - 1) for weight in balancer.weights.values()) > 0.01) == (len(set(task_ids)) > 1)
    assert_update(gradients(model), reference(batch, method, per_expert))


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_also_where_sums_replace_the_factors(seed):
    generator = torch.Generator().manual_seed(seed)
    task_ids, method = torch.randint(3, (4 + 12 * seed,), generator=generator).tolist(), list(AGGREGATORS)[seed % 5]
    batch, model = examples(task_ids, seed, length=2 + 3 * seed), net(top_k=2 + seed % 3)
    balanced(model, split(batch, 1 + 3 * seed), method, bool(seed % 2))
    assert_update(gradients(model), reference(batch, method, bool(seed % 2), top_k=2 + seed % 3))


@pytest.mark.parametrize("per_expert", [False, True])
@pytest.mark.parametrize(("family", "lora"), [("granitemoe", False), ("gpt_oss", False), ("qwen2_moe", True)])
def test_transformers_models(family, lora, per_expert):
    text, model = Text(), tiny_model(family)
    if lora:
        polymoe.add_lora(model, rank=2)
        randomize(model, ".b")
    expected = expected_update(model, jacobians(model, text.token_losses(model), text.task_ids), "imtl", per_expert)
    monitor = polymoe.Monitor(model, TASKS, exact=True)
    for _ in polymoe.Balancer(monitor, "imtl", per_expert=per_expert).passes():
        with monitor.record(text.task_ids):
            text.token_losses(model).sum().backward()
    assert_update(gradients(model), expected)
    assert all(weight.requires_grad or weight.grad is None for weight in model.parameters())


def test_experts_that_are_a_list_of_modules():
    def options():
        torch.manual_seed(1)
        return {"expert_size": None, "experts": [nn.Linear(WIDTH, WIDTH) for _ in range(4)]}

    batch, model = examples(), net()
    model.layers = nn.ModuleList([polymoe.MoE(WIDTH, num_experts=4, top_k=2, **options())])
    expected = expected_update(model, jacobians(model, model(*batch[:2]), batch[2]), "upgrad", per_expert=True)
    balanced(model, [batch], "upgrad", per_expert=True)
    assert_update(gradients(model), expected)


def test_losses_on_the_same_samples():
    (tokens, targets, _), model = examples(), net()
    losses = torch.stack([model(tokens, targets + shift).sum() for shift in (-4, 0, 5)])
    expected = expected_update(model, jacobians(model, losses, torch.arange(3)), "mgda")
    monitor = polymoe.Monitor(model, TASKS, exact=True)
    for weights in polymoe.Balancer(monitor, "mgda").passes():
        monitor.record_losses(dict(zip(TASKS, losses, strict=True)))
        (weights @ losses).backward()
    assert_update(gradients(model), expected)


@pytest.mark.parametrize("exact", [True, False])
def test_the_monitor_sees_the_plain_gradients_and_changes_no_weight(exact):
    batch, plain, quiet, options = examples(), net(), net(), {"exact": exact, "buckets": 64}
    *_, expected = balanced(plain, [batch], "sum", **options)
    _, watched, result = balanced(net(), [batch], "mgda", **options)
    _, unwatched, nothing = balanced(quiet, [batch], "mgda", every=0, **options)
    if exact:
        torch.testing.assert_close((result.gram, result.input_gram), (expected.gram, expected.input_gram))
    assert (result.gram.keys(), nothing.gram) == (expected.gram.keys(), {})
    assert all((result.routing[name].counts == layer.counts).all() for name, layer in expected.routing.items())
    assert watched.weights == pytest.approx(unwatched.weights, abs=1e-6)


@pytest.mark.parametrize("buckets", [128, 1 << 14])
def test_two_passes_have_the_same_dropout_and_keep_earlier_gradients(buckets):
    batch, model = examples(), net()
    model.drop.p = 0.3
    torch.manual_seed(5)
    by_name, after = jacobians(model, model(*batch[:2]), batch[2]), torch.get_rng_state()
    model.head.bias.grad = torch.ones(1)
    torch.manual_seed(5)
    passes, balancer, _ = balanced(model, [batch], "upgrad", exact=False, buckets=buckets)
    assert (passes, torch.equal(torch.get_rng_state(), after)) == (2, True)
    model.head.bias.grad -= 1
    weights = torch.tensor(list(balancer.weights.values())).double()
    assert_update(gradients(model), {name: torch.tensordot(weights, rows, 1) for name, rows in by_name.items()})
    exact, found = expected_update(model, by_name, "upgrad"), gradients(model)
    flat = [
        torch.cat([side[name].flatten().double() for name in exact if "unused" not in name]) for side in (found, exact)
    ]
    assert (flat[0] - flat[1]).norm() / flat[1].norm() < (0.3 if buckets == 128 else 1e-4)


def test_two_passes_leave_the_buckets_of_ddp_right(tmp_path):
    def last_gradients(as_view):
        model = net()
        wrapped = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=True, gradient_as_bucket_view=as_view
        )
        monitor = polymoe.Monitor(wrapped, TASKS, every=0)
        balancer = polymoe.Balancer(monitor, "mgda")
        for _ in range(3):
            model.zero_grad(set_to_none=False)
            balanced_step(wrapped, monitor, balancer, [examples()])
            monitor.finish()
        return gradients(model)

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.testing.assert_close(last_gradients(True), last_gradients(False))
    finally:
        dist.destroy_process_group()


def test_a_loss_of_no_task_is_left_as_it_is():
    batch, model, plain = examples(), net(orthogonality_coefficient=5.0, balance_coefficient=0.0), net()
    routers, monitor = polymoe.Routers(model), polymoe.Monitor(model, TASKS, exact=True)
    with routers.record():
        model(*batch[:2])
    names, weights = zip(*((n, w) for n, w in model.named_parameters() if "router" in n), strict=True)
    extra = dict(zip(names, torch.autograd.grad(routers.loss(), weights), strict=True))
    for _ in polymoe.Balancer(monitor, "mgda").passes():
        with routers.record(), monitor.record(batch[2]):
            (model(*batch[:2]).sum() + routers.loss()).backward()
    expected = expected_update(plain, jacobians(plain, plain(*batch[:2]), batch[2]), "mgda")
    assert_update(gradients(model), {name: update + extra.get(name, 0) for name, update in expected.items()})


def on_ranks(settings, cases):
    rank, size = dist.get_rank(), dist.get_world_size()
    for method, per_expert, exact, task_ids in cases:
        batch, model = examples(task_ids), net()
        expected, own = reference(batch, method, per_expert), [part.tensor_split(size)[rank] for part in batch]
        torch.manual_seed(rank)  # PCGrad must not go by it
        if settings is None:
            wrapper = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            balanced(wrapper, [own], method, per_expert, exact=exact)
            found = {name: grad * size for name, grad in gradients(model).items() if grad is not None}
        else:
            parallel = polymoe.parallelize(model, **settings)
            halves = list(zip(*(part.tensor_split(2) for part in own), strict=True))
            balanced(model, halves, method, per_expert, exact=exact, every=int(per_expert))
            parallel.finish()
            found = {n: whole(parallel.whole(n, grad)) for n, grad in gradients(model).items() if grad is not None}
        assert "unused.weight" not in found
        assert_update(found, expected)
    return len(cases)


MIXED, OWN_TASKS, ONE_ABSENT = (0, 1, 2, 0, 1, 2, 1, 0), (0, 0, 0, 0, 1, 1, 2, 2), (2, 0, 0)
SOME = [("pcgrad", False, True, OWN_TASKS), ("imtl", True, True, MIXED), ("upgrad", False, False, MIXED)]
ALL = [(m, e, True, ids) for m in AGGREGATORS for e, ids in ((False, MIXED), (True, OWN_TASKS), (False, ONE_ABSENT))]


@pytest.mark.parametrize(
    ("ranks", "settings", "cases"),
    [
        (2, {"experts": 2}, ALL + SOME),
        (2, {"experts": 2, "shard": True}, SOME),
        (2, None, SOME),
        pytest.param(2, {"experts": 1}, ALL + SOME, marks=pytest.mark.slow),
        pytest.param(4, {"experts": 2}, ALL + SOME, marks=pytest.mark.slow),
        pytest.param(4, {"experts": 2, "shard": True}, ALL + SOME, marks=pytest.mark.slow),
    ],
    ids=["split", "split and sharded", "ddp", "replicated", "four", "four sharded"],
)
def test_many_ranks_equal_torchjd(ranks, settings, cases):
    assert run_ranks(ranks, on_ranks, settings, cases) == [len(cases)] * ranks


def without_a_plan():
    with pytest.raises(polymoe.UserError, match="unknown how the ranks sum") as error:
        polymoe.Balancer(polymoe.Monitor(net(), TASKS, exact=True), "pcgrad")
    return "parallelize" in str(error.value)


def test_ranks_that_sum_in_an_unknown_way_are_refused():
    assert run_ranks(2, without_a_plan) == [True, True]


@pytest.mark.parametrize("exact", [True, False])
def test_a_reader_around_the_balancer_gets_the_plain_gradients_of_the_same_step(exact):
    batch, model = examples(), net()
    by_name = jacobians(model, model(*batch[:2]), batch[2])
    rows = torch.cat([rows.flatten(1) for rows in by_name.values()], dim=1).double()
    monitor = polymoe.Monitor(model, TASKS, exact, every=0)
    balancer = polymoe.Balancer(monitor, "imtl")
    with monitor.task_gradients("model") as outer:
        balanced_step(model, monitor, balancer, [batch])
        ((gram,),) = outer.grams.values()
    torch.testing.assert_close(gram, rows @ rows.T, rtol=1e-4, atol=1e-6)
    assert_update(gradients(model), reference(batch, "imtl"))
    with pytest.raises(polymoe.UserError, match="middle of a step"):
        balanced_step(model, monitor, balancer, [batch])
