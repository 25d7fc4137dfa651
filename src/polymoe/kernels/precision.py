"""Says on which devices bf16 is fast."""

import torch

_CPU_FLAGS = ("amx_bf16", "avx512_bf16")


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, a product in bf16 is many times as slow as one in fp32."""
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, _CPU_FLAGS))
    return is_ampere_or_newer(device)


def is_ampere_or_newer(device: torch.device) -> bool:
    """These GPUs have tensor cores for bf16, which the CUDA backends need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
