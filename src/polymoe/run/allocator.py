"""Keeps freed memory in the process from one step to the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 1 << 20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the kernel, and the next step faults them in again page by page.
    On a CPU that is a tenth of the step or more. Other C libraries are left alone."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_THRESHOLD, 256 * _MIB)
    try:
        yield
    finally:
        # The settings cannot be read. These are where glibc's own settle in a process that frees large blocks.
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.malloc_trim(0)
