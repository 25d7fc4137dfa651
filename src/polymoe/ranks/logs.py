"""Gives each rank a log, which takes whatever the process prints, from Python or from C.

A logging handler would see neither prints nor C, so the descriptors themselves are redirected.
"""

import ctypes
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from polymoe.errors import UserError
from polymoe.ranks.collectives import Ranks
from polymoe.ranks.processes import flush

_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "buffering": 1}
_debugging = ContextVar("debugging", default=False)
_shown_in = ContextVar[Path | None]("shown_in", default=None)


class RankLog:
    """`file` is the log. `console` and `errors` lead where standard output and standard error went before."""

    def __init__(self, closing: ExitStack) -> None:
        self.rank = Ranks.world().rank
        self._shown = folder / str(time.monotonic_ns()) if (folder := _shown_in.get()) else None
        opened = tempfile.TemporaryFile("a+", **_TEXT) if self._shown is None else self._shown.open("a+", **_TEXT)  # noqa: SIM115
        self.file: IO[str] = closing.enter_context(opened)
        if self._shown is not None:
            closing.callback(self._shown.unlink, missing_ok=True)
        self._streams = sys.stdout, sys.stderr
        self.console: IO[str] = sys.stdout
        self.errors: IO[str] = sys.stderr
        self._descriptors: list[int] = []  # the former 1 and 2, if they may be captured
        self._is_capturing = False
        # They belong to the whole process, so runs in several threads cannot each have them. A daemon may have none.
        may_capture = threading.current_thread() is threading.main_thread() and not _debugging.get()
        if may_capture and sys.__stdout__ and sys.__stderr__:
            self._descriptors = [os.dup(1), os.dup(2)]
            for descriptor in self._descriptors:
                closing.callback(os.close, descriptor)
            self.console, self.errors = (self._uncaptured_stream(number, closing) for number in (1, 2))

    def _uncaptured_stream(self, number: int, closing: ExitStack) -> IO[str]:
        stream = self._streams[number - 1]
        with suppress(OSError, ValueError, AttributeError):  # a notebook's or a test's stream has no descriptor
            if stream.fileno() == number:
                options: dict[str, Any] = _TEXT | {"encoding": stream.encoding}
                copy = os.fdopen(self._descriptors[number - 1], "w", closefd=False, **options)
                closing.callback(flush, copy)
                return copy
        return stream

    def move_to(self, path: Path) -> None:
        """Call it once. `path` is rank 0's, such as log.txt; rank 1 then appends to log.rank1.txt."""
        target = path.with_name(f"{path.stem}.rank{self.rank}{path.suffix}") if self.rank else path
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.uncaptured(), target.open("a", **_TEXT) as file:
            self.file.seek(0)
            shutil.copyfileobj(self.file, file)
            os.dup2(file.fileno(), self.file.fileno(), inheritable=False)
        if self._shown is not None:
            self._shown.unlink(missing_ok=True)
            with suppress(OSError):  # not every file system has links
                self._shown.symlink_to(target.absolute())

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        before = self._is_capturing
        self.capture(False)
        try:
            yield
        finally:
            self.capture(before)

    def capture(self, wanted: bool) -> None:
        if wanted == self._is_capturing or not self._descriptors:
            return
        flush(sys.stdout, sys.stderr, *self._streams)
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        for number, before in enumerate(self._descriptors, start=1):
            os.dup2(self.file.fileno() if wanted else before, number)
        if wanted:
            self._streams = sys.stdout, sys.stderr
            # Not the log's target object: a library may keep these streams, and write to them after the log is closed.
            sys.stdout, sys.stderr = (os.fdopen(number, "w", closefd=False, **_TEXT) for number in (1, 2))
        else:
            sys.stdout, sys.stderr = self._streams
        self._is_capturing = wanted


@contextmanager
def rank_log(path: Path | None = None) -> Iterator[RankLog]:
    """Captures all prints, and the error that ends the block. Without a path they wait for `move_to`, or are lost."""
    with ExitStack() as closing:
        log = RankLog(closing)
        if path is not None:
            log.move_to(path)
        log.capture(True)
        try:
            yield log
        except Exception as error:
            with suppress(OSError):  # a full disk must not hide the error
                log.file.write(f"{error}\n" if isinstance(error, UserError) else traceback.format_exc())
            raise
        finally:
            log.capture(False)


def show_logs_in(folder: Path) -> None:
    """While a log is open, it has a number in this new folder, so that another process can read it after a crash.
    The highest number is that of the log that captures."""
    folder.mkdir()
    _shown_in.set(folder)


@contextmanager
def debugging() -> Iterator[None]:
    """Logs that are opened inside capture nothing, so that a debugger's prompt reaches the console."""
    token = _debugging.set(True)
    try:
        yield
    finally:
        _debugging.reset(token)
