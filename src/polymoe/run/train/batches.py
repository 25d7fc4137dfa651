"""From a step's examples, which every rank knows, to this rank's microbatches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from polymoe.config import TrainConfig
from polymoe.data import Batch, Mixture, Sample, deal, microbatches
from polymoe.models.language_model import LanguageModel


def own_microbatches(samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig) -> list[Batch]:
    world = model.parallel.mesh.world
    return packed(deal(samples, world.rank, world.size), model, settings)


def packed(samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig) -> list[Batch]:
    tokens = settings.microbatch_tokens
    return microbatches(samples, seq_len=settings.seq_len, microbatch_tokens=tokens, pack=model.can_pack)


def count_targets(samples: Sequence[Sample]) -> int:
    return sum(int(sample.example.is_target[1:].sum()) for sample in samples)


class Draw(NamedTuple):
    batches: list[Batch]  # this rank's
    num_targets: int  # all ranks'
    position_after: dict[str, Any]


class Feed:
    """Reads and packs a step ahead. The mixture itself never runs ahead, since checkpoints save its position."""

    def __init__(self, mixture: Mixture, model: LanguageModel, settings: TrainConfig) -> None:
        self._mixture, self._model, self._settings = mixture, model, settings
        self._ahead: Draw | None = None
        self._shares: list[float] | None = None

    def reweigh(self, shares: list[float] | None) -> None:
        if shares is not None and shares != self._shares:
            self._mixture.reweigh(shares)
            self._shares, self._ahead = shares, None

    def prefetch(self) -> None:
        self._ahead = self._peek()

    def take(self) -> Draw:
        draw, self._ahead = self._ahead or self._peek(), None
        self._mixture.load_state_dict(draw.position_after)
        return draw

    def _peek(self) -> Draw:
        before, samples = self._mixture.state_dict(), self._mixture.next_step()
        batches = own_microbatches(samples, self._model, self._settings)
        draw = Draw(batches, count_targets(samples), self._mixture.state_dict())
        self._mixture.load_state_dict(before)
        return draw


class Step(NamedTuple):
    batches: list[Batch]  # this rank's
    num_tokens: int  # all ranks'
    num_targets: int
    tasks: list[int]


def agree_on_step(batches: Sequence[Batch], model: LanguageModel) -> Step:
    """Counts the whole step, and fills up this rank's microbatches where all ranks must make the same passes.

    Each task's examples are numbered from 0, which splits them into even halves whatever the packing and the ranks.
    """
    keys = [_keys(batch) for batch in batches]
    counts = len(batches), sum(b.num_tokens for b in batches), sum(b.num_targets for b in batches)
    own = torch.cat([key.flatten() for key in keys]).unique().tolist() if keys else []
    all_keys, lengths, tokens, targets = zip(
        *model.parallel.mesh.world.gather((own, *counts), "the step's sizes"), strict=True
    )
    known = torch.tensor([key for part in all_keys for key in part], dtype=torch.long).unique()
    numbered = [
        replace(batch, example_ids=torch.searchsorted(known, key) - torch.searchsorted(known, batch.task_ids << 40))
        for batch, key in zip(batches, keys, strict=True)
    ]
    present = [task for task in (known >> 40).unique().tolist() if task >= 0]
    missing = (max(lengths) if model.parallel.needs_all_ranks else 1) - len(batches)
    return Step(numbered + [Batch.filler()] * missing, sum(tokens), sum(targets), present)


def _keys(batch: Batch) -> torch.Tensor:
    return (batch.task_ids << 40) + batch.example_ids
