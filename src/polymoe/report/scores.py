"""What a run did to the scores of each task's generated text."""

from typing import NamedTuple

from polymoe.report.source import Run


class Score(NamedTuple):
    task: str
    name: str
    before: float | None  # None if the run did not start with this score
    after: float | None  # None until it is evaluated after a step


def summarize_scores(run: Run) -> list[Score]:
    by_step = {
        key: dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
        for key, curve in run.metrics.curves.items()
        if key.startswith("eval/") and key.split("/")[1] != "loss"
    }
    # A run that was stopped between evaluations has its last one in the summary alone.
    for key, value in run.ending.scores.items() if run.ending else ():
        by_step.setdefault(key, {})[run.metrics.last_step] = value
    scores = []
    for key, values in by_step.items():
        name, _, task = key.removeprefix("eval/").partition("/")  # only a task's name may have a slash
        scores.append(Score(task, name, values.get(0), values[last] if (last := max(values)) else None))
    return scores
