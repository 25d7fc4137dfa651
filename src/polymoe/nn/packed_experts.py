"""How an experts module holds a packed weight.

The codes take the weight's own name, with the scales beside them. All are frozen parameters with a row for each expert,
so they are moved, split and sharded as any weight is.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from polymoe.kernels.packed import Format, PackedWeight

_PACKING, _SCALES, _ZEROS = "_packing", "_scales", "_zeros"


class _Packing(NamedTuple):
    format: Format
    size_in: int
    group: int


def packed_weight(experts: nn.Module, attribute: str) -> PackedWeight | None:
    if (packing := getattr(experts, attribute + _PACKING, None)) is None:
        return None
    codes, scales, zeros = (getattr(experts, attribute + part) for part in ("", _SCALES, _ZEROS))
    return PackedWeight(packing.format, codes, scales, zeros, packing.size_in, packing.group)


def set_frozen_weight(experts: nn.Module, attribute: str, weight: Tensor | PackedWeight) -> None:
    """A wide weight is in the module's own layout."""
    if hasattr(experts, attribute + _PACKING):
        for part in (_PACKING, _SCALES, _ZEROS):
            delattr(experts, attribute + part)
    if isinstance(weight, PackedWeight):
        setattr(experts, attribute + _PACKING, _Packing(weight.format, weight.size_in, weight.group))
        parts = {"": weight.codes, _SCALES: weight.scales, _ZEROS: weight.zeros}
    else:
        parts = {"": weight}
    for part, tensor in parts.items():
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(experts, attribute + part, tensor)


def packed_weights(model: nn.Module) -> list[PackedWeight]:
    names = ((module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False))
    return [weight for module, name in names if (weight := packed_weight(module, name)) is not None]


def weight_shapes(model: nn.Module) -> dict[Tensor, torch.Size]:
    """Returns the weights that have a gradient, trained or not. Codes stand for theirs, as [experts, out, in]."""
    packed = packed_weights(model)
    shapes, scales = {weight.codes: weight.shape for weight in packed}, {weight.scales for weight in packed}
    return {
        weight: shapes.get(weight, weight.shape)
        for weight in model.parameters()
        if weight in shapes or (weight.is_floating_point() and weight not in scales)
    }
