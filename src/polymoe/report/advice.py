"""Says what to do next, with the evidence and the setting to change.

All that it claims about a task rests on eval scores. A conflict of gradients is only a reason to measure.
"""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from polymoe.evidence.changes import MIN_EXAMPLES
from polymoe.evidence.findings import (
    TOO_LITTLE_DATA,
    describe,
    describe_cosine,
    describe_gap,
    headline,
    name_pair,
    pairs_with,
)
from polymoe.evidence.intervals import CONFLICT, MIN_BLOCKS, NOT_ENOUGH_DATA
from polymoe.evidence.trends import Trend
from polymoe.evidence.wording import count, figure, listing, percent
from polymoe.report.runs import RunData
from polymoe.report.symptoms import (
    LATE,
    LEARNT,
    answers_outweigh,
    drifts_up,
    got_worse,
    has_left_training_behind,
    is_starved,
    ran_out_of_steps,
    recent,
    stays_above_best,
    still_improves,
    training_losses,
)

# A larger weight repeats a task's examples, so it rises by at most this factor at a time.
_MAX_FACTOR = 4
# This many times the data halve an interval.
_MORE_DATA = 4
# Tasks and pairs beyond these are only counted.
_MAX_SHOWN = 4
_NEW_RUN = "In a new run, with another output,"


class Advice(NamedTuple):
    topic: str
    statement: str
    evidence: Sequence[str]  # a sentence for each task or pair
    remedy: str
    arguments: Sequence[str] = ()  # overrides to add to the command, or a whole command
    figure: str | None = None  # the id of the report's figure that shows the evidence
    tasks: Sequence[str] = ()  # whose eval scores are that evidence

    @property
    def code(self) -> str:
        return shlex.join(self.arguments)


def advise(run: RunData) -> list[Advice]:
    """The most urgent comes first. Each covers all the tasks that it holds for."""
    losses = [trend for trend in run.trends if trend.name == "loss" and len(trend.values) > 1]
    trained = [trend for trend in losses if not trend.is_watched]
    excused = [trend for trend in losses if answers_outweigh(run, trend)]
    rising = [trend for trend in trained if trend not in excused and stays_above_best(trend)]
    overfit = [trend for trend in rising if has_left_training_behind(run, trend)]
    starved = [trend for trend in trained if trend not in overfit and is_starved(run, trend)]
    harmed = [trend for trend in run.trends if trend in rising or (trend not in excused and got_worse(trend))]
    forgotten = [trend for trend in harmed if trend.is_watched and got_worse(trend)]
    worse = [trend for trend in harmed if not trend.is_watched and trend not in (*overfit, *starved)]
    improving = [t for t in trained if still_improves(t) and not any(t.task == other.task for other in worse)]
    at_risk = [*forgotten, *worse, *(t for t in trained if t not in (*excused, *overfit) and drifts_up(t))]
    kinds: list[tuple[list[Trend], Callable[[RunData, Sequence[Trend]], Advice]]] = [
        (forgotten, _forgetting),
        (worse, _worsening),
        (overfit, partial(_overfitting, are_all=len(overfit) == len(run.tasks) - len(run.watched))),
        (starved, _starvation),
        (improving if ran_out_of_steps(run) else [], partial(_improvement, overfit=overfit, at_risk=at_risk)),
    ]
    found = [kind(run, trends)._replace(tasks=[trend.task for trend in trends]) for trends, kind in kinds if trends]
    found = [*_divergence(run, worse), *found, *_mean_worsening(run)]
    found += [*_conflict(run), *_few_examples(run), *_few_evaluations(run, trained, judged=(*overfit, *improving))]
    if (gap := few_gradients(run)) and _misses_gradients(run):
        found.append(gap)
    # A run of another trainer has no settings to override.
    return [each if each.arguments else each._replace(remedy=re.sub(":$", ".", each.remedy)) for each in found]


def few_gradients(run: RunData) -> Advice | None:
    """Only polymoe's own commands have the settings that this names."""
    if run.diagnosis is None or not run.settings or not (gap := describe_gap(run.diagnosis)):
        return None
    diagnosis, every, statement = (
        run.diagnosis,
        run.settings.get("monitor.every"),
        "Whether tasks conflict is not known.",
    )

    if len(pairs_with(NOT_ENOUGH_DATA, diagnosis)) < math.comb(len(diagnosis.tasks), 2):
        statement = "Whether some of the tasks conflict is not known."
    evidence = gap
    if diagnosis.steps >= MIN_BLOCKS:
        evidence += f" The {diagnosis.steps:,} measured steps did not settle it."
    elif every and not run.is_inspection:
        evidence += f" The monitor measures every {count(every, 'step')} (monitor.every)."

    def advice(remedy: str, *arguments: str) -> Advice:
        return Advice(TOO_LITTLE_DATA, statement, [evidence], remedy, arguments, "conflict-matrix")

    if run.is_inspection:
        tokens, budget = run.metrics.curves.get("inspect/tokens"), run.settings.get("inspect.tokens", 0)
        # An inspection takes equally many examples of each task, and ends before the step that would be too much.
        is_cut = tokens is None or tokens.values.sum() + 2 * tokens.values.max() > budget
        unknown = sorted({task for pair in pairs_with(NOT_ENOUGH_DATA, diagnosis) for task in pair})
        spent = [t for t in unknown if not is_cut or diagnosis.examples[t] < max(diagnosis.examples)]
        if all(set(pair) & set(spent) for pair in pairs_with(NOT_ENOUGH_DATA, diagnosis)):
            names = listing([diagnosis.tasks[task] for task in spent])
            limits = [key for task in spent if (key := f"tasks.{diagnosis.tasks[task]}.max_examples") in run.settings]
            higher = f", or a higher {listing(limits)}" if limits else ""
            return advice(f"All examples of {names} were used, so it takes more data{higher}.")
        return advice("Inspect again, on more data:", f"inspect.tokens={_MORE_DATA * budget}")
    inspect = "polymoe", "inspect", "CONFIG", "--checkpoint", "RUN"
    if every == 0:
        return advice("monitor.every is 0, which turns measuring off. Measure on the trained weights:", *inspect)
    if not run.summary and (run.metrics.last_step or 0) < (run.planned_steps or 0):
        return advice("The run has not ended, and later steps may settle it.")
    # An inspection of fewer tokens than the run has measured would settle even less.
    wanted = _MORE_DATA * diagnosis.steps * run.settings.get("train.tokens_per_step", 0)
    more = [f"inspect.tokens={wanted}"] if wanted > run.settings.get("inspect.tokens", 0) else []
    return advice("Measure on the trained weights, which needs no training:", *inspect, *more)


def _misses_gradients(run: RunData) -> bool:
    """A few pairs without a verdict are only a finding, and so is a monitor that the user has turned off."""
    assert run.diagnosis is not None
    if run.settings.get("monitor.every") == 0 and not run.is_inspection:
        return False
    return 2 * len(pairs_with(NOT_ENOUGH_DATA, run.diagnosis)) >= math.comb(len(run.diagnosis.tasks), 2)


def _names(trends: Sequence[Trend], one: str, several: str) -> str:
    names = list(dict.fromkeys(trend.task for trend in trends))
    return f"{listing(names)} {one if len(names) == 1 else several}"


def _first_few(sentences: list[str]) -> list[str]:
    if len(sentences) <= _MAX_SHOWN:
        return sentences
    return [*sentences[: _MAX_SHOWN - 1], f"There are {len(sentences) - _MAX_SHOWN + 1} more such cases."]


def _scaled(run: RunData, key: str, factor: float) -> list[str]:
    """Returns the override, or none if the run has no such setting."""
    if not isinstance(value := run.settings.get(key), int | float) or not value:
        return []
    return [f"{key}={max(round(value * factor), 1) if key == 'train.steps' else float(f'{value * factor:.2g}'):.12g}"]


def _reweighted(run: RunData, remedy: str, factors: Mapping[str, float]) -> tuple[str, list[str]]:
    """Returns the remedy and its overrides. An override ends its key at the first `=`, and refuses a URL."""
    found = [each for task, factor in factors.items() for each in _scaled(run, f"tasks.{task}.weight", factor)]
    if not any("=" in task or "://" in task for task in factors):
        return f"{remedy}:", found
    settings = [" to ".join(override.rsplit("=", 1)) for override in found]
    return f"{remedy}. In the config, set {listing(settings, len(settings))}.", []


def _length(run: RunData) -> str:
    return "train.epochs" if "train.epochs" in run.settings else "train.steps"


def _best_checkpoint(run: RunData, trends: Sequence[Trend]) -> str:
    """It is chosen by the mean over all tasks, so it need not suit these."""
    step = run.summary.best_step if run.summary and run.can_go_on else None
    if step is None or not all(
        t.name == "loss" and t.values.get(step, math.inf) < np.nan_to_num(t.values[t.last], nan=np.inf) for t in trends
    ):
        return ""
    return f"The best checkpoint over all tasks, of step {step:,}, is kept: polymoe export takes it with --best. "


def _harm(trend: Trend, since: int) -> str:
    if trend.name != "loss":
        return f"The {trend.name} of {trend.task} fell {trend.describe()}."
    verb = "went" if math.isnan(trend.values[trend.last]) else "rose"
    return f"The eval loss of {trend.task} {verb} {trend.describe(since)}."


def _forgetting(run: RunData, trends: Sequence[Trend]) -> Advice:
    evidence = [_harm(trend, trend.first) for trend in trends]
    tasks = list(dict.fromkeys(trend.task for trend in trends))
    keys = listing([f"tasks.{task}.train" for task in tasks])
    remedy = f"{_NEW_RUN} mix in such data with {keys}, from other records than the eval examples. Without any, try a "
    remedy += "lower learning rate:"
    statement = f"The watched task{'s' * (len(tasks) > 1)} {_names(trends, 'gets', 'get')} worse."
    shown = "before-and-after" if trends[0].name == "loss" else "scores"
    return Advice("watched task", statement, _first_few(evidence), remedy, _scaled(run, "train.lr", 1 / 3), shown)


def _worsening(run: RunData, trends: Sequence[Trend]) -> Advice:
    evidence = [_harm(trend, trend.best) for trend in trends]
    statement, how = f"{_names(trends, 'gets', 'get')} worse", "try a lower learning rate"
    if answers := [trend.task for trend in trends if trend.name != "loss"]:
        how = f"check that the training data of {listing(answers)} answers as the eval examples do, or {how}"
    elif all(math.isnan(t.values[t.last]) or math.isfinite(training_losses(run, t).difference) for t in trends):
        statement += ", with no sign of overfitting"
    else:
        evidence[-1] += " Without the task's own training loss, it is not known whether that is overfitting."
        how = f"train for less long, or {how}"
    remedy, shown = f"{_best_checkpoint(run, trends)}{_NEW_RUN} {how}:", "scores" if answers else "loss-curves"
    return Advice("worse", f"{statement}.", _first_few(evidence), remedy, _scaled(run, "train.lr", 1 / 3), shown)


def _mean_worsening(run: RunData) -> Iterator[Advice]:
    """Another trainer may report one eval loss for all tasks."""
    if run.trends or not (trend := run.trend("loss", None)) or not (stays_above_best(trend) or got_worse(trend)):
        return
    evidence = f"It went {trend.describe(trend.best)}."
    remedy = "In a new run, train for less long, or try a lower learning rate."
    yield Advice("worse", "The eval loss gets worse.", [evidence], remedy, (), "loss-curves", [trend.task])


def _divergence(run: RunData, worse: Sequence[Trend]) -> Iterator[Advice]:
    """Such a run ends before an evaluation can show it."""
    curve = run.metrics.curves.get("train/loss")
    if curve is None or np.isfinite(curve.values[-2:]).any() or any(math.isnan(t.values[t.last]) for t in worse):
        return
    first = curve.steps[curve.steps > curve.finite().steps.max(initial=-1)][0]
    evidence = f"The training loss has not been finite since step {first:,.0f}."
    remedy, arguments = f"{_NEW_RUN} try a lower learning rate:", _scaled(run, "train.lr", 1 / 3)
    yield Advice("worse", "Training has broken down.", [evidence], remedy, arguments, "loss-curves", ["", *run.tasks])


def _overfitting(run: RunData, trends: Sequence[Trend], are_all: bool) -> Advice:
    evidence = []
    for trend in trends:
        training = training_losses(run, trend)
        evidence.append(
            f"The eval loss of {trend.task} was best at step {trend.best:,}. It rose {trend.describe(trend.best)}, "
            f"while the training loss went from {figure(training.before)} to {figure(training.after)}."
        )
    parts = [max(trend.best / trend.last, 1 / _MAX_FACTOR) for trend in trends]
    if are_all:
        done = trends[0].last / (run.planned_steps or trends[0].last)
        how, arguments = "train for less long:", _scaled(run, _length(run), max(parts) * done)
    else:
        factors = {trend.task: part for trend, part in zip(trends, parts, strict=True)}
        how, arguments = _reweighted(run, "repeat those examples less often", factors)
    remedy = f"{_best_checkpoint(run, trends)}{_NEW_RUN} add data, or {how}"
    statement = f"{_names(trends, 'overfits', 'overfit')}."
    return Advice("overfits", statement, _first_few(evidence), remedy, arguments, "loss-curves")


def _starvation(run: RunData, trends: Sequence[Trend]) -> Advice:
    evidence, factors, even = [], {}, 1 / len(run.shares)
    for trend in trends:
        share, is_falling = run.shares[trend.task], still_improves(trend)
        since = recent(trend) if is_falling else trend.best if stays_above_best(trend) else None
        evidence.append(
            f"{trend.task} has {percent(share)} of the tokens that the model learns to write, where an even share is "
            f"{percent(even)}. Its eval loss {'was still falling' if is_falling else 'went'} {trend.describe(since)}."
        )
        factors[trend.task] = min(even / share, _MAX_FACTOR)
    statement = f"{_names(trends, 'is', 'are')} starved of targets."
    how = f"{_NEW_RUN} draw more such examples, at some cost to the other tasks"
    remedy, arguments = _reweighted(run, how, factors)
    return Advice("starved", statement, _first_few(evidence), remedy, arguments, "before-and-after")


def _improvement(run: RunData, trends: Sequence[Trend], overfit: Sequence[Trend], at_risk: Sequence[Trend]) -> Advice:
    assert run.summary is not None
    evidence = _first_few([f"The eval loss of {t.task} fell {t.describe(recent(t))}." for t in trends])
    arguments = _scaled(run, _length(run), 2)
    if overfit or not run.can_go_on:
        reason = f"This run would go on to overfit {listing([t.task for t in overfit])}. " if overfit else ""
        remedy = f"{reason}{_NEW_RUN} train for longer{', with the lower weight above' if overfit else ''}:"
    elif run.summary.status == "stopped":
        remedy, arguments = "The run was stopped early. The same command resumes it.", []
    else:
        remedy = "Train for longer. With this added, the same command goes on from the last step:"
    if at_risk:
        remedy = f"More steps may further harm {listing(list(dict.fromkeys(t.task for t in at_risk)))}. {remedy}"
    statement = f"{_names(trends, 'still improves', 'still improve')}."
    return Advice("still improves", statement, evidence, remedy, arguments, "loss-curves")


def _conflict(run: RunData) -> Iterator[Advice]:
    """Only a verdict on the whole model counts. Among hundreds of parts, some conflict in nearly every run."""
    if (diagnosis := run.diagnosis) is None or not (pairs := pairs_with(CONFLICT, diagnosis)):
        return
    whole = headline(diagnosis)
    pairs.sort(key=lambda pair: whole.high[pair])
    others = f", as do those of {count(len(pairs) - 1, 'other pair')}" if len(pairs) > 1 else ""
    statement = f"The gradients of {name_pair(diagnosis, pairs[0])} conflict{others}."
    evidence = [f"On {describe(whole)}, {name_pair(diagnosis, p)} have {describe_cosine(whole, p)}." for p in pairs]
    remedy, arguments = "That is a reason to measure, and no proof of harm. ", []
    if run.is_inspection:
        remedy += "When you train, follow these tasks' eval losses, at the steps that eval.every sets."
    elif not run.settings:
        remedy += "Compare these tasks' eval scores with those of a run that weighs them differently."
    else:
        remedy += f"{_NEW_RUN} try the following, and compare the two runs with polymoe report:"
        arguments = [f"balance.method={'pcgrad' if run.settings.get('balance.method', 'sum') == 'sum' else 'sum'}"]
        arguments += ["balance.options={}"] * any(key.startswith("balance.options.") for key in run.settings)
        arguments += ["balance.per_expert=false"] * bool(run.settings.get("balance.per_expert"))
        arguments += ["balance.score=train/loss"] * (run.settings.get("balance.score", "train/loss") != "train/loss")
    yield Advice("conflict", statement, _first_few(evidence), remedy, arguments, "conflict-matrix")


def _few_examples(run: RunData) -> Iterator[Advice]:
    last = next(reversed(run.evaluations.values()), {})
    sizes = {task: size for task, scores in last.items() if (size := len(scores["loss"].values)) < MIN_EXAMPLES}
    if not sizes:
        return
    statement = f"There are too few eval examples to judge {listing(list(sizes))}."
    numbers = listing([f"{task} has {size}" for task, size in sizes.items()])
    evidence = f"An interval takes {MIN_EXAMPLES} examples, and a narrow one dozens. Here {numbers}."
    keys = []
    for task, size in sizes.items():
        limit = run.settings.get(f"tasks.{task}.max_examples")
        if size == run.settings.get("eval.max_examples"):
            keys.append("a higher eval.max_examples")
        elif task in run.watched and size == limit:
            keys.append(f"a higher tasks.{task}.max_examples")
        elif run.has_source(task, "eval"):
            keys.append(f"more records in tasks.{task}.eval")
        else:
            keys.append(f"a higher tasks.{task}.holdout")
    remedy = f"{_NEW_RUN} use {listing(list(dict.fromkeys(keys)))}."
    yield Advice(TOO_LITTLE_DATA, statement, [evidence], remedy, (), "before-and-after")


def _few_evaluations(run: RunData, trained: Sequence[Trend], judged: Sequence[Trend]) -> Iterator[Advice]:
    if run.summary is None or run.summary.status != "finished" or "eval.every" not in run.settings:
        return
    unknown = [t for t in trained if t not in judged and t.first == 0 and not t.values[t.last] <= LEARNT]
    if not unknown or (last := unknown[0].last) < 4:
        return
    if any(last / 3 <= step <= LATE * last for step in unknown[0].values):
        return
    who = _names(unknown, "overfits or still improves", "overfit or still improve")
    statement = f"Whether {who if judged else 'tasks overfit or still improve'} is not known."
    evidence = f"The run was evaluated only {listing([f'at step {step:,}' for step in unknown[0].values])}."
    remedy = "In the next run, evaluate on the way:"
    yield Advice(TOO_LITTLE_DATA, statement, [evidence], remedy, [f"eval.every={last // 4}"], "loss-curves")
