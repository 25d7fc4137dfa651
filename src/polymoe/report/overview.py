"""The top of the page and the end of the console: what a run was, what to do next, and what it did to each task."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polymoe.evidence.changes import Change
from polymoe.evidence.findings import NOTHING_FOLLOWS, TOO_LITTLE_DATA, Finding, findings
from polymoe.evidence.trends import Trend, is_sizeable
from polymoe.evidence.wording import count, figure, listing, percent
from polymoe.report.advice import Advice, advise, few_gradients
from polymoe.report.runs import RunData
from polymoe.report.symptoms import answers_outweigh

MAX_ADVICE = 5
_MAX_TURNS = 4
# Training losses are on different examples at each end, so a smaller relative change is called none.
_MIN_TRAINING_CHANGE = 0.02

# The verb of each course that a score may take. Only one with an interval is called better or worse.
_VERBS = {
    "not finite": "was not finite",
    "rising": "turned",
    "worse": "rose",
    "higher": "rose",
    "better": "fell",
    "lower": "fell",
    "unclear": "did not clearly change",
    "same": "hardly moved",
}


class Conclusions(NamedTuple):
    advice: list[Advice]
    findings: list[Finding]
    otherwise: str  # what to say if there is no advice


class ScoreChange(NamedTuple):
    task: str | None  # None for all tasks together
    name: str  # "eval loss", "training loss", or a score of generated text
    change: Change
    course: str  # a key of `_VERBS`
    trend: Trend | None  # None for a training loss


def facts(run: RunData) -> list[str]:
    found = []
    if model := run.settings.get("model.path") or run.settings.get("model.config.model_type"):
        found.append(str(model))
    if rank := run.settings.get("model.lora.rank"):
        found.append(f"LoRA rank {rank}")
    found.append(_progress(run))
    if run.tasks:
        found.append(count(len(run.tasks), "task"))
    if run.diagnosis and run.diagnosis.layers:
        found.append(count(len(run.diagnosis.layers), "MoE layer"))
    return found


def conclude(run: RunData) -> Conclusions:
    """Advice that is beyond the first few leads the findings."""
    advice, gap = advise(run), few_gradients(run)
    found = [_as_finding(each) for each in advice[MAX_ADVICE:]]
    found += score_findings(run, advice)
    for finding in findings(run.diagnosis) if run.diagnosis else ():
        if finding.topic != TOO_LITTLE_DATA or gap is None:
            found.append(finding)
        elif gap not in advice:
            found.append(_as_finding(gap))
    found += [Finding("note", text, "") for text in _notes(run)]
    return Conclusions(advice[:MAX_ADVICE], found, _without_advice(run))


def loss_changes(run: RunData) -> list[ScoreChange]:
    changes = [change for task in run.tasks if (change := _loss_change(run, task))]
    return changes or [change for change in [_loss_change(run, None)] if change]


def generated_changes(run: RunData) -> list[ScoreChange]:
    return [ScoreChange(t.task, t.name, t.since(), _course(t), t) for t in run.trends if t.name != "loss"]


def inspected_losses(run: RunData) -> dict[str, float]:
    return {task: float(curve.values.mean()) for task, curve in run.metrics.by_task("inspect/loss").items()}


def score_findings(run: RunData, advice: Sequence[Advice]) -> Iterator[Finding]:
    changes = [*loss_changes(run), *(c for c in generated_changes(run) if c.name == "exact_match")]
    changes = [c for c in changes if c.trend is None or len(c.trend.values) > 1]
    for name in dict.fromkeys(change.name for change in changes):
        for is_watched in (False, True):
            alike = [c for c in changes if c.name == name and (c.task in run.watched) == is_watched]
            for course in _VERBS:
                if found := [change for change in alike if change.course == course]:
                    follows = _follows(run, found, is_watched, advice)
                    shown = "loss-curves" if course == "rising" else "before-and-after" if "loss" in name else "scores"
                    yield Finding(course, _fact(found, len(alike), is_watched), follows, shown)
    if len(run.shares) > 1:
        is_starved = any(each.topic == "starved" for each in advice)
        follows = "See the advice." if is_starved else "Nothing follows while each task learns enough."
        yield Finding("targets", _shares(run.shares), follows, "before-and-after")
    if inspected := inspected_losses(run):
        ranked = sorted(inspected.items(), key=lambda item: -np.nan_to_num(item[1], nan=np.inf))
        figures = listing([f"{figure(value)} on {task}" for task, value in ranked])
        fact = f"No weight was changed. The mean loss, highest first, is {figures}."
        yield Finding("loss", fact, NOTHING_FOLLOWS, "inspected-losses")


def _without_advice(run: RunData) -> str:
    nothing = "Nothing in these measurements calls for a change."
    if not run.trends and not run.trend("loss", None):
        return f"{nothing} They have no eval scores, and only those can show what training does to a task."
    if run.summary and run.summary.status == "stopped":
        resumes = " The same command resumes it." * run.can_go_on
        return f"The run was stopped early, and nothing so far calls for a change.{resumes}"
    if not run.summary and (run.metrics.last_step or 0) < (run.planned_steps or 0):
        return "The run has not ended, and nothing so far calls for a change."
    return nothing


def _as_finding(advice: Advice) -> Finding:
    remedy = f"{advice.remedy} {advice.code}".strip()
    return Finding(advice.topic, " ".join([advice.statement, *advice.evidence]), remedy, advice.figure)


def _loss_change(run: RunData, task: str | None) -> ScoreChange | None:
    trend = run.trend("loss", task)
    if trend and len(trend.values) > 1:
        return ScoreChange(task, "eval loss", trend.since(), _course(trend), trend)
    trained = run.metrics.curves.get("train/loss" if task is None else f"train/loss/{task}")
    if trained is None or len(trained.values) < 2:
        return None
    tenth = max(len(trained.values) // 10, 1)
    change = Change(_mean(trained.values[:tenth]), _mean(trained.values[-tenth:]))
    if not math.isfinite(change.difference):
        course = "not finite"
    elif abs(change.difference) <= _MIN_TRAINING_CHANGE * abs(change.before):
        course = "same"
    else:
        course = "lower" if change.difference < 0 else "higher"
    return ScoreChange(task, "training loss", change, course, None)


def _course(trend: Trend) -> str:
    change, is_loss = trend.since(), trend.name == "loss"
    if not math.isfinite(change.difference):
        return "not finite"
    if is_loss and trend.has_turned:
        return "rising"
    if change.has_interval and not change.is_clear:
        return "unclear"
    if not (is_sizeable(change) if is_loss else change.difference):
        return "same"
    is_good = (change.difference < 0) == is_loss
    if change.is_clear and not (is_good and is_loss and trend.is_watched):
        return "better" if is_good else "worse"
    return "lower" if change.difference < 0 else "higher"


def _mean(values: np.ndarray) -> float:
    """A few skipped steps do not spoil it."""
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else math.nan


def _fact(found: Sequence[ScoreChange], total: int, is_watched: bool) -> str:
    """All have the same score and course."""
    found = sorted(found, key=lambda c: -np.nan_to_num(abs(c.change.difference) / (abs(c.change.before) or 1)))
    first = found[0]
    if first.course == "rising":
        turns = [_turn(change.trend) for change in found if change.trend]
        rest = f" The same holds for {count(len(turns) - _MAX_TURNS, 'other task')}." * (len(turns) > _MAX_TURNS)
        return f"The eval loss {'; that '.join(turns[:_MAX_TURNS])}.{rest}"
    verb = _VERBS[first.course]
    if first.course in ("better", "worse"):  # a higher score of generated text is better
        verb = "rose" if first.change.difference > 0 else "fell"
    if first.task is None:
        return f"The {first.name} {verb} {_figures(first.change)}."
    noun = "watched task" if is_watched else "task"
    which = (
        f"{'both' if total == 2 else f'all {total}'} {noun}s: "
        if len(found) == total
        else f"{len(found)} of {total} {noun}s: "
    )
    which = which if total > 1 else "the watched task " * is_watched
    return f"The {first.name} {verb} on {which}{listing([f'{c.task} {_figures(c.change)}' for c in found])}."


def _turn(trend: Trend) -> str:
    since = [value for step, value in trend.values.items() if step >= trend.best]
    figures = " to ".join(figure(trend.values[step]) for step in (trend.first, trend.best, trend.last))
    whose, course = f"of {trend.task} " if trend.task else "", "rising" if since == sorted(since) else "higher"
    return f"{whose}was best at step {trend.best:,}, and has been {course} since ({figures})"


def _follows(run: RunData, found: Sequence[ScoreChange], is_watched: bool, advice: Sequence[Advice]) -> str:
    name, course = found[0].name, found[0].course
    if (
        is_watched
        and name == "eval loss"
        and course in ("lower", "rising")
        and any(c.change.difference < 0 for c in found)
    ):
        style = "A lower loss on a task that is not trained may be only style, and can hide a loss of skill."
        if silent := [c.task for c in found if not any(t.task == c.task and t.name != "loss" for t in run.trends)]:
            keys = listing([f"tasks.{task}.generate" for task in silent])
            return f"{style} If its examples have answers, {keys} can score them."
        return f"{style} Go by the scores of its answers."
    if course == "unclear":
        return "The interval of the change includes 0, so nothing follows. More eval examples would narrow it."
    is_bad = course in ("not finite", "rising", "worse") or course == ("higher" if "loss" in name else "lower")
    advised = {task for each in advice if each.topic != "still improves" for task in each.tasks}
    if is_bad and {c.task or "" for c in found} & advised:
        return "See the advice."
    if is_bad and name == "eval loss" and all(c.trend and answers_outweigh(run, c.trend) for c in found):
        return "The answers have clearly improved since the loss was lowest, so go by exact_match."
    if name == "training loss":
        return "It takes eval examples to say what follows."
    if course != "same" and not all(c.change.has_interval for c in found):
        return "Without an interval, this may be chance."
    return "That is too little, or too unsteady, to act on." if is_bad else NOTHING_FOLLOWS


def _figures(change: Change) -> str:
    return f"({figure(change.before)} to {figure(change.after)})"


def _shares(shares: dict[str, float]) -> str:
    ranked = [f"{task} {percent(share)}" for task, share in sorted(shares.items(), key=lambda item: -item[1])]
    if len(ranked) > 6:
        ranked = [*ranked[:3], f"and so on down to {ranked[-1]}"]
    return f"Shares of the targets, the tokens that the model learns to write: {', '.join(ranked)}."


def _progress(run: RunData) -> str:
    step, planned = run.metrics.last_step, run.planned_steps
    if run.is_inspection:
        return "inspected without training"
    if step is None:
        return "no step recorded yet"
    if run.summary:
        return f"{run.summary.status} at step {step:,}"
    if isinstance(planned, int) and step < planned:
        return f"unfinished, at step {step:,} of {planned:,}"
    return count(step, "step")


def _notes(run: RunData) -> Iterator[str]:
    """Explains what the page lacks."""
    if watched := run.watched:
        names = f"{listing(watched)} {'is' if len(watched) == 1 else 'are'} not trained, only watched."
        if run.is_inspection:
            yield f"{names} The gradients of such a task are those of its eval examples."
        else:
            yield f"{names} Such a task has no gradients, and no say in the choice of the best checkpoint."
    losses = [trend for trend in run.trends if trend.name == "loss"]
    if any(len(trend.values) > 1 and not {trend.first, trend.last} <= trend.examples.keys() for trend in losses):
        reason = "Earlier releases kept none." if run.settings else "Only polymoe train keeps them."
        yield f"Some changes have no interval, since scores of single examples are missing. {reason}"
    if changed := [trend for trend in losses if trend.first > run.metrics.curves[f"eval/loss/{trend.task}"].steps[0]]:
        names = listing([f"{trend.task} (from step {trend.first:,})" for trend in changed])
        yield f"The eval examples changed during the run, so only later evaluations are compared for {names}."
    if run.diagnosis is None:
        yield "This run has no monitor data, so its tasks cannot be compared. It has no checkpoint, or no monitor."
        return
    if len(run.diagnosis.tasks) == 1:
        trains = " that trains" if run.watched else ""
        yield f"There is only one task{trains}, so there is no conflict or divergence to show."
    if not run.diagnosis.routing[None].layers:
        yield "No choices of experts were recorded, so there is no routing or load to show."
    if not run.is_inspection and (run.monitor_step or 0) < (run.metrics.last_step or 0):
        yield f"The comparisons of tasks were last saved at step {run.monitor_step:,}. Later steps are not in them."
