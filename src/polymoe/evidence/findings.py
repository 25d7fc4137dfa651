"""Puts a diagnosis in plain sentences, the most important first. Each says what follows from it, if anything."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from polymoe.evidence.diagnosis import Comparison, Diagnosis
from polymoe.evidence.intervals import AGREEMENT, CONFLICT, MIN_BLOCKS, NO_CLEAR_EFFECT, NOT_ENOUGH_DATA, VERDICTS
from polymoe.evidence.routing import Routing
from polymoe.evidence.wording import count, listing, signed

# A divergence below this many times its noise floor may well be noise.
CLEAR_DIVERGENCE = 3
# An interval that reaches below this cosine is no reassurance.
_STRONG_CONFLICT = -0.3
TOO_LITTLE_DATA = "too little data"
NOTHING_FOLLOWS = "Nothing follows from this."
_MAX_CONFLICTS, _MAX_AGREEMENTS = 5, 3
_LOPSIDED_NORMS, _LOW_CEILING = 3, 0.3
# Loads within this share of each other count as a tie.
_TIE = 0.01
_MANY_CHOICES = 1000

Pair = tuple[int, int]


class Finding(NamedTuple):
    topic: str
    fact: str
    follows: str
    figure: str | None = None  # the id of the report's figure that shows it

    @property
    def text(self) -> str:
        return f"{self.fact} {self.follows}".strip()


def findings(diagnosis: Diagnosis) -> list[Finding]:
    found = [*_pairs(diagnosis), *_prefix(diagnosis), *_sizes(diagnosis)]
    steps, layers = next(iter(diagnosis.routing.values()))
    if layers:
        period = f"In the last {steps:,} steps," if len(diagnosis.routing) > 1 else f"Over {count(steps, 'step')},"
        if routing := _routing(diagnosis.tasks, layers):
            found.append(Finding("routing", f"{period} {routing}", NOTHING_FOLLOWS, "divergence"))
        follows = "Nothing follows, unless the load grows more uneven in training."
        found.append(Finding("load", f"{period} {_load(layers)}", follows, "load-map"))
    return found


def describe(comparison: Comparison) -> str:
    """Says what was compared, as a phrase."""
    name = comparison.name or "the model"
    return {
        "all": "all MoE layers together",
        "routed": f"{name} as a whole",
        "input": f"the input of {name}",
    }.get(comparison.kind, name)


def describe_cosine(comparison: Comparison, pair: Pair) -> str:
    cosine, low, high = (signed(values[pair]) for values in (comparison.cosine, comparison.low, comparison.high))
    return f"cosine {cosine} (95% interval {low} to {high})"


def headline(diagnosis: Diagnosis) -> Comparison:
    """This is the comparison that stands for the model. There is one once a step has been measured."""
    return next(comparison for comparison in diagnosis.comparisons if comparison.kind != "experts")


def pairs_with(verdict: int, diagnosis: Diagnosis) -> list[Pair]:
    """Goes by the model as a whole."""
    pairs = list(combinations(range(len(diagnosis.tasks)), 2))
    if diagnosis.steps < MIN_BLOCKS:
        return pairs if verdict == NOT_ENOUGH_DATA else []
    return [pair for pair in pairs if headline(diagnosis).verdict_codes[pair] == verdict]


def name_pair(diagnosis: Diagnosis, pair: Pair) -> str:
    return f"{diagnosis.tasks[pair[0]]} and {diagnosis.tasks[pair[1]]}"


def describe_gap(diagnosis: Diagnosis) -> str | None:
    """Says which pairs of tasks have too little data for a verdict, if any."""
    if not (unknown := pairs_with(NOT_ENOUGH_DATA, diagnosis)):
        return None
    if (steps := diagnosis.steps) < MIN_BLOCKS:
        return f"Gradients were measured on {count(steps, 'step')}, and comparing tasks takes at least {MIN_BLOCKS}."
    if len(unknown) == (total := _num_pairs(diagnosis)):
        return "There is not enough data to say whether any tasks conflict."
    names = [name_pair(diagnosis, pair) for pair in unknown]
    shown = "; ".join(names if len(names) <= 4 else [*names[:3], f"and {len(names) - 3} more"])
    return f"There is not enough data for {len(unknown)} of {total} pairs of tasks: {shown}."


def _num_pairs(diagnosis: Diagnosis) -> int:
    return len(diagnosis.tasks) * (len(diagnosis.tasks) - 1) // 2


def _pairs(diagnosis: Diagnosis) -> Iterator[Finding]:
    gap, tasks = describe_gap(diagnosis), diagnosis.tasks
    if diagnosis.steps < MIN_BLOCKS or len(tasks) < 2:
        if gap:
            most = diagnosis.routing[None].steps // MIN_BLOCKS
            remedy = (
                f"Give the monitor an `every` from 1 to {most:,}, or run more steps." if most else "Run more steps."
            )
            yield Finding(TOO_LITTLE_DATA, gap, remedy)
        return
    conflicts = _with_verdict(CONFLICT, diagnosis)
    yield from conflicts[:_MAX_CONFLICTS]
    if len(conflicts) > _MAX_CONFLICTS:
        fact = f"There is also conflict in {count(len(conflicts) - _MAX_CONFLICTS, 'other pair')}."
        yield Finding("conflict", fact, "The same holds for those.", "conflict-matrix")
    if gap:
        remedy = "That takes more measured steps, in which each task has two or more examples."
        yield Finding(TOO_LITTLE_DATA, gap, remedy, "conflict-matrix")
    if not conflicts:
        yield from _no_conflict(diagnosis)
    yield from _with_verdict(AGREEMENT, diagnosis)[:_MAX_AGREEMENTS]
    yield Finding("evidence", _evidence(diagnosis), "More examples would narrow the intervals.", "conflict-matrix")


def _with_verdict(verdict: int, diagnosis: Diagnosis) -> list[Finding]:
    """Covers each pair that has this verdict somewhere. Those that have it on the whole model come first."""
    whole, found = headline(diagnosis), []
    sign, verb = (-1, "conflict") if verdict == CONFLICT else (1, "agree")
    singles, groups = diagnosis.of_kind("experts"), [c for c in diagnosis.comparisons if c.kind != "experts"]
    for pair in combinations(range(len(diagnosis.tasks)), 2):
        experts = sum(np.count_nonzero(single.verdict_codes[:, *pair] == verdict) for single in singles)
        places = [group for group in groups if group.verdict_codes[pair] == verdict]
        counts = (
            (experts, sum(len(single.cosine) for single in singles), "single experts"),
            (len(places), len(groups), "larger groups of weights"),
        )
        if not (where := " and ".join(f"{part:,} of {total:,} {noun}" for part, total, noun in counts if part)):
            continue
        fact, is_overall = f"{name_pair(diagnosis, pair)} {verb} in {where}.", whole in places
        if whole.verdict_codes[pair] != NOT_ENOUGH_DATA:
            overall = "" if is_overall else f", the verdict is {VERDICTS[whole.verdict_codes[pair]]}"
            fact += f" On {describe(whole)}{overall}: {describe_cosine(whole, pair)}."
            if whole.verdict_codes[pair] == NO_CLEAR_EFFECT and whole.low[pair] * whole.high[pair] > 0:
                fact += " Among so many comparisons, that interval may leave out 0 by chance."
        if places and not is_overall:
            # Never a single expert: among hundreds, the most extreme is the luckiest.
            best = max(places, key=lambda group: min(sign * group.low[pair], sign * group.high[pair]))
            fact += f" The clearest group is {describe(best)}: {describe_cosine(best, pair)}."
        if verdict == AGREEMENT:
            follows = "Nothing follows: it does not show that one task helps the other."
        elif is_overall:
            follows = "This is a reason to follow both tasks' eval scores, and no proof of harm."
        else:
            follows = "Nothing follows from a conflict in parts of the model alone."
        figure = "conflict-matrix" if is_overall or not singles else "conflict-by-depth" if places else "expert-map"
        topic = VERDICTS[verdict] if is_overall or verdict == CONFLICT else "parts agree"
        found.append((not is_overall, -experts - len(places), Finding(topic, fact, follows, figure)))
    return [finding for *_, finding in sorted(found)]


def _no_conflict(diagnosis: Diagnosis) -> Iterator[Finding]:
    whole, total, unknown = headline(diagnosis), _num_pairs(diagnosis), pairs_with(NOT_ENOUGH_DATA, diagnosis)
    if known := [pair for pair in combinations(range(len(diagnosis.tasks)), 2) if pair not in unknown]:
        among = f"in the {len(known)} of {total} pairs with enough data" if unknown else "between tasks"
        pair = min(known, key=whole.low.__getitem__)
        bound = f"none of their intervals reaches below {signed(whole.low[pair])}"
        if whole.low[pair] < _STRONG_CONFLICT:
            bound = f"one is not ruled out for {name_pair(diagnosis, pair)}, with {describe_cosine(whole, pair)}"
        fact = f"No conflict was found {among}. On {describe(whole)}, {bound}."
        follows = "Nothing follows: one task can harm another without a conflict, which only eval scores show."
        yield Finding("partly known" if unknown else "no conflict", fact, follows, "conflict-matrix")


def _evidence(diagnosis: Diagnosis) -> str:
    examples = _span(diagnosis.examples)
    text = f"This rests on {diagnosis.steps:,} measured steps, with {examples} examples of each task in all."
    first, second = np.triu_indices(len(diagnosis.tasks), 1)
    if singles := diagnosis.of_kind("experts"):
        unknown = np.concatenate([c.verdict_codes[:, first, second] == NOT_ENOUGH_DATA for c in singles]).mean()
        if unknown >= 0.01:
            text += f" For {unknown:.0%} of the comparisons on single experts, that is not enough data."
    return text


def _span(values: Sequence[float], spec: str = ",") -> str:
    return " to ".join(dict.fromkeys(format(end, spec) for end in (min(values), max(values))))


def _prefix(diagnosis: Diagnosis) -> Iterator[Finding]:
    if len(diagnosis.tasks) < 2:
        return
    if diagnosis.includes_prefix:
        fact = "This evidence was begun by an earlier release, and includes any leading tokens that the tasks share."
        follows = "A common system prompt then passes for agreement. An inspection compares the tasks' own tokens."
        yield Finding("prefix", fact, follows)
    if (prefix := diagnosis.prefix) is None or not (sharing := np.flatnonzero(prefix.tokens).tolist()):
        return
    fact = "Tasks are compared on their own tokens, which follow a common prefix of "
    fact += f"{_span([prefix.tokens[task] for task in sharing])} tokens."
    if diagnosis.steps >= MIN_BLOCKS and prefix.whole is not None:
        if shares := [share for share in prefix.share[sharing] if np.isfinite(share)]:
            fact += f" That prefix carries {_span(shares, '.0%')} of a task's gradient."
        own, whole = headline(diagnosis), prefix.whole
        known = (own.verdict_codes != NOT_ENOUGH_DATA) & (whole.verdict_codes != NOT_ENOUGH_DATA)
        if pairs := [pair for pair in combinations(range(len(diagnosis.tasks)), 2) if known[pair]]:
            pair = max(pairs, key=lambda pair: abs(whole.cosine[pair] - own.cosine[pair]))
            fact += f" With it, {name_pair(diagnosis, pair)} have a cosine of {signed(whole.cosine[pair])}, and without"
            fact += f" it {signed(own.cosine[pair])}{', the largest such gap' if len(pairs) > 1 else ''}."
    yield Finding(
        "prefix",
        fact,
        "Nothing follows: the prefix is left out of the comparison only, not of training.",
        "common-prefix",
    )


def _sizes(diagnosis: Diagnosis) -> Iterator[Finding]:
    if diagnosis.steps < MIN_BLOCKS:
        return
    whole, tasks = headline(diagnosis), diagnosis.tasks
    norm_T = np.where(whole.norm > 0, whole.norm, np.nan)
    if np.isfinite(norm_T).any() and (ratio := np.nanmax(norm_T) / np.nanmin(norm_T)) >= _LOPSIDED_NORMS:
        strong, weak = tasks[np.nanargmax(norm_T)], tasks[np.nanargmin(norm_T)]
        fact = f"On {describe(whole)}, the gradient of {strong} is {ratio:.1f} times as large as that of {weak}."
        yield Finding("norms", fact, f"Nothing follows, unless {weak} fails to improve in training.", "norms")
    if noisy := [f"{tasks[task]} ({whole.ceiling[task]:.2f})" for task in np.nonzero(whole.ceiling < _LOW_CEILING)[0]]:
        fact = f"One step's gradient is mostly noise for {listing(noisy)}. The number is the cosine between two steps"
        fact += f" of the same task, on {describe(whole)}."
        yield Finding("noise", fact, "Such a task needs more data for a verdict, and nothing else follows.", "norms")


def _digits(value: float, significant: int) -> str:
    return np.format_float_positional(value, significant, fractional=False, trim="-")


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
    unknown = len(first) - len(known)
    rest = f" For {unknown} of {len(first)} pairs, there is not enough data." if unknown else ""
    if not len(clear):
        return f"the tasks' choices of experts differ by little more than noise.{rest}"
    furthest, nearest = clear[divergence_P[clear].argmax()], known[divergence_P[known].argmin()]
    text = f"the choice of experts differs {'most ' * (len(known) > 1)}between {figures(furthest)}"
    text += f", and least between {figures(nearest)}" if nearest != furthest else ""
    return f"{text}. The scale runs from 0 for the same choices to 0.69 for no expert in common.{rest}"


def _load(layers: Mapping[str, Routing]) -> str:
    top = max(layer.imbalance for layer in layers.values())
    busiest = [
        (name, expert)
        for name, layer in layers.items()
        for expert in np.flatnonzero(layer.load * len(layer.load) >= top * (1 - _TIE)).tolist()
    ]
    name, expert = busiest[0]
    who = f"the busiest expert, number {expert} of {name},"
    if len(busiest) > 1:
        who = f"the {len(busiest):,} busiest experts, in {count(len({name for name, _ in busiest}), 'layer')}, each"
    text = f"{who} got {top:.1f} times an even share of the tokens."
    if all(_gets_every_token(layers[name], expert) for name, expert in busiest):
        text += " That is the most that is possible: nearly every token goes there."
    idle, total = sum(r.idle_experts for r in layers.values()), sum(len(r.load) for r in layers.values())
    return f"{text} {idle:,} of {total:,} experts got none." if idle else f"{text} No expert was idle."


def _gets_every_token(layer: Routing, expert: int) -> bool:
    """Such an expert has 1/K of the choices. K is not stored, but it divides every sum of choices.

    Their greatest common divisor may be a multiple of K. Then only a share of exactly 1/K, of many choices, is proof.
    """
    sums = np.append(layer.half_counts.sum(axis=2), np.sum(layer.prefix_counts))
    divisor, inverse = np.gcd.reduce(sums), 1 / layer.load[expert]
    is_exact = sums.sum() >= _MANY_CHOICES and abs(inverse - round(inverse)) < 1e-9 and divisor % round(inverse) == 0
    return layer.imbalance > 1 + _TIE and bool(is_exact or abs(divisor / inverse - 1) <= 2 * _TIE)
