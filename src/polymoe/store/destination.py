"""A user's folder that a command fills: new or empty, and perhaps a mount point or the working directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from polymoe.errors import UserError
from polymoe.store.files import atomic, draft_beside, is_draft, make_folder, sync

_LOCK = ".polymoe-export.lock"
# Readers take a folder for a model or an adapter once it has these.
_LAST = ("config.json", "adapter_config.json")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files are in `folder` once the block has ended well. Refuses a second writer."""
    _require_empty(folder)
    make_folder(folder.parent)
    is_new = not folder.exists()
    with _alone(folder, folder.with_name(f".{folder.name}{_LOCK}") if is_new else folder / _LOCK):
        _require_empty(folder)
        with atomic(folder) if is_new else _moving_in(folder) as draft:
            draft.mkdir()
            yield draft


def _require_empty(folder: Path) -> None:
    def is_content(path: Path) -> bool:
        return not is_draft(path) and path.name not in (_LOCK, "lost+found")

    if os.path.lexists(folder) and (not folder.is_dir() or any(map(is_content, folder.iterdir()))):
        raise UserError(f"{folder}: exists and is not an empty folder. Choose another, or remove it.")


@contextmanager
def _alone(folder: Path, path: Path) -> Iterator[None]:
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
    with draft_beside(folder / "export") as draft:
        yield draft
        for written in draft.rglob("*"):
            sync(written)
        _require_empty(folder)
        for path in sorted(draft.iterdir(), key=lambda path: path.name in _LAST):
            path.rename(folder / path.name)
        sync(folder)
