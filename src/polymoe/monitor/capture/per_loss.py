"""Takes a backward pass for each loss, for losses that share their samples and for models that mix samples."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from polymoe.errors import UserError, suggest
from polymoe.evidence.sums import Array
from polymoe.monitor.gram.accumulator import Accumulator


def attribute_losses(
    losses: Mapping[str, Tensor],
    tasks: Sequence[str],
    examples_T2: Array,
    first_half: int,
    accumulator: Accumulator | None,
) -> None:
    """Examples alternate between the halves, from `first_half`. Without an accumulator, they are only counted."""
    for name, loss in losses.items():
        if name not in tasks:
            raise UserError(f"record_losses: {name!r} is not one of the tasks. {suggest(str(name), tasks)}")
        if not isinstance(loss, Tensor) or loss.ndim > 1 or not loss.requires_grad:
            raise UserError(f"record_losses: give {name!r} as a scalar or [batch] tensor that requires a gradient.")
    parts: dict[int, Tensor] = {}
    for name, loss in losses.items():
        task = tasks.index(name)
        for half in range(2):
            part = loss.reshape(-1)[(half + first_half) % 2 :: 2]
            examples_T2[task, half] += len(part)
            if len(part):
                parts[2 * task + half] = part.sum()
    if accumulator is None:
        return
    if accumulator.catalog.layout.split:
        # Experts get all ranks' gradients at once, so every rank takes every half's pass, through its whole graph.
        nothing = 0 * torch.stack([loss.sum() for loss in losses.values()]).sum()
        parts = {half: nothing + parts.get(half, 0) for half in range(accumulator.num_halves)}
    for half, part in parts.items():
        _differentiate(accumulator, part, half)


def _differentiate(accumulator: Accumulator, loss: Tensor, half: int) -> None:
    slots = [slot for slot in accumulator.catalog.slots.values() if slot.weight.requires_grad]
    if not slots:
        raise UserError("record_losses: all the watched weights are frozen. Watch some that train.")
    gradients = torch.autograd.grad(loss, [slot.weight for slot in slots], retain_graph=True, allow_unused=True)
    accumulator.note_backward()
    with torch.autocast(loss.device.type, enabled=False):
        for slot, gradient in zip(slots, gradients, strict=True):
            if gradient is not None:
                accumulator.sums[slot.unit].add_whole(slot, half, slot.matrices(gradient.to_dense()).float())
