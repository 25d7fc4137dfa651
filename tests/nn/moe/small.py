"""A small model of two layers, and a training step for it."""

import torch
from torch import nn

from polymoe.nn.moe import MoE

HIDDEN = 8
# Every option that leaves a step independent of its division into microbatches.
LOSSES = {"balance_coefficient": 0.5, "z_coefficient": 0.1, "orthogonality_coefficient": 0.2, "correction_bias": True}


class Stack(nn.Module):
    """The same weights for the same options. `wrap(block, x)` runs each block."""

    def __init__(self, wrap=lambda block, x: block(x), **options):
        super().__init__()
        torch.manual_seed(0)
        self.wrap = wrap
        self.blocks = nn.ModuleList(nn.Sequential(MoE(HIDDEN, 6, 4, 2, **options), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + self.wrap(block, x)
        return x


def tokens(*shape, seed=1):
    return torch.randn(*shape, HIDDEN, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def train_step(model, routers, microbatches):
    """Takes `(x, labels)` pairs, and returns everything that the step produced."""
    masks = [labels.get("mask", torch.ones(x.shape[:-1], dtype=torch.bool)) for x, labels in microbatches]
    count, total = sum(int(mask.sum()) for mask in masks), 0
    model.zero_grad()
    for (x, labels), mask in zip(microbatches, masks, strict=True):
        with routers.record(**labels):
            loss = model(x)[mask].square().sum() / count + routers.loss(count)
            loss.backward()
        total += loss.detach()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    statistics = routers.finish()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    return {"loss": total, "gradients": gradients, "statistics": statistics, "state": state}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
