"""The numbers behind the figures on gradients. Pairs are the upper triangle without its diagonal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polymoe.monitor.diagnosis import Comparison, Diagnosis
from polymoe.monitor.evidence import Array
from polymoe.monitor.intervals import AGREEMENT, CONFLICT, MIN_BLOCKS, NOT_ENOUGH_DATA, VERDICTS
from polymoe.report.packing import hundredths, integers, significant

_MAX_CLEAREST = {CONFLICT: 8, AGREEMENT: 3}


class ExpertCell(NamedTuple):
    verdict: str
    tasks: tuple[str, str]
    module: str
    expert: int
    cosine: float
    low: float
    high: float


def can_compare(diagnosis: Diagnosis) -> bool:
    return len(diagnosis.tasks) > 1 and diagnosis.steps >= MIN_BLOCKS and bool(diagnosis.comparisons)


def pairs(values_TT: Array) -> Array:
    first, second = np.triu_indices(values_TT.shape[-1], 1)
    return values_TT[..., first, second]


def padded(arrays: Sequence[Array], fill: float = np.nan) -> Array:
    """Stacks arrays whose first dimensions, the experts, differ."""
    stack = np.full((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), fill)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = array
    return stack


def gradient_data(diagnosis: Diagnosis, over_time: bool) -> dict[str, Any]:
    groups = [comparison for comparison in diagnosis.comparisons if comparison.kind != "experts"]
    if not groups:
        return {}
    data: dict[str, Any] = {
        "groups": [{"name": group.name, "kind": group.kind, "layer": group.layer} for group in groups],
        "norm": significant([group.norm for group in groups]),
        "ceiling": hundredths([group.ceiling for group in groups]),
    }
    if not can_compare(diagnosis):
        return data
    data["conflict"] = _intervals(groups) | {"verdict": integers([pairs(group.verdict_codes) for group in groups])}
    data["firstPair"] = _pair_of_interest(diagnosis, groups[0])
    if over_time and len(groups[0].periods) > 1:
        data["periodSteps"] = [period.last_step for period in groups[0].periods]
        data["headlinePeriods"], data["periods"] = _periods(groups[:1]), _periods(groups)
    if singles := diagnosis.of_kind("experts"):
        data |= _experts(singles)
    return data


def _intervals(groups: Sequence[Comparison]) -> dict[str, Any]:
    return {key: hundredths([pairs(getattr(group, key)) for group in groups]) for key in ("cosine", "low", "high")}


def _periods(groups: Sequence[Comparison]) -> dict[str, Any]:
    return {
        key: hundredths(pairs(np.array([[getattr(period, key) for period in group.periods] for group in groups])))
        for key in ("cosine", "low", "high")
    }


def _pair_of_interest(diagnosis: Diagnosis, headline: Comparison) -> int:
    """The one with the most conflicts, and among equals the lowest cosine."""
    conflicts_P = np.vstack([pairs(c.verdict_codes) == CONFLICT for c in diagnosis.comparisons]).sum(axis=0)
    return int(np.lexsort((pairs(headline.cosine), -conflicts_P))[0])


def _experts(singles: Sequence[Comparison]) -> dict[str, Any]:
    cosine, low, high = (
        hundredths(padded([pairs(getattr(single, key)) for single in singles])) for key in ("cosine", "low", "high")
    )
    verdicts_LEP = padded([pairs(single.verdict_codes) for single in singles], NOT_ENOUGH_DATA)
    return {
        "experts": {
            "layers": [{"name": single.name, "layer": single.layer, "size": len(single.cosine)} for single in singles],
            "counts": integers([(verdicts_LEP == verdict).sum(axis=-1) for verdict in range(len(VERDICTS))]),
        },
        "expertPairs": {"cosine": cosine, "verdict": integers(verdicts_LEP)},
        "expertIntervals": {"low": low, "high": high},
    }


def clearest_experts(diagnosis: Diagnosis) -> list[ExpertCell]:
    """Ranked by the end of the interval that is nearest zero, as the findings are."""
    found = []
    first, second = np.triu_indices(len(diagnosis.tasks), 1)
    for verdict, limit in _MAX_CLEAREST.items():
        cells = []
        for single in diagnosis.of_kind("experts"):
            experts, places = np.nonzero(pairs(single.verdict_codes) == verdict)
            where = experts, first[places], second[places]
            margins = np.minimum(np.abs(single.low[where]), np.abs(single.high[where]))
            for best in np.argsort(-margins)[:limit]:
                expert, one, other = cell = tuple(int(side[best]) for side in where)
                figures = (float(values[cell]) for values in (single.cosine, single.low, single.high))
                tasks = diagnosis.tasks[one], diagnosis.tasks[other]
                cells.append(ExpertCell(VERDICTS[verdict], tasks, single.name, expert, *figures))
        found += sorted(cells, key=lambda cell: -min(abs(cell.low), abs(cell.high)))[:limit]
    return found
