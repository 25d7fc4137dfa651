"""Puts `polymoe.MoE` in place of a dense model's feed-forward blocks: with random weights, or upcycled from them.

The settings travel in the transformers config, as `polymoe_moe`, so that whatever saves a config saves them too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from polymoe.errors import UserError
from polymoe.nn.block import find_blocks, stacked_weights
from polymoe.nn.moe import MoE
from polymoe.nn.moe.options import OptionError
from polymoe.nn.probing import evaluation_mode
from polymoe.nn.stacked_experts import activation_name

SETTINGS_KEY = "polymoe_moe"
_PROBE_TOKENS = 4


class _FeedForward(NamedTuple):
    up_PIH: Tensor  # P is 2 with a gate, which comes first, and else 1
    down_HI: Tensor
    up_bias_PI: Tensor | None
    down_bias_H: Tensor | None


def replace_feed_forwards(model: Any, fill: bool) -> None:
    """Without `fill`, the new weights are about to be loaded, or do not exist."""
    if (settings := layer_settings(model.config)) is None:
        return
    options, decoder = dict(settings), model.get_decoder()
    upcycle, names = options.pop("upcycle"), _find_feed_forwards(decoder)
    place, numbers = "model.upcycle" if upcycle else "model.moe", options.pop("layers", list(names))
    if find_blocks(model):
        raise UserError(f"{place}: {type(model).__name__} is an MoE already. Remove the section.")
    if not names:
        raise UserError(f"{place}: found no feed-forward blocks in {type(model).__name__}. Choose another family.")
    if unknown := sorted(set(numbers) - set(names)):
        raise UserError(f"{place}.layers: found {unknown[0]}. The model's feed-forward blocks are in {list(names)}.")
    text_model = model.config.get_text_config()
    for name in (names[number] for number in sorted(set(numbers))):
        block = decoder.get_submodule(name)
        with torch.no_grad():
            dense = _read_feed_forward(name, block)
            dtype = dense.down_HI.dtype
            layer = _build(dense, _activation_of(text_model, dense), options, upcycle, place)
            if fill:
                _randomize(layer, getattr(text_model, "initializer_range", 0.02), router_only=upcycle)
            if fill and upcycle:
                _copy(dense, layer)
                _require_same_function(name, block, layer)
        decoder.set_submodule(name, layer.to(dtype).train(block.training))


def layer_settings(architecture: Any) -> dict[str, Any] | None:
    return getattr(architecture, SETTINGS_KEY, None)


def polymoe_layers(model: nn.Module) -> dict[str, MoE]:
    return {name: module for name, module in model.named_modules() if isinstance(module, MoE)}


def _find_feed_forwards(model: nn.Module) -> dict[int, str]:
    """Returns their names, by the number of their layer."""
    paths = [name.split(".") for name, _ in model.named_modules()]
    found = [path for path in paths if len(path) > 1 and path[-2].isdigit() and path[-1] in ("mlp", "feed_forward")]
    return {int(path[-2]): ".".join(path) for path in found}


def _read_feed_forward(name: str, block: nn.Module) -> _FeedForward:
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
            return _FeedForward(up.view(-1, width, hidden), down_HI, up_bias, down_bias)
    raise UserError(f"model: {name} is not two projections around an activation. Choose another family, such as Llama.")


def _activation_of(architecture: Any, block: _FeedForward) -> str:
    keys = ("hidden_activation", "hidden_act", "activation_function", "activation")
    name = next((value for key in keys if (value := getattr(architecture, key, None))), None)
    function = ACT2FN[name] if isinstance(name, str) and name in ACT2FN else None
    if not (activation := activation_name(function, is_gated=len(block.up_PIH) == 2)):
        raise UserError(f"model: the experts have no equivalent of its activation, {name!r}. Choose another family.")
    return activation


def _build(dense: _FeedForward, activation: str, settings: dict[str, Any], upcycle: bool, place: str) -> MoE:
    (hidden, width), options = dense.down_HI.shape, dict(settings)
    if upcycle:
        shared = options.get("shared_expert_size", 0)
        if "expert_size" in options:
            raise UserError(f"{place}.expert_size: it follows from the dense model's width, {width}. Remove it.")
        if shared >= width:
            raise UserError(f"{place}.shared_expert_size: found {shared}. It is a part of the dense width, {width}.")
        if options["top_k"] == 1 or options.get("normalize") is False:
            raise UserError(
                f"{place}: copies of a block equal it only if their weights sum to one. Use a top_k of 2 or more, and "
                "leave out normalize."
            )
        width -= shared
    if by_task := options.get("experts_by_task"):
        for task, ids in by_task.items():
            if len(ids) != len(set(ids)) or len(ids) < options["top_k"] or max(ids) >= options["experts"]:
                fix = f"Give at least {options['top_k']} different ids below {options['experts']}."
                raise UserError(f"{place}.experts_by_task.{task}: found {ids}. {fix}")
        options["experts_by_task"] = [by_task[task] for task in sorted(by_task)]
    has_bias = dense.up_bias_PI is not None or dense.down_bias_H is not None
    options = {"expert_size": width, "num_experts": options.pop("experts")} | options
    try:
        return MoE(hidden, activation=activation, expert_bias=has_bias, **options)
    except OptionError as error:
        key = "experts" if error.option == "num_experts" else error.option
        raise UserError(f"{place}: found {key}={error.detail}") from None


def _randomize(layer: MoE, deviation: float, router_only: bool) -> None:
    for name, weight in (layer.router if router_only else layer).named_parameters():
        weight.zero_() if name.endswith("bias") else weight.normal_(std=deviation)


def _copy(dense: _FeedForward, layer: MoE) -> None:
    """The shared expert takes the block's first units, and every routed expert the rest, so their sum is the block."""
    (up, down), shared = stacked_weights(layer.experts), layer.shared_expert
    assert isinstance(up.matrix, Tensor)
    assert isinstance(down.matrix, Tensor)
    first, rest = slice(split := layer.options.shared_expert_size or 0), slice(split, None)
    up_bias_PI = dense.up_PIH.new_zeros(dense.up_PIH.shape[:2]) if dense.up_bias_PI is None else dense.up_bias_PI
    up.matrix.copy_(dense.up_PIH[:, rest].flatten(0, 1))
    down.matrix.copy_(dense.down_HI[:, rest]).div_(layer.options.scale)
    _fill(up.bias, up_bias_PI[:, rest].flatten())
    _fill(down.bias, None if dense.down_bias_H is None else dense.down_bias_H.float() / layer.options.scale)
    if shared is None:
        return
    for part, linear in enumerate(filter(None, (shared.gate_proj, shared.up_proj))):
        linear.weight.copy_(dense.up_PIH[part, first])
        _fill(linear.bias, up_bias_PI[part, first])
    shared.down_proj.weight.copy_(dense.down_HI[:, first])
    _fill(shared.down_proj.bias, None)
    if layer.shared_expert_gate is not None:  # it starts at one half
        layer.shared_expert_gate.weight.zero_()
        shared.down_proj.weight.mul_(2)


def _fill(bias: Tensor | None, value: Tensor | None) -> None:
    if bias is not None:
        bias.zero_() if value is None else bias.copy_(value)


def _require_same_function(name: str, block: nn.Module, layer: MoE) -> None:
    """A family may do anything in its block's `forward`."""
    x = torch.randn(1, _PROBE_TOKENS, layer.options.hidden_size, generator=torch.Generator().manual_seed(0))
    options = layer.options
    with evaluation_mode(block):
        expected = block.float()(x)
    expert_NK = torch.zeros(_PROBE_TOKENS, 1, dtype=torch.long)
    found = layer.experts(x[0], expert_NK, torch.full((_PROBE_TOKENS, 1), options.scale))
    if layer.shared_expert is not None:
        found += layer.shared_expert(x[0]) / (2 if options.gate_shared_expert else 1)
    if (found - expected[0]).norm() > 1e-3 * expected.norm():
        raise UserError(f"model.upcycle: {name} does more than its two projections. Choose another family.")
