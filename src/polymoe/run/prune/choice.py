"""Scores the experts on each task, and tries smaller shapes on examples that were not scored."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from polymoe.config import TrainConfig
from polymoe.data import Batch, Sample
from polymoe.models.language_model import LanguageModel
from polymoe.models.pruning.scores import Importance
from polymoe.models.pruning.shapes import Prunable, Shape
from polymoe.models.pruning.trial import as_pruned
from polymoe.run.output.console import RunConsole
from polymoe.run.prune.samples import token_weights
from polymoe.run.train.batches import eval_microbatches
from polymoe.run.train.loss import TaskLosses, hidden_states, score_targets

# Neighbouring shapes differ by less than the check can tell.
_MOST_CANDIDATES = 6
_WEIGHT_OF_A_FALL = 0.1
# A pass that is over sooner is timed again.
_LEAST_SECONDS, _MOST_PASSES = 1.0, 3


class Checked(NamedTuple):
    """It is how a model did on the check's examples."""

    shape: Shape
    losses: list[float]  # of each trained task
    tokens_per_second: float

    def damage(self, whole: "Checked") -> float:
        """A fall in one task's loss makes up for no rise in another's, and is slight damage itself: a model that has
        become less sure of itself has a lower loss on a task that it has not learnt."""
        change_T = np.nan_to_num(np.subtract(self.losses, whole.losses), nan=math.inf)
        return float(np.maximum(change_T, -_WEIGHT_OF_A_FALL * change_T).mean())


@torch.no_grad()
def score_experts(
    model: LanguageModel, whole: Shape, samples: Sequence[list[Sample]], settings: TrainConfig, console: RunConsole
) -> Importance:
    importance, weights = Importance(model.blocks, whole, model.device), list(map(token_weights, samples))
    by_task = [eval_microbatches(own, model, settings) for own in samples]
    for task, batch in console.track([(task, batch) for task, batches in enumerate(by_task) for batch in batches]):
        with importance.record(computed_weights(batch, weights[task]).to(model.device)):
            hidden_states(model, batch.to(model.device))
        if batch is by_task[task][-1]:
            importance.finish_task()
    return importance


def try_shapes(
    model: LanguageModel,
    prunable: Prunable,
    importance: Importance,
    shapes: Sequence[Shape],
    samples: Sequence[list[Sample]],
    settings: TrainConfig,
    console: RunConsole,
) -> list[Checked]:
    """Tries a few at even distances, with the widest and the narrowest."""
    places = np.linspace(0, len(shapes) - 1, min(len(shapes), _MOST_CANDIDATES)).round().astype(int)
    tried = []
    for shape in console.track([shapes[place] for place in places]):
        with as_pruned(model.module, prunable, importance.select(prunable, shape)):
            tried.append(check(model, shape, samples, settings, passes=1))
    return tried


@torch.no_grad()
def check(
    model: LanguageModel,
    shape: Shape,
    samples: Sequence[list[Sample]],
    settings: TrainConfig,
    passes: int = _MOST_PASSES,
) -> Checked:
    batches = eval_microbatches([sample for own in samples for sample in own], model, settings)
    seconds: list[float] = []
    while len(seconds) < passes and sum(seconds) < _LEAST_SECONDS:
        started, losses = time.perf_counter(), TaskLosses(len(samples), model.device)
        for batch in batches:
            on_device = batch.to(model.device)
            score_targets(model, hidden_states(model, on_device), on_device, losses)
        means = [loss / max(targets, 1) for loss, targets in losses.read()]
        seconds.append(time.perf_counter() - started)
    return Checked(shape, means, sum(batch.num_computed for batch in batches) / min(seconds))


def computed_weights(batch: Batch, weights: dict[int, np.ndarray]) -> torch.Tensor:
    """A computed token has the weights of all the data's tokens that it stands for, and padding has none."""
    position_N = batch.position_ids.flatten()
    source_M = torch.arange(len(position_N)) if batch.sources is None else batch.sources
    places = zip(batch.example_ids.flatten().tolist(), position_N[source_M].tolist(), strict=True)
    weight_M = torch.tensor(
        [float(weights[example][position]) if example >= 0 else 0.0 for example, position in places]
    )
    return torch.zeros(len(position_N)).index_add_(0, source_M, weight_M)
