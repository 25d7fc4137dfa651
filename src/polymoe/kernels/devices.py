"""Says what a device can do. Every choice of a kernel or a dtype that depends on the hardware asks here."""

from contextlib import AbstractContextManager
from functools import cache

import torch

_CPU_FLAGS = ("amx_bf16", "avx512_bf16")


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, a product in bf16 is many times as slow as one in fp32."""
    if device.type == "cpu":
        return any(map(torch.cpu.get_capabilities().get, _CPU_FLAGS))
    return is_ampere_or_newer(device)


def is_ampere_or_newer(device: torch.device) -> bool:
    """These GPUs have tensor cores for bf16. AMD's count too, since they report generation 9 or higher."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def nvidia_generation(device: torch.device) -> int:
    """Returns 8 for Ampere and Ada, 9 for Hopper, and 0 for a device that is not NVIDIA's."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and torch.version.hip is None else 0


def has_grouped_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere PyTorch's grouped matmul is a loop over the groups, for which the host waits in every call."""
    return dtype == torch.bfloat16 and nvidia_generation(device) in (9, 10)


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    is_built = nvidia_generation(device) >= 8 and torch.backends.cuda.is_flash_attention_available()
    return is_built and dtype in (torch.bfloat16, torch.float16)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The host goes on while the copy runs, and may let go of the tensor. CUDA needs pinned memory for that.

    On MPS the host waits, since such a copy would read the tensor after it was freed (pytorch/pytorch#189690).
    """
    is_staged = tensor.is_cpu and device.type == "cuda"
    return (tensor.pin_memory() if is_staged else tensor).to(device, non_blocking=device.type not in ("cpu", "mps"))


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards the CPU's generator and the device's are as they were before."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def free_gpu_bytes(device: torch.device) -> int:
    """What PyTorch's allocator has cached counts as free."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def wide_float(device: torch.device) -> torch.dtype:
    """Returns the dtype for long sums: fp64, or fp32 on a device without it, such as Apple's GPUs."""
    return torch.float64 if device.type in ("cpu", "cuda") or _has_fp64(device) else torch.float32


@cache
def _has_fp64(device: torch.device) -> bool:
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
