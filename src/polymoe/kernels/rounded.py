"""One copy of an activation in autocast's dtype, for all the layers that keep it for backward on a CPU."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from polymoe.kernels.cpu.library import are_plain

# By storage, since each layer has its own view. The number is the version, which a change in place raises.
_COPIES = WeakKeyDictionary[UntypedStorage, tuple[int, Tensor]]()


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x.to(dtype)`, which must not be changed in place. Calls with the same tensor share their memory."""
    if x.dtype == dtype or torch.compiler.is_compiling() or not are_plain(x) or x.is_inference():
        return x.to(dtype)
    is_whole = x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()
    return _SharedCopy.apply(x, dtype) if is_whole else x.to(dtype)


class _SharedCopy(torch.autograd.Function):
    """Each caller has a node of its own, so that their gradients are added up in the wider dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        version, copy = _COPIES.get(storage := x.untyped_storage(), (None, x))
        if version != x._version or copy.dtype != dtype:
            _COPIES[storage] = x._version, (copy := x.to(dtype))
        return copy.view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # autograd gives it the input's dtype
