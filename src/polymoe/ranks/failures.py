"""Makes ranks fail together, and names the rank or the operation that a job was lost to."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from polymoe.errors import UserError
from polymoe.ranks.collectives import LostRank, Ranks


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
    """Raises on the ranks that have no error of their own, if another has."""
    own: Exception | None = None
    if isinstance(error, UserError):
        own = UserError(str(error))
    elif error is not None:
        own = LostRank(f"Rank {world.rank} failed in {what}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    failures = [failure for failure in world.gather(own, f"the other ranks to finish {what}") if failure is not None]
    if failures and error is None:
        raise failures[0]


@contextmanager
def naming_lost_ranks(what: str | None = None) -> Iterator[None]:
    """Without `what`, the operation is read from the traceback."""
    try:
        yield
    except RuntimeError as error:
        is_lost = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        if isinstance(error, LostRank) or not is_lost or not dist.is_initialized():
            raise
        raise LostRank(f"Rank {dist.get_rank()} gave up waiting for {what or _operation(error)}: {error}") from error


def _operation(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    in_fsdp = [frame.name for frame in frames if "fsdp" in Path(frame.filename).parts]
    for name in reversed(in_fsdp):
        if "reduce" in name:
            return "FSDP's sum of gradients"
        if "gather" in name or "unshard" in name:
            return "FSDP's gathering of weights"
    caller = next((frame for frame in reversed(frames) if "torch" not in Path(frame.filename).parts), frames[-1])
    return f"`{caller.line}` in {caller.filename}, line {caller.lineno}"
