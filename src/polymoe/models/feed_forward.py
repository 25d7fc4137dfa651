"""Finds a dense transformers model's feed-forward blocks, and reads their weights in the experts' layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from polymoe.errors import UserError
from polymoe.nn.stacked_experts import activation_name


class FeedForward(NamedTuple):
    up_PIH: Tensor  # P is 2 with a gate, which comes first, and else 1
    down_HI: Tensor
    up_bias_PI: Tensor | None
    down_bias_H: Tensor | None


def find_feed_forwards(model: nn.Module) -> dict[int, str]:
    """Their names, by the number of their layer."""
    paths = [name.split(".") for name, _ in model.named_modules()]
    found = [path for path in paths if len(path) > 1 and path[-2].isdigit() and path[-1] in ("mlp", "feed_forward")]
    return {int(path[-2]): ".".join(path) for path in found}


def read_feed_forward(name: str, block: nn.Module) -> FeedForward:
    linears: dict[str, Any] = {
        key: part for key, part in block.named_children() if isinstance(part, nn.Linear | Conv1D)
    }
    is_plain = sum(len(list(part.parameters())) for part in linears.values()) == len(list(block.parameters()))
    if linears.keys() == {"gate_proj", "up_proj", "down_proj"}:
        linears = {key: linears[key] for key in ("gate_proj", "up_proj", "down_proj")}
    elif len(linears) != 2:
        is_plain = False
    if is_plain:
        *ups, down_HI = (part.weight.T if isinstance(part, Conv1D) else part.weight for part in linears.values())
        *up_biases, down_bias = (part.bias for part in linears.values())
        (hidden, width), up = down_HI.shape, torch.cat(ups)
        if up.shape in ((width, hidden), (2 * width, hidden)):
            up_bias = None if any(bias is None for bias in up_biases) else torch.cat(up_biases).view(-1, width)
            return FeedForward(up.view(-1, width, hidden), down_HI, up_bias, down_bias)
    raise UserError(f"model: {name} is not two projections around an activation. Choose another family, such as Llama.")


def activation_of(architecture: Any, block: FeedForward) -> str:
    keys = ("hidden_activation", "hidden_act", "activation_function", "activation")
    name = next((value for key in keys if (value := getattr(architecture, key, None))), None)
    function = ACT2FN[name] if isinstance(name, str) and name in ACT2FN else None
    if not (activation := activation_name(function, is_gated=len(block.up_PIH) == 2)):
        raise UserError(f"model: the experts have no equivalent of its activation, {name!r}. Choose another family.")
    return activation
