"""Under FSDP the catalog knows the sharded weights, while autograd sees gathered ones. This ties the two together."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from polymoe.monitor.capture.hooks import tensors_in
from polymoe.monitor.catalog import Catalog, Slot
from polymoe.parallel.gradients import is_sharded


class _Attribute(NamedTuple):
    owner: nn.Module
    key: str
    slot: Slot


class GatheredWeights:
    """A frozen weight is replaced by a stand-in on the same memory. If the weight itself asked for a gradient, FSDP
    would sum it over the ranks, and fail where its dtype is not that of the weights that train."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._is_attached = catalog, False
        self._places: dict[nn.Module, list[_Attribute]] = {}
        self._stand_ins: dict[Slot, nn.Parameter] = {}
        self._replaced: dict[_Attribute, Tensor] = {}
        claimed: set[nn.Module] = set()
        for sharded in catalog.layout.sharded_modules:  # inner ones come first
            self._places[sharded] = [
                _Attribute(owner, key, catalog.slots[weight])
                for owner in sharded.modules()
                for key, weight in owner.named_parameters(recurse=False, remove_duplicate=False)
                if owner not in claimed and weight in catalog.slots and is_sharded(weight)
            ]
            claimed.update(sharded.modules())

    def attach(self, stack: ExitStack, watch: Callable[[Tensor], None]) -> None:
        """`watch` is called once with each weight to trace, before its first use."""
        for sharded, places in self._places.items():
            register = partial(self._register_gathered, stack, watch, places)
            stack.enter_context(sharded.register_forward_pre_hook(register))
            stack.enter_context(sharded.register_forward_hook(partial(_before_backward, register)))
        self._is_attached = True
        stack.callback(self._detach)

    def _register_gathered(
        self, stack: ExitStack, watch: Callable[[Tensor], None], places: list[_Attribute], *_: object
    ) -> None:
        catalog = self._catalog
        for place in places if self._is_attached else ():
            owner, key, slot = place
            weight, is_traced = getattr(owner, key), slot.weight in catalog.traced_weights
            if is_traced and not weight.requires_grad and not is_sharded(weight):
                self._replaced[place] = weight
                weight = self._stand_ins.setdefault(slot, nn.Parameter(weight.data, requires_grad=False))
                setattr(owner, key, weight)
            if weight not in catalog.slots:
                catalog.slots[weight] = slot
                stack.callback(catalog.slots.pop, weight)
                if is_traced:
                    catalog.traced_weights.add(weight)
                    stack.callback(catalog.traced_weights.remove, weight)
                    watch(weight)

    def _detach(self) -> None:
        self._is_attached = False
        for (owner, key, slot), weight in self._replaced.items():
            self._stand_ins[slot].grad = None
            if getattr(owner, key) is self._stand_ins[slot]:
                setattr(owner, key, weight)
        self._replaced.clear()


def _before_backward(register: Callable[..., None], _: nn.Module, __: object, output: Any) -> None:
    """FSDP gathers the weights anew, in a hook on the same tensors that comes before this one."""
    for tensor in tensors_in(output):
        if tensor.requires_grad:
            tensor.register_hook(register)
