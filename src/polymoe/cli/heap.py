"""Starts the command again with a setting of glibc's that is only read as a process starts."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

_VARIABLE, _NO_THREAD_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"
# glibc removes its variable in a privileged process, which would then start again for ever.
_RESTARTED = "_POLYMOE_RESTARTED"


def restart_without_heap_gaps() -> None:
    """PyTorch aligns each tensor, and glibc keeps the bytes that this cuts off in its thread cache. They fence in the
    place of a freed tensor, which is then too short to align another of its size, so the heap grows in every layer.

    Returns if the user has set the variable, inside another program, or beside a GPU, whose host is faster with the
    cache.
    """
    is_decided = _VARIABLE in os.environ or _RESTARTED in os.environ
    if is_decided or not _is_the_command() or platform.libc_ver()[0] != "glibc" or Path("/dev/nvidiactl").exists():
        return
    with suppress(OSError):
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, os.environ | {_VARIABLE: _NO_THREAD_CACHE, _RESTARTED: "1"})


def _is_the_command() -> bool:
    """Another program that calls `main` would repeat all that it has done."""
    started = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return "torch" not in sys.modules and Path(started[-1] if started else "").name == "polymoe"
