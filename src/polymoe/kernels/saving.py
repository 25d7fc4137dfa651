"""Keeps packed weights for backward as their tensors, so that autograd's hooks and its check of versions see them."""

from typing import Any

from polymoe.kernels.packed import PackedWeight, Weight


def save_operands(ctx: Any, *operands: Weight | None) -> None:
    ctx.layouts = [(w.format, w.size_in, w.group) if isinstance(w, PackedWeight) else None for w in operands]
    ctx.save_for_backward(*[t for w in operands for t in (w.tensors if isinstance(w, PackedWeight) else (w,))])


def saved_operands(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [
        next(tensors)
        if layout is None
        else PackedWeight(layout[0], next(tensors), next(tensors), next(tensors), *layout[1:])
        for layout in ctx.layouts
    ]
