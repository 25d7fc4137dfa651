"""Decides whether a config continues the run that is in its output folder, and is the run of the other ranks."""

import math
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from polymoe.config import Config, ModelConfig, load_config
from polymoe.data import Task
from polymoe.errors import UserError
from polymoe.ranks.collectives import Ranks
from polymoe.run.checkpoint.base_model import require_same_model_files
from polymoe.run.checkpoint.settings import Settings
from polymoe.run.train.optimizer import learning_rate
from polymoe.store.checkpoints import Checkpoint
from polymoe.store.folder import RunFolder

# These leave the result as it is. Data files may move, since their content is compared instead.
_MAY_CHANGE = (
    "output",
    "cache",
    "checkpoint.*",
    "inspect.*",
    "monitor.*",
    "wandb.*",
    "parallel.experts",
    "parallel.shard",
    "parallel.overlap",
    "parallel.timeout",
    "train.microbatch_tokens",
    "train.recompute",
    "train.device",
    "train.backend",
    "tasks.*.train",
    "tasks.*.eval",
)
# So do these, unless evaluation steers the training.
_OF_EVALUATION = ("eval.every", "tasks.*.generate", "tasks.*.generate.*")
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
_MODEL_PLACES = ("model.path", "model.tokenizer")
RESTORE = "Restore it to resume, or choose another output to start a new run."


def require_unedited(folder: RunFolder) -> None:
    """The folder's config and model files are what its last checkpoint was saved with."""
    checkpoint = folder.checkpoint()
    require_same_model_files(folder, checkpoint)
    if checkpoint.settings is None:  # format 1
        return
    found = load_config(folder.config)
    started = Settings.read(folder, checkpoint, found).config
    is_same_kind = ModelConfig(**started["model"]).from_scratch == found.model.from_scratch
    for key, old, new in _differences(_ordered(started), _ordered(found.model_dump(mode="json"))):
        # A model and a tokenizer are known by their content, whatever their folders are called by now.
        has_moved = key in _MODEL_PLACES and old and new and is_same_kind
        if not (has_moved or _is_free(key, started)):
            raise UserError(
                f"{folder.config}: {key} was edited to {new!r}, but {checkpoint.path} was trained with {old!r}. "
                "Restore it. For other settings, start a new run with another output."
            )


def require_same_config(folder: RunFolder, checkpoint: Checkpoint, config: Config) -> None:
    require_unedited(folder)
    if config.train.steps < checkpoint.step:
        raise UserError(
            f"train.steps: found {config.train.steps}, but the run in {folder.path} is at step {checkpoint.step} "
            f"already. {RESTORE}"
        )
    saved = load_config(folder.config)
    if list(saved.tasks) != list(config.tasks):
        raise UserError(
            f"tasks: found {list(config.tasks)}, but the run in {folder.path} has {list(saved.tasks)}. {RESTORE}"
        )
    started = saved.model_dump(mode="json")
    for key, old, new in _differences(started, Settings.read(folder, checkpoint, config).as_given(config)):
        if key in _MODEL_PLACES and old and moved_along(old, saved.output, folder.path) == new:
            continue
        if not _is_free(key, started):
            raise UserError(f"{key}: found {new!r}, but the run in {folder.path} was started with {old!r}. {RESTORE}")
    # Format 1 kept no other copy of the config, but an edited schedule shows in the last step's rate.
    rate = None if checkpoint.settings else folder.metrics.line(checkpoint.step).get("train/lr")
    if rate is not None and not math.isclose(rate, edited := learning_rate(config.train, checkpoint.step)):
        raise UserError(
            f"{folder.config}: train.steps, train.lr or the schedule was edited: it gives step {checkpoint.step} a "
            f"rate of {edited:.3g}, and that step had {rate:.3g}. {RESTORE}"
        )


def _ordered(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"the order of tasks": list(config["tasks"])}


def _is_free(key: str, config: dict[str, Any]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _free_settings(config))


def changed_setting(old: dict[str, Any], new: dict[str, Any]) -> tuple[str, Any, Any] | None:
    """The first key that changes results, with both values. The configs may come from different hosts."""
    free = (*_free_settings(old), *_MAY_DIFFER_BY_RANK)
    return next((d for d in _differences(old, new) if not any(fnmatchcase(d[0], pattern) for pattern in free)), None)


def _free_settings(config: dict[str, Any]) -> tuple[str, ...]:
    by_score = config["balance"]["score"].startswith("eval/")
    is_steered = by_score or any(task["target"] for task in config["tasks"].values())
    return _MAY_CHANGE if is_steered else (*_MAY_CHANGE, *_OF_EVALUATION)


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


def require_same_on_all_ranks(config: Config, tasks: Sequence[Task], world: Ranks) -> None:
    """Each rank works out a step's examples by itself, so a stale copy of a file would go unnoticed."""
    own = _ordered(config.model_dump(mode="json")), data_fingerprints(tasks)
    (first_config, first_data), *others = world.gather(own, "the other ranks' configs")
    for rank, (settings, data) in enumerate(others, start=1):
        for key, first, other in _differences(first_config, settings):
            if not any(fnmatchcase(key, pattern) for pattern in _MAY_DIFFER_BY_RANK):
                raise UserError(f"{key}: found {first!r} on rank 0 and {other!r} on rank {rank}. Give all one config.")
        for key, _, _ in _differences(first_data, data, "tasks"):
            raise UserError(f"{key}: ranks 0 and {rank} have different data or tokenizers. Give all the same files.")


def data_fingerprints(tasks: Sequence[Task]) -> dict[str, dict[str, str]]:
    return {task.name: {"train": task.train.fingerprint, "eval": task.eval.fingerprint} for task in tasks}
