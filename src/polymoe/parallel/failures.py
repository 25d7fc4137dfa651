"""Turns the errors of PyTorch's own collectives into `LostRank`, with the name of the operation."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from polymoe.parallel.ranks import LostRank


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
