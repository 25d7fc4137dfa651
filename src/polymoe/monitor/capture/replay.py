"""A module without known factors runs again, as under activation checkpointing, and is differentiated for each half."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from polymoe.kernels.devices import keeping_random_state
from polymoe.monitor.capture.hooks import map_tensors, tensors_in
from polymoe.monitor.capture.layers import halves_of_rows
from polymoe.monitor.gram.accumulator import Accumulator

# A gradient that is zero in theory, such as a bias's before a norm, is rounding on both sides of the audit.
_ROUNDING_FLOOR = 0.01


def _without_cache(argument: Any) -> Any:
    """The first run fills a transformers cache. Training starts from an empty one, which equals none."""
    return None if hasattr(argument, "get_seq_length") else argument


def _is_norm(module: nn.Module) -> bool:
    """Says whether it is a norm that scales and shifts the last dimension."""
    shapes = {weight.shape for weight in module.parameters()}
    is_known = type(module) is nn.LayerNorm or type(module).__name__.endswith("RMSNorm")
    return is_known and not list(module.children()) and [len(shape) for shape in shapes] == [1]


@contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    """Running statistics and counters must not advance a second time."""
    saved = [(part, dict(vars(part)), dict(part.named_buffers(recurse=False))) for part in model.modules()]
    try:
        for part, _, buffers in saved:
            for name, buffer in buffers.items():
                setattr(part, name, buffer.clone())
        yield
    finally:
        for part, attributes, buffers in saved:
            vars(part).update(attributes)
            for name, buffer in buffers.items():
                setattr(part, name, buffer)


class Replay:
    """A replay is made just before the module runs, to capture all that its result depends on."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> None:
        self._module, self._device = module, device
        self._arguments = [*map(_without_cache, args)], {key: _without_cache(value) for key, value in kwargs.items()}
        self._autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        self._random = torch.get_rng_state(), self._accelerator and self._accelerator.get_rng_state(device)

    def detach(self) -> None:
        """Cuts the arguments from the graph, or an earlier use of the same weights would count twice."""
        self._arguments = map_tensors(lambda t: t if isinstance(t, nn.Parameter) else t.detach(), self._arguments)

    def attribute(
        self,
        accumulator: Accumulator,
        weights: Sequence[Tensor],
        halves: dict[int, Tensor],
        gradients: Sequence[Tensor | None],
    ) -> None:
        """`halves` and `gradients` are of the same outputs, which `halves` names by their place."""
        if (
            _is_norm(self._module)
            and list(halves) == [0]
            and (only := gradients[0]) is not None
            and only.shape[-1:] == weights[0].shape
        ):
            self._attribute_norm(accumulator, weights, halves[0], only)
            return
        results = self._run()
        arrived = [
            (results[place], half_of_row.view(*half_of_row.shape, *[1] * (gradient.ndim - half_of_row.ndim)), gradient)
            for (place, half_of_row), gradient in zip(halves.items(), gradients, strict=True)
            if gradient is not None and results[place].requires_grad
        ]
        if not arrived:
            return
        outputs = [output for output, _, _ in arrived]
        floor = _ROUNDING_FLOOR * torch.stack([gradient.float().norm() for _, _, gradient in arrived]).norm()
        on_device = [(accumulator.halves_on(gradient.device, halves), gradient) for _, halves, gradient in arrived]
        for half in torch.cat([half_of_row.flatten() for _, half_of_row, _ in arrived]).unique().tolist():
            masked = [gradient * (half_of_row == half) for half_of_row, gradient in on_device]
            found = torch.autograd.grad(outputs, weights, masked, retain_graph=True, allow_unused=True)
            for weight, gradient in zip(weights, found, strict=True):
                if gradient is not None:
                    accumulator.add_whole(accumulator.catalog.slots[weight], half, gradient, floor)

    def _attribute_norm(
        self, accumulator: Accumulator, weights: Sequence[Tensor], halves: Tensor, gradient: Tensor
    ) -> None:
        """Each output is linear in its own entry of a weight, so two runs give every row's derivative."""
        grad_RH = gradient.flatten(0, -2).float()
        half_R = halves_of_rows(halves, len(grad_RH))
        originals: dict[Tensor, Tensor] = {weight: weight.data for weight in self._module.parameters()}

        def run(with_ones: Tensor | None) -> Tensor:
            for weight, data in originals.items():
                weight.data = torch.full_like(data, weight is with_ones)
            return self._run(with_graph=False)[0].flatten(0, -2).float()

        try:
            at_zero_RH = run(None)
            rows = [(run(weight) - at_zero_RH).mul_(grad_RH) for weight in weights]
        finally:
            for weight, data in originals.items():
                weight.data = data
        for weight, rows_RH in zip(weights, rows, strict=True):
            accumulator.add_vectors(accumulator.catalog.slots[weight], half_R, rows_RH)

    def _run(self, with_graph: bool = True) -> list[Tensor]:
        (args, kwargs), (enabled, dtype), device = self._arguments, self._autocast, self._device
        with keeping_random_state(device), torch.set_grad_enabled(with_graph):
            torch.set_rng_state(self._random[0])
            if self._accelerator is not None:
                self._accelerator.set_rng_state(self._random[1], device)
            with torch.autocast(device.type, dtype, enabled, cache_enabled=False), _state_kept(self._module):
                return tensors_in(self._module.forward(*args, **kwargs))
