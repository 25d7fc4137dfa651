"""One copy of a norm's result in autocast's dtype, for all the layers that keep it for backward on a CPU.

A user's own tensor never gets one, since NumPy or `.data` could change its values unseen.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from polymoe.kernels.cpu.library import are_plain

# By storage, since each layer has its own view. The number is the version, which a change in place raises.
_COPIES = WeakKeyDictionary[UntypedStorage, tuple[int, Tensor]]()


def share_rounded(fresh: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the copy, which must not be changed in place. `fresh` is contiguous, and fills its storage."""
    _COPIES[fresh.untyped_storage()] = fresh._version, (copy := fresh.to(dtype))
    return copy


def rounded_if_shared(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the shared copy of `x` in this dtype if there is one, and else `x`."""
    if x.dtype == dtype or torch.compiler.is_compiling() or not are_plain(x) or x.is_inference():
        return x
    version, copy = _COPIES.get(x.untyped_storage(), (None, x))
    is_same = version == x._version and copy.dtype == dtype and x.is_contiguous() and x.numel() == copy.numel()
    return _InPlaceOf.apply(x, [copy]) if is_same else x


class _InPlaceOf(torch.autograd.Function):
    """Each caller has a node of its own, so that their gradients are added up in the wider dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hidden_from_autograd: list[Tensor]) -> Tensor:
        return hidden_from_autograd[0].view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # autograd gives it the input's dtype
