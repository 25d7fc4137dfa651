"""Decides whether a config continues the run that is in its output folder."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from polymoe.config import Config, load_config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

# These leave the result as it is. Data files may move, since their content is compared instead.
_MAY_CHANGE = (
    "output",
    "cache",
    "checkpoint.*",
    "eval.every",
    "inspect.*",
    "monitor.*",
    "wandb.*",
    "train.microbatch_tokens",
    "train.recompute",
    "train.device",
    "tasks.*.train",
    "tasks.*.eval",
)
_FIX = "Restore it to resume, or choose another output to start a new run."


def require_same_config(folder: RunFolder, config: Config) -> None:
    saved = load_config(folder.config)
    if list(saved.tasks) != list(config.tasks):
        raise UserError(
            f"tasks: found {list(config.tasks)}, but the run in {folder.path} has {list(saved.tasks)}. {_FIX}"
        )
    for key, old, new in _differences(saved.model_dump(mode="json"), config.model_dump(mode="json")):
        if key in ("model.path", "model.tokenizer") and old and moved_along(old, saved.output, folder.path) == new:
            continue
        if not any(fnmatchcase(key, pattern) for pattern in _MAY_CHANGE):
            raise UserError(f"{key}: found {new!r}, but the run in {folder.path} was started with {old!r}. {_FIX}")


def moved_along(source: str, old_output: Path, new_output: Path) -> str:
    """Where a model's folder is if it has moved together with the run folder. A hub name stays as it is."""
    if not Path(source).is_absolute():
        return source
    return os.path.normpath(new_output / os.path.relpath(source, old_output))


def _differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


def data_fingerprints(tasks: Sequence[Task]) -> dict[str, dict[str, str]]:
    return {task.name: {"train": task.train.fingerprint, "eval": task.eval.fingerprint} for task in tasks}


def require_same_data(checkpoint: Checkpoint, tasks: Sequence[Task]) -> None:
    for key, _, _ in _differences(checkpoint.state["data"], data_fingerprints(tasks), "tasks"):
        raise UserError(f"{key}: the data, or its tokenizer, has changed since {checkpoint.path} was saved. {_FIX}")
