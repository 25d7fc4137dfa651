"""Turns running out of memory into one message, with changes that the job can take."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from polymoe.config import Config
from polymoe.errors import UserError, in_units
from polymoe.ranks.collectives import LostRank
from polymoe.run.config_changes import may_change

# Only CUDA's caching allocator has an exception of its own. Elsewhere a `RuntimeError` has one of these in its text.
_OF_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|Cannot allocate memory|std::bad_alloc")
_OF_DEVICE = re.compile(r"^(CUDA|HIP|MPS|XPU|Triton|cuDNN)[^\n]*(out of memory|STATUS_ALLOC_FAILED)")
_REQUEST = re.compile(r"(?:[Tt]ried|[Uu]nable) to allocate ([\d.]+) (bytes|[KMG]iB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_KEY = re.compile(r"\w+(?:\.[\w*]+)+")


class TooLarge(UserError):
    """The run cannot fit in memory. Other settings may."""


@contextmanager
def naming_full_memory(doing: str, device: torch.device, advice: Callable[[bool], str]) -> Iterator[None]:
    """`advice` is told whether it was the host's memory. No other rank is asked, since each may be anywhere."""
    try:
        yield
    except TooLarge:
        raise
    except Exception as error:
        if (cause := _failed_allocation(error)) is None:
            raise
        on_host = device.type == "cpu" or isinstance(cause, MemoryError) or bool(_OF_HOST.search(str(cause)))
        found = _REQUEST.search(str(cause))
        request = f", when it needed {in_units(float(found[1]) * _UNITS[found[2]])} more" if found else ""
        raise TooLarge(
            f"model: {'this host' if on_host else device} ran out of memory while {doing}{request}. {advice(on_host)}"
        ) from error


def _failed_allocation(error: BaseException | None) -> BaseException | None:
    """Loading and collectives raise errors of their own from it."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return error
        is_own = isinstance(error, RuntimeError) and not isinstance(error, LostRank)  # which quotes another rank
        if is_own and (_OF_HOST.search(str(error)) or _OF_DEVICE.search(str(error))):
            return error
        error = error.__cause__
    return None


def remedies(changes: Iterable[str], what: str = "it", started: Config | None = None) -> str:
    """Each change names one key. For a run that has `started`, those that a resume would refuse are set apart."""
    now = every = list(dict.fromkeys(changes))
    if started is not None:
        values = started.model_dump(mode="json")
        now = [change for change in every if all(may_change(key, values) for key in _KEY.findall(change))]
    text = f"To shrink {what}: {'; or '.join(now)}." if now else "Free some memory, or move to a machine with more."
    if later := [change for change in every if change not in now]:
        text += f" Only a new run, with another output, can {'; or '.join(later)}."
    return text
