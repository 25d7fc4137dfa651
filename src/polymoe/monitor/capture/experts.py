"""Hooks on experts modules count each task's choices, and on a measured step get the kernel's factors."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from polymoe.evidence.history import Group, spans
from polymoe.evidence.sums import Array
from polymoe.kernels import GradientFactors, RowContext
from polymoe.kernels.devices import to_device
from polymoe.monitor import refusals
from polymoe.monitor.capture.hooks import tensors_in
from polymoe.monitor.capture.tracer import Tracer
from polymoe.monitor.catalog import Catalog, Slot
from polymoe.monitor.labels import MicrobatchLabels
from polymoe.nn.context import AttachedContexts, context_of, is_recomputing
from polymoe.nn.stacked_experts import IMPLEMENTATION, experts_forward, implementation_of

_MOST_WAITING_CHOICES = 1 << 21


class ChoiceCounts:
    """A layer's choices are only copied. Many layers' are counted together, and the host reads when the step ends."""

    def __init__(self, routed: Sequence[Group], num_halves: int) -> None:
        self._sizes, self._num_halves = {group.name: group.num_experts for group in routed}, num_halves
        # A table for each layer, with and without gradients. Its last rows take padding and the prefix, and its outer
        # columns the ids that are no expert's.
        self._shape = 2, len(routed), num_halves + 2, max(self._sizes.values(), default=0) + 2
        self._numbers = {name: number for number, name in enumerate(self._sizes)}
        self._waiting: dict[tuple[MicrobatchLabels, Tensor, torch.Size], list[tuple[int, Tensor]]] = {}
        self._counts: dict[torch.device, Tensor] = {}
        self._num_waiting, self._used = 0, set[tuple[bool, int]]()

    def add(self, name: str, labels: MicrobatchLabels, half_N: Tensor, expert_NK: Tensor) -> None:
        has_gradients, layer = torch.is_grad_enabled(), self._numbers[name]
        self._used.add((has_gradients, layer))
        table, copy_NK = has_gradients * len(self._sizes) + layer, expert_NK.long().clamp(-1, self._sizes[name])
        self._waiting.setdefault((labels, half_N, expert_NK.shape), []).append((table, copy_NK))
        self._num_waiting += expert_NK.numel()
        if self._num_waiting >= _MOST_WAITING_CHOICES:
            self._count()

    def _count(self) -> None:
        *_, height, width = self._shape
        for (labels, half_N, _), layers in self._waiting.items():
            half_M, key_LMK = labels.by_occurrence(half_N, torch.stack([expert_NK for _, expert_NK in layers]))
            first_L = torch.tensor([table * height * width + 1 for table, _ in layers], device="cpu")
            device = key_LMK.device
            key_V = key_LMK.add_(half_M[:, None], alpha=width).add_(to_device(first_L, device)[:, None, None]).flatten()
            counts = self._counts[device] if device in self._counts else key_V.new_zeros(math.prod(self._shape))
            self._counts[device] = counts.scatter_add(0, key_V, key_V.new_ones(1).expand_as(key_V))
        self._waiting, self._num_waiting = {}, 0

    def read(self) -> tuple[Array, Array]:
        """Returns [T, 2, E] for the tasks' own tokens and [E] for the prefix, with all layers' experts."""
        self._count()
        tables = sum((counts.cpu().numpy() for counts in self._counts.values()), np.zeros(math.prod(self._shape), int))
        counts_GE = np.zeros((self._num_halves + 2, sum(self._sizes.values())), np.int64)
        for layer, columns in enumerate(spans(self._sizes.values())):
            # A pass without gradients is a reference model's, unless it is the only one, as in reentrant checkpointing.
            table = tables.reshape(self._shape)[int((True, layer) in self._used), layer]
            counts_GE[:, columns] = table[:, 1 : 1 + columns.stop - columns.start]
        return counts_GE[:-2].reshape(self._num_halves // 2, 2, counts_GE.shape[1]), counts_GE[-1]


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
        return self._catalog.layout.here(self._open_labels[-1])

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
            self._counts.add(name, self.labels, counted_N, expert_NK)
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
