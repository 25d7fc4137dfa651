"""The top of the page: what each run was, how runs differ, and what was found."""

from collections.abc import Iterator, Sequence

from polymoe.monitor.findings import Finding, findings
from polymoe.monitor.phrases import count
from polymoe.report.losses import Losses, loss_findings
from polymoe.report.source import Run


def facts(run: Run) -> list[str]:
    found = [*_model(run), _progress(run)]
    if run.tasks:
        found.append(count(len(run.tasks), "task"))
    if run.diagnosis and run.diagnosis.layers:
        found.append(count(len(run.diagnosis.layers), "MoE layer"))
    return found


def _model(run: Run) -> Iterator[str]:
    if model := run.settings.get("model.path") or run.settings.get("model.config.model_type"):
        yield str(model)
    if rank := run.settings.get("model.lora.rank"):
        yield f"LoRA rank {rank}"


def _progress(run: Run) -> str:
    step, planned = run.metrics.last_step, run.settings.get("train.steps")
    if run.is_inspection:
        return "inspected without training"
    if step is None:
        return "no step recorded yet"
    if run.ending:
        return f"{run.ending.status} at step {step:,}"
    if isinstance(planned, int) and step < planned:
        return f"unfinished, at step {step:,} of {planned:,}"
    return count(step, "step")


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with every run's value."""
    configured = [run.settings for run in runs if run.settings]
    rows = {}
    for key in dict.fromkeys(key for settings in configured for key in settings if key not in ("output", "cache")):
        # The losses show which run lacks a task. A row for each of that task's settings would bury the rest.
        compared = [s for s in configured if key in s] if key.startswith("tasks.") else configured
        if any(settings.get(key) != compared[0].get(key) for settings in compared):
            rows[key] = [str(run.settings.get(key, "–")) for run in runs]
    return rows


def all_findings(run: Run, losses: Losses) -> list[Finding]:
    monitored = findings(run.diagnosis) if run.diagnosis else []
    return [*loss_findings(losses), *monitored, *(Finding("note", text) for text in _gaps(run))]


def _gaps(run: Run) -> Iterator[str]:
    """Why parts of the page are missing."""
    if run.diagnosis is None:
        yield (
            "This run has no monitor data, so its tasks cannot be compared. The monitor was off, the run has no "
            "checkpoint yet, or a release without the monitor wrote it."
        )
        return
    if len(run.diagnosis.tasks) == 1:
        yield "There is only one task, so there is no conflict or divergence to show."
    if not run.diagnosis.routing[None].layers:
        yield "No choices of experts were recorded, so there is no routing or load to show."
    if not run.is_inspection and (run.monitor_step or 0) < (run.metrics.last_step or 0):
        yield f"The comparisons of tasks were last saved at step {run.monitor_step:,}. Later steps are not in them."
