"""Runs collectives over a group of ranks. Each is told what it is for, and says so if it fails or times out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# NCCL reports a failed call of CUDA, such as an allocation, with the same exception as a lost rank.
_DEVICE_FAULTS = ("CUDA error", "HIP error", "ncclUnhandledCudaError")


class LostRank(RuntimeError):
    """Another rank has died, or has not come in time. The cause is on that rank."""


def is_device_fault(error: RuntimeError) -> bool:
    """The host runs ahead of its GPU, so a fault of this rank's own may surface in a later collective."""
    is_typed = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
    return is_typed or any(words in str(error) for words in _DEVICE_FAULTS)


@contextmanager
def waiting_for(what: str, rank: int | None = None) -> Iterator[None]:
    """`rank` is this process's, and is needed only while there is no process group."""
    try:
        yield
    except RuntimeError as error:
        if is_device_fault(error):
            raise
        raise LostRank(
            f"Rank {dist.get_rank() if rank is None else rank} gave up waiting for {what}: {error}"
        ) from error


class InFlight:
    """This result is still arriving. Only `wait` gives it, so nothing can read it early."""

    def __init__(self, wait: Callable[[], Tensor]) -> None:
        self.wait = wait

    def then(self, function: Callable[[Tensor], Tensor]) -> "InFlight":
        return InFlight(lambda: function(self.wait()))


class Ranks:
    """These are the ranks of a process group, or without one just this process."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))

    @classmethod
    def world(cls) -> "Ranks":
        return cls(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)

    def sum(self, tensor: Tensor, what: str = "a sum over ranks") -> Tensor:
        """Sums in place. The result is the same on every rank."""
        return self._in_place(tensor, what, lambda buffer: dist.all_reduce(buffer, group=self.group))

    def max(self, tensor: Tensor, what: str) -> Tensor:
        return self._in_place(tensor, what, lambda buffer: dist.all_reduce(buffer, dist.ReduceOp.MAX, self.group))

    def copy_first(self, tensor: Tensor, what: str) -> Tensor:
        """Overwrites the tensor with that of the group's first rank."""
        return self._in_place(tensor, what, lambda buffer: dist.broadcast(buffer, group=self.group, group_src=0))

    def barrier(self, what: str) -> None:
        self.sum(torch.zeros(1, device="cpu"), what).item()

    def gather(self, value: T, what: str) -> list[T]:
        """Every rank gets every rank's value, which is pickled."""
        values = [value] * self.size
        if self.size > 1:
            with waiting_for(what):
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_on_first(self, value: T, what: str) -> list[T]:
        """The first rank gets every rank's value, which is pickled. The others get an empty list."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with waiting_for(what):
                dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def broadcast(self, value: T, what: str) -> T:
        """Every rank gets the first rank's value, which is pickled."""
        values = [value]
        if self.size > 1:
            with waiting_for(what):
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def exchange(
        self, rows: Tensor, sent: list[int], received: list[int], what: str, out: Tensor | None = None
    ) -> InFlight:
        """Starts an all-to-all with so many rows for each rank, and from each. `rows` must not change meanwhile."""
        if self.size == 1:
            return InFlight(lambda: rows if out is None else out.copy_(rows))
        buffer = rows.new_empty(sum(received), *rows.shape[1:]) if out is None else out
        with waiting_for(what):
            work: Any = dist.all_to_all_single(buffer, rows.contiguous(), received, sent, self.group, async_op=True)

        def wait() -> Tensor:
            with waiting_for(what):
                work.wait()  # on CUDA, it is the current stream that waits
            return buffer

        return InFlight(wait)

    def _in_place(self, tensor: Tensor, what: str, collective: Callable[[Tensor], object]) -> Tensor:
        if self.size == 1:
            return tensor
        needs_gpu = tensor.is_cpu and "gloo" not in dist.get_backend_config(self.group)
        buffer = (tensor.cuda() if needs_gpu else tensor).contiguous()
        with waiting_for(what):
            collective(buffer)
        return tensor if buffer is tensor else tensor.copy_(buffer)
