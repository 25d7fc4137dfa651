"""Splits a causal language model in two, so that logits can be computed for chosen positions only."""

import copy
from typing import Any

from torch import Tensor, nn


class _BodyOutput:
    """Stands in for any family's model output: the hidden states, and nothing in every other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _SkippedBody(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _BodyOutput:
        return _BodyOutput(inputs_embeds)


class Head:
    """Hidden states to logits. Families scale, cap or trim their logits in their own `forward`, so this runs that
    very code, on a shallow copy of the model whose body passes its input through."""

    def __init__(self, model: Any) -> None:
        self._model = copy.copy(model)
        self._model._modules = {
            name: _SkippedBody() if child is model.base_model else child for name, child in model.named_children()
        }

    def __call__(self, hidden_NH: Tensor) -> Tensor:
        return self._model.forward(inputs_embeds=hidden_NH[None], return_dict=True).logits.squeeze(0)
