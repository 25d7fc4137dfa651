"""From a step's examples, which every rank knows, to this rank's microbatches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from polymoe.config import TrainConfig
from polymoe.data import IGNORE, Batch, EpochMixture, Mixture, Sample, Task, deal, microbatches
from polymoe.data.packing import in_standard_width
from polymoe.data.prefixes import SharingKey
from polymoe.evidence.wording import count
from polymoe.models.language_model import LanguageModel
from polymoe.monitor.prefix import Text
from polymoe.run.train.sharing import sharing_key
from polymoe.store.checkpoints import Checkpoint

# A token costs a CPU about the same in any larger microbatch, which only takes more memory.
CPU_MICROBATCH_TOKENS = 1024


def microbatch_limit(settings: TrainConfig, device: torch.device) -> int:
    """A command has turned `auto` into a number by now. For other callers, it is what ample memory would allow."""
    if settings.microbatch_tokens != "auto":
        return settings.microbatch_tokens
    return CPU_MICROBATCH_TOKENS if device.type == "cpu" else settings.tokens_per_step


def local_microbatches(
    samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig, salt: int | None = None
) -> list[Batch]:
    """Deals a step's examples to the ranks, and packs this rank's. A measured step has the `salt` of its halves."""
    data, share = model.parallel.mesh.data, sharing_key(samples, model, settings, is_training=True, salt=salt)
    return _packed(deal(samples, data.rank, data.size, share), model, settings, share)


def eval_microbatches(samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig) -> list[Batch]:
    return _packed(samples, model, settings, sharing_key(samples, model, settings, is_training=False))


def _packed(
    samples: Sequence[Sample], model: LanguageModel, settings: TrainConfig, share: SharingKey | None
) -> list[Batch]:
    together = [sample for sample in samples if len(sample.example) <= model.longest_packed]
    groups = [*([sample] for sample in samples if len(sample.example) > model.longest_packed), together]
    limit = microbatch_limit(settings, model.device)
    pack = partial(microbatches, microbatch_tokens=limit, pack=model.can_pack, share=share)
    batches = [batch for group in groups for batch in pack(group)]
    if model.device.type == "cpu":
        return batches
    # A family with its own attention may count a row's positions by itself.
    context = getattr(model.module.config.get_text_config(), "max_position_embeddings", None) or math.inf
    widest = math.inf if model.can_pack else min(model.longest_packed, context)
    return [in_standard_width(batch, limit, model.can_pack, widest) for batch in batches]


def mixture_of(tasks: Sequence[Task], settings: TrainConfig) -> Mixture:
    if settings.epochs is None:
        return Mixture(tasks, seed=settings.seed, tokens_per_step=settings.tokens_per_step)
    return EpochMixture(tasks, seed=settings.seed, tokens_per_step=settings.tokens_per_step, epochs=settings.epochs)


def last_step(tasks: Sequence[Task], settings: TrainConfig, checkpoint: Checkpoint | None = None) -> int:
    """A run that ended inside an epoch cut a step short, so one that goes on from there counts from its checkpoint."""
    if not isinstance(mixture := mixture_of(tasks, settings), EpochMixture):
        return settings.last_step
    if checkpoint is None:
        return mixture.steps_left()
    mixture.load_state_dict(checkpoint.state["mixture"])
    return checkpoint.step + mixture.steps_left()


def describe_epochs(settings: TrainConfig) -> str:
    epochs = "1 epoch takes" if settings.epochs == 1 else f"{settings.epochs:g} epochs take"
    return f"{epochs} {count(settings.last_step, 'step')} of up to {settings.tokens_per_step:,} tokens."


class StepLoader:
    """Reads and packs a step ahead. The mixture itself never runs ahead, since checkpoints save its position."""

    def __init__(self, tasks: Sequence[Task], model: LanguageModel, settings: TrainConfig) -> None:
        self.mixture = mixture_of(tasks, settings)
        self._model, self._settings = model, settings
        self._ahead: tuple[list[Batch], dict[str, Any]] | None = None  # with the mixture's position after them
        self._shares: list[float] | None = None
        self._salt: int | None = None  # for which they were packed

    def next_step(self, shares: list[float] | None, salt: int | None) -> list[Batch]:
        """Returns this rank's microbatches. `shares` replace the tasks' weights in the mixture."""
        if shares is not None and shares != self._shares:
            self.mixture.reweigh(shares)
            self._shares, self._ahead = shares, None
        if salt != self._salt:
            self._ahead = None
        (batches, position), self._ahead = self._ahead or self._peek(salt), None
        self.mixture.load_state_dict(position)
        return batches

    def prefetch(self, salt: int | None) -> None:
        self._ahead, self._salt = self._peek(salt), salt

    def state_dict(self) -> dict[str, Any]:
        return {"mixture": self.mixture.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.mixture.load_state_dict(state["mixture"])

    def _peek(self, salt: int | None) -> tuple[list[Batch], dict[str, Any]]:
        before, samples = self.mixture.state_dict(), self.mixture.next_step()
        ahead = local_microbatches(samples, self._model, self._settings, salt), self.mixture.state_dict()
        self.mixture.load_state_dict(before)
        return ahead


class Microbatch(NamedTuple):
    on_host: Batch  # the monitor reads its ids here
    scored: Batch  # the part of that which this tensor rank scores
    on_device: Batch  # the same part

    @classmethod
    def of(cls, batch: Batch, model: LanguageModel) -> "Microbatch":
        scored = batch.scored_in(model.own_tokens)
        return cls(batch, scored, scored.to(model.device))

    def text(self) -> Text:
        batch = self.on_host
        tokens = batch.input_ids if batch.sources is None else batch.input_ids[:, batch.sources]
        return Text(tokens.numpy(), batch.labels.numpy() != IGNORE)


class StepBatches(NamedTuple):
    """This rank's microbatches, and what all ranks' have together."""

    microbatches: list[Microbatch]
    num_tokens: int
    num_targets: int
    num_computed: int
    tasks: list[int]


def agree_on_step(batches: Sequence[Batch], model: LanguageModel) -> StepBatches:
    """Counts the whole step, and fills up this rank's microbatches where all ranks must make the same passes.

    Each task's examples are numbered from 0, which splits them into even halves whatever the packing and the ranks.
    """
    keys = [(batch.task_ids << 40) + batch.example_ids for batch in batches]
    counts = [sum(getattr(b, name) for b in batches) for name in ("num_tokens", "num_targets", "num_computed")]
    local = torch.cat([key.flatten() for key in keys]).unique().tolist() if keys else []
    all_keys, lengths, *totals = zip(
        *model.parallel.mesh.data.gather((local, len(batches), *counts), "the step's sizes"), strict=True
    )
    known = torch.tensor([key for part in all_keys for key in part], dtype=torch.long).unique()
    numbered = [
        replace(batch, example_ids=torch.searchsorted(known, key) - torch.searchsorted(known, batch.task_ids << 40))
        for batch, key in zip(batches, keys, strict=True)
    ]
    numbered += [Batch.filler()] * ((max(lengths) if model.parallel.needs_all_ranks else 1) - len(batches))
    present = [task for task in (known >> 40).unique().tolist() if task >= 0]
    tokens, targets, computed = map(sum, totals)
    return StepBatches([Microbatch.of(batch, model) for batch in numbered], tokens, targets, computed, present)
