"""Writes that are either whole or absent after a crash, and JSON that carries its format's version."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from polymoe.errors import UserError

FORMAT = 1
UNFINISHED = ".unfinished"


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
def atomic(path: Path) -> Iterator[Path]:
    """Yields a name at which to write a file or a folder. It becomes `path` only once it is whole and on disk."""
    draft = path.with_name(path.name + UNFINISHED)
    _remove(draft)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        draft.replace(path)
        sync(path.parent)
    finally:
        _remove(draft)


def discard(path: Path) -> None:
    """Renames first, so that a half-deleted folder never has a valid name."""
    if path.exists():
        doomed = path.with_name(path.name + UNFINISHED)
        _remove(doomed)
        _remove(path.rename(doomed))


def _remove(path: Path) -> None:
    if path.is_dir():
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


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_versioned(path: Path, values: dict[str, Any]) -> None:
    write_text(path, to_json({"format": FORMAT, **values}, indent=2) + "\n")


def read_versioned(path: Path, fix: str) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        version = int(values.pop("format"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path}: missing or damaged. {fix}") from None
    require_known_format(version, path)
    return values


def require_known_format(version: int, source: object) -> None:
    if version > FORMAT:
        raise UserError(f"{source}: has format {version}, and this polymoe reads up to {FORMAT}. Upgrade polymoe.")
