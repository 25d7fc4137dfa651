"""Lets a model read a layer's experts only while that layer runs. An export then needs the memory of one layer.

Between passes, such a weight is a parameter of the right shape and no memory. So its values are read through
`materialize`, and changed through `edit`. Both take an ordinary weight too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.kernels import memory
from polymoe.kernels.packed import PackedWeight
from polymoe.nn.packed_experts import set_frozen_weight
from polymoe.nn.stacked_experts import IMPLEMENTATION, implementation_of

_ATTRIBUTE = "polymoe_source"


@dataclass(frozen=True)
class _Source:
    read: Callable[[], Tensor | PackedWeight]
    is_transposed: bool
    edits: list[Callable[[Tensor], object]] = field(default_factory=list)


def on_demand(like: Tensor, read: Callable[[], Tensor | PackedWeight], is_transposed: bool = False) -> nn.Parameter:
    """`read` returns new memory each time, or a private mapping."""
    weight = nn.Parameter(torch.zeros((), dtype=like.dtype).expand(like.shape), requires_grad=False)
    setattr(weight, _ATTRIBUTE, _Source(read, is_transposed))
    return weight


def stream(experts: Any, attribute: str, like: Tensor, read: Callable[[], Tensor | PackedWeight]) -> None:
    weight = on_demand(like, read, experts.is_transposed)
    set_frozen_weight(experts, attribute, weight)
    experts.register_forward_pre_hook(partial(_fetch, attribute, weight))
    experts.register_forward_hook(lambda module, *_: set_frozen_weight(module, attribute, weight), always_call=True)


def _fetch(attribute: str, weight: Tensor, experts: Any, _: object) -> None:
    source = getattr(weight, _ATTRIBUTE)
    stays_packed = not source.edits and implementation_of(experts) == IMPLEMENTATION
    set_frozen_weight(experts, attribute, source.read() if stays_packed else materialize(weight))


@torch.no_grad()
def materialize(weight: Tensor) -> Tensor:
    if (source := getattr(weight, _ATTRIBUTE, None)) is None:
        return weight.detach()
    values = source.read()
    if isinstance(values, PackedWeight):
        values = widen_stack(values, weight.dtype, source.is_transposed)
    for change in source.edits:
        change(values)
    return values


@torch.no_grad()
def edit(weight: Tensor, change: Callable[[Tensor], object]) -> None:
    """`change` works in place. For a streamed weight it runs whenever that is read."""
    if (source := getattr(weight, _ATTRIBUTE, None)) is None:
        change(weight)
    else:
        source.edits.append(change)


def widen_stack(packed: PackedWeight, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    """Returns the weight in a module's own layout."""
    num_experts, size_out, size_in = packed.shape
    shape = (num_experts, size_in, size_out) if is_transposed else (num_experts, size_out, size_in)
    wide = memory.empty(shape, dtype, packed.device)
    for number, out in enumerate(wide):
        matrix = packed[number].widen(dtype)
        out.copy_(matrix.T if is_transposed else matrix)
    return wide
