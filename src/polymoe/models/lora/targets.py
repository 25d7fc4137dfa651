"""Finds the modules that each of LoRA's targets stands for. It needs only a model's structure, not its weights."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn

from polymoe.errors import UserError
from polymoe.nn.block import Block, find_blocks, stacked_weights
from polymoe.nn.moe import MoE

Modules = dict[str, nn.Module]

_LAYER = re.compile(r"((?:\w+\.)*?)(\d+)(?:\.|$)")


def find_targets(
    model: nn.Module, blocks: Sequence[Block], targets: Collection[str], layers: Collection[int] | None, place: str
) -> dict[str, Modules]:
    """Returns the modules of each target, by their names. `layers` does not apply to the embeddings."""
    found = {target: find(model, blocks) for target, (find, _) in _TARGETS.items() if target in targets}
    for target in (target for target, modules in found.items() if not modules):
        others = [other for other, (find, _) in _TARGETS.items() if find(model, blocks)]
        raise UserError(
            f"{place}: the target {target!r} reaches nothing, since {type(model).__name__} has no "
            f"{_TARGETS[target][1]}. Choose among {', '.join(others)}."
        )
    return found if layers is None else _in_layers(model, blocks, found, set(layers), place)


def adaptable_weights(model: nn.Module) -> dict[str, tuple[str, int | None]]:
    """Returns the target and the layer of each weight that can have an adapter. The model has none yet."""
    stack = _layer_stack(blocks := find_blocks(model)) or ""
    weights: dict[str, tuple[str, int | None]] = {}
    for target, (find, _) in _TARGETS.items():
        for name, module in find(model, blocks).items():
            keys = [side.attribute for side in stacked_weights(module)] if target == "experts" else ["weight"]
            weights |= {f"{name}.{key}": (target, _layer_number(name, stack)) for key in keys}
    return weights


def _in_layers(
    model: nn.Module, blocks: Sequence[Block], found: dict[str, Modules], layers: set[int], place: str
) -> dict[str, Modules]:
    if (stack := _layer_stack(blocks)) is None:
        raise UserError(f"{place}: found layers, but {type(model).__name__} has no numbered layers. Leave them out.")
    if max(layers) >= (count := len(list(model.get_submodule(stack.removesuffix(".")).children()))):
        raise UserError(f"{place}: layers has {max(layers)}, but the model's layers are 0 to {count - 1}. Correct it.")
    kept, reached = dict(found), set()
    for target in (target for target in found if target != "embeddings"):
        numbers = {name: _layer_number(name, stack) for name in found[target]}
        kept[target] = {name: module for name, module in found[target].items() if numbers[name] in layers}
        if not kept[target]:
            raise UserError(
                f"{place}: the target {target!r} reaches nothing in the layers {sorted(layers)}. Remove it, or add "
                f"one of the layers {sorted(number for number in set(numbers.values()) if number is not None)}."
            )
        reached |= set(numbers.values())
    for number in sorted(layers - reached):
        raise UserError(
            f"{place}: layers has {number}, where none of the targets {', '.join(found)} is. Remove it, or add a "
            "target that this layer has."
        )
    return kept


def _layer_stack(blocks: Sequence[Block]) -> str | None:
    """Returns what precedes a layer's number, such as "model.layers."."""
    return match[1] if (match := _LAYER.match(blocks[0].experts.name)) else None


def _layer_number(name: str, stack: str) -> int | None:
    return int(match[2]) if (match := _LAYER.match(name)) and match[1] == stack else None


def _linears_of(model: nn.Module, class_endings: tuple[str, ...]) -> Modules:
    # Subclasses of Linear override forward, which an adapter would replace.
    return {
        f"{name}.{key}".lstrip("."): child
        for name, module in model.named_modules()
        if type(module).__name__.endswith(class_endings)
        for key, child in module.named_children()
        if type(child) is nn.Linear
    }


def _attention(model: nn.Module, _: Sequence[Block]) -> Modules:
    return _linears_of(model, ("Attention", "MLA", "DeltaNet"))


def _experts(_: nn.Module, blocks: Sequence[Block]) -> Modules:
    return dict(block.experts for block in blocks)


def _mlp(model: nn.Module, blocks: Sequence[Block]) -> Modules:
    """The gate of a shared expert counts as a part of it, but for that of `polymoe.MoE`, which trains whole."""
    stack = _layer_stack(blocks) or ""  # a vision tower has such modules too
    routing = {part for block in blocks if block.router for part in block.router.module.modules()}
    linears = {name: part for name, part in _linears_of(model, ("MLP", "Mlp")).items() if name.startswith(stack)}
    for block in blocks:
        for name, shared in block.shared:
            if not (isinstance(shared, nn.Linear) and block.layer and isinstance(block.layer.module, MoE)):
                linears |= {key: part for key, part in shared.named_modules(prefix=name) if type(part) is nn.Linear}
    return {name: linear for name, linear in linears.items() if linear not in routing}


def _routers(_: nn.Module, blocks: Sequence[Block]) -> Modules:
    """Most routers hold their matrix themselves, and some have a linear layer for it."""
    found: Modules = {}
    for name, router in (block.router for block in blocks if block.router is not None):
        if getattr(getattr(router, "weight", None), "ndim", None) == 2:
            found[name] = router
        else:
            found |= {key: part for key, part in router.named_modules(prefix=name) if isinstance(part, nn.Linear)}
    return found


def has_plain_embedding(model: Any) -> bool:
    """An update is added to the embedding's output, which equals adding it to the rows unless they are normalised."""
    embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    return isinstance(embedding, nn.Embedding) and not any("Norm" in type(m).__name__ for m in embedding.modules())


def _embeddings(model: Any, _: Sequence[Block]) -> Modules:
    if not has_plain_embedding(model):
        return {}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    parts = [embedding, head] if type(head) is nn.Linear else [embedding]
    return {name: part for name, part in model.named_modules() if part in parts}


# How to find each target, and what it is. Adapters are drawn in this order.
_TARGETS: dict[str, tuple[Callable[[Any, Sequence[Block]], Modules], str]] = {
    "attention": (_attention, "attention layers to adapt"),
    "experts": (_experts, "routed experts"),
    "mlp": (_mlp, "dense blocks or shared experts"),
    "router": (_routers, "routers with a matrix"),
    "embeddings": (_embeddings, "embedding that is a plain table"),
}
