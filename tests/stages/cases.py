"""A small model that trains in stages, and the plain arithmetic that it must match."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import nn
from torch.func import functional_call

import polymoe

TASKS = ["a", "b", "c"]
TASK_IDS = torch.tensor([0, 1, 2, 1, 0, 2])
LAYERS = {
    "gated": {"expert_size": 8, "shared_expert_size": 8, "correction_bias": True},
    "biased": {"expert_size": 8, "expert_bias": True, "activation": "gelu", "capacity_factor": 1.0},
    "recomputed": {"expert_size": 8, "expert_bias": True, "recompute": True},
}


class Net(nn.Module):
    def __init__(self, layer="gated", **options):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(5, 12), nn.LayerNorm(12), nn.Linear(12, 3)
        own = {"experts": [nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(4)]} if layer == "list" else {}
        self.moe = polymoe.MoE(12, num_experts=4, top_k=2, **(own or LAYERS[layer]), **options)

    def forward(self, x):
        x = self.first(x)
        return self.head(x + self.moe(self.norm(x)))


def inputs(step, device="cpu"):
    return torch.randn(len(TASK_IDS), 4, 5, generator=torch.Generator().manual_seed(step)).to(device)


def losses_of(y):
    return (y - 1).square().flatten(1).mean(dim=1)


class Training:
    """Each stage lasts two steps."""

    def __init__(self, layer="gated", device="cpu", seed=0, **options):
        torch.manual_seed(seed)
        self.plain = Net(layer, **options)
        self.model, self.device = deepcopy(self.plain).to(device), device
        self.parallel = polymoe.parallelize(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05, weight_decay=0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.routers = polymoe.Routers(self.model, self.parallel.sum)
        self.monitor = polymoe.Monitor(self.model, TASKS, exact=True, watch=["", "first*"])
        parts = self.model, TASKS, self.optimizer
        self.stages = polymoe.Stages(*parts, heads=["head"], adapters=3, rank=2, max_steps=2, seed=seed)

    def update(self, step):
        task_ids = TASK_IDS.to(self.device)
        self.optimizer.zero_grad(set_to_none=False)
        with self.monitor.record(task_ids), self.routers.record(task_ids):
            losses_of(self.model(inputs(step, self.device))).sum().backward()
        self.optimizer.step()
        self.schedule.step()
        self.routers.finish()
        return self.monitor.finish()

    def run(self, steps):
        for step in steps:
            self.update(step)
            self.stages.step()
        return self


def plain_call(plain, model, *args, **kwargs):
    """Runs the model as it was before `Stages`, on weights that are multiplied out as α₀·W + Σ αⱼ·Bⱼ·Aⱼ."""
    weights = dict(model.named_parameters())
    state = dict(model.named_buffers())
    for name, _ in plain.named_parameters():
        owner, _, attribute = name.rpartition(".")
        start, state[name] = f"{owner}.staged" + ("" if attribute == "weight" else f".{attribute}"), weights[name]
        count = sum(key.startswith(f"{start}.thetas.") for key in weights)
        if count:
            turn = (lambda w: w.mT) if getattr(plain.get_submodule(owner), "is_transposed", False) else (lambda w: w)
            alphas = [1 + 0.2 * weights[f"{start}.thetas.{j}"].tanh() for j in range(count)] + [1]
            updates = [weights[f"{start}.adapters.{j}.b"] @ weights[f"{start}.adapters.{j}.a"] for j in range(count)]
            state[name] = turn(sum(a * term for a, term in zip(alphas, [turn(weights[name]), *updates], strict=True)))
    for module in plain.modules():
        if hasattr(module, "backend"):
            module.backend = "reference"
        if isinstance(module, polymoe.MoE):  # a recomputation would come after these weights are gone
            module.options = replace(module.options, recompute=False)
    return functional_call(plain, state, args, kwargs, tie_weights=False)


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def plain_gram(losses, task_ids, weights, by_expert=False):
    """Takes a backward pass for each task."""
    rows = []
    for task in range(len(TASKS)):
        found = torch.autograd.grad(losses[task_ids == task].sum(), weights, retain_graph=True, materialize_grads=True)
        rows.append(torch.cat([gradient.flatten(int(by_expert)) for gradient in found], dim=-1))
    stacked = torch.stack(rows, dim=-2)
    return stacked @ stacked.mT
