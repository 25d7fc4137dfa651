"""Keeps a few of a run's evaluations example by example, so that the changes between them can have intervals."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from polymoe.errors import UserError
from polymoe.evidence.changes import ExampleScores, TaskExamples
from polymoe.store.files import atomic, make_folder
from polymoe.store.folder import RunFolder
from polymoe.store.ownership import is_free, is_scores
from polymoe.store.versioned import require_known_format

_FORMAT = 1
# Between half as many and this many evaluations are kept at even distances.
_SPREAD = 8

Evaluations = dict[int, TaskExamples]  # by step, the earliest first


def add_evaluation(folder: RunFolder, step: int, examples: TaskExamples, resumable: Iterable[int]) -> None:
    """Drops the evaluations that are needed neither now nor after going back to one of the `resumable` steps."""
    entries = [(task, name, scores) for task, by_name in examples.items() for name, scores in by_name.items()]
    header = {"format": _FORMAT, "scores": [(task, name, scores.digest) for task, name, scores in entries]}
    arrays = {"scores": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for number, (_, _, (_, values, counts)) in enumerate(entries):
        arrays |= {f"values.{number}": values} | ({} if counts is None else {f"counts.{number}": counts})
    make_folder(folder.scores(step).parent)
    with atomic(folder.scores(step), is_scores) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]

    stored = read_evaluations(folder)
    for old in stored.keys() - set().union(*(_needed(stored, last) for last in (step, *resumable))):
        folder.scores(old).unlink()


def rewind_evaluations(folder: RunFolder, last_step: int) -> None:
    """Drops those after `last_step`, whose steps are about to be repeated."""
    for step in folder.scored_steps():
        if step > last_step and is_free(folder.scores(step), is_scores):
            folder.scores(step).unlink()


def read_evaluations(folder: RunFolder) -> Evaluations:
    """A run of an earlier release has none."""
    found = {}
    for step in folder.scored_steps():
        with suppress(FileNotFoundError):  # a live run has dropped it since
            found[step] = _read(folder.scores(step))
    return found


def comparable(stored: Mapping[int, TaskExamples], task: str, name: str) -> dict[int, ExampleScores]:
    """Returns a score's evaluations since its examples last changed."""
    found: dict[int, ExampleScores] = {}
    for step, examples in stored.items():
        if (scores := examples.get(task, {}).get(name)) is not None:
            found = {old: kept for old, kept in found.items() if kept.digest == scores.digest} | {step: scores}
    return found


def _needed(stored: Evaluations, last_step: int) -> set[int]:
    """The distance only ever doubles, so a longer run needs nothing that a shorter one has dropped."""
    if not (stored := {step: examples for step, examples in stored.items() if step <= last_step}):
        return set()
    distance = 1 << (last_step // _SPREAD).bit_length()
    marks = (*range(0, last_step, distance), last_step)
    needed = {max((step for step in stored if step <= mark), default=min(stored)) for mark in marks}
    for task, by_name in stored[max(stored)].items():
        needed |= {min(comparable(stored, task, name)) for name in by_name}
        losses = {step: scores.mean for step, scores in comparable(stored, task, "loss").items()}
        needed |= {step for _, step in sorted((v, step) for step, v in losses.items() if math.isfinite(v))[:1]}
    return needed


def _read(path: Path) -> TaskExamples:
    examples: TaskExamples = {}
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            header = json.loads(arrays["scores"].tobytes())
            require_known_format(header["format"], path, _FORMAT)
            for number, (task, name, digest) in enumerate(header["scores"]):
                scores = ExampleScores(digest, arrays[f"values.{number}"], arrays.get(f"counts.{number}"))
                examples.setdefault(task, {})[name] = scores
    except UserError:
        raise
    except (BadZipFile, EOFError, ValueError, KeyError, TypeError):
        raise UserError(f"{path}: damaged. Delete it: only the intervals that begin or end there are lost.") from None
    return examples
