import pytest
import torch
import torch.nn.functional as F

from polymoe.nn.moe import MoE, Routers

EXPERTS, STEPS = 8, 160


def train_from_collapse(**options):
    """Regression, from a router that sends every token to experts 0 and 1. Returns each step's error and imbalance."""
    torch.manual_seed(0)
    layer, teacher = MoE(8, 8, EXPERTS, 2, **options), torch.randn(8, 8) / 3
    layer.router.weight.data[:2, 0] = 1.5
    routers, optimizer, history = Routers(layer), torch.optim.Adam(layer.parameters(), lr=0.01), []
    for _ in range(STEPS):
        x = torch.randn(256, 8)
        x[:, 0] = 2
        with routers.record():
            error = F.mse_loss(layer(x), (x @ teacher).tanh())
            (error + routers.loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((error.item(), routers.finish()[""]["imbalance"]))
    return torch.tensor(history).T


@pytest.mark.parametrize(
    ("options", "recovers"),
    [
        ({"balance_coefficient": 0}, False),
        ({"balance_coefficient": 0.05}, True),
        ({"balance_coefficient": 0, "correction_bias": True, "correction_rate": 0.005}, True),
    ],
    ids=["neither", "loss", "bias"],
)
def test_the_balance_loss_and_the_correction_bias_each_restore_even_load(options, recovers):
    error, imbalance = train_from_collapse(**options)
    assert imbalance[0] > 3.9  # of at most E / K = 4
    assert imbalance[-20:].mean() < 1.35 if recovers else imbalance[-20:].mean() > 3
    assert error[-20:].mean() < error[0] / 10
