"""Tells from a run's eval scores what has happened to a task. `advice.py` says what to do about it."""

import math

import numpy as np

from polymoe.evidence.changes import Change
from polymoe.evidence.trends import Trend
from polymoe.report.runs import RunData

# A loss must change by this share and by so many nats to be worth acting on. A run of an earlier release has no
# intervals, and needs the larger share.
_MIN_SHARE, _MIN_NATS, _MIN_SHARE_UNPAIRED = 0.005, 0.01, 0.1
# An unclear rise by this share is still worth a warning.
_MIN_SHARE_DRIFT = 0.03
# A task is starved below this part of an even share of the targets, unless its loss leaves nothing to learn.
_STARVED, LEARNT = 1 / 3, 0.05
# An evaluation later than this part of a run is too near the last to show progress.
LATE = 0.9


def answers_outweigh(run: RunData, loss: Trend) -> bool:
    """Whether the task's answers have clearly improved since its loss was lowest. A loss also rises with confidence."""
    if math.isnan(loss.values[loss.last]) or not (answers := run.trend("exact_match", loss.task)):
        return False
    return loss.best in answers.values and answers.since(loss.best).low > 0


def _matters(trend: Trend, change: Change) -> bool:
    if trend.has_too_few_examples or not math.isfinite(change.difference):
        return False
    share = _MIN_SHARE if change.has_interval else _MIN_SHARE_UNPAIRED
    is_large = abs(change.difference) >= max(share * abs(change.before), _MIN_NATS)
    return is_large and (change.is_clear or not change.has_interval)


def _rose(trend: Trend, since: int) -> bool:
    return (change := trend.since(since)).difference > 0 and _matters(trend, change)


def _fell(trend: Trend, since: int) -> bool:
    return (change := trend.since(since)).difference < 0 and _matters(trend, change)


def stays_above_best(trend: Trend) -> bool:
    """A loss that has come most of the way back down only swings."""
    peak = max(value for step, value in trend.values.items() if step >= trend.best)
    return _rose(trend, trend.best) and trend.values[trend.last] >= (trend.values[trend.best] + peak) / 2


def got_worse(trend: Trend) -> bool:
    """Only its author knows which way a user's own metric is better."""
    if trend.name == "loss":
        return len(trend.values) > 1 and (math.isnan(trend.values[trend.last]) or _rose(trend, trend.first))
    return trend.name == "exact_match" and trend.since().high < 0


def drifts_up(trend: Trend) -> bool:
    """The rise is too unclear to act on, but large enough that training for longer is not advised without a word."""
    change = trend.since(trend.best)
    return change.difference >= max(_MIN_SHARE_DRIFT * change.before, _MIN_NATS)


def recent(trend: Trend) -> int | None:
    """Returns where the run's last stretch begins. Two evaluations a few steps apart would show no progress."""
    steps = [step for step in trend.examples or trend.values if trend.last / 3 <= step <= LATE * trend.last]
    return min(steps, key=lambda step: abs(step - 0.75 * trend.last), default=None)


def still_improves(trend: Trend) -> bool:
    if (step := recent(trend)) is None:
        return False
    return _fell(trend, step) and trend.since(trend.best).difference < -trend.since(step).difference / 4


def training_losses(run: RunData, trend: Trend) -> Change:
    """Compares the steps around the best evaluation with the last ones."""
    if (curve := run.metrics.curves.get(f"train/loss/{trend.task}")) is None:
        return Change(math.nan, math.nan)
    (steps, values), reach = curve.finite(), max((trend.last - trend.best) / 4, 1)
    parts = (values[np.abs(steps - step) <= reach] for step in (trend.best, trend.last))
    return Change(*(float(part.mean()) if len(part) else math.nan for part in parts))


def has_left_training_behind(run: RunData, trend: Trend) -> bool:
    training, evaluated = training_losses(run, trend), trend.since(trend.best)
    return training.difference < evaluated.difference / 4 and training.after < evaluated.after


def is_starved(run: RunData, trend: Trend) -> bool:
    """A small share alone does no harm. Under task balancing, it is not the task's part in the update either."""
    is_steered = run.settings.get("balance.sampling.every") or any(
        key.startswith(f"tasks.{task}.target.") for task in run.shares for key in run.settings
    )
    if is_steered or run.settings.get("balance.method", "sum") != "sum" or not run.shares:
        return False
    if not 0 < run.shares.get(trend.task, 0) < _STARVED / len(run.shares) or not trend.values[trend.last] > LEARNT:
        return False
    has_stalled = trend.since().has_interval and not _fell(trend, trend.first)
    return has_stalled or stays_above_best(trend) or still_improves(trend)


def ran_out_of_steps(run: RunData) -> bool:
    """A run that finished early has reached its targets, and one without a summary is still going or was killed."""
    return run.summary is not None and (run.summary.status == "stopped" or run.metrics.last_step == run.planned_steps)
