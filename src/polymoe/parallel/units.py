"""Says which modules FSDP gathers together, and runs a model that is still on the host in the same portions."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from polymoe.errors import UserError
from polymoe.nn.block import is_experts
from polymoe.nn.local_experts import split_weights
from polymoe.parallel.splitting import all_blocks

_ATTRIBUTE = "polymoe_sharding_policy"


class ShardingPolicy(NamedTuple):
    """This is what sharding may assume of the loop that trains a model. Of a user's own loop it assumes nothing."""

    casts_experts: bool = False  # every pass rounds the experts' weights to bf16
    groups_by_mesh: bool = False  # no group of the optimizer has both plain weights and sharded ones

    def attach(self, model: nn.Module) -> None:
        setattr(model, _ATTRIBUTE, self)

    @classmethod
    def of(cls, model: nn.Module) -> "ShardingPolicy":
        return getattr(model, _ATTRIBUTE, cls())


def require_sharding_of_codes(place: str) -> None:
    if torch.__version__ < "2.13":  # its FSDP takes only floating weights
        raise UserError(
            f"{place}: torch {torch.__version__} cannot shard packed experts. Split the experts over all ranks "
            "instead, or install torch 2.13 or newer."
        )


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost lists that have experts in them. A layer with a weight that is tied to one
    elsewhere is left out, since that must be gathered with the whole model."""
    experts, uses = {block.experts.module for block in all_blocks(model)}, _count_uses(model)
    return [
        layer
        for layer in _members(model, experts)
        if all(count == uses[weight] for weight, count in _count_uses(layer).items())
    ]


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _members(module: nn.Module, experts: set[nn.Module]) -> Iterator[nn.Module]:
    if module in experts or experts.isdisjoint(module.modules()):
        return
    for child in module.children():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child, experts)
        elif list(child.parameters()):
            yield child


@contextmanager
def probed_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, passes without gradients run on the device, which holds only one layer at a time. Buffers stay there.

    The results are of no use but to a probe: the first expert of each stack stands in for all, so that most of the
    model need not travel in every pass.
    """
    for module in model.modules():
        for key, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, buffer.to(device))
    layers = find_layers(model)
    in_layers = {module for layer in layers for module in layer.modules()}
    with ExitStack() as whole:
        _lend([module for module in model.modules() if module not in in_layers], device, whole)
        for layer in layers:
            loan = whole.enter_context(ExitStack())
            whole.enter_context(layer.register_forward_pre_hook(partial(_before_layer, device, loan), prepend=True))
            whole.enter_context(layer.register_forward_hook(partial(_after_layer, loan), always_call=True))
        yield


def _before_layer(device: torch.device, loan: ExitStack, layer: nn.Module, _: object) -> None:
    _lend(list(layer.modules()), device, loan)


def _after_layer(loan: ExitStack, *_: object) -> None:
    loan.close()


def _lend(modules: Collection[nn.Module], device: torch.device, loan: ExitStack) -> None:
    """The copies are frozen, or autocast would keep its cast of each until the pass ends."""
    stacks = {weight for module in modules if is_experts(module) for weight in split_weights(module).values()}
    copies: dict[nn.Parameter, nn.Parameter] = {}
    for module in modules:
        for key, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in copies:
                sent = (weight.detach()[:1] if weight in stacks else weight.detach()).to(device)
                copies[weight] = nn.Parameter(sent.expand_as(weight).contiguous(), requires_grad=False)
            loan.callback(setattr, module, key, weight)
            setattr(module, key, copies[weight])
