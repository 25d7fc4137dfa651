"""The plain way: one backward pass for each task."""

import torch
import torch.nn.functional as F

import polymoe
from polymoe.nn.block import is_experts
from tests.helpers.tiny import VOCAB

TASKS = ["a", "b", "c"]


def task_gradients(model, losses):
    """For each weight, frozen or not, [T, *shape]. `losses()` returns each task's share of the loss."""
    weights = list(model.parameters())
    flags = [weight.requires_grad for weight in weights]
    model.requires_grad_()
    found = [torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True) for loss in losses()]
    for weight, flag in zip(weights, flags, strict=True):
        weight.requires_grad_(flag)
    return {
        weight: torch.stack([parts[place].to_dense() for parts in found]).double()
        for place, weight in enumerate(weights)
    }


def gram_of(module, gradients, per_expert=False):
    weights = [w for w in module.parameters() if w.requires_grad] or list(module.parameters())
    if per_expert and isinstance(module, torch.nn.ModuleList):
        return torch.stack([gram_of(expert, gradients) for expert in module])
    if per_expert:
        flat = torch.cat([gradients[weight].flatten(2) for weight in weights], dim=2).transpose(0, 1)
    else:
        flat = torch.cat([gradients[weight].reshape(len(gradients[weight]), -1) for weight in weights], dim=1)
    return flat @ flat.mT


def assert_grams(model, result, gradients, tolerance=1e-4):
    """Relative to each matrix's own size, so that a rarely chosen expert counts as much as any."""
    assert result.gram
    floor = 1e-9 * max(gram.abs().max() for gram in result.gram.values())
    for name, gram in result.gram.items():
        module = model.get_submodule(name)
        expected = gram_of(module, gradients, per_expert=is_experts(module) or name.split(".")[-1] == "experts")
        assert (gram.dtype, gram.shape) == (torch.float32, expected.shape), name
        error, size = (matrix.abs().amax(dim=(-2, -1)) for matrix in (gram - expected, expected))
        assert (error <= tolerance * size + floor).all(), (name, error / size)


def measure(model, step, task_ids, tasks=TASKS, example_ids=None, **options):
    monitor = polymoe.Monitor(model, tasks, **{"exact": True} | options)
    with monitor.record(task_ids, example_ids):
        step().backward()
    return monitor.finish()


class Text:
    """Random tokens and targets, a task for each row."""

    def __init__(self, task_ids=(0, 1, 2, 0, 1, 2, 1), width=9, seed=0, device="cpu"):
        generator = torch.Generator().manual_seed(seed)
        self.task_ids = torch.tensor(task_ids, device=device)
        self.tokens, self.targets = torch.randint(VOCAB, (2, len(task_ids), width), generator=generator).to(device)

    def token_losses(self, model, rows=slice(None), **options):
        logits = model(input_ids=self.tokens[rows], **options).logits
        return F.cross_entropy(logits.float().mT, self.targets[rows], reduction="none") / self.tokens.numel()

    def gradients(self, model, **options):
        def losses():
            per_token = self.token_losses(model, **options)
            return [per_token[self.task_ids == task].sum() for task in range(len(TASKS))]

        return task_gradients(model, losses)

    def measure(self, model, **options):
        return measure(model, lambda: self.token_losses(model).sum(), self.task_ids, **options)
