"""All the data that the page's scripts draw from, within a budget of bytes."""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polymoe.evidence.diagnosis import Comparison, Diagnosis, Window
from polymoe.evidence.findings import CLEAR_DIVERGENCE, headline, name_pair
from polymoe.evidence.intervals import AGREEMENT, CONFLICT, MIN_BLOCKS, NO_CLEAR_EFFECT, NOT_ENOUGH_DATA, VERDICTS
from polymoe.evidence.sums import Array
from polymoe.evidence.wording import count, signed
from polymoe.report.runs import LOSS_KEYS, MONITOR_KEYS, RunData

# These stay apart under common colour blindness: scales after ColorBrewer, lines after Okabe and Ito.
SCALES = {
    "cosine": [(178, 24, 43), (239, 138, 98), (247, 247, 247), (103, 169, 207), (33, 102, 172)],
    "conflict": [(253, 219, 199), (239, 138, 98), (178, 24, 43)],
    "agreement": [(209, 229, 240), (103, 169, 207), (33, 102, 172)],
    "usage": [(255, 255, 217), (199, 233, 180), (65, 182, 196), (34, 94, 168), (8, 29, 88)],
    # It starts with some colour, or a small but clear divergence would pass for a grey cell.
    "distance": [(231, 200, 240), (194, 145, 215), (140, 80, 175), (64, 0, 90)],
}
LINES = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222"]

_Packed = dict[str, Any]

_MIN_EXPONENT, _MAX_EXPONENT = -36, 35

_MAX_CLEAREST = {CONFLICT: 8, AGREEMENT: 3}

_CLEAR = 0
_INTERVAL = ("cosine", "low", "high")

# This leaves room for the rest of the page under 10 MB.
MAX_BYTES = 9_700_000
# What large runs go without, first to last.
_DETAILS = {
    "expertIntervals": "intervals on the map of single experts",
    "periods": "conflict over time for all groups but the first",
    "expertPairs": "the map of single experts for each pair",
    "longerWindows": "all routing windows but the shortest",
}


class ExpertCell(NamedTuple):
    verdict: str
    tasks: tuple[str, str]
    module: str
    expert: int
    cosine: float
    low: float
    high: float


class PrefixTables(NamedTuple):
    tasks: list[tuple[str, int, float]]  # the name, the prefix's tokens, and its share of the gradient
    pairs: list[tuple[str, str, str]]  # the names, and the cosine without the prefix and with it


def build_payload(runs: Sequence[RunData]) -> dict[str, Any]:
    data = [_run_data(run) for run in runs]
    _trim(data)
    return {"runs": data, "verdicts": VERDICTS, "scales": SCALES, "lines": LINES}


def to_script_text(value: Any) -> str:
    """JSON that no name can break out of: without "<" there is no "</script>" or "<!--"."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def clearest_experts(diagnosis: Diagnosis) -> list[ExpertCell]:
    """They are ranked by the end of the interval that is nearest zero. One that reaches ±1 is mostly luck, and last."""
    found = []
    first, second = np.triu_indices(len(diagnosis.tasks), 1)
    for verdict, limit in _MAX_CLEAREST.items():
        cells = []
        for single in diagnosis.of_kind("experts"):
            experts, places = np.nonzero(_pairs(single.verdict_codes) == verdict)
            where = experts, first[places], second[places]
            margins = _clearness(single.low[where], single.high[where])
            for best in np.argsort(-margins)[:limit]:
                expert, one, other = cell = tuple(int(side[best]) for side in where)
                figures = (float(values[cell]) for values in (single.cosine, single.low, single.high))
                tasks = diagnosis.tasks[one], diagnosis.tasks[other]
                cells.append(ExpertCell(VERDICTS[verdict], tasks, single.name, expert, *figures))
        found += sorted(cells, key=lambda cell: -float(_clearness(cell.low, cell.high)))[:limit]
    return found


def _clearness(low: ArrayLike, high: ArrayLike) -> Array:
    return np.minimum(np.abs(low), np.abs(high)) - (np.maximum(np.abs(low), np.abs(high)) >= 1)


def prefix_tables(diagnosis: Diagnosis) -> PrefixTables | None:
    if (prefix := diagnosis.prefix) is None or not any(prefix.tokens):
        return None
    if prefix.whole is None or diagnosis.steps < MIN_BLOCKS:
        return PrefixTables([(*row, np.nan) for row in zip(diagnosis.tasks, prefix.tokens, strict=True)], [])

    def cell(comparison: Comparison, pair: tuple[int, int]) -> str:
        if comparison.verdict_codes[pair] == NOT_ENOUGH_DATA:
            return VERDICTS[NOT_ENOUGH_DATA]
        cosine, low, high = (signed(getattr(comparison, key)[pair]) for key in _INTERVAL)
        return f"{cosine} ({low} to {high})"

    pairs = combinations(range(len(diagnosis.tasks)), 2)
    return PrefixTables(
        list(zip(diagnosis.tasks, prefix.tokens, prefix.share.tolist(), strict=True)),
        [(name_pair(diagnosis, pair), cell(headline(diagnosis), pair), cell(prefix.whole, pair)) for pair in pairs],
    )


def divergence_verdicts(divergence: Array, floor: Array) -> Array:
    known = np.where(divergence > CLEAR_DIVERGENCE * floor, _CLEAR, NO_CLEAR_EFFECT)
    return np.where(np.isfinite(divergence + floor), known, NOT_ENOUGH_DATA)


def _run_data(run: RunData) -> dict[str, Any]:
    data: dict[str, Any] = {"name": run.name, "tasks": run.tasks, "curves": {}, "leftOut": []}
    for key, curve in run.metrics.curves.items():
        if key.startswith((*LOSS_KEYS, *MONITOR_KEYS)) and not run.is_inspection:
            # Evaluations have no sampling noise to average out, and their ends must match "before and after".
            steps, values = curve.sampled() if key.startswith("eval/") else curve.averaged()
            if len(steps):
                data["curves"][key] = {"x": steps.astype(int).tolist(), "y": [float(f"{y:.4g}") for y in values]}
    if run.diagnosis:
        data["monitored"] = run.diagnosis.tasks
        data |= _gradient_data(run.diagnosis, over_time=not run.is_inspection) | _routing_data(run.diagnosis)
    return data


def _trim(runs: list[dict[str, Any]]) -> None:
    excess = _size(runs) - MAX_BYTES
    for key, description in _DETAILS.items():
        for size, index in sorted(((_size(run[key]), i) for i, run in enumerate(runs) if key in run), reverse=True):
            # A small run beside a large one keeps what costs next to nothing.
            if excess > 0 and size > MAX_BYTES // 1000:
                del runs[index][key]
                runs[index]["leftOut"].append(description)
                excess -= size


def _size(value: Any) -> int:
    return len(to_script_text(value))


def _gradient_data(diagnosis: Diagnosis, over_time: bool) -> dict[str, Any]:
    groups = [comparison for comparison in diagnosis.comparisons if comparison.kind != "experts"]
    if not groups:
        return {}
    data: dict[str, Any] = {
        "groups": [{"name": group.name, "kind": group.kind, "layer": group.layer} for group in groups],
        "norm": _significant([group.norm for group in groups]),
        "ceiling": _hundredths([group.ceiling for group in groups]),
    }
    if len(diagnosis.tasks) < 2 or diagnosis.steps < MIN_BLOCKS:
        return data
    data["conflict"] = {key: _hundredths([_pairs(getattr(group, key)) for group in groups]) for key in _INTERVAL}
    data["conflict"]["verdict"] = _integers([_pairs(group.verdict_codes) for group in groups])
    data["firstPair"] = _pair_of_interest(diagnosis, groups[0])
    if over_time and len(groups[0].periods) > 1:
        data["periodSteps"] = [period.last_step for period in groups[0].periods]
        data["headlinePeriods"], data["periods"] = _periods(groups[:1]), _periods(groups)
    if singles := diagnosis.of_kind("experts"):
        data |= _experts(singles)
    return data


def _periods(groups: Sequence[Comparison]) -> dict[str, Any]:
    return {
        key: _hundredths(_pairs(np.array([[getattr(period, key) for period in group.periods] for group in groups])))
        for key in _INTERVAL
    }


def _pair_of_interest(diagnosis: Diagnosis, whole: Comparison) -> int:
    """This is the pair with the most conflicts, and among equals the lowest cosine that is known."""
    conflicts_P = np.vstack([_pairs(c.verdict_codes) == CONFLICT for c in diagnosis.comparisons]).sum(axis=0)
    is_unknown_P = _pairs(whole.verdict_codes) == NOT_ENOUGH_DATA
    return int(np.lexsort((_pairs(whole.cosine), is_unknown_P, -conflicts_P))[0])


def _experts(singles: Sequence[Comparison]) -> dict[str, Any]:
    cosine, low, high = (
        _hundredths(_padded([_pairs(getattr(single, key)) for single in singles])) for key in _INTERVAL
    )
    verdicts_LEP = _padded([_pairs(single.verdict_codes) for single in singles], NOT_ENOUGH_DATA)
    return {
        "experts": {
            "layers": [{"name": single.name, "layer": single.layer, "size": len(single.cosine)} for single in singles],
            "counts": _integers([(verdicts_LEP == verdict).sum(axis=-1) for verdict in range(len(VERDICTS))]),
        },
        "expertPairs": {"cosine": cosine, "verdict": _integers(verdicts_LEP)},
        "expertIntervals": {"low": low, "high": high},
    }


def _routing_data(diagnosis: Diagnosis) -> dict[str, Any]:
    """The first window is the one that the findings speak of."""
    windows = [_window(size, window, diagnosis) for size, window in diagnosis.routing.items() if window.layers]
    return {"window": windows[0], **({"longerWindows": windows[1:]} if windows[1:] else {})} if windows else {}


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
        "frequency": _significant(_padded([layer.frequency.T for layer in layers])),
        "entropy": _significant([layer.entropy for layer in layers]),
        "load": _significant(_padded([layer.load * len(layer.load) for layer in layers])),
        "divergence": _significant(divergence_LP),
        "floor": _significant(floor_LP),
        "wasserstein": _significant(_mean_first(layer.wasserstein for layer in layers)),
        "verdict": _integers(divergence_verdicts(divergence_LP, floor_LP)),
    }


def _mean_first(layers_TT: Iterable[Array]) -> Array:
    """The first row is the mean over the layers, and then each has one."""
    values_LP = _pairs(np.stack(list(layers_TT)))
    return np.vstack([values_LP.mean(axis=0), values_LP])


def _hundredths(values: ArrayLike) -> _Packed:
    """Packs values from -1 to 1, and NaN."""
    return _pack("hundredths", np.nan_to_num(np.rint(np.multiply(values, 100)), nan=-128).astype(np.int8))


def _integers(values: ArrayLike) -> _Packed:
    """Packs values from 0 to 65,535."""
    array = np.asarray(values)
    return _pack("bytes", array.astype(np.uint8)) if array.max(initial=0) < 256 else _pack("words", array.astype("<u2"))


def _significant(values: ArrayLike) -> _Packed:
    """Packs three digits of values that are not negative. Code 0 is zero, 1 is NaN, and each exponent has 900."""
    array = np.asarray(values, np.float64)
    is_finite = np.isfinite(array)
    is_positive = is_finite & (array >= 10.0**_MIN_EXPONENT)
    positive = np.where(is_positive, array, 1).clip(max=10.0**_MAX_EXPONENT)
    exponent = np.floor(np.log10(positive))
    # Digits that round up to 1000 land on the next exponent's 100.
    codes = 2 + (exponent - _MIN_EXPONENT) * 900 + np.rint(positive / 10 ** (exponent - 2)) - 100
    return _pack("significant", np.where(is_positive, codes, ~is_finite).astype("<u2"))


def _pack(code: str, array: np.ndarray) -> _Packed:
    return {"code": code, "shape": array.shape, "deflated": base64.b64encode(zlib.compress(array.tobytes())).decode()}


def _pairs(values_TT: Array) -> Array:
    first, second = np.triu_indices(values_TT.shape[-1], 1)
    return values_TT[..., first, second]


def _padded(arrays: Sequence[Array], fill: float = np.nan) -> Array:
    """Stacks arrays whose first dimensions, the experts, differ."""
    stack = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = array
    return stack
