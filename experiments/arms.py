"""The two arms of the conflict experiment, and their training."""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import polymoe
from experiments.problems import Problem, batch_of


class Snapshot(NamedTuple):
    step: int
    loss: float  # held out
    model: nn.Module


class Dense(nn.Module):
    """One SwiGLU expert that sees every token."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Linear(hidden, 2 * width, bias=False), nn.Linear(width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


def total_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def active_parameters(block: nn.Module) -> int:
    """Those that one token uses, with the router."""
    if not isinstance(block, polymoe.MoE):
        return total_parameters(block)
    experts, chosen = block.options.num_experts, block.options.top_k
    return total_parameters(block) - total_parameters(block.experts) // experts * (experts - chosen)


def make_arms(problem: Problem, seed: int) -> dict[str, nn.Module]:
    """Outside the blocks, both start with the same weights."""
    torch.manual_seed(seed)
    moe = problem.make_model()
    dense = deepcopy(moe)
    for index, block in enumerate(moe.layers):
        hidden = block.options.hidden_size
        dense.layers[index] = Dense(hidden, width=round(active_parameters(block) / (3 * hidden)))
    return {"dense": dense, "moe": moe}


def train(model: nn.Module, problem: Problem, steps: int, per_task: int, every: int, seed: int) -> list[Snapshot]:
    """Keeps a copy at the start, and after `every` steps."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
    routers = polymoe.Routers(model) if isinstance(model.layers[0], polymoe.MoE) else None
    generator, held_out = torch.Generator().manual_seed(seed), batch_of(problem.held_out)

    @torch.no_grad()
    def snapshot(step: int) -> Snapshot:
        return Snapshot(step, problem.loss(model, *held_out).item(), deepcopy(model))

    snapshots = [snapshot(0)]
    for step in range(1, steps + 1):
        examples, task_ids = problem.draw(per_task, generator)
        if routers is None:
            problem.loss(model, examples, task_ids).backward()
        else:
            with routers.record(task_ids):
                (problem.loss(model, examples, task_ids) + routers.loss()).backward()
            routers.finish()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % every == 0:
            snapshots.append(snapshot(step))
    return snapshots


def at_same_loss(runs: dict[str, list[Snapshot]], index: int) -> dict[str, Snapshot]:
    """The arm that is behind stays at `index`, and the other goes back to its snapshot of the nearest loss."""
    target = max(run[index].loss for run in runs.values())
    return {arm: min(run[: index + 1], key=lambda snapshot: abs(snapshot.loss - target)) for arm, run in runs.items()}
