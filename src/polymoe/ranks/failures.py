"""Makes ranks fail together, and names the rank or the operation that a job was lost to."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from polymoe.errors import UserError
from polymoe.ranks.collectives import LostRank, Ranks, is_device_fault

T = TypeVar("T")


@contextmanager
def failing_together(world: Ranks, what: str) -> Iterator[None]:
    """If the block raises on one rank, it does on all, so that none goes on to wait for that one."""
    try:
        yield
    except LostRank:
        raise
    except Exception as error:
        share_failure(world, what, error)
        raise
    share_failure(world, what, None)


def share_failure(world: Ranks, what: str, error: Exception | None) -> None:
    """Raises on the ranks that have no error themselves, if another has."""
    here: Exception | None = None
    if isinstance(error, UserError):
        here = UserError(str(error))
    elif error is not None:
        here = LostRank(f"Rank {world.rank} failed in {what}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    failures = [failure for failure in world.gather(here, f"the other ranks to finish {what}") if failure is not None]
    if failures and error is None:
        raise failures[0]


@contextmanager
def naming_lost_ranks(what: str | None = None) -> Iterator[None]:
    """Raises `LostRank` where a collective that did not go through `Ranks` has lost a rank, such as one of FSDP's.

    Without `what`, the operation is read from the traceback.
    """
    try:
        yield
    except RuntimeError as error:
        if is_device_fault(error) or not _is_transport_error(error) or not dist.is_initialized():
            raise
        raise LostRank(f"Rank {dist.get_rank()} gave up waiting for {what or _operation(error)}: {error}") from error


def _is_transport_error(error: RuntimeError) -> bool:
    """gloo raises a plain `RuntimeError` from the same function for a lost rank and for a wrong argument. Only the C++
    file that its message quotes tells them apart."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error))


def _operation(error: BaseException) -> str:
    """Names FSDP's collective, or else the last line outside torch."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = traceback.extract_tb(error.__traceback__, limit=len(modules))
    if any(module.startswith("torch.distributed.fsdp") for module in modules):
        return f"FSDP's {frames[-1].name}"
    outside = [frame for frame, module in zip(frames, modules, strict=True) if module.partition(".")[0] != "torch"]
    return f"`{outside[-1].line}` in {outside[-1].filename}, line {outside[-1].lineno}"


def on_first_rank(world: Ranks, what: str, function: Callable[[], T]) -> T:
    """Calls the function on rank 0 alone. Every rank gets its result, which is pickled, or its error."""
    with failing_together(world, what):
        result: Any = None if world.rank else function()
    return world.broadcast(result, f"rank 0 to finish {what}")
