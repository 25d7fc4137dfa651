"""Compares configs: which keys may change when a run resumes, and which may differ between its ranks."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from polymoe.config import Config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.ranks.collectives import Ranks

# These leave the result as it is. Data files may move, since their content is compared instead.
_MAY_CHANGE = (
    "output",
    "cache",
    "checkpoint.*",
    "inspect.*",
    "monitor.*",
    "wandb.*",
    "parallel.experts",
    "parallel.tensor",
    "parallel.shard",
    "parallel.overlap",
    "parallel.timeout",
    "train.microbatch_tokens",
    "train.share_prefixes",
    "train.recompute",
    "train.device",
    "train.backend",
    "tasks.*.train",
    "tasks.*.eval",
    "tasks.*.generate.batch_size",
)
# So do these, unless evaluation steers the training.
_OF_EVALUATION = ("eval.every", "tasks.*.generate", "tasks.*.generate.*")
# A run goes on if its own one of these rises. The trials of a search keep theirs.
LENGTHS = ("train.steps", "train.epochs")
# Hosts may keep their files in different places.
_MAY_DIFFER_BY_RANK = (
    "output",
    "cache",
    "wandb.*",
    "tasks.*.generate.metric",
    "model.path",
    "model.tokenizer",
    "train.device",
    "train.backend",
    "tasks.*.train",
    "tasks.*.eval",
)


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields each dotted key whose values differ, with both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


def with_task_order(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"the order of tasks": list(config["tasks"])}


def may_change(key: str, config: dict[str, Any]) -> bool:
    """Says whether a run with this config gives the same result if the key changes."""
    by_score = config["balance"]["score"].startswith("eval/")
    is_steered = by_score or any(task["target"] for task in config["tasks"].values())
    return _matches(key, _MAY_CHANGE if is_steered else (*_MAY_CHANGE, *_OF_EVALUATION))


def is_raised(key: str, old: Any, new: Any) -> bool:
    return key in LENGTHS and None not in (old, new) and new > old


def changed_setting(old: dict[str, Any], new: dict[str, Any]) -> tuple[str, Any, Any] | None:
    """Returns the first key that changes results, with both values. The configs may come from different hosts."""
    changes = differences(old, new)
    return next((c for c in changes if not may_change(c[0], old) and not _matches(c[0], _MAY_DIFFER_BY_RANK)), None)


def moved_along(source: str, old_output: Path, new_output: Path) -> str:
    """Returns where a model's folder is if it has moved together with the run folder. A hub name stays as it is."""
    if not Path(source).is_absolute():
        return source
    return os.path.normpath(new_output / os.path.relpath(source, old_output))


def require_same_config_on_all_ranks(config: Config, world: Ranks) -> None:
    first, *others = world.gather(with_task_order(config.model_dump(mode="json")), "the other ranks' configs")
    for rank, other in enumerate(others, start=1):
        for key, one, two in differences(first, other):
            if not _matches(key, _MAY_DIFFER_BY_RANK):
                raise UserError(f"{key}: found {one!r} on rank 0 and {two!r} on rank {rank}. Give all one config.")


def require_same_data_on_all_ranks(tasks: Sequence[Task], world: Ranks) -> None:
    """Each rank works out a step's examples by itself, so a stale copy of a file would go unnoticed."""
    first, *others = world.gather(data_fingerprints(tasks), "the other ranks' data")
    for rank, other in enumerate(others, start=1):
        for key, _, _ in differences(first, other, "tasks"):
            raise UserError(f"{key}: ranks 0 and {rank} have different data or tokenizers. Give all the same files.")


def data_fingerprints(tasks: Sequence[Task]) -> dict[str, dict[str, str]]:
    return {task.name: {"train": task.train.fingerprint, "eval": task.eval.fingerprint} for task in tasks}


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
