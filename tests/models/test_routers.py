import pytest
import torch

from polymoe import UserError
from polymoe.models.routers import StockLoadBalancing
from polymoe.nn.block import Block, Submodule

ROUTER = torch.nn.Identity()


def load_balancing(score_functions=None, router=ROUTER, **options):
    block = Block(Submodule("mlp.experts", None), router and Submodule("mlp.gate", router), (), None, "kernel")
    known = {ROUTER: lambda logits: logits.softmax(-1)} if score_functions is None else score_functions
    return StockLoadBalancing([block], known, **options)


def add(balancing, layers, k, shares=None, real=None):
    with balancing.record() as outputs:
        for logits in layers:
            ROUTER((logits, *logits.topk(k)))
    return balancing.loss(outputs, shares, torch.ones(len(layers[0]), dtype=torch.bool) if real is None else real)


def step_loss(layers, k, real=None):
    add(balancing := load_balancing(), layers, k, real=real)
    return balancing.finish()[1].item()


@pytest.mark.parametrize("k", [1, 2, 4])
def test_a_uniform_router_gives_one_at_any_k(k):
    assert step_loss([torch.zeros(6, 4)], k) == pytest.approx(1)


def test_a_collapsed_router_gives_the_number_of_experts_and_layers_are_averaged():
    collapsed, uniform = torch.tensor([[20.0, 0, 0, 0]]), torch.zeros(1, 4)
    assert step_loss([collapsed], 1) == pytest.approx(4)
    assert step_loss([collapsed, uniform], 1) == pytest.approx(2.5)


def test_padding_counts_for_nothing():
    logits = torch.randn(30, 4)
    assert step_loss([logits], 2, torch.arange(30) < 10) == pytest.approx(step_loss([logits[:10]], 2))


def test_the_gradient_uses_the_shares_of_the_step_before():
    balancing = load_balancing({ROUTER: lambda probabilities: probabilities})
    add(balancing, [torch.tensor([[0.75, 0.25], [1, 0]])], 1)
    shares, _ = balancing.finish()
    assert add(balancing, [torch.tensor([[0.25, 0.75], [0.125, 0.875]])], 1, shares) == 2 * 0.375
    assert balancing.finish()[1] == 2 * 0.8125


def test_the_injected_reduction_makes_the_shares_global():
    logits, sent = torch.randn(20, 4), []
    first = load_balancing(reduce=lambda local: sent.append(local) or local)
    second = load_balancing(reduce=lambda local: local + sent[0])
    for balancing, half in zip((first, second), logits.chunk(2), strict=True):
        add(balancing, [half], 2)
        loss = balancing.finish()[1].item()
    assert loss == pytest.approx(step_loss([logits], 2))


def test_routers_that_the_loss_cannot_serve_are_refused():
    with pytest.raises(UserError, match=r"mlp\.experts: found no router"):
        load_balancing(router=None)
    with pytest.raises(UserError, match=r"probabilities of Identity.*Set train\.balance_coefficient to 0"):
        add(load_balancing({}), [torch.zeros(1, 4)], 1)
    with pytest.raises(UserError, match="does not return the scores"):
        load_balancing().loss([(ROUTER, torch.zeros(1, 4))], None, torch.tensor([True]))
    with pytest.raises(UserError, match="same number of experts"):
        add(load_balancing(), [torch.zeros(1, 4), torch.zeros(1, 3)], 1)
