"""Rounds a merged model to the dtypes of its export, and measures what that does to LoRA's update."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polymoe.models.lora import adapted_weights, layers_with_rows
from polymoe.models.streaming import edit

# An error below this share of the update is not worth a word.
_NOTABLE = 0.05
_CHUNK_VALUES = 1 << 18


class Rounding:
    """Make it before the adapters are merged."""

    def __init__(self, module: Any) -> None:
        self._updates = {weight: adapter.squared_norm() for weight, adapter in adapted_weights(module).items()}
        for layer in layers_with_rows(module).values():
            of_rows = float(layer.token_rows.weight.detach().square().sum())
            self._updates[layer.weight] = self._updates.get(layer.weight, 0) + of_rows
        self._errors: dict[Tensor, float] = {}

    def apply(self, module: Any, dtypes: Mapping[str, torch.dtype]) -> None:
        """The weights keep their dtype, and take the values that they will be stored with."""
        for name, tensor in module.state_dict(keep_vars=True).items():
            if tensor.dtype != dtypes[name]:
                edit(tensor, partial(self._round, tensor, dtypes[name]))

    def notes(self) -> list[str]:
        """Call it once every weight has been read."""
        update = sum(self._updates.values())
        if not update or (share := math.sqrt(sum(self._errors.values()) / update)) < _NOTABLE:
            return []
        return [
            f"Rounding to bf16 moved the adapted weights by {share:.0%} of what training did. To keep the update "
            "whole, export without --bf16."
        ]

    def _round(self, weight: Tensor, dtype: torch.dtype, values: Tensor) -> None:
        measures, error = weight in self._updates and weight not in self._errors, 0.0
        for part in values.view(-1).split(_CHUNK_VALUES) if values.is_contiguous() else [values]:
            rounded = part.to(dtype)
            error += float((part - rounded).square_().sum()) if measures else 0
            part.copy_(rounded)
        if measures:
            self._errors[weight] = error
