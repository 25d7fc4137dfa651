"""Lists a model's groups, and the weights that make up each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from polymoe.errors import UserError, suggest
from polymoe.evidence.history import Group, Kind
from polymoe.monitor.layout import RankLayout
from polymoe.nn.block import Block, Submodule, find_blocks, is_experts, kernel_weights, stacked_weights
from polymoe.nn.local_experts import LocalExperts, local_experts
from polymoe.nn.packed_experts import weight_shapes
from polymoe.nn.slices import Slice, sliced_weights
from polymoe.nn.staged_lora import staged_modules

# What a balancer weighs: all the weights that train as one group, or each routed expert.
Scope = Literal["model", "experts"]
_ALL_THAT_TRAIN = Group("(all weights that train)", "module")


@dataclass(eq=False)
class Unit:
    """Its slots are in the same groups, so only their joint Gram matrix is ever needed."""

    num_cells: int  # on this rank
    slots: list["Slot"] = field(default_factory=list)
    local: LocalExperts | None = None  # which of a layer's experts those are, if other ranks have the rest
    number: int = 0  # seeds its sketch, so it is the same whichever other units a step leaves out


@dataclass(eq=False)
class Slot:
    """A slot sees a parameter as one matrix [O, I] for each cell. A tied parameter has a single slot."""

    name: str
    weight: Tensor  # or its codes
    unit: Unit
    transposed: bool = False
    is_stack: bool = False  # of experts, even if there is only one
    wide_shape: torch.Size | None = None  # if that is not the parameter's own
    kept: Slice | None = None  # if this rank has only a slice. The slot is still that of the whole weight.

    def whole(self, gradient: Tensor) -> Tensor:
        """Returns the parameter's gradient as one of the whole weight."""
        return gradient.to_dense() if self.kept is None else self.kept.among_zeros(gradient)

    def whole_factors(self, left_RO: Tensor, right_RI: Tensor) -> tuple[Tensor, Tensor]:
        if self.kept is None:
            return left_RO, right_RI
        widen = self.kept._replace(dim=1).among_zeros
        return (left_RO, widen(right_RI)) if self.kept.dim else (widen(left_RO), right_RI)

    def matrices(self, like_weight: Tensor) -> Tensor:
        """Returns a view [C, O, I] of a tensor that has the weight's shape."""
        stack = like_weight if self.is_stack else like_weight.reshape(1, *_squeezed(like_weight.shape))
        stack = stack.reshape(len(stack), stack.shape[1] if stack.ndim > 1 else 1, -1)
        return stack.mT if self.transposed else stack

    def __post_init__(self) -> None:
        shape = self.wide_shape or self.weight.shape
        self.shape = shape if self.kept is None else self.kept.whole_shape(shape)
        _, self.num_out, self.num_in = self.matrices(torch.empty(self.shape, device="meta")).shape


def _squeezed(shape: Sequence[int]) -> Sequence[int]:
    """Leading ones, as in a stack of one expert, would leave a matrix of one row."""
    return _squeezed(shape[1:]) if len(shape) > 2 and shape[0] == 1 else shape


class _Members(NamedTuple):
    group: Group
    weights: Sequence[Sequence[Tensor]]  # for each expert of a list of modules, else just one list


class Catalog:
    """With a `scope` it also has a balancer's groups, in `balanced`. With `balanced_only` it traces no others."""

    def __init__(
        self,
        model: nn.Module,
        watch: Sequence[str],
        watch_inputs: Sequence[str],
        scope: Scope | None = None,
        balanced_only: bool = False,
    ) -> None:
        self.model, self.scope, self.layout = model, scope, RankLayout(model)
        self.names = {module: name for name, module in model.named_modules()}
        self.blocks = [block for block in find_blocks(model, any_storage=True) if block.storage != "opaque"]
        members = {m.group.name: m for layer, block in enumerate(self.blocks) for m in _block_groups(block, layer)}
        self.inputs = {
            block.layer.module: Group(block.layer.name, "input", layer)
            for layer, block in enumerate(self.blocks)
            if block.layer is not None
        }
        for name, module in matching_modules(model, watch, "watch", need_weights=True):
            members.setdefault(name, _Members(Group(name, "module"), [_chosen(weight_shapes(module))]))
        for name, module in matching_modules(model, watch_inputs, "watch_inputs", need_weights=False):
            if self.layout.is_inside_split_block(module):
                raise UserError(f"watch_inputs: the tensor ranks split what {name} is part of. Watch that whole block.")
            self.inputs.setdefault(module, Group(name, "input"))
        members = {name: member for name, member in members.items() if any(member.weights)}
        if not members and not self.inputs:
            raise UserError(
                f"Monitor: found no experts in {type(model).__name__}. Name the modules to compare tasks on, with "
                "watch=[...]."
            )
        self.groups = [member.group for member in members.values()] + list(self.inputs.values())
        balanced = _balanced(model, list(members.values()), scope)
        self.balanced = [member.group for member in balanced]
        members |= {member.group.name: member for member in balanced}
        self.slots = self._make_slots(model, list(members.values()))
        if balanced_only:
            members, self.inputs = {member.group.name: member for member in balanced}, {}
            needed = {weight for member in balanced for cell in member.weights for weight in cell}
            self.slots = {weight: slot for weight, slot in self.slots.items() if weight in needed}
        self.units = list(dict.fromkeys(slot.unit for slot in self.slots.values()))
        # For each group, the units that add up to each of its Gram matrices.
        self.parts = {
            member.group: [list(dict.fromkeys(self.slots[weight].unit for weight in cell)) for cell in member.weights]
            for member in members.values()
        }
        self.balanced_units = {unit for group in self.balanced for cell in self.parts[group] for unit in cell}
        # The kernel delivers these gradients. All others are found by tracing the modules around them.
        self.kernel_slots = {
            module: {
                name: self.slots[weight] for name, weight in kernel_weights(module).items() if weight in self.slots
            }
            for module in self.names
            if is_experts(module)
        }
        by_kernel = {slot.weight for slots in self.kernel_slots.values() for slot in slots.values()}
        self.traced_weights = self.slots.keys() - by_kernel
        self.traced = {
            module
            for module in self.names
            if not self.slots.keys().isdisjoint(module.parameters())
            or not self.inputs.keys().isdisjoint(module.modules())
        } - {module for module in self.names if isinstance(module, DistributedDataParallel)}

    def _make_slots(self, model: nn.Module, members: list[_Members]) -> dict[Tensor, Slot]:
        places: dict[Tensor, list[tuple[int, int]]] = {}
        stacks: dict[Tensor, LocalExperts | None] = {}
        for number, (group, weights) in enumerate(members):
            for cell, weight in ((cell, weight) for cell, chosen in enumerate(weights) for weight in chosen):
                places.setdefault(weight, []).append((number, cell))
            if group.kind == "experts" and not isinstance(experts := model.get_submodule(group.name), nn.ModuleList):
                stacks |= dict.fromkeys(weights[0], local_experts(experts))
        transposed = {
            getattr(module, side.attribute)
            for module in (block.experts.module for block in self.blocks)
            if is_experts(module) and module.is_transposed
            for side in stacked_weights(module)
            if isinstance(side.matrix, Tensor)
        }
        shapes, sliced = weight_shapes(model), sliced_weights(model)
        units: dict[object, Unit] = {}
        slots: dict[Tensor, Slot] = {}
        for name, weight in model.named_parameters():
            if weight in places:
                num_cells = len(weight) if weight in stacks else 1
                unit = units.setdefault(tuple(places[weight]), Unit(num_cells, [], stacks.get(weight), len(units)))
                layout = weight in transposed, weight in stacks, shapes[weight], sliced.get(name)
                slots[weight] = Slot(name, weight, unit, *layout)
                unit.slots.append(slots[weight])
        return slots


def _balanced(model: nn.Module, members: list[_Members], scope: Scope | None) -> list[_Members]:
    if scope == "model":
        members = [_Members(_ALL_THAT_TRAIN, [_chosen(weight_shapes(model))])]
    else:
        members = [member for member in members if scope is not None and member.group.kind == "experts"]
    return [member for member in members if any(weight.requires_grad for cell in member.weights for weight in cell)]


def _block_groups(block: Block, layer: int) -> Iterator[_Members]:
    name, experts = block.experts
    if isinstance(experts, nn.ModuleList):
        chosen = set(_chosen(weight_shapes(experts)))
        weights = [[weight for weight in expert.parameters() if weight in chosen] for expert in experts]
        yield _Members(Group(name, "experts", layer, len(experts)), weights)
    else:
        stacks = kernel_weights(experts).values() if is_experts(experts) else weight_shapes(experts)
        yield _Members(Group(name, "experts", layer, block.num_experts), [_chosen(stacks)])
    parts: list[tuple[Kind, Submodule | None]] = [("layer", block.layer), ("router", block.router)]
    parts += [("shared", part) for part in block.shared]
    for kind, part in parts:
        if part is not None:
            yield _Members(Group(part.name, kind, layer), [_chosen(weight_shapes(part.module))])


def _chosen(weights: Iterable[Tensor]) -> list[Tensor]:
    """Returns those that train. If none does, it returns all of them, for the gradient that they would get."""
    weights = [weight for weight in weights if weight.numel()]
    return [weight for weight in weights if weight.requires_grad] or weights


def matching_modules(
    model: nn.Module, patterns: Sequence[str], argument: str, need_weights: bool
) -> Iterator[Submodule]:
    passing = staged_modules(model)  # they come and go, while a monitor's groups stay
    modules = {name: module for name, module in model.named_modules() if module not in passing}
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise UserError(f"{argument}: found a {type(pattern).__name__}. Give names, as in `named_modules()`.")
        names = [pattern] if pattern in modules else [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise UserError(f"{argument}: no module is called {pattern!r}. {suggest(pattern, _examples(modules))}")
        names = [name for name in names if not need_weights or any(True for _ in modules[name].parameters())]
        if not names:
            raise UserError(f"{argument}: {pattern!r} has no weights. For the gradient at its input, use watch_inputs.")
        yield from (Submodule(name, modules[name]) for name in names)


def _examples(modules: dict[str, nn.Module]) -> list[str]:
    """Leaves out the repeats of numbered layers, which would flood a message."""
    return [name for name in modules if name and all(part == "0" for part in name.split(".") if part.isdigit())]
