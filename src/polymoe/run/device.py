"""Turns `train.device` into a device that works."""

import torch

from polymoe.errors import UserError


def choose_device(asked: str) -> torch.device:
    """With several ranks, "cuda" is the device that the job has made current."""
    name = asked if asked != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"train.device: {name!r} is not available here. Use 'auto', 'cpu' or 'cuda:N'.") from None
    return probe.device
