"""Reads many tensors from a device at once, since the host waits for each read."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def to_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    found, batches = dict(tensors), dict[tuple[torch.device, torch.dtype], list[Key]]()
    for key, tensor in tensors.items():
        if not tensor.is_cpu:
            batches.setdefault((tensor.device, tensor.dtype), []).append(key)
    for keys in batches.values():
        parts = torch.cat([tensors[key].flatten() for key in keys]).cpu().split([tensors[key].numel() for key in keys])
        found |= {key: part.view(tensors[key].shape) for key, part in zip(keys, parts, strict=True)}
    return found
