"""Decides between which examples a prefix is shared, so that sharing changes no result."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from polymoe.config import TrainConfig
from polymoe.data import Sample
from polymoe.data.prefixes import SharingKey
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.labels import half_by_id


def sharing_key(
    samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig, is_training: bool, salt: int | None = None
) -> SharingKey | None:
    """Returns None if nothing may be shared. A step whose gradients the monitor splits has the `salt` of its halves."""
    if not settings.share_prefixes or model.obstacles_to_sharing[is_training]:
        return None
    if salt is not None:
        halves = _halves(samples, salt)
        return lambda sample: (sample.task, halves[sample.task, sample.example_id])
    return (lambda sample: sample.task) if model.routes_by_task else (lambda _: None)


def describe_sharing(model: LanguageModel, settings: TrainConfig) -> str | None:
    """Says what a run that asks for sharing does not get."""
    if not model.can_pack:
        return "This family cannot keep packed documents apart, so each row holds one example."
    in_training, in_evaluation = (model.obstacles_to_sharing[mode] for mode in (True, False))
    if not settings.share_prefixes or not (in_training or in_evaluation):
        return None
    where = "" if in_training and in_evaluation else " in training" if in_training else " in evaluation"
    return f"Prefixes are not shared{where}, because of {in_training or in_evaluation}."


def _halves(samples: Sequence[Sample], salt: int) -> dict[tuple[int, int], int]:
    """The monitor will get each task's examples numbered from 0, by `agree_on_step`."""
    ids_by_task = defaultdict(set)
    for sample in samples:
        ids_by_task[sample.task].add(sample.example_id)
    return {
        (task, example_id): half
        for task, ids in ids_by_task.items()
        for example_id, half in zip(sorted(ids), half_by_id(np.arange(len(ids)), salt).tolist(), strict=True)
    }
