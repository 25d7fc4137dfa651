"""Splits a model's experts over ranks, and gives each layer its exchange."""

from collections.abc import Collection
from functools import partial

from torch import nn

from polymoe.errors import UserError
from polymoe.nn.block import Block, find_blocks, is_experts
from polymoe.nn.local_experts import LocalExperts, keep_local_experts, local_experts, split_weights
from polymoe.nn.moe import MoE
from polymoe.nn.moe.experts import ExpertList, dispatch_locally
from polymoe.parallel.exchange.exchange import Exchange, Savings
from polymoe.parallel.exchange.overlap import Overlap
from polymoe.parallel.exchange.shared_expert import MovedSharedExpert, can_move, dispatch_with_overlap
from polymoe.ranks.collectives import Ranks


def all_blocks(model: nn.Module) -> list[Block]:
    """Returns those on the kernel, and those of `polymoe.MoE` with any experts."""
    blocks = find_blocks(model, any_storage=True)
    return [b for b in blocks if b.storage == "kernel" or (b.layer is not None and isinstance(b.layer.module, MoE))]


def check_splittable(model: nn.Module, parts: int, place: str) -> None:
    if parts > 1 and not all_blocks(model):
        raise UserError(f"{place}: found {parts}, but {type(model).__name__} has no experts to split. Use 1.")
    for block in all_blocks(model) if parts > 1 else ():
        name, experts = block.experts
        if not isinstance(experts, ExpertList) and not _is_stack(block):
            raise UserError(f"{place}: the weights of {name} are not stacked by expert, so it cannot be split. Use 1.")
        if (total := block.num_experts) % parts:
            raise UserError(f"{place}: found {parts}, which does not divide the {total} experts of {name}. Change it.")


def drop_remote_experts(model: nn.Module, part: int, parts: int) -> None:
    """A model may come with only its local experts already."""
    for block in all_blocks(model) if parts > 1 else ():
        experts, local = block.experts.module, LocalExperts.of(block.num_experts, part, parts)
        if local_experts(experts) is None:
            keep_local_experts(experts, local)
        assert local_experts(experts) == local


def split_experts(
    model: nn.Module, ranks: Ranks, overlap: Overlap, savings: Savings, fixed: Collection[nn.Module]
) -> dict[nn.Module, Exchange]:
    """A shared expert among `fixed` has collectives of its own, and stays where the model calls it."""
    drop_remote_experts(model, ranks.rank, ranks.size)
    exchanges = {}
    for number, block in enumerate(all_blocks(model)):
        (name, experts), local = block.experts, LocalExperts.of(block.num_experts, ranks.rank, ranks.size)
        exchanges[experts] = experts.forward = exchange = Exchange(
            experts, local, name, number, ranks, overlap, savings
        )
        layer = block.layer and block.layer.module
        shared = next(
            (part.module for part in block.shared if part.module not in fixed and can_move(part.module)), None
        )
        if isinstance(layer, MoE):
            if layer.dispatcher is dispatch_locally:
                layer.dispatcher = partial(dispatch_with_overlap, exchange, overlap)
        elif layer is not None and shared is not None:
            MovedSharedExpert(layer, shared, exchange, overlap)
    return exchanges


def _is_stack(block: Block) -> bool:
    """Not so under PEFT's wrapper, or with a module of its own for each expert's norm."""
    name, experts = block.experts
    if not is_experts(experts) or name.endswith(".base_layer"):
        return False
    has_list = any(isinstance(part, nn.ModuleList) for part in experts.modules())
    return not has_list and len({len(weight) for weight in split_weights(experts).values()}) == 1
