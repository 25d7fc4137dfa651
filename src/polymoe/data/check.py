"""Finds the mistakes in a config's files without a tokenizer, and without importing torch or transformers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

from polymoe.config import HubSource, TaskConfig
from polymoe.data.readers import find_files
from polymoe.data.task_source import TaskSource
from polymoe.errors import UserError


def check_sources(tasks: Mapping[str, TaskConfig], cache: Path, eval_only: bool = False) -> None:
    """Reads every record that has not passed before. Data sets on the hub are left to `prepare_tasks`."""
    local = [
        (name, side) for name, side in sides(tasks, eval_only) if not isinstance(getattr(tasks[name], side), HubSource)
    ]
    check_all([TaskSource(tasks[name], name, side, cache) for name, side in local])


def check_prompts(path: Path) -> None:
    """This is as much as can be known before a task is chosen, whose `format` says which files of a folder count."""
    for file in [] if path.is_dir() else find_files(path, "PROMPTS", has_format=True):
        file.verify()


def sides(tasks: Mapping[str, TaskConfig], eval_only: bool) -> Iterator[tuple[str, str]]:
    """With `eval_only`, a train source is needed only for what it holds out."""
    for name, task in tasks.items():
        if task.train is not None and not (eval_only and task.eval is not None):
            yield name, "train"
        if task.eval is not None:
            yield name, "eval"


def check_all(sources: Sequence[TaskSource]) -> None:
    """The quicker checks of all sources come first, so that a mistake in the last does not wait for the others."""
    _require_separate_files(sources)
    unchecked = [each for each in sources if each.source.shards and not each.receipt.exists()]
    for each in unchecked:
        each.source.check_shards(each.builder.build)
    for each in unchecked:
        each.source.verify_archives()
    for each in sorted(unchecked, key=lambda each: each.num_bytes):
        each.check_records()


def _require_separate_files(sources: Sequence[TaskSource]) -> None:
    """A folder or a pattern may take in a file of the other side unnoticed.

    The same files on both sides, or a file that both name, are the user's choice, and their overlap is only counted.
    """
    files = [(each, {shard.file.identity: shard.file for shard in each.source.shards}) for each in sources]
    trained, evaluated = ([pair for pair in files if pair[0].side == side] for side in ("train", "eval"))
    for (train, own), (other, others) in product(trained, evaluated):
        shared = [] if own.keys() == others.keys() else [identity for identity in own if identity in others]
        for identity in shared:
            if not (own[identity].path in train.paths and others[identity].path in other.paths):
                raise UserError(
                    f"{train.key}: includes {own[identity]}, which {other.key} evaluates. Move the file, or narrow "
                    "the folder or pattern that takes it in. If you mean both, name the file in both."
                )
