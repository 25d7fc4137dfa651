"""Finds a model's MoE blocks and says where their parts are. Blocks are recognised by duck typing."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from polymoe.kernels.packed import PackedWeight
from polymoe.nn.local_experts import local_experts
from polymoe.nn.packed_experts import packed_weight
from polymoe.nn.staged_lora import staged_weights

ROUTER_NAMES = ("router", "gate")
# How a block keeps its experts: in transformers' layout, which the kernel runs; as a list of modules; as weights that
# are stacked by expert in another way; or in a way that tells no expert from the next.
Storage = Literal["kernel", "list", "stack", "opaque"]


class Submodule(NamedTuple):
    name: str  # as in the model's `named_modules()`
    module: nn.Module


@dataclass(frozen=True)
class Block:
    experts: Submodule
    router: Submodule | None
    shared: tuple[Submodule, ...]  # the shared expert, and its gate where it has one
    layer: Submodule | None  # the module that holds the experts
    storage: Storage

    @property
    def num_experts(self) -> int:
        """This counts the experts of all ranks together."""
        experts = self.experts.module
        if (local := local_experts(experts)) is not None:
            return local.total
        if isinstance(experts, nn.ModuleList):
            return len(experts)
        return len(stacked_weights(experts)[0].matrix if self.storage == "kernel" else next(experts.parameters()))


def find_blocks(model: nn.Module, any_storage: bool = False) -> list[Block]:
    """Returns the blocks that run on the kernel, and with `any_storage` one for every other module called "experts"."""
    return [
        _block_around(model, Submodule(name, module))
        for name, module in model.named_modules()
        if is_experts(module) or (any_storage and name.rpartition(".")[2] == "experts")
    ]


def _block_around(model: nn.Module, experts: Submodule) -> Block:
    name = re.sub(r"(\.base_layer)+$", "", experts.name)  # PEFT wraps the experts once for each adapted weight
    siblings, parent = _siblings(model, name), name.rpartition(".")[0]
    router = next((part for key, part in siblings.items() if key in ROUTER_NAMES), None)
    # Granite keeps its shared expert beside the block rather than inside it.
    nearby = siblings | _siblings(model, parent)
    shared = tuple(part for key, part in nearby.items() if key.startswith(("shared_expert", "shared_mlp")))
    layer = Submodule(parent, model.get_submodule(parent)) if name else None
    return Block(experts, router, shared, layer, _storage(experts.module))


def _siblings(model: nn.Module, name: str) -> dict[str, Submodule]:
    if not name:
        return {}
    parent, dot, _ = name.rpartition(".")
    return {key: Submodule(parent + dot + key, child) for key, child in model.get_submodule(parent).named_children()}


def _storage(experts: nn.Module) -> Storage:
    if is_experts(experts):
        return "kernel"
    if any(map(is_experts, experts.modules())):  # a wrapper, such as PEFT's, around experts that are a block themselves
        return "opaque"
    if isinstance(experts, nn.ModuleList):
        return "list" if len(experts) else "opaque"
    shapes = [weight.shape for weight in experts.parameters()]
    is_stack = any(len(shape) > 2 for shape in shapes) and len({shape[:1] for shape in shapes}) == 1
    return "stack" if is_stack else "opaque"


class StackedWeight(NamedTuple):
    """Holds one projection of all experts of a module."""

    attribute: str
    matrix: Tensor | PackedWeight  # a view as [experts, out, in], however it is stored
    bias: Tensor | None


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def stacked_weights(experts: nn.Module) -> tuple[StackedWeight, StackedWeight]:
    """Returns the projections before and after the activation."""

    def read(attribute: str) -> StackedWeight:
        weight = getattr(experts, attribute)
        bias = getattr(experts, f"{attribute}_bias") if experts.has_bias else None
        if (packed := packed_weight(experts, attribute)) is not None:
            return StackedWeight(attribute, packed, bias)
        return StackedWeight(attribute, weight.mT if experts.is_transposed else weight, bias)

    return read("gate_up_proj" if experts.has_gate else "up_proj"), read("down_proj")


def expert_stacks(model: nn.Module) -> dict[str, tuple[Any, StackedWeight]]:
    """Returns the matrices of all routed experts by their names in the model, each with its module."""
    return {
        f"{name}.{side.attribute}": (experts, side)
        for name, experts in (block.experts for block in find_blocks(model))
        for side in stacked_weights(experts)
    }


def kernel_weights(experts: nn.Module) -> dict[str, Tensor]:
    """Returns an experts module's weights, by the names under which the kernel delivers their gradients.

    A packed weight is known by its codes.
    """
    weights, adapters = {}, getattr(experts, "lora", None)
    for name, side in zip(("gate_up", "down"), stacked_weights(experts), strict=True):
        weights[name] = getattr(experts, side.attribute)
        if side.bias is not None:
            weights[f"{name}_bias"] = side.bias
        if adapters is not None:
            weights |= {f"{name}_lora_a": adapters[side.attribute].a, f"{name}_lora_b": adapters[side.attribute].b}
        if hasattr(experts, "staged"):
            weights |= staged_weights(name, experts.get_submodule(f"staged.{side.attribute}"))
    return weights
