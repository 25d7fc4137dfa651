"""The conflict experiment's Markdown tables. Whatever is averaged or subtracted is so within a seed first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments.intervals import difference, markdown, mean_interval

Seeds = Sequence[dict[str, Any]]

_ARMS = ("dense", "moe", "difference")
_TRAINED = slice(1, None)  # the first point is before training
_CONFLICT = {
    "Mean conflict": "mean",
    "Max conflict": "max",
    "Max agreement": "agreement",
    "Raw mean": "raw/mean",
    "Raw max": "raw/max",
}
_SHARES = ("verdict conflict", "verdict agreement", "missing")
_MOE_PARTS = {"router": "Router", "shared": "Shared expert", "routed": "Routed experts"}


def values(seeds: Seeds, arm: str, key: str, points: slice = _TRAINED, same: str = "step") -> np.ndarray:
    """Each seed's mean over these points. The arm "difference" is MoE minus dense."""
    if arm == "difference":
        return values(seeds, "moe", key, points, same) - values(seeds, "dense", key, points, same)
    return np.array([np.mean([point[same][arm][key] for point in seed["points"][points]]) for seed in seeds])


def tables(seeds: Seeds) -> list[str]:
    (dense, _), (active, total) = (seeds[0]["parameters"][arm] for arm in ("dense", "moe"))
    sizes = f"Parameters of a block: dense {dense:,}; MoE {active:,} active of {total:,}. Seeds: {len(seeds)}."
    return [sizes, _by_place(seeds), _conflict_by_step(seeds), _progress_by_step(seeds)]


def _by_place(seeds: Seeds) -> str:
    def row(label: str, place: str, arm: str, same: str = "step") -> list[str]:
        cells = [_cell(values(seeds, arm, f"{place}/{key}", same=same), arm) for key in _CONFLICT.values()]
        if arm == "difference":
            return [label, *cells, "", ""]
        shares = [values(seeds, arm, f"{place}/{key}").mean() for key in _SHARES]
        error = values(seeds, arm, f"{place}/error").mean()
        return [label, *cells, " / ".join(f"{100 * share:.0f}" for share in shares), f"{error:.2f}"]

    rows = []
    for place in ("block", "input"):
        rows += [row(f"{place.title()}, dense", place, "dense"), row(f"{place.title()}, MoE", place, "moe")]
        rows += [row(f"Δ at the same {same}", place, "difference", same) for same in ("step", "loss")]
    rows += [row(label, place, "moe") for place, label in _MOE_PARTS.items()]
    return markdown(["Place", *_CONFLICT, "Pairs, %", "Error"], rows)


def _conflict_by_step(seeds: Seeds) -> str:
    def row(step: str, point: slice) -> list[str]:
        cells = [_cell(values(seeds, arm, key, point), arm) for key in ("block/mean", "block/max") for arm in _ARMS]
        error = max(values(seeds, arm, "block/error", point).mean() for arm in ("dense", "moe"))
        return [step, *cells, f"{error:.2f}"]

    header = ["Step", "Block's mean conflict, dense", "MoE", "Δ", "Max conflict, dense", "MoE", "Δ", "Error"]
    return markdown(header, [row(*point) for point in _steps(seeds)])


def _progress_by_step(seeds: Seeds) -> str:
    def row(step: str, point: slice) -> list[str]:
        def excess(same: str) -> str:
            moe, dense = (values(seeds, arm, "loss", point, same) for arm in ("moe", "dense"))
            return f"{mean_interval(100 * (moe / dense - 1)):+.1f}"

        divergence, floor, overlap = (
            values(seeds, "moe", f"routing/{key}", point) for key in ("divergence", "floor", "overlap")
        )
        losses = [f"{values(seeds, arm, 'loss', point).mean():#.3g}" for arm in ("dense", "moe")]
        routing = [f"{mean_interval(divergence):.3f}", f"{floor.mean():.4f}", f"{mean_interval(overlap):.2f}"]
        return [step, *losses, excess("step"), excess("loss"), *routing]

    header = ["Step", "Loss, dense", "MoE", "Δ, %", "Δ once matched, %", "Divergence", "Noise floor", "Overlap"]
    return markdown(header, [row(*point) for point in _steps(seeds)])


def _steps(seeds: Seeds) -> list[tuple[str, slice]]:
    points = enumerate(seeds[0]["points"])
    return [(str(point["step"]["moe"]["step"]), slice(index, index + 1)) for index, point in points]


def _cell(by_seed: np.ndarray, arm: str) -> str:
    return difference(by_seed) if arm == "difference" else f"{mean_interval(by_seed):+.3f}"
