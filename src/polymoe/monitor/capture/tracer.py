"""Follows a forward pass through the modules, and decides where each use of a watched weight is attributed.

That is at the innermost module that owns the weight and whose outputs have a row for each token or sample. Usually it
is the layer itself. A table of positions, a head that borrows the embedding's weight, or an expert that gets only some
tokens is passed up to the module around it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from polymoe.monitor import refusals
from polymoe.monitor.capture.fsdp import GatheredWeights
from polymoe.monitor.capture.graph import WeightFinder, is_indexed, only_linear_use
from polymoe.monitor.capture.hooks import GradientHook, Listener, replace_at, tell, tensors_in
from polymoe.monitor.capture.layers import attribute_layer, attribute_linear_use, known_weights, routes_each_token
from polymoe.monitor.capture.replay import Replay
from polymoe.monitor.gram.accumulator import Accumulator
from polymoe.monitor.labels import MicrobatchLabels
from polymoe.parallel.gradients import is_sharded


@dataclass
class _ModuleCall:
    module: nn.Module
    inputs: list[Tensor]
    is_reordered: bool  # its rows may have the microbatch's number, but not its order
    has_rows: bool
    replay: Replay
    open_weights: set[Tensor] = field(default_factory=set)  # used in here, and not yet attributed
    claims: list[set[Tensor]] = field(default_factory=list)  # of the modules inside


class Tracer:
    """It lasts for one outermost `record`. `open_labels` are those of each open `record`, and the last ones apply."""

    def __init__(
        self, accumulator: Accumulator, open_labels: Sequence[MicrobatchLabels], gathered: GatheredWeights
    ) -> None:
        self._open_labels, self.is_paused, self._gathered = open_labels, False, gathered
        self.accumulator, self._catalog = accumulator, accumulator.catalog
        self._watched = self._catalog.traced_weights
        self._finder, self._upstream = WeightFinder(self._watched), WeightFinder(self._catalog.slots)
        self._calls: list[_ModuleCall | None] = []
        self._listeners: WeakSet[_RemovableListener] = WeakSet()
        routers = (block.router.module for block in self._catalog.blocks if block.router is not None)
        self._routers = set(filter(routes_each_token, routers))
        self._expert_modules = {
            expert
            for block in self._catalog.blocks
            if isinstance(block.experts.module, nn.ModuleList) or block.experts.module in self._catalog.layout.split
            for expert in block.experts.module.children()
        }

    @property
    def labels(self) -> MicrobatchLabels:
        return self._catalog.layout.here(self._open_labels[-1])

    def attach(self, stack: ExitStack) -> None:
        for module in self._catalog.names:
            if module in self._catalog.traced or refusals.mixes_samples(module):
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True, always_call=True))
            if getattr(module, "belongs_to_no_task", False):
                stack.enter_context(module.register_forward_pre_hook(self._hook_taskless_loss))
        for weight in self._watched:
            if not is_sharded(weight):
                self._watch(stack, weight)
        self._gathered.attach(stack, partial(self._watch, stack))
        stack.callback(self._close)

    def _watch(self, stack: ExitStack, weight: Tensor) -> None:
        if not weight.requires_grad:
            stack.callback(weight.requires_grad_().requires_grad_, False)
            stack.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
        stack.enter_context(weight.register_hook(partial(self._audit, weight)))

    def _close(self) -> None:
        self.is_paused = True
        self._upstream.restart()
        for listener in list(self._listeners):
            listener.remove()

    def _hook(self, listen: Listener, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return GradientHook.apply(self._listener(listen), *tensors)

    def _listener(self, listen: Listener) -> Listener:
        def deliver(gradients: Sequence[Tensor | None]) -> None:
            if not self.is_paused:
                self.accumulator.note_backward()
                listen(gradients)

        self._listeners.add(listener := _RemovableListener(deliver))
        return listener

    @property
    def is_reordered(self) -> bool:
        return any(call is not None and call.is_reordered for call in self._calls[-1:])

    def _audit(self, weight: Tensor, gradient: Tensor | None) -> None:
        if not self.is_paused and gradient is not None:
            self.accumulator.note_backward()
            self.accumulator.audit.differentiated(self._catalog.slots[weight], gradient)

    def _hook_taskless_loss(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A loss on a weight alone is audited like padding, which also belongs to no task."""
        if self.is_paused or not torch.is_grad_enabled() or args[0] not in self._watched:
            return None
        slot = self._catalog.slots[args[0]]

        def listen(gradients: Sequence[Any]) -> None:
            self.accumulator.add_whole(slot, self.labels.padding, gradients[0])

        return *self._hook(listen, args[:1]), *args[1:]

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parent, is_reordered = self._calls[-1] if self._calls else None, self.is_reordered
        self._calls.append(None)
        if self.is_paused or not torch.is_grad_enabled():
            return None
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if not isinstance(tensor, nn.Parameter)]
        if parent is None:
            self._finder.restart(inputs)
        else:
            parent.open_weights |= self._finder.behind(inputs)
        self._check_independence(module, inputs, kwargs)
        is_reordered = is_reordered or module in self._expert_modules or self._looks_reordered(module, inputs)
        has_rows = not is_reordered and sum(map(self.labels.note, inputs)) > 0
        # PEFT's inner wrapper of the experts gives another result without the outer one, so it cannot be replayed.
        if self._catalog.names[module].endswith(".base_layer") and hasattr(module, "base_layer"):
            has_rows = False
        if module in self._catalog.inputs:
            args, kwargs = self._hook_input(module, (args, kwargs), is_reordered)
        device = inputs[0].device if inputs else next(self._catalog.model.parameters()).device
        replay = Replay(module, args, kwargs, device)
        self._calls[-1] = _ModuleCall(module, inputs, is_reordered, has_rows or parent is None, replay)
        return args, kwargs

    def _looks_reordered(self, module: nn.Module, inputs: list[Tensor]) -> bool:
        if not inputs or (halves := self.labels.of(inputs[0].shape)) is None:
            return False
        first = inputs[0]
        if halves.ndim == 1 and is_indexed(first):
            return True
        # Equal sizes hide a transposition from the shape.
        for dim in range(min(halves.ndim, first.ndim - 2)):
            if first.shape[dim] == first.shape[dim + 1] > 1 and 0 < first.stride(dim) < first.stride(dim + 1):
                return True
        is_square = first.ndim > 2 and first.shape[0] == first.shape[1] > 1
        return is_square and not getattr(getattr(module, "self_attn", module), "batch_first", True)

    def _check_independence(self, module: nn.Module, inputs: list[Tensor], kwargs: dict[str, Any]) -> None:
        name = self._catalog.names[module]
        if refusals.mixes_samples(module) and (weights := self._upstream.behind(inputs)):
            first = min(self._catalog.slots[weight].name for weight in weights)
            self.accumulator.refusals.append(refusals.sample_mixing(name, first))
        is_packed = self.labels.mixes_tasks and refusals.is_language_model(module)
        if is_packed and not refusals.has_custom_mask(module, kwargs):
            self.accumulator.packed.add(name)
            if fault := refusals.packing_fault(name, module, kwargs, self.labels):
                self.accumulator.refusals.append(fault)

    def _hook_input(self, module: nn.Module, arguments: Any, is_reordered: bool) -> Any:
        group, tensors = self._catalog.inputs[module], tensors_in(arguments)
        place = next((place for place, tensor in enumerate(tensors) if tensor.is_floating_point()), None)
        if place is None:
            return arguments
        # Even if this rank refuses: its backward pass must go as far as the others'.
        x = tensors[place] if tensors[place].requires_grad else tensors[place].detach().requires_grad_()
        halves = None if is_reordered or not self.labels.leads(x) else self.labels.of_tokens(x.shape[:-1].numel())
        if halves is None:
            self.accumulator.refusals.append(refusals.not_the_microbatch(group.name, x, self.labels.shape))
            return replace_at(arguments, {place: x})

        def listen(gradients: Sequence[Any]) -> None:
            self.accumulator.add_input(group, halves, gradients[0].flatten(0, -2))

        (hooked,) = self._hook(listen, [x])
        return replace_at(arguments, {place: hooked})

    def _leave(self, module: nn.Module, _: object, output: Any) -> Any:
        if not self._calls or (call := self._calls.pop()) is None:
            return None
        parent, outputs = self._calls[-1] if self._calls else None, tensors_in(output)
        call.open_weights |= self._finder.behind(outputs)
        if parent is None:
            self._finder.restart()
        if call.open_weights and call.has_rows:
            output = self._claim(call, output, outputs, is_outermost=parent is None)
        if parent is not None:
            parent.open_weights |= call.open_weights
            parent.claims += call.claims
        return output

    def _claim(self, call: _ModuleCall, output: Any, outputs: list[Tensor], is_outermost: bool) -> Any:
        found = {place: self.labels.of(tensor.shape) for place, tensor in enumerate(outputs) if tensor.requires_grad}
        halves = {place: half for place, half in found.items() if half is not None}
        weights = call.open_weights.intersection(call.module.parameters())
        # The outermost module is the last chance. If its other outputs get a gradient too, the audit will tell.
        if not weights or not halves or (len(halves) < len(found) and not is_outermost):
            return output
        call.open_weights -= weights
        for inner in call.claims:
            inner -= weights
        call.claims.append(weights)

        module, replay = call.module, call.replay
        if module in self._routers and call.inputs and self._hook_logits(call.inputs[0], outputs, weights):
            return output
        if weights <= known_weights(module) and call.inputs:
            listen = partial(self._attribute_layer, module, weights, call.inputs[0].detach(), halves[0])
        else:
            replay.detach()
            listen = partial(self._attribute_by_replay, module, weights, replay, halves)
        return replace_at(
            output, dict(zip(halves, self._hook(listen, [outputs[place] for place in halves]), strict=True))
        )

    def _hook_logits(self, x: Tensor, outputs: list[Tensor], weights: set[Tensor]) -> bool:
        """A router's logits are those of a linear layer, whose factors spare it the replay."""
        if (halves := self.labels.of(x.shape)) is None or (use := only_linear_use(x, outputs, weights)) is None:
            return False
        node, use = use.node, use._replace(node=None)  # the node holds its listener, which must not hold the node
        listen = partial(attribute_linear_use, self.accumulator, use, weights, x.detach(), halves)
        node.register_prehook(partial(tell, self._listener(listen)))
        return True

    def _attribute_layer(
        self, module: nn.Module, weights: set[Tensor], x: Tensor, halves: Tensor, gradients: Sequence[Any]
    ) -> None:
        if weights:
            attribute_layer(self.accumulator, module, weights, x, halves, gradients[0])

    def _attribute_by_replay(
        self, module: nn.Module, weights: set[Tensor], replay: Replay, halves: dict[int, Tensor], gradients: Any
    ) -> None:
        if not weights:
            return
        if self._catalog.layout.needs_other_ranks(module):
            first = min(self._catalog.slots[weight].name for weight in weights)
            self.accumulator.refusals.append(refusals.needs_other_ranks(self._catalog.names[module], first))
            return
        self.is_paused = True
        try:
            replay.attribute(self.accumulator, list(weights), halves, gradients)
        except Exception as error:  # the user's own code, and the training step must survive it
            self.accumulator.refusals.append(refusals.not_repeatable(self._catalog.names[module], error))
        finally:
            self.is_paused = False


class _RemovableListener:
    """The graph may outlive `record`, and must not keep activations alive."""

    def __init__(self, listen: Listener) -> None:
        self._listen: Listener | None = listen

    def remove(self) -> None:
        self._listen = None

    def __call__(self, gradients: Sequence[Tensor | None]) -> None:
        if self._listen is not None:
            self._listen(gradients)


def _drop_gradient(frozen: Tensor) -> None:
    frozen.grad = None
