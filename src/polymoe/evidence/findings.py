"""Puts a diagnosis in plain sentences, the most important first."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from polymoe.evidence.diagnosis import Comparison, Diagnosis
from polymoe.evidence.intervals import AGREEMENT, CONFLICT, MIN_BLOCKS, NOT_ENOUGH_DATA
from polymoe.evidence.routing import Routing

_MAX_NAMES = 4
# A divergence below this many times its noise floor may well be noise.
CLEAR_DIVERGENCE = 3
_MAX_CONFLICTS, _MAX_AGREEMENTS = 5, 3
_LOPSIDED_NORMS, _LOW_CEILING = 3, 0.3


class Finding(NamedTuple):
    topic: str  # "conflict", "no conflict", "agreement", "evidence", "norms", "noise", "routing" or "load"
    text: str


def findings(diagnosis: Diagnosis) -> list[Finding]:
    found = list(_gradients(diagnosis))
    steps, layers = next(iter(diagnosis.routing.values()))
    if layers:
        period = f"In the last {steps:,} steps," if len(diagnosis.routing) > 1 else f"Over {count(steps, 'step')},"
        if routing := _routing(diagnosis.tasks, layers):
            found.append(("routing", f"{period} {routing}"))
        found.append(("load", f"{period} {_load(layers)}"))
    return [Finding(topic, text) for topic, text in found]


def describe(comparison: Comparison, expert: int | None = None) -> str:
    """Says what was compared, as a phrase."""
    name = comparison.name or "the model"
    return {
        "all": "all MoE layers together",
        "experts": f"expert {expert} of {name}",
        "routed": f"{name} as a whole",
        "input": f"the input of {name}",
    }.get(comparison.kind, name)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str]) -> str:
    """Names the first few, and the number of the rest."""
    if len(items) > _MAX_NAMES:
        items = [*items[: _MAX_NAMES - 1], f"{len(items) - _MAX_NAMES + 1} more"]
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _gradients(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    steps, tasks = diagnosis.steps, diagnosis.tasks
    if steps < MIN_BLOCKS:
        measured = count(steps, "step")
        text = f"Gradients were measured on {measured}, and comparing tasks takes at least {MIN_BLOCKS}."
        yield "evidence", f"{text} Lower the monitor's `every`, or use `polymoe inspect`."
        return
    if len(tasks) > 1:
        conflicts = _pairs_with(CONFLICT, diagnosis)
        yield from (("conflict", text) for text in conflicts[:_MAX_CONFLICTS])
        if len(conflicts) > _MAX_CONFLICTS:
            yield "conflict", f"There is also conflict in {count(len(conflicts) - _MAX_CONFLICTS, 'other pair')}."
        if all((comparison.verdict_codes == NOT_ENOUGH_DATA).all() for comparison in diagnosis.comparisons):
            text = "There is not enough data to say whether any tasks conflict."
            yield "evidence", f"{text} That takes more steps in which each of two tasks has two or more examples."
        elif not conflicts:
            yield "no conflict", "No conflict between tasks was found." + _what_is_ruled_out(diagnosis)
        yield from (("agreement", text) for text in _pairs_with(AGREEMENT, diagnosis)[:_MAX_AGREEMENTS])
        yield "evidence", _evidence(diagnosis)

    whole = _headline(diagnosis)
    norm_T = np.where(whole.norm > 0, whole.norm, np.nan)
    if np.isfinite(norm_T).any() and (ratio := np.nanmax(norm_T) / np.nanmin(norm_T)) >= _LOPSIDED_NORMS:
        strong, weak = tasks[np.nanargmax(norm_T)], tasks[np.nanargmin(norm_T)]
        yield (
            "norms",
            f"On {describe(whole)}, the gradient of {strong} is {ratio:.1f} times as large as that of {weak}.",
        )
    if noisy := [f"{tasks[task]} ({whole.ceiling[task]:.2f})" for task in np.nonzero(whole.ceiling < _LOW_CEILING)[0]]:
        text = f"One step's gradient is mostly noise for {listing(noisy)}. The figure is the cosine between two steps"
        yield "noise", f"{text} of the same task, on {describe(whole)}."


def _headline(diagnosis: Diagnosis) -> Comparison:
    return next(comparison for comparison in diagnosis.comparisons if comparison.kind != "experts")


def _pairs_with(verdict: int, diagnosis: Diagnosis) -> list[str]:
    """Gives a sentence for each pair of tasks that has this verdict somewhere, those with the most places first."""
    tasks, whole = diagnosis.tasks, _headline(diagnosis)
    sign, verb = (-1, "conflict") if verdict == CONFLICT else (1, "agree")
    sentences = []
    singles, others = diagnosis.of_kind("experts"), [c for c in diagnosis.comparisons if c.kind != "experts"]
    num_experts = sum(len(comparison.cosine) for comparison in singles)
    for pair in combinations(range(len(tasks)), 2):
        places: list[tuple[Comparison, tuple[int, ...]]] = [
            (c, pair) for c in others if c.verdict_codes[pair] == verdict
        ]
        num_others = len(places)
        for comparison in singles:
            (experts,) = np.nonzero(comparison.verdict_codes[:, pair[0], pair[1]] == verdict)
            places += [(comparison, (expert, *pair)) for expert in experts.tolist()]
        if not places:
            continue
        # The end of the interval nearest zero, so that a lucky estimate from few tokens does not lead.
        best, cell = max(places, key=lambda place: min(sign * place[0].low[place[1]], sign * place[0].high[place[1]]))
        counts = [(len(places) - num_others, num_experts, "single experts"), (num_others, len(others), "groups")]
        where = " and ".join(f"{found:,} of {total:,} {noun}" for found, total, noun in counts if found)
        text = f"{tasks[pair[0]]} and {tasks[pair[1]]} {verb} in {where}, most clearly in "
        text += f"{describe(best, cell[0])}: {_cosine(best, cell)}."
        if best is not whole and whole.verdict_codes[pair] != NOT_ENOUGH_DATA:
            text += f" On {describe(whole)}: {_cosine(whole, pair)}."
        sentences.append((len(places), text))
    return [text for _, text in sorted(sentences, key=lambda sentence: -sentence[0])]


def _cosine(comparison: Comparison, cell: tuple[int, ...]) -> str:
    cosine, low, high = (_signed(values[cell]) for values in (comparison.cosine, comparison.low, comparison.high))
    return f"cosine {cosine} (95% interval {low} to {high})"


def _signed(value: float) -> str:
    return f"{value:+z.2f}".replace("-", "−")


def _digits(value: float, significant: int) -> str:
    return np.format_float_positional(value, significant, fractional=False, trim="-")


def _what_is_ruled_out(diagnosis: Diagnosis) -> str:
    whole, pairs = _headline(diagnosis), np.triu_indices(len(diagnosis.tasks), 1)
    if unknown := np.count_nonzero(whole.verdict_codes[pairs] == NOT_ENOUGH_DATA):
        share = f"{unknown} of {count(len(pairs[0]), 'pair')}"
        return f" But even on {describe(whole)}, there is not enough data for {share}."
    return f" On {describe(whole)}, no pair's interval reaches below {_signed(whole.low[pairs].min())}."


def _evidence(diagnosis: Diagnosis) -> str:
    fewest, most = min(diagnosis.examples), max(diagnosis.examples)
    examples = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    text = f"This rests on {diagnosis.steps:,} measured steps, with {examples} examples of each task in all."
    first, second = np.triu_indices(len(diagnosis.tasks), 1)
    if singles := diagnosis.of_kind("experts"):
        unknown = np.concatenate([c.verdict_codes[:, first, second] == NOT_ENOUGH_DATA for c in singles]).mean()
        if unknown >= 0.01:
            text += f" For {unknown:.0%} of the comparisons on single experts, that is not enough data."
    return text


def _routing(tasks: Sequence[str], layers: Mapping[str, Routing]) -> str | None:
    first, second = np.triu_indices(len(tasks), 1)
    divergence_P = np.mean([layer.divergence[first, second] for layer in layers.values()], axis=0)
    floor_P = np.mean([layer.noise_floor[first, second] for layer in layers.values()], axis=0)
    (known,) = np.nonzero(np.isfinite(divergence_P + floor_P))
    if not len(known):
        return None

    def figures(pair: int) -> str:
        divergence, floor = _digits(divergence_P[pair], 2), _digits(floor_P[pair], 1)
        return f"{tasks[first[pair]]} and {tasks[second[pair]]} ({divergence}, noise {floor})"

    clear = known[divergence_P[known] > CLEAR_DIVERGENCE * floor_P[known]]
    if not len(clear):
        return "the tasks' choices of experts differ by little more than noise."
    furthest, nearest = clear[divergence_P[clear].argmax()], known[divergence_P[known].argmin()]
    text = f"the choice of experts differs most between {figures(furthest)}"
    text += f", and least between {figures(nearest)}" if nearest != furthest else ""
    return f"{text}. Figures are Jensen-Shannon divergences in nats, averaged over layers."


def _load(layers: Mapping[str, Routing]) -> str:
    name, layer = max(layers.items(), key=lambda item: item[1].imbalance)
    idle, total = sum(r.idle_experts for r in layers.values()), sum(len(r.load) for r in layers.values())
    text = f"the busiest expert, number {layer.load.argmax()} of {name}, got "
    text += f"{layer.imbalance:.1f} times an even share of the tokens. "
    return text + (f"{idle:,} of {total:,} experts got none." if idle else "No expert was idle.")
