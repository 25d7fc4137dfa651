import pytest
import torch

from polymoe.nn.load_balancing import BalanceLoss, LayerRouting


def routing(logits, k):
    return LayerRouting(logits.softmax(-1), logits.topk(k).indices)


def step_loss(layers, real=None):
    balance = BalanceLoss()
    balance.add(layers, torch.ones(len(layers[0].expert_NK), dtype=torch.bool) if real is None else real)
    return balance.finish_step().item()


@pytest.mark.parametrize("k", [1, 2, 4])
def test_a_uniform_router_gives_one_at_any_k(k):
    assert step_loss([routing(torch.zeros(6, 4), k)]) == pytest.approx(1)


def test_a_collapsed_router_gives_the_number_of_experts_and_layers_are_averaged():
    collapsed, uniform = routing(torch.tensor([[20.0, 0, 0, 0]]), 1), routing(torch.zeros(1, 4), 1)
    assert step_loss([collapsed]) == pytest.approx(4)
    assert step_loss([collapsed, uniform]) == pytest.approx(2.5)


def test_padding_counts_for_nothing():
    logits = torch.randn(30, 4)
    assert step_loss([routing(logits, 2)], torch.arange(30) < 10) == pytest.approx(step_loss([routing(logits[:10], 2)]))


def test_the_gradient_uses_the_shares_of_the_step_before():
    balance, real = BalanceLoss(), torch.ones(2, dtype=torch.bool)
    balance.add([routing(torch.tensor([[1.0, 0], [2, 0]]), 1)], real)
    balance.finish_step()
    probabilities = torch.tensor([[0.25, 0.75], [0.125, 0.875]])
    assert balance.add([LayerRouting(probabilities, torch.ones(2, 1, dtype=torch.long))], real) == 2 * 0.375
    assert balance.finish_step() == 2 * 0.8125


def test_the_injected_reduction_makes_the_shares_global():
    logits, real, sent = torch.randn(20, 4), torch.ones(10, dtype=torch.bool), []
    first = BalanceLoss(lambda local: sent.append(local) or local)
    second = BalanceLoss(lambda local: local + sent[0])
    for balance, half in zip((first, second), logits.chunk(2), strict=True):
        balance.add([routing(half, 2)], real)
        loss = balance.finish_step().item()
    assert loss == pytest.approx(step_loss([routing(logits, 2)]))
