"""On the simulated device, the monitor and the balancer find what a backward pass for each task does on a CPU."""

import copy
from unittest import mock

import pytest
import torch

import polymoe
from polymoe.monitor.gram import across_ranks, batched_exact
from polymoe.ranks.collectives import Ranks
from tests.balance.oracle import assert_update, expected_update, jacobians
from tests.helpers.simulated import DEVICE, on_simulated_device, on_simulated_ranks
from tests.helpers.tiny import randomize, tiny_model
from tests.monitor.oracle import TASKS, Text, assert_grams

TASK_IDS = 0, 1, -1, 2, 0, 2, 1, 0
# Granite ties its head to its embedding, and the experts of gpt-oss are transposed and have biases.
TIED, WITH_BIASES, LORA = ("granitemoe", False), ("gpt_oss", False), ("granitemoe", True)


def build(family, lora):
    """A microbatch has so few tokens that some experts get none."""
    model = tiny_model(family, num_local_experts=12, num_hidden_layers=1, use_cache=False)
    if lora:
        polymoe.add_lora(model, rank=2)
        randomize(model, ".b")
    return model


def step(on_host, device, backend="auto", balance=None, autocast=False, **options):
    """Each rank takes two microbatches. Returns the monitor's result, and the gradients by name."""
    model, text, world = copy.deepcopy(on_host).to(device), Text(TASK_IDS, width=3, device=device), Ranks.world()
    for module in model.modules():
        module.backend = backend
    parallel = polymoe.parallelize(model)
    monitor = polymoe.Monitor(model, TASKS, watch=[""], **options)
    for _ in polymoe.Balancer(monitor, **balance or {}).passes():
        for rows in torch.arange(len(TASK_IDS)).chunk(world.size)[world.rank].chunk(2):
            task_ids = text.task_ids[rows, None].expand(-1, 3) if "prefix" in options else text.task_ids[rows]
            with monitor.record(task_ids, rows), torch.autocast(device, torch.bfloat16, enabled=autocast):
                (text.token_losses(model, rows) * (text.task_ids[rows, None] >= 0)).sum().backward()
    parallel.finish()
    return monitor.finish(), {name: w.grad.cpu() for name, w in model.named_parameters() if w.grad is not None}


def check_exact(family, lora, backend):
    model, text = build(family, lora), Text(TASK_IDS, width=3)
    by_weight, by_name = text.gradients(model), jacobians(model, text.token_losses(model), text.task_ids)
    for per_expert, small_sums in ((False, 0), (True, 1 << 30)):  # so factors are kept, and then sums
        with mock.patch.object(batched_exact, "_SMALL_SUMS", small_sums):
            result, gradients = step(model, DEVICE, backend, {"method": "pcgrad", "per_expert": per_expert}, exact=True)
        assert_grams(model, result, by_weight)
        assert_update(gradients, expected_update(model, by_name, "pcgrad", per_expert))


def check_sketch(family, lora, backend):
    found, expected = (step(build(family, lora), *on, buckets=64)[0] for on in ((DEVICE, backend), ("cpu",)))
    for part in ("gram", "input_gram"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part), rtol=1e-3, atol=1e-6)
    assert all((found.routing[name].counts == layer.counts).all() for name, layer in expected.routing.items())


def check_bf16():
    """The Gram matrix adds up to the squared norm of the gradient that autograd found in the same pass."""
    for lora, backend in ((False, "reference"), (True, "auto")):
        result, gradients = step(build("granitemoe", lora), DEVICE, backend, autocast=True, exact=True)
        squared_norm = sum(gradient.square().sum() for gradient in gradients.values())
        assert result.gram[""].sum().item() == pytest.approx(squared_norm.item(), rel=0.01)


def check_prefix():
    """The update is that of the whole gradient, and the own tokens' part is the same as on a CPU."""
    model, options = build(*LORA), {"balance": {"method": "imtl"}, "exact": True}
    (found, update), (expected, _) = (step(model, device, prefix=1, **options) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(update, step(model, "cpu", **options)[1], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(found.own_overall, expected.own_overall, rtol=1e-3, atol=1e-6)
    assert not torch.allclose(found.own_overall, found.overall, rtol=0.01)
    assert all((found.routing[name].counts == layer.counts).all() for name, layer in expected.routing.items())


def check_all(cases):
    for case in cases:
        check_exact(*case)
        check_sketch(*case)
    check_prefix()


def on_one_device():
    check_all([(*TIED, "grouped_mm"), (*WITH_BIASES, "reference"), (*LORA, "loop")])
    check_bf16()


def test_one_device_without_fp64():
    on_simulated_device(on_one_device, grouped_products=True, fp64=False)


def on_a_rank():
    with mock.patch.object(across_ranks, "_ROUND_VALUES", 1 << 15):
        check_all([(*TIED, "loop"), (*LORA, "grouped_mm")])


def test_two_ranks():
    on_simulated_ranks(2, on_a_rank, grouped_products=True)
