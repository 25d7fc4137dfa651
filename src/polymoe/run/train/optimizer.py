"""AdamW and its learning-rate schedule."""

import math

import torch
from torch import nn

from polymoe.config import TrainConfig
from polymoe.evidence.wording import listing

_DEFAULT_WARMUP_SHARE = 0.05


def build_optimizer(module: nn.Module, settings: TrainConfig) -> torch.optim.AdamW:
    parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    decays = {name: weight.ndim > 1 and not name.endswith("bias") for name, weight in parameters.items()}
    # A fused update takes plain weights or sharded ones on one mesh, never a mixture.
    meshes = {name: getattr(weight, "device_mesh", None) for name, weight in parameters.items()}
    groups = [
        {
            "params": [w for name, w in parameters.items() if (decays[name], meshes[name]) == (wanted, mesh)],
            "weight_decay": decay,
        }
        for mesh in dict.fromkeys(meshes.values())
        for wanted, decay in ((True, settings.weight_decay), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, fused=True)
    # AdamW would create these at a weight's first gradient, and a checkpoint's contents would depend on the data.
    for weight in parameters.values():
        step = torch.zeros((), dtype=torch.float32, device=weight.device)
        optimizer.state[weight] = {
            "step": step,
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return optimizer


def warmup_steps(settings: TrainConfig) -> int:
    given = settings.warmup_steps
    return math.ceil(_DEFAULT_WARMUP_SHARE * settings.last_step) if given is None else given


def learning_rate(settings: TrainConfig, step: int) -> float:
    """Steps count from 1. The rate peaks on the last warm-up step and reaches its floor on the last step."""
    warmup = max(warmup_steps(settings), 1)
    if step <= warmup:
        return settings.lr * step / warmup
    progress = (step - warmup) / (settings.last_step - warmup)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * (1 - (1 - settings.final_lr_ratio) * (1 - remaining[settings.decay]))


def describe_schedule(settings: TrainConfig, first: int) -> str:
    """Says what the rate does from this step on."""
    last, peak = settings.last_step, min(warmup_steps(settings), settings.last_step)
    parts = [f"is {learning_rate(settings, first):.3g} at step {first:,}"]
    if first < peak:
        parts.append(f"rises to {learning_rate(settings, peak):.3g} at step {peak:,}")
    if max(first, peak) < last:
        shape = {"cosine": "falls along a cosine to", "linear": "falls linearly to", "constant": "stays at"}
        parts.append(f"{shape[settings.decay]} {learning_rate(settings, last):.3g} by step {last:,}")
    return f"The learning rate {listing(parts)}."
