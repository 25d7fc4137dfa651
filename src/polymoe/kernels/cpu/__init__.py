"""The CPU backend: the compiled kernel, or PyTorch's products where that is missing or slower."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain

import torch
from torch import Tensor

from polymoe.kernels.arguments import flatten
from polymoe.kernels.cpu import compiled, fallback, library
from polymoe.kernels.cpu.library import TYPES, Product, are_plain, can_widen, matrix, readable, readable_codes
from polymoe.kernels.packed import PackedWeight, Weight
from polymoe.kernels.rows import Call, Kept, Wanted


def is_compiled(dtype: torch.dtype) -> bool:
    return library.library_for(dtype) is not None


def describe(dtype: torch.dtype) -> str:
    kernel = library.library_for(dtype)
    return "PyTorch's products" if kernel is None else f"the compiled kernel for {kernel.title}"


def as_operand(weight: Weight, dtype: torch.dtype) -> Weight:
    """Weights of any usual dtype are converted piece by piece as they are used, so no second copy exists."""
    if isinstance(weight, PackedWeight):
        return readable_codes(weight)
    return readable(weight if weight.dtype in TYPES else weight.to(dtype))


def _library(call: Call, grad_NH: Tensor | None = None) -> library.Library | None:
    has_weights = 0 not in (*call.up.weight.shape, *call.down.weight.shape)  # to the kernel, an empty one is absent
    operands = call.x_NH, call.weight_NK, *call.order, *flatten(call.up, call.down)[0], grad_NH
    can_read = all(can_widen(each) if isinstance(each, PackedWeight) else are_plain(each) for each in operands)
    return library.library_for(call.x_NH.dtype) if has_weights and can_read else None


def forward(call: Call, kept: Kept | None) -> Tensor:
    call.check_rows(int(call.order.ends_EG[-1, -1]))
    kernel = _library(call)
    return fallback.forward(call, kept) if kernel is None else compiled.forward(kernel, call, kept)


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    if (kernel := _library(call, grad_NH)) is None:
        return fallback.backward(call, kept, wanted, grad_NH)
    return compiled.backward(kernel, call, kept, wanted, grad_NH)


def multiply(products: Sequence[tuple[Tensor, Tensor, Tensor]], add: bool = False) -> None:
    """Writes each `left @ right.T` to its `out`, or adds it. Sums are in at least fp32, whatever the operands are."""
    if not products:
        return
    dtype = reduce(torch.promote_types, {tensor.dtype for product in products for tensor in product[:2]})
    out = products[0][2]
    if out.dtype in TYPES and are_plain(*chain(*products)) and (kernel := library.library_for(dtype)) is not None:
        operands = [(readable(left), readable(right), out) for left, right, out in products]
        kernel.multiply([Product(*map(matrix, (a, b, out if add else None, out))) for a, b, out in operands])
        return
    for left, right, out in products:
        out.addmm_(left.to(out.dtype), right.to(out.dtype).T, beta=int(add))
