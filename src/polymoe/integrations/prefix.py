"""Finds the tasks' common prefix in a sample of the Trainer's data, and reads the text of its batches."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch

from polymoe.data import IGNORE
from polymoe.integrations.task_ids import TaskCollator, example_starts
from polymoe.monitor.prefix import SAMPLE_SIZE, CommonPrefix, Text

# Reading ends here, even if a rare task's sample is not full.
_MOST_ROWS = 8192


def find_prefix(trainer: Any, collator: TaskCollator) -> CommonPrefix | None:
    """Only in a causal language model do equal leading tokens have equal activations."""
    model, samples = trainer.model, [list[Text]() for _ in collator.tasks]
    if len(samples) < 2 or not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        return None
    with ExitStack() as stack:
        # The user's data and collator may draw random numbers, which training must still get.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        for row in _some_rows(trainer.train_dataset):
            batch = row if text_of(row) else collator([_as_collated(trainer, row)])
            if (text := text_of(batch)) is None:
                return None
            mask = np.asarray(batch.get("attention_mask", True), bool)
            is_real = mask if mask.shape == text.tokens.shape else np.ones(text.tokens.shape, bool)
            parts = (np.split(values[is_real], example_starts(row)[1:]) for values in text)
            for task, *example in zip(collator.tasks_in(row).tolist(), *parts, strict=True):
                if task >= 0 and len(samples[task]) < SAMPLE_SIZE:
                    samples[task].append(Text(*example))
            if min(map(len, samples)) == SAMPLE_SIZE:
                break
    return CommonPrefix.find(samples)


def text_of(batch: Mapping[str, Any]) -> Text | None:
    """Takes a batch or one row. The model shifts the labels itself."""
    if batch.get("input_ids") is None or batch.get("labels") is None:
        return None
    tokens, labels = (torch.as_tensor(batch[key]).cpu().numpy() for key in ("input_ids", "labels"))
    if tokens.shape != labels.shape:
        return None
    predicts_target = np.zeros(tokens.shape, bool)
    predicts_target[..., :-1] = labels[..., 1:] != IGNORE
    return Text(tokens, predicts_target)


def _some_rows(dataset: Any) -> Iterator[Mapping[str, Any]]:
    """A stream of the `datasets` package starts again each time. Any other might lose the rows that are read."""
    if not isinstance(dataset, torch.utils.data.IterableDataset) and hasattr(dataset, "__len__"):
        chosen = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _MOST_ROWS), replace=False)
        return (dataset[index] for index in chosen.tolist())
    return islice(dataset, _MOST_ROWS) if hasattr(dataset, "column_names") else iter(())


def _as_collated(trainer: Any, row: Mapping[str, Any]) -> Mapping[str, Any]:
    if not trainer.args.remove_unused_columns:
        return row
    return {key: value for key, value in row.items() if key in trainer._signature_columns}
