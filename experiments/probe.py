"""Conflict and routing in a model whose weights stand still. The balance loss is left out."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import polymoe
from experiments.problems import Problem

BATCHES = 8
# By the monitor's kind of group. A dense block is a watched "module".
PLACES = {"layer": "block", "module": "block"} | {kind: kind for kind in ("input", "router", "shared", "routed")}

Figures = dict[str, float]


def probe(model: nn.Module, problem: Problem, raw_per_task: int, per_task: int, seed: int) -> Figures:
    """Each figure is a mean over the layers. Raw cosines depend on the batch size, so they get their own batches."""
    generator, found = torch.Generator().manual_seed(seed), defaultdict(list)
    blocks = [f"layers.{index}" for index in range(len(model.layers))]

    def watch(size: int) -> tuple[polymoe.Monitor, list]:
        monitor, results = polymoe.Monitor(model, problem.tasks, exact=True, watch=blocks, watch_inputs=blocks), []
        for _ in range(BATCHES):
            examples, task_ids = problem.draw(size, generator)
            with monitor.record(task_ids):
                problem.loss(model, examples, task_ids).backward()
            results.append(monitor.finish())
            model.zero_grad()
        return monitor, results

    def note(place: str, figures: Figures) -> None:
        for name, value in figures.items():
            found[f"{place}/{name}"].append(value)

    _, results = watch(raw_per_task)
    diagnosis = watch(per_task)[0].diagnosis()
    for group in (group for group in diagnosis.comparisons if group.kind in PLACES):
        place, verdicts = PLACES[group.kind], pairs(group.verdict)
        note(place, over_pairs(group.cosine))
        note(place, {f"verdict {name}": np.mean(verdicts == name) for name in ("conflict", "agreement")})
        note(place, {"error": pairs(group.high - group.low).mean() / 2})
        for result in results:
            gram = (result.input_gram if place == "input" else result.gram)[group.name].double().numpy()
            note(f"{place}/raw", over_pairs(cosines(gram.sum(axis=0) if place == "routed" else gram)))
    for group in diagnosis.of_kind("experts"):
        routing = diagnosis.routing[None].layers[group.name]
        note("routing", {"divergence": pairs(routing.divergence).mean(), "floor": pairs(routing.noise_floor).mean()})
        # The ceiling is the share of a squared norm that is not noise.
        note("routing", {"overlap": pairs(overlap(group.norm * np.sqrt(np.nan_to_num(group.ceiling)))).mean()})
    return {
        name: float(np.ma.masked_invalid(values).mean(keepdims=True).filled(np.nan)[0])
        for name, values in found.items()
    }


def pairs(matrix_TT: NDArray) -> NDArray:
    return matrix_TT[np.triu_indices(len(matrix_TT), 1)]


@np.errstate(invalid="ignore", divide="ignore")
def cosines(gram_TT: NDArray) -> NDArray:
    norm_T = np.sqrt(gram_TT.diagonal())
    return gram_TT / np.outer(norm_T, norm_T)


def over_pairs(cosine_TT: NDArray) -> Figures:
    """Mean and largest conflict, and the largest agreement, of the pairs that have a cosine."""
    is_known = np.isfinite(pairs(cosine_TT))
    known = pairs(cosine_TT)[is_known] if is_known.any() else np.array([np.nan])
    return {"mean": -known.mean(), "max": -known.min(), "agreement": known.max(), "missing": 1 - is_known.mean()}


def overlap(norm_ET: NDArray) -> NDArray:
    """[T, T]: the cosine if two tasks agreed fully inside every expert. It bounds conflict and agreement alike."""
    return cosines(norm_ET.T @ norm_ET)
