"""Known routers give their factors without a replay, and the choices of all layers are counted together."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import polymoe
from polymoe.monitor.capture import experts
from polymoe.monitor.capture.graph import only_linear_use
from polymoe.monitor.capture.replay import Replay
from tests.helpers.tiny import MOE_FAMILIES, tiny_model
from tests.monitor.oracle import TASKS, Text, assert_grams, measure, task_gradients


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_no_router_of_transformers_is_replayed(family, monkeypatch):
    model, text = tiny_model(family), Text(width=3)
    monkeypatch.setattr(Replay, "attribute", None)
    assert_grams(model, text.measure(model), text.gradients(model))


USES = {
    "plain": (True, lambda x, weight, bias: F.linear(x, weight, bias).softmax(dim=-1)),
    "cast and flattened": (True, lambda x, weight, bias: F.linear(x.flatten(0, 1).double(), weight.double())),
    "another input": (False, lambda x, weight, bias: F.linear(2 * x, weight)),
    "rows in another order": (False, lambda x, weight, bias: F.linear(x.transpose(0, 1).flatten(0, 1), weight)),
    "a weight that is not transposed": (False, lambda x, weight, bias: x @ weight),
    "a normalised weight": (False, lambda x, weight, bias: F.linear(x, F.normalize(weight))),
    "a second use": (False, lambda x, weight, bias: F.linear(x, weight) * weight.sum()),
    "a second product": (False, lambda x, weight, bias: F.linear(F.linear(x, weight), weight)),
    "a scaled product": (False, lambda x, weight, bias: torch.addmm(bias, x.flatten(0, 1), weight.t(), alpha=2)),
    "a bias that comes later": (False, lambda x, weight, bias: F.linear(x, weight) + bias),
}


@pytest.mark.parametrize("name", USES)
def test_only_a_plain_linear_layer_is_taken_for_one(name):
    (is_plain, run), layer = USES[name], nn.Linear(4, 4)
    x = torch.randn(2, 3, 4, requires_grad=True) + 1
    y = run(x, layer.weight, layer.bias)
    gradients = torch.autograd.grad(y.sum(), [layer.weight, layer.bias], retain_graph=True, allow_unused=True)
    used = {weight for weight, gradient in zip(layer.parameters(), gradients, strict=True) if gradient is not None}
    assert (only_linear_use(x, [y], used) is not None) == is_plain


class MixingRouter(nn.Module):
    """Each token's weight depends on all tokens' logits."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        logits = F.linear(x, self.weight)
        return logits, *logits.softmax(dim=0).topk(2)


def test_a_users_router_that_mixes_tokens_is_still_split_by_its_outputs():
    model, x = nn.Sequential(polymoe.MoE(6, 5, 4, router=MixingRouter())), torch.randn(6, 6)
    task_ids = torch.arange(6) % 3
    result = measure(model, lambda: model(x).sin().sum(), task_ids)
    assert_grams(model, result, task_gradients(model, lambda: [model(x)[task_ids == t].sin().sum() for t in range(3)]))


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 2, 2))

    def forward(self, x, ids):
        ids.fill_(0)  # as if the buffer were used again
        return x


@pytest.mark.parametrize("most_waiting", [1, 1000])
def test_layers_of_different_sizes_are_counted_as_they_were_called(most_waiting, monkeypatch):
    monkeypatch.setattr(experts, "_MOST_WAITING_CHOICES", most_waiting)
    model = nn.ModuleList(nn.ModuleDict({"experts": Experts(count)}) for count in (2, 3))
    monitor = polymoe.Monitor(model, TASKS, every=0)
    for _ in range(2):
        with monitor.record([0, 2, -1]):
            for layer in model:
                layer.experts(torch.ones(3, 2), torch.tensor([[1, 2], [-1, 0], [1, 1]]))
    routing = monitor.finish().routing
    assert routing["0.experts"].counts.tolist() == [[0, 2], [0, 0], [2, 0]]
    assert routing["1.experts"].counts.tolist() == [[0, 2, 2], [0, 0, 0], [2, 0, 0]]
