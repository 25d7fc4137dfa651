"""The monitor as `train` and `inspect` use it: set up from the config, and fed a step's batches."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from polymoe.config import MonitorConfig
from polymoe.data import Batch
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.budget import StepSize, kept_bytes, most_buckets
from polymoe.monitor.catalog import matching_modules
from polymoe.monitor.watcher import Monitor
from polymoe.run.setup import Blueprint

_GIB = 2**30


def check_watch(settings: MonitorConfig, blueprint: Blueprint) -> None:
    """On a model without weights, so that a misspelt name costs no loading."""
    if settings.watch:
        list(matching_modules(blueprint.skeleton(), settings.watch, "monitor.watch", need_weights=True))


def build_monitor(
    model: LanguageModel, tasks: Sequence[str], settings: MonitorConfig, *, tokens: int, seed: int
) -> tuple[Monitor, str]:
    """Also returns a sentence on the mode that was chosen for steps of this many tokens."""
    monitor = Monitor(model.module, tasks, watch=settings.watch, every=settings.every, seed=seed)
    if not settings.every:
        return monitor, "The monitor counts routing only."
    step, budget = StepSize(len(tasks), tokens, model.choices_per_token), settings.memory_gib * _GIB
    exact_size = kept_bytes(monitor.catalog, step, None)
    monitor.exact = settings.mode == "exact" or (settings.mode == "auto" and exact_size <= budget)
    when = "every step" if settings.every == 1 else f"every {settings.every} steps"
    if monitor.exact:
        return monitor, f"The monitor measures {when} in exact mode, with up to {_size(exact_size)}."
    monitor.buckets = most_buckets(monitor.catalog, step, settings.buckets, budget)
    size = _size(kept_bytes(monitor.catalog, step, monitor.buckets))
    sentence = f"The monitor measures {when} with a sketch of {monitor.buckets:,} buckets, in {size}."
    return monitor, f"{sentence} Exact mode would take {_size(exact_size)}."


def _size(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.1f} GiB" if num_bytes >= _GIB else f"{-(-num_bytes // 2**20)} MiB"


def number_examples(batches: Sequence[Batch]) -> list[Batch]:
    """Numbers each task's examples of a step from 0, which splits them into even halves whatever the packing."""
    stride = 1 + max(int(batch.example_ids.max()) for batch in batches)
    keys = [batch.task_ids * stride + batch.example_ids for batch in batches]
    known = torch.cat([key.flatten() for key in keys]).unique()
    return [
        replace(batch, example_ids=torch.searchsorted(known, key) - torch.searchsorted(known, batch.task_ids * stride))
        for batch, key in zip(batches, keys, strict=True)
    ]
