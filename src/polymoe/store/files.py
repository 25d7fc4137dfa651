"""Writes that are either whole or absent after a crash, and JSON that carries its format's version."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from polymoe.errors import UserError
from polymoe.store.outputs import IsOwn, is_versioned, require_free

FORMAT = 1
_DRAFT = re.compile(r"(.+\.polymoe-[0-9a-f]{12}\.unfinished)(\.lock)?", re.DOTALL)
_KEPT_CHARS = 48  # of a name in that of its draft, which must fit 255 bytes too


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


@contextmanager
def atomic(path: Path, replaces: IsOwn | None = None) -> Iterator[Path]:
    """Yields a name at which to write a file or a folder. It becomes `path` only once it is whole and on disk.

    Whatever is at `path` already is refused, unless it is empty or `replaces` knows it as polymoe's own.
    """
    require_free(path, replaces)
    with draft_beside(path) as draft:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        require_free(path, replaces)  # writing may have taken hours
        if path.is_dir() and replaces is not None:
            discard(path)
        draft.replace(path)
        sync(path.parent)


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """A name that nothing else has. What is there when the block ends is removed, or after a kill, by the next one."""
    clear_drafts(path.parent)
    draft = path.with_name(f"{path.name[:_KEPT_CHARS]}.polymoe-{secrets.token_hex(6)}.unfinished")
    with _holding(draft, wait=True):
        yield draft


def is_draft(path: Path) -> bool:
    return _DRAFT.fullmatch(path.name) is not None


def clear_drafts(folder: Path) -> None:
    """Removes those whose writers have died."""
    for name in {match[1] for path in folder.glob("*.unfinished*") if (match := _DRAFT.fullmatch(path.name))}:
        with suppress(OSError), _holding(folder / name, wait=False):
            pass


@contextmanager
def _holding(draft: Path, wait: bool) -> Iterator[None]:
    lock = draft.with_name(f"{draft.name}.lock")
    with FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            _remove(draft)
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                lock.unlink()


def discard(path: Path) -> None:
    """For what is known to be polymoe's own. Renames first, so that a half-deleted folder never has a valid name."""
    if path.exists():
        with draft_beside(path) as doomed:
            path.rename(doomed)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def write_text(path: Path, text: str, replaces: IsOwn | None = None) -> None:
    with atomic(path, replaces) as draft:
        draft.write_text(text, encoding="utf-8")


def write_versioned(path: Path, values: dict[str, Any], version: int = FORMAT) -> None:
    write_text(path, to_json({"format": version, **values}, indent=2) + "\n", is_versioned)


def read_versioned(path: Path, fix: str, newest: int = FORMAT) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        version = int(values["format"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path}: missing or damaged. {fix}") from None
    require_known_format(version, path, newest)
    return values


def require_known_format(version: int, source: object, newest: int = FORMAT) -> None:
    if version > newest:
        raise UserError(f"{source}: has format {version}, and this polymoe reads up to {newest}. Upgrade polymoe.")
