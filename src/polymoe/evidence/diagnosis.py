"""Turns a history into cosines with intervals and verdicts for every group, and routing by window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from polymoe.errors import UserError, suggest
from polymoe.evidence.history import History, spans
from polymoe.evidence.intervals import FALSE_DISCOVERY_RATE, MIN_BLOCKS, VERDICTS, Cosines, decide, estimate_cosines
from polymoe.evidence.prefix import WHOLE
from polymoe.evidence.routing import WINDOWS, Routing
from polymoe.evidence.sums import Array, Evidence

_MAX_PERIODS = 8


class Period(NamedTuple):
    """A period is a stretch of the run. Arrays are [T, T]."""

    last_step: int
    cosine: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class Comparison:
    """Compares the tasks' gradients on one group. Arrays of kind "experts" have a leading dimension of experts.

    `kind` is that of a `Group`, "routed" for a layer's routed experts together, or "all" for all MoE layers together.
    """

    name: str
    kind: str
    layer: int | None
    cosine: Array  # [T, T], de-biased; NaN where a task shows no signal
    low: Array
    high: Array
    verdict_codes: Array  # places in VERDICTS
    norm: Array  # [T]: the root mean square over steps of a task's gradient norm
    ceiling: Array  # [T]: the raw cosine to be expected between two independent steps of the same task
    periods: list[Period]  # empty for single experts

    @property
    def verdict(self) -> Array:
        return np.array(VERDICTS, dtype=object)[self.verdict_codes]


class Window(NamedTuple):
    steps: int
    layers: dict[str, Routing]  # by the name of the experts module


@dataclass(frozen=True, eq=False)
class Prefix:
    """Describes the leading tokens that tasks have in common, such as a system prompt.

    A task's mean gradient g on all MoE layers is the sum of p, which arises at the prefix, and of its own tokens' part.
    The `share` is ⟨p, g⟩ / ⟨g, g⟩, de-biased like a cosine: how much of g's length p supplies, along g. The own tokens
    supply the rest. It is cut off at 0 and 1, which it passes only if the two parts oppose each other.
    """

    tokens: list[int]  # of each task: the mean length in its examples, rounded
    share: Array  # [T]; NaN where a task shows no signal
    whole: Comparison | None  # the first of the comparisons, with the prefix; None until a step has been measured


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The comparisons and the tasks' routing are of the tasks' own tokens, unless it `includes_prefix`."""

    tasks: list[str]
    steps: int  # those whose gradients were measured
    examples: list[int]  # of each task, in those steps
    comparisons: list[Comparison]
    routing: dict[int | None, Window]  # by length, for the windows that the run has outgrown; None is the whole run
    layers: dict[str, int | None]  # each experts module's place among the MoE layers
    prefix: Prefix | None = None  # None if no prefix was set apart
    # The evidence was begun by a monitor that set no prefix apart, as in format 1. All figures are of whole examples.
    includes_prefix: bool = False

    def of_kind(self, kind: str) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.kind == kind]

    def without_windows(self) -> "Diagnosis":
        """This suits weights that stood still, where a window would only have less data."""
        return replace(self, routing={None: self.routing[None]})

    def __getitem__(self, name: str) -> Comparison:
        """Returns the comparison on the weights of the module with this name."""
        by_name = {c.name: c for c in self.comparisons if c.kind not in ("input", "routed", "all")}
        if name not in by_name:
            hint = suggest(name, by_name) if by_name else "No step has been measured yet."
            raise UserError(f"The diagnosis has no group {name!r}. {hint}")
        return by_name[name]


class _Subject(NamedTuple):
    name: str
    kind: str
    layer: int | None
    cells: slice | list[int]

    def take(self, array: Array) -> Array:
        """Cells are the last dimension but one."""
        chosen = array[..., self.cells, :]
        return chosen if self.kind == "experts" else chosen.sum(axis=-2, keepdims=True, dtype=np.float64)


def diagnose(history: History, single_experts: bool = True) -> Diagnosis:
    evidence, windows = history.evidence, history.windows
    subjects = _subjects(history) if evidence.num_steps else []
    # Single experts are so many that, in one family with them, whole modules would hardly ever get a verdict.
    families = [[s for s in subjects if (s.kind == "experts") == is_single] for is_single in (False, True)]
    families = families if single_experts else families[:1]
    routing = {}
    for size in (*(size for size in WINDOWS if size < windows.num_steps), None):
        steps, counts_T2E = windows.window(size)
        prefix_counts_E = history.prefix.windows.window(size)[1] if history.prefix else None
        routing[size] = Window(steps, history.by_layer(counts_T2E, prefix_counts_E))
    return Diagnosis(
        history.tasks,
        evidence.num_steps,
        evidence.examples_T.tolist(),
        [comparison for family in families if family for comparison in _compare(family, evidence)],
        routing,
        {group.name: group.layer for group in history.routed},
        _prefix(history, families[0]),
        history.includes_prefix,
    )


def _prefix(history: History, subjects: Sequence[_Subject]) -> Prefix | None:
    if (sums := history.prefix) is None:
        return None
    whole = _compare([subjects[0]._replace(cells=[WHOLE])], sums.evidence)[0] if subjects else None
    return Prefix(sums.mean_tokens().round().astype(int).tolist(), sums.share(), whole)


def _subjects(history: History) -> list[_Subject]:
    subjects = [_Subject(group.name, group.kind, group.layer, cells) for group, cells in history.cells.items()]
    subjects += [subject._replace(kind="routed") for subject in subjects if subject.kind == "experts"]
    layers = [cells.start for group, cells in history.cells.items() if group.kind == "layer"]
    return [_Subject("", "all", None, layers), *subjects] if layers else subjects


def _compare(family: Sequence[_Subject], evidence: Evidence) -> list[Comparison]:
    num_tasks, damping_BP = len(evidence.steps_T), evidence.damping()
    pair_TT = np.zeros((num_tasks, num_tasks), np.int64)
    first, second = evidence.first_P, evidence.second_P
    pair_TT[first, second] = pair_TT[second, first] = np.arange(len(first))

    def estimate(subject: _Subject, start: int, end: int) -> Cosines:
        products_BCP = subject.take(evidence.products_BCP[start:end]) * damping_BP[start:end, None]
        return estimate_cosines(products_BCP, evidence.weights_BP[start:end] * damping_BP[start:end], num_tasks)

    def periods(subject: _Subject) -> list[Period]:
        count = min(evidence.num_blocks // MIN_BLOCKS, _MAX_PERIODS) if subject.kind != "experts" else 0
        bounds = [
            (evidence.num_blocks * part // count, evidence.num_blocks * (part + 1) // count) for part in range(count)
        ]
        return [
            Period(int(evidence.last_step_B[end - 1]), *(v[0, pair_TT] for v in estimate(subject, start, end)[:3]))
            for start, end in bounds
        ]

    estimates = [estimate(subject, 0, evidence.num_blocks) for subject in family]
    cosines = Cosines(*map(np.concatenate, zip(*estimates, strict=True)))
    verdicts_CP = decide(cosines, FALSE_DISCOVERY_RATE / 2)

    comparisons = []
    for subject, rows in zip(family, spans([len(part.cosine) for part in estimates]), strict=True):
        cosine, low, high, verdicts = (values_CP[rows][:, pair_TT] for values_CP in (*cosines[:3], verdicts_CP))
        with np.errstate(divide="ignore", invalid="ignore"):
            norm_CT = np.sqrt(subject.take(evidence.squares_CT) / evidence.steps_T)
            ceiling_CT = (subject.take(evidence.signal_CT) / subject.take(evidence.noisy_CT)).clip(0, 1)
        arrays = [cosine, low, high, verdicts, norm_CT, ceiling_CT]
        arrays = arrays if subject.kind == "experts" else [array[0] for array in arrays]
        comparisons.append(Comparison(*subject[:3], *arrays, periods(subject)))  # type: ignore[call-arg, arg-type]
    return comparisons
