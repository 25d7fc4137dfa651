"""Finds a model's MoE blocks and says where their parts are. Blocks are recognised by duck typing."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from polymoe.nn.share import share_of


class StackedWeight(NamedTuple):
    """One projection of all experts of a module."""

    attribute: str
    matrix: Tensor  # a view as [experts, out, in], however it is stored
    bias: Tensor | None


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def stacked_weights(experts: nn.Module) -> tuple[StackedWeight, StackedWeight]:
    """The projections before and after the activation."""

    def read(attribute: str) -> StackedWeight:
        weight = getattr(experts, attribute)
        bias = getattr(experts, f"{attribute}_bias") if experts.has_bias else None
        return StackedWeight(attribute, weight.mT if experts.is_transposed else weight, bias)

    return read("gate_up_proj" if experts.has_gate else "up_proj"), read("down_proj")


def kernel_weights(experts: nn.Module) -> dict[str, Tensor]:
    """An experts module's weights, by the names under which the kernel delivers their gradients."""
    weights, adapters = {}, getattr(experts, "lora", None)
    for name, side in zip(("gate_up", "down"), stacked_weights(experts), strict=True):
        weights[name] = getattr(experts, side.attribute)
        if side.bias is not None:
            weights[f"{name}_bias"] = side.bias
        if adapters is not None:
            weights |= {f"{name}_lora_a": adapters[side.attribute].a, f"{name}_lora_b": adapters[side.attribute].b}
    return weights


class Part(NamedTuple):
    name: str  # as in the model's `named_modules()`
    module: nn.Module


@dataclass(frozen=True)
class Block:
    experts: Part
    router: Part | None
    shared: tuple[Part, ...]  # the shared expert, and its gate where it has one
    layer: Part | None  # the module that holds the experts

    @property
    def num_experts(self) -> int:
        """On all ranks together."""
        share = share_of(self.experts.module)
        return len(stacked_weights(self.experts.module)[0].matrix) if share is None else share.total


def find_blocks(model: nn.Module) -> list[Block]:
    return [block_around(model, Part(*item)) for item in model.named_modules() if is_experts(item[1])]


def block_around(model: nn.Module, experts: Part) -> Block:
    name = re.sub(r"(\.base_layer)+$", "", experts.name)  # PEFT wraps the experts once for each adapted weight
    siblings, parent = _siblings(model, name), name.rpartition(".")[0]
    router = next((part for key, part in siblings.items() if key in ("router", "gate")), None)
    # Granite keeps its shared expert beside the block rather than inside it.
    nearby = siblings | _siblings(model, parent)
    shared = tuple(part for key, part in nearby.items() if key.startswith(("shared_expert", "shared_mlp")))
    return Block(experts, router, shared, Part(parent, model.get_submodule(parent)) if name else None)


def _siblings(model: nn.Module, name: str) -> dict[str, Part]:
    if not name:
        return {}
    parent, dot, _ = name.rpartition(".")
    return {key: Part(parent + dot + key, child) for key, child in model.get_submodule(parent).named_children()}
