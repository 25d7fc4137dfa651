"""Writes files and folders so that a crash or a full disk never leaves half of one under its name.

Each is first written as a draft, under a temporary name beside its own, and then renamed.
"""

import errno
import hashlib
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from polymoe.errors import UserError
from polymoe.store.ownership import IsOwn, require_free

_DRAFT = re.compile(r"(.+\.polymoe-[0-9a-f]{12}\.unfinished)(\.lock)?", re.DOTALL)
_KEPT_CHARS = 48  # of a name in that of its draft, which must fit 255 bytes too

_EXPORT_LOCK = ".polymoe-export.lock"
# Readers take a folder for a model or an adapter once it has these.
_MOVED_LAST = ("config.json", "adapter_config.json")

_FULL_DISK_REASONS = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def atomic(path: Path, replaces: IsOwn | None = None) -> Iterator[Path]:
    """Yields a name at which to write a file or a folder. It becomes `path` only once it is whole and on disk.

    Whatever is at `path` already is refused, unless it is empty or `replaces` knows it as polymoe's own.
    """
    require_free(path, replaces)
    with _draft_beside(path) as draft:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        require_free(path, replaces)  # writing may have taken hours
        if path.is_dir() and replaces is not None:
            discard(path)
        draft.replace(path)
        sync(path.parent)


def write_text(path: Path, text: str, replaces: IsOwn | None = None) -> None:
    with atomic(path, replaces) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files are in `folder` once the block has ended well. Refuses a second writer."""
    _require_empty(folder)
    make_folder(folder.parent)
    is_new = not folder.exists()
    with _export_lock(folder, folder.with_name(f".{folder.name}{_EXPORT_LOCK}") if is_new else folder / _EXPORT_LOCK):
        _require_empty(folder)
        with atomic(folder) if is_new else _moving_in(folder) as draft:
            draft.mkdir()
            yield draft


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Yields an unused name. What is there is removed when the block ends, or after a kill by the next such block."""
    clear_drafts(path.parent)
    draft = path.with_name(f"{path.name[:_KEPT_CHARS]}.polymoe-{secrets.token_hex(6)}.unfinished")
    with _holding(draft, wait=True):
        yield draft


def clear_drafts(folder: Path) -> None:
    """Removes the drafts whose writers have died."""
    for name in {match[1] for path in folder.glob("*.unfinished*") if (match := _DRAFT.fullmatch(path.name))}:
        with suppress(OSError), _holding(folder / name, wait=False):
            pass


def discard(path: Path) -> None:
    """Deletes what polymoe wrote. It renames first, so that a half-deleted folder never has a valid name."""
    if path.exists():
        with _draft_beside(path) as draft:
            path.rename(draft)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot create this folder ({error.strerror}). Choose another output.") from None


def sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class DiskFull(UserError, OSError):
    pass


@contextmanager
def naming_full_disk(place: object) -> Iterator[None]:
    """Gives one message for a full disk, whichever library was writing."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if (reason := _full_disk_reason(error)) is None:
            raise
        raise DiskFull(
            f"{place}: cannot be written ({reason}). Free some space, and run the same command again."
        ) from error


@contextmanager
def _holding(draft: Path, wait: bool) -> Iterator[None]:
    lock = draft.with_name(f"{draft.name}.lock")
    with FileLock(lock, blocking=wait, thread_local=False):  # a checkpoint is finished in another thread
        try:
            yield
        finally:
            _remove(draft)
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                lock.unlink()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _require_empty(folder: Path) -> None:
    def is_content(path: Path) -> bool:
        return not _DRAFT.fullmatch(path.name) and path.name not in (_EXPORT_LOCK, "lost+found")

    if os.path.lexists(folder) and (not folder.is_dir() or any(map(is_content, folder.iterdir()))):
        raise UserError(f"{folder}: exists and is not an empty folder. Choose another, or remove it.")


@contextmanager
def _export_lock(folder: Path, path: Path) -> Iterator[None]:
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"{folder}: another export is writing it. Wait for that, or choose another folder.") from None
    except OSError as error:
        raise UserError(f"{folder}: cannot be written ({error.strerror}). Choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
            path.unlink()
        lock.release()


@contextmanager
def _moving_in(folder: Path) -> Iterator[Path]:
    """The folder itself stays: a mount point cannot be replaced, and a shell may be in it."""
    with _draft_beside(folder / "export") as draft:
        yield draft
        for written in draft.rglob("*"):
            sync(written)
        _require_empty(folder)
        for path in sorted(draft.iterdir(), key=lambda path: path.name in _MOVED_LAST):
            path.rename(folder / path.name)
        sync(folder)


def _full_disk_reason(error: BaseException | None) -> str | None:
    """PyTorch hides the system's error behind one of its own, and libraries in Rust keep only its text."""
    while error is not None:
        if reason := next((reason for reason in _FULL_DISK_REASONS if reason in str(error)), None):
            return reason
        error = error.__context__
    return None


def free_space(path: Path) -> float:
    """Returns the bytes that are free where this path is, or would be. Some network file systems report no size."""
    usage = shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists()))
    return usage.free if usage.total else math.inf
