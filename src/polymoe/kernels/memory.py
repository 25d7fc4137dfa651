"""Large buffers without the cost of faulting them in 4 KiB at a time."""

import math

import numpy as np
import torch
from torch import Tensor

_NUMPY_HUGE_PAGE_THRESHOLD = 4 << 20
_CACHE_LINE = 64


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Replaces `torch.empty`. NumPy asks Linux for huge pages and PyTorch does not; they fill six times as fast."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _NUMPY_HUGE_PAGE_THRESHOLD:
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(size + _CACHE_LINE, dtype=np.uint8)
    start = -torch.from_numpy(block).data_ptr() % _CACHE_LINE
    storage = torch.from_numpy(block[start : start + size]).untyped_storage()
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def is_transposed(weight: Tensor) -> bool:
    return weight.ndim == 3 and not weight.is_contiguous() and weight.mT.is_contiguous()


def gradient_buffer(weight: Tensor) -> Tensor:
    """The buffer has the weight's layout, so that autograd adopts it without a copy."""
    if is_transposed(weight):
        return empty(weight.mT.shape, weight.dtype, weight.device).mT
    return empty(weight.shape, weight.dtype, weight.device)
