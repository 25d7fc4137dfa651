"""Sums gradients over the ranks that hold the same weights, and takes their norm with each weight counted once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from polymoe.kernels.devices import wide_float
from polymoe.ranks.collectives import Ranks

_BUCKET_BYTES = 32 << 20


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor to ask would cost every process a second


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _used_anywhere(ranks: Ranks, is_used: Sequence[bool]) -> list[bool]:
    flags = torch.tensor(is_used, dtype=torch.int32, device="cpu")
    return ranks.max(flags, "the list of weights that have gradients").bool().tolist()


def sum_gradients(ranks: Ranks, weights: Sequence[Tensor]) -> None:
    """A weight that no rank used keeps having no gradient, so the optimizer passes it over as in one process."""
    if ranks.size == 1 or not weights:
        return
    gradients = []
    for weight, is_used in zip(weights, _used_anywhere(ranks, [w.grad is not None for w in weights]), strict=True):
        if is_used:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            gradients.append(weight.grad)
    sum_in_buckets(ranks, gradients)


def sum_in_buckets(ranks: Ranks, gradients: Sequence[Tensor]) -> None:
    for bucket in _buckets(gradients):
        if len(bucket) == 1:
            ranks.sum(bucket[0], "the sum of gradients")
            continue
        total = ranks.sum(torch.cat([gradient.flatten() for gradient in bucket]), "the sum of gradients")
        for gradient, part in zip(bucket, total.split([gradient.numel() for gradient in bucket]), strict=True):
            gradient.copy_(part.view_as(gradient))


def add_to_gradient(ranks: Ranks, weight: Any, part: Tensor | None, is_averaged: bool) -> None:
    """Adds the sum of the ranks' parts, each of the whole weight's shape, to the gradient that the step ends with.

    FSDP has summed the gradients during backward, and DDP has averaged them. All others are summed later.
    """
    if is_sharded(weight):
        ranks = Ranks(weight.device_mesh.get_group())
    if is_sharded(weight) or (is_averaged and ranks.size > 1):
        part = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device) if part is None else part
        part = ranks.sum(part, "the balanced gradients") / (ranks.size if is_averaged else 1)
        if weight.grad is None:  # no rank used it
            return
    if part is None:
        return
    part = part.to(weight.dtype)
    if is_sharded(weight):
        from torch.distributed.tensor import distribute_tensor

        part = distribute_tensor(part, weight.device_mesh, weight.placements, src_data_rank=None)
    if weight.grad is None:
        weight.grad = part
    else:
        weight.grad += part.to_sparse(1) if weight.grad.is_sparse else part


def drop_unused(ranks: Ranks, sharded: Mapping[str, Tensor], used_here: set[str]) -> None:
    """FSDP sums zeros for a weight that no rank used. This drops them, so that the optimizer passes it over."""
    if sharded:
        are_used = _used_anywhere(ranks, [name in used_here for name in sharded])
        for weight, is_used in zip(sharded.values(), are_used, strict=True):
            weight.grad = weight.grad if is_used else None


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors share a message."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


def total_norm(world: Ranks, groups: Sequence[tuple[int, Sequence[Tensor]]], device: torch.device) -> Tensor:
    """`groups` has this rank's weights, each group with the number of ranks that hold the same values."""
    by_copies = defaultdict[int, list[Tensor]](list)
    for copies, weights in groups:
        if gradients := [local_part(weight.grad) for weight in weights if weight.grad is not None]:
            by_copies[copies] += gradients
    norms = {copies: torch.nn.utils.get_total_norm(gradients).to(device) for copies, gradients in by_copies.items()}
    zero = torch.zeros((), device=device)
    if world.size == 1:
        return norms.get(1, zero)
    wide = wide_float(device)
    square = sum((norm.to(wide).square() / copies for copies, norm in norms.items()), zero.to(wide))
    return world.sum(square, "the gradient's norm").sqrt().float()
