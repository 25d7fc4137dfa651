"""Hooks on experts modules count each task's choices, and on a measured step get the kernel's factors."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from polymoe.evidence.history import Group, spans
from polymoe.evidence.sums import Array
from polymoe.kernels import GradientFactors, RowContext
from polymoe.monitor import refusals
from polymoe.monitor.capture.hooks import tensors_in
from polymoe.monitor.capture.tracer import Tracer
from polymoe.monitor.catalog import Catalog, Slot
from polymoe.monitor.labels import MicrobatchLabels
from polymoe.nn.context import AttachedContexts, context_of, is_recomputing
from polymoe.nn.load_balancing import count_choices
from polymoe.nn.stacked_experts import IMPLEMENTATION, experts_forward, implementation_of


class ChoiceCounts:
    """One step's counts stay on the device until the step ends."""

    def __init__(self, routed: Sequence[Group], num_halves: int) -> None:
        self._sizes, self._num_halves = {group.name: group.num_experts for group in routed}, num_halves
        self._counts: dict[tuple[str, bool], Tensor] = {}

    def add(self, name: str, half_N: Tensor, expert_NK: Tensor) -> None:
        key = name, torch.is_grad_enabled()
        counts_GE = count_choices(expert_NK, self._sizes[name], half_N, self._num_halves)
        self._counts[key] = counts_GE + self._counts[key] if key in self._counts else counts_GE

    def read(self) -> Array:
        """Returns [T, 2, all layers' experts]."""
        device = next((counts.device for counts in self._counts.values()), None)
        counts_GE = torch.zeros(self._num_halves, sum(self._sizes.values()), dtype=torch.int64, device=device)
        for name, columns in zip(self._sizes, spans(self._sizes.values()), strict=True):
            # A pass without gradients is a reference model's, unless it is the only one, as in reentrant checkpointing.
            if (counts := self._counts.get((name, True), self._counts.get((name, False)))) is not None:
                counts_GE[:, columns] = counts
        return counts_GE.unflatten(0, (self._num_halves // 2, 2)).cpu().numpy()


@dataclass(frozen=True)
class _Sink:
    slots: dict[str, Slot]
    tracer: ref[Tracer]  # the graph holds the sink, and may outlive the step

    def wants(self, weight: str) -> bool:
        return weight in self.slots and (tracer := self.tracer()) is not None and not tracer.is_paused

    def receive(self, factors: GradientFactors) -> None:
        tracer = self.tracer()
        assert tracer is not None
        tracer.accumulator.add_expert_factors(self.slots[factors.weight], factors)


class ExpertHooks:
    """Without a tracer, the hooks only count."""

    def __init__(
        self,
        catalog: Catalog,
        counts: ChoiceCounts,
        open_labels: Sequence[MicrobatchLabels],
        tracer: Tracer | None,
        refused: list[str],
    ) -> None:
        self._refused = refused
        self._refused_experts: set[nn.Module] = set()
        self._open_labels, self._catalog, self._counts, self._tracer = open_labels, catalog, counts, tracer
        self._attached: list[AttachedContexts | None] = []

    @property
    def labels(self) -> MicrobatchLabels:
        return self._open_labels[-1]

    def attach(self, stack: ExitStack) -> None:
        stack.callback(self._leave)  # PyTorch calls no forward hook after Ctrl-C
        for block in self._catalog.blocks:
            module = block.experts.module
            if block.layer is not None:
                check = partial(self._check_layout, module)
                stack.enter_context(block.layer.module.register_forward_pre_hook(check, with_kwargs=True))
            stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            is_on_kernel = implementation_of(module) == IMPLEMENTATION or module in self._catalog.layout.split
            if self._tracer is not None and not is_on_kernel and module in self._catalog.kernel_slots:
                old = vars(module).get("forward")
                stack.callback(*((delattr, module, "forward") if old is None else (setattr, module, "forward", old)))
                module.forward = partial(experts_forward, module)

    def _check_layout(
        self, experts: nn.Module, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """The experts get flat rows, so only their layer's input shows whether the batch comes first."""
        x = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()), None)
        if x is not None and x.ndim > 2 and not self.labels.leads(x):
            self._refuse(layer, experts, x)

    def _refuse(self, module: nn.Module, experts: nn.Module, x: Tensor) -> None:
        self._refused_experts.add(experts)
        self._refused.append(refusals.not_the_microbatch(self._catalog.names[module], x, self.labels.shape))

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._attached.append(None)
        tracer, name = self._tracer, self._catalog.names[module]
        if tracer is not None and tracer.is_paused:
            return
        ids = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_floating_point() and tensor.ndim == 2]
        if not ids or module in self._refused_experts:
            return
        expert_NK, is_on_kernel = ids[0], module in self._catalog.kernel_slots
        is_reordered = tracer is not None and tracer.is_reordered
        if is_reordered or (halves := self.labels.for_experts(len(expert_NK), expert_NK.device)) is None:
            if is_on_kernel:
                self._refuse(module, module, tensors_in((args, kwargs))[0])
            return
        half_N, counted_N = halves
        if not is_recomputing():
            self._counts.add(name, *self.labels.by_occurrence(counted_N, expert_NK))
        if tracer is not None and is_on_kernel:
            # Padding is computed as it would be without the monitor: only the caller may ask to skip it.
            context = context_of(module) or RowContext()
            half_N = half_N if context.groups is None else half_N.masked_fill(context.groups < 0, -1)
            sink = _Sink(self._catalog.kernel_slots[module], ref(tracer))
            context = replace(context, groups=half_N, num_groups=self.labels.padding + 1, sink=sink)
            self._attached[-1] = attached = AttachedContexts({module: context})
            attached.__enter__()

    def _leave(self, *_: object) -> None:
        if self._attached and (attached := self._attached.pop()) is not None:
            attached.__exit__()
