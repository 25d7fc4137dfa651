import pytest
import torch
from torch import nn

import polymoe
from tests.monitor.oracle import TASKS, assert_grams, task_gradients

TASK_IDS = torch.tensor([[0, 0, 0, -1], [1, 1, 1, 1], [2, 2, -1, -1], [0, 0, 0, 0], [1, 1, 2, 2]])
LAYERS = {
    "plain": lambda: polymoe.MoE(6, 5, 4),
    "shared, recomputed": lambda: polymoe.MoE(6, 5, 4, shared_expert_size=3, gate_shared_expert=True, recompute=True),
    "by task": lambda: polymoe.MoE(6, 5, 4, experts_by_task=[[0, 1], [1, 2], [0, 1, 2, 3]], expert_bias=True),
    "capacity": lambda: polymoe.MoE(6, 5, 4, capacity_factor=0.7, orthogonality_coefficient=10),
    "own experts": lambda: polymoe.MoE(6, num_experts=3, experts=[nn.Linear(6, 6) for _ in range(3)]),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_the_layer_equals_a_backward_pass_per_task(kind):
    """The first step's balance loss has no gradient, and the orthogonality loss belongs to no task."""
    model, x = nn.Sequential(nn.Linear(6, 6), LAYERS[kind](), nn.Tanh(), LAYERS[kind]()), torch.randn(5, 4, 6)
    monitor, routers = polymoe.Monitor(model, TASKS, exact=True, watch=[""]), polymoe.Routers(model)
    with monitor.record(TASK_IDS), routers.record(TASK_IDS):
        (model(x).sin().sum() + routers.loss()).backward()
    result, statistics = monitor.finish(), routers.finish(update=False)
    assert result.routing["1.experts"].counts.sum() == round(17 * statistics["1"]["experts_per_token"])
    assert {"1", "1.experts", "1.router"} < set(result.gram)
    with routers.record(TASK_IDS):
        expected = task_gradients(model, lambda: [model(x).sin()[task == TASK_IDS].sum() for task in range(3)])
    assert_grams(model, result, expected)
