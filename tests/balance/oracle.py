"""The plain way: an explicit Jacobian, from one backward pass for each task, and TorchJD's own aggregators."""

import numpy as np
import torch
from torch import nn
from torchjd import aggregation

import polymoe
from polymoe.nn.block import is_experts
from tests.monitor.oracle import TASKS

AGGREGATORS = {
    "pcgrad": aggregation.PCGrad,
    "mgda": aggregation.MGDA,
    "cagrad": lambda: aggregation.CAGrad(c=0.5),
    "upgrad": aggregation.UPGrad,
    "imtl": aggregation.IMTLG,
}
WIDTH = 6


class Net(nn.Module):
    """An embedding, a norm, two MoE layers with shared experts, and a head that nothing uses."""

    def __init__(self, **options):
        super().__init__()
        self.embed, self.norm, self.drop = nn.Embedding(11, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.0)
        options = {"expert_size": 5, "num_experts": 4, "top_k": 2, "shared_expert_size": 3} | options
        self.layers = nn.ModuleList(polymoe.MoE(WIDTH, **options) for _ in range(2))
        self.head, self.unused = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)
        for weight in self.layers.parameters():
            nn.init.normal_(weight, std=0.3)
        nn.init.constant_(self.norm.bias, 1.0)  # what all tokens share is what the tasks fight over

    def forward(self, tokens, targets):
        """Each example's loss."""
        x = self.norm(self.embed(tokens))
        for layer in self.layers:
            x = x + layer(self.drop(x))
        return (self.head(x)[..., 0] - targets).square().mean(dim=1) / 4


def net(**options):
    torch.manual_seed(0)
    return Net(**options)


def examples(task_ids=(0, 1, 2, 0, 1, 2, 1, 0), seed=0, length=5):
    """The tasks want opposite outputs, so they conflict."""
    generator, task_ids = torch.Generator().manual_seed(seed), torch.tensor(task_ids, dtype=torch.long)
    targets = torch.tensor([6.0, 2.0, -5.0])[task_ids, None] + torch.randn(len(task_ids), length, generator=generator)
    return torch.randint(11, targets.shape, generator=generator), targets, task_ids


def jacobians(model, losses, task_ids):
    """[T, *shape] by name, for the weights that train."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    rows = [
        torch.autograd.grad(losses[task_ids == t].sum(), [*weights.values()], retain_graph=True, materialize_grads=True)
        for t in range(len(TASKS))
    ]
    return {name: torch.stack(parts).double() for name, *parts in zip(weights, *rows, strict=True)}


def _aggregate(method, parts):
    jacobian = torch.cat([part.reshape(len(part), -1) for part in parts], dim=1)
    jacobian = jacobian[jacobian.any(dim=1)]
    update = jacobian.sum(dim=0)
    if len(jacobian) > 1:
        scale = jacobian.norm()  # TorchJD takes a small Jacobian for zero
        update = AGGREGATORS[method]()(jacobian / scale) * scale * (1 if method == "pcgrad" else len(jacobian))
    return [
        flat.view_as(part[0]) for flat, part in zip(update.split([p[0].numel() for p in parts]), parts, strict=True)
    ]


def expected_update(model, by_name, method, per_expert=False, seed=0):
    """By name. PCGrad's order comes from the seed of a balancer's first step."""
    torch.manual_seed(int(np.random.SeedSequence([seed, 0]).generate_state(1)[0]))
    if not per_expert:
        return dict(zip(by_name, _aggregate(method, list(by_name.values())), strict=True))
    update = {name: rows.sum(dim=0) for name, rows in by_name.items()}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and path.endswith("experts"):
            for expert in range(len(module)):
                names = [name for name in by_name if name.startswith(f"{path}.{expert}.")]
                update |= zip(names, _aggregate(method, [by_name[name] for name in names]), strict=True)
        elif is_experts(module) and not path.endswith("shared"):
            names = [name for name in by_name if name.startswith(f"{path}.")]
            for expert in range(len(update[names[0]])):
                for name, part in zip(names, _aggregate(method, [by_name[n][:, expert] for n in names]), strict=True):
                    update[name][expert] = part
    return update


def assert_update(found, expected, tolerance=1e-4):
    """Relative to each weight's own gradient."""
    floor = 1e-7 * max(update.abs().max() for update in expected.values())
    for name, update in expected.items():
        error = (update if found.get(name) is None else found[name] - update).abs().max()
        assert error <= tolerance * update.abs().max() + floor, (name, error / update.abs().max())


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def balanced_step(model, monitor, balancer, microbatches):
    """Returns the number of passes."""
    passes = 0
    for weights in balancer.passes():
        passes += 1
        for tokens, targets, task_ids in microbatches:
            with monitor.record(task_ids):
                (weights[task_ids] * model(tokens, targets)).sum().backward()
    return passes


def split(batch, size):
    return list(zip(*(part.split(size) for part in batch), strict=True))
