"""The numbers behind the figures on routing and load."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from polymoe.monitor.diagnosis import Diagnosis, Window
from polymoe.monitor.evidence import Array
from polymoe.monitor.findings import CLEAR_DIVERGENCE
from polymoe.monitor.intervals import NO_CLEAR_EFFECT, NOT_ENOUGH_DATA
from polymoe.monitor.phrases import count
from polymoe.report.gradients import padded, pairs
from polymoe.report.packing import integers, significant

CLEAR = 0


def routing_data(diagnosis: Diagnosis) -> dict[str, Any]:
    """The first window is the one that the findings speak of."""
    windows = [_window(size, window, diagnosis) for size, window in diagnosis.routing.items() if window.layers]
    return {"window": windows[0], **({"longerWindows": windows[1:]} if windows[1:] else {})} if windows else {}


def divergence_verdicts(divergence: Array, floor: Array) -> Array:
    known = np.where(divergence > CLEAR_DIVERGENCE * floor, CLEAR, NO_CLEAR_EFFECT)
    return np.where(np.isfinite(divergence + floor), known, NOT_ENOUGH_DATA)


def _window(size: int | None, window: Window, diagnosis: Diagnosis) -> dict[str, Any]:
    layers = window.layers.values()
    divergence_LP = _mean_first(layer.divergence for layer in layers)
    floor_LP = _mean_first(layer.noise_floor for layer in layers)
    return {
        "size": size,
        "label": f"{'Last' if size else 'All'} {count(window.steps, 'step')}",
        "layers": [
            {"name": name, "layer": diagnosis.layers[name], "size": len(layer.load), "idle": layer.idle_experts}
            for name, layer in window.layers.items()
        ],
        "frequency": significant(padded([layer.frequency.T for layer in layers])),
        "entropy": significant([layer.entropy for layer in layers]),
        "load": significant(padded([layer.load * len(layer.load) for layer in layers])),
        "divergence": significant(divergence_LP),
        "floor": significant(floor_LP),
        "wasserstein": significant(_mean_first(layer.wasserstein for layer in layers)),
        "verdict": integers(divergence_verdicts(divergence_LP, floor_LP)),
    }


def _mean_first(layers_TT: Iterable[Array]) -> Array:
    """A row for the mean over the layers, then one for each."""
    values_LP = pairs(np.stack(list(layers_TT)))
    return np.vstack([values_LP.mean(axis=0), values_LP])
