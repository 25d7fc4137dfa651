"""What a LoRA layer costs the host on a simulated device, with and without native grouped products."""

import pytest
import torch

from tests.helpers.simulated import DEVICE, counting, on_simulated_device
from tests.kernels.cases import Case

FROZEN = ["gate_up", "down"]


def costs_by_experts():
    """Each expert has rows. The last result is for 128 experts of which only two have any."""
    found = []
    for experts, busy in ((8, 8), (128, 128), (128, 2)):
        case = Case(256, 16, 16, experts, 4, rank=8, frozen=FROZEN, dtype=torch.bfloat16)
        case.index = torch.arange(case.index.numel()).view_as(case.index) % busy
        expected = case.results(case.oracle())
        case.tensors = {name: t.detach().to(DEVICE).requires_grad_(t.requires_grad) for name, t in case.tensors.items()}
        case.index, case.grad = case.index.to(DEVICE), case.grad.to(DEVICE)
        with counting() as counts:
            results = case.results(case.run("auto"))
        for name, value in expected.items():
            assert (results[name].cpu().double() - value).norm() < 0.02 * value.double().norm(), name
        found.append(counts)
    return found


def test_with_grouped_products_the_host_never_waits_and_the_experts_add_no_operator():
    few, many, _ = on_simulated_device(costs_by_experts, grouped_products=True)
    assert not few.waits
    assert not many.waits
    assert few.operators == many.operators


def test_without_them_the_host_waits_twice_and_only_the_frozen_weights_take_a_product_for_each_expert():
    costs = on_simulated_device(costs_by_experts)
    assert [counts.waits.total() for counts in costs] == [2, 2, 2]
    assert [counts.operators.pop("mm") for counts in costs] == [4 * 8, 4 * 128, 4 * 2]
    assert costs[0].operators == costs[1].operators == costs[2].operators
    assert costs[0].operators["bmm"] + costs[0].operators["baddbmm_"] == 12


@pytest.mark.parametrize("limit", ["_MOST_GROUPS", "_MOST_VALUES"])
def test_sizes_past_grouped_matmuls_limits_go_to_the_loop(monkeypatch, limit):
    monkeypatch.setattr(f"polymoe.kernels.grouped.{limit}", 4)
    monkeypatch.delattr("torch.nn.functional.grouped_mm")
    case = Case(bias=True, rank=2)
    case.check(case.run("grouped_mm"))
