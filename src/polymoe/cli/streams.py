"""Keeps standard output free for a command's JSON."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """The descriptor itself is redirected, so this also holds for C and for the ranks that are started inside."""
    sys.stdout.flush()
    with ExitStack() as stack:
        stack.callback(os.close, before := os.dup(1))
        stack.callback(os.dup2, before, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        if sys.stdout is not sys.__stdout__:
            stack.enter_context(redirect_stdout(sys.stderr))
        yield
