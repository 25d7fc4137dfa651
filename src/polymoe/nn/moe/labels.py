"""What the layer is told about its tokens besides their values."""

from typing import NamedTuple

import torch
from torch import Tensor

from polymoe.errors import UserError


class Labels(NamedTuple):
    mask: Tensor | None = None
    task_ids: Tensor | None = None
    example_ids: Tensor | None = None
    token_types: Tensor | None = None

    def are_given(self) -> bool:
        return any(label is not None for label in self)

    def over(self, defaults: "Labels") -> "Labels":
        return Labels(*[default if own is None else own for own, default in zip(self, defaults, strict=True)])

    def per_token(self, x: Tensor) -> "Labels":
        """Each label as [N]. The mask then also covers tokens with a negative task or type."""
        mask, task_N, example_N, type_N = [_flatten(*pair, x) for pair in zip(self._fields, self, strict=True)]
        is_real_N = None if mask is None else mask != 0
        for id_N in (task_N, type_N):
            if id_N is not None:
                is_real_N = id_N >= 0 if is_real_N is None else is_real_N & (id_N >= 0)
        return Labels(is_real_N, task_N, example_N, type_N)

    def require(self, name: str, reason: str) -> Tensor:
        if getattr(self, name) is None:
            raise UserError(f"MoE: found no {name}, which {reason} needs. Pass them to the layer or to Routers.record.")
        return getattr(self, name)


def _flatten(name: str, label: Tensor | None, x: Tensor) -> Tensor | None:
    if label is None:
        return None
    label, shape = torch.as_tensor(label, device=x.device), x.shape[:-1]
    if name != "mask":
        if label.is_floating_point():
            raise UserError(f"MoE: found {name} of dtype {label.dtype}. Give integers.")
        label = label.long()
    if label.shape == shape[: label.ndim]:
        return label.reshape(label.shape + (1,) * (len(shape) - label.ndim)).expand(shape).flatten()
    if len(shape) == 1 and label.numel() == shape[0]:  # the model has flattened its tokens
        return label.flatten()
    raise UserError(
        f"MoE: found {name} of shape {list(label.shape)} for an input of shape {list(x.shape)}. "
        f"Give one for each token, {list(shape)}, or for each row, {list(shape[:1])}."
    )
