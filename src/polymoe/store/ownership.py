"""Tells polymoe's outputs from a user's files of the same name. Nothing is replaced or removed unless it is known here.

Each output is known by its content, so this holds for any release's files, wherever they were copied.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from polymoe.errors import UserError

# Whether polymoe wrote what is at this path. It may raise on content that it cannot parse.
IsOwn = Callable[[Path], bool]

_RUN_CONFIG_KEYS = {b"model", b"tasks", b"train", b"eval", b"checkpoint", b"output", b"cache", b"  final_lr_ratio"}
_PREDICTION_KEYS = {"task", "example", "prediction"}
_ALL_PREDICTION_KEYS = _PREDICTION_KEYS | {"reasoning", "answer", "reference", "expected", "correct"}
_HEAD_BYTES = 1 << 16
_CHECKPOINT_FILE = re.compile(r"(__\d+_\d+\.distcp|\.metadata(\.tmp)?|monitor\.npz|checkpoint\.json(\.unfinished)?)")


def is_free(path: Path, is_own: IsOwn | None = None) -> bool:
    """Whether nothing of a user's would be lost there: it is absent, empty, or polymoe's own."""
    if not os.path.lexists(path):
        return True
    try:
        is_empty = not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size
        return is_empty or (is_own is not None and (path.is_file() or path.is_dir()) and is_own(path))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def require_free(path: Path, is_own: IsOwn | None = None) -> None:
    if not is_free(path, is_own):
        raise UserError(f"{path}: exists, and is no earlier output of this kind. Move it, or choose another output.")


def is_versioned(path: Path) -> bool:
    return isinstance(json.loads(path.read_bytes())["format"], int)


def is_manifest(path: Path) -> bool:
    return is_versioned(path) and json.loads(path.read_bytes()).keys() <= {"format", "model", "defaults", "steps"}


def is_run_config(path: Path) -> bool:
    """It spells out every default, and has neither comments nor the sections that a run leaves out."""
    text = path.read_bytes()
    keys = set(re.findall(rb"^( *\w+):", text, re.MULTILINE))
    return keys >= _RUN_CONFIG_KEYS and not re.search(rb"^(#|tune:|ray:)", text, re.MULTILINE)


def is_best_config(path: Path) -> bool:
    return re.match(rb"# Trial \d+ of `polymoe tune`", _head(path)) is not None


def is_metrics(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):  # torn by a crash
        return b'{"step": '.startswith(line[:9]) and not line.endswith(b"}")
    first, *others = json.loads(line)
    return first == "step" and all("/" in key for key in others)


def is_predictions(path: Path) -> bool:
    """Any other key is a user's, such as a grade."""
    with path.open("rb") as file:
        return all(_PREDICTION_KEYS <= json.loads(line).keys() <= _ALL_PREDICTION_KEYS for line in file)


def is_report(path: Path) -> bool:
    return b'<meta http-equiv="Content-Security-Policy"' in (head := _head(path)) and b"polymoe report</title>" in head


def is_evidence(path: Path) -> bool:
    return (head := _head(path)).startswith(b"PK") and b"header.npy" in head


def is_scores(path: Path) -> bool:
    return (head := _head(path)).startswith(b"PK") and b"scores.npy" in head and b'{"format": ' in head


def is_trial_error(path: Path) -> bool:
    """It begins with the trial's values, as dotted keys."""
    return re.match(rb"(model|tasks|train|eval|balance|monitor|parallel|checkpoint)[^=\n]*=\S", _head(path)) is not None


def is_checkpoint_file(path: Path) -> bool:
    """The path lies in a checkpoint's folder."""
    return _CHECKPOINT_FILE.fullmatch(path.name) is not None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
