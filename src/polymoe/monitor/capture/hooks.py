"""Calls back with the gradients of a module's outputs, or of its input, and changes nothing."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

Listener = Callable[[Sequence[Tensor | None]], None]


class GradientHook(torch.autograd.Function):
    """Unlike a tensor hook, it sees only what arrives from outside when one output is computed from another, and it
    survives an in-place change to a view."""

    @staticmethod
    def forward(ctx: Any, listener: Listener, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.listener = listener
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tell(ctx.listener, gradients)
        return None, *gradients


def tell(listener: Listener, gradients: Sequence[Tensor | None]) -> None:
    if (first := next((gradient for gradient in gradients if gradient is not None), None)) is not None:
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            listener([None if gradient is None else gradient.detach() for gradient in gradients])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuilds arguments or outputs. Whatever holds no changed tensor is returned as it is."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        fields, assign = dict(value), lambda target, key, item: target.__setitem__(key, item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        assign = object.__setattr__
    else:
        return value
    rebuilt = value
    for key, item in fields.items():
        if (new := map_tensors(function, item)) is not item:
            rebuilt = copy.copy(value) if rebuilt is value else rebuilt
            assign(rebuilt, key, new)
    return rebuilt


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def replace_at(value: Any, replacements: dict[int, Tensor]) -> Any:
    """`replacements` names tensors by their place in `tensors_in(value)`."""
    places = count()
    return map_tensors(lambda tensor: replacements.get(next(places), tensor), value)
