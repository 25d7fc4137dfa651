"""What pruning prints, and records beside the weights."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from polymoe.config import ModelConfig
from polymoe.data import Task
from polymoe.errors import in_units
from polymoe.evidence.changes import Change
from polymoe.models.pruning.trial import Selection
from polymoe.run.evaluate.tasks import Evaluation, generation_scores
from polymoe.run.output.console import RunConsole, change_cells, number_table
from polymoe.run.prune.choice import Checked
from polymoe.store.versioned import write_versioned

RECORD = "polymoe_pruning.json"


class Outcome(NamedTuple):
    """It describes the whole model or the pruned one."""

    skeleton: Any
    size: int  # of the stored weights, in bytes
    checked: Checked
    evaluation: Evaluation

    def record(self) -> dict[str, Any]:
        sizes = {"parameters": self.skeleton.num_parameters(), "bytes": self.size}
        speed = {"tokens_per_second": self.checked.tokens_per_second}
        return self.checked.shape._asdict() | sizes | speed | {"tasks": self.evaluation.scores}


@dataclass(frozen=True)
class Pruning:
    tasks: Sequence[Task]
    before: Outcome
    after: Outcome
    selections: Sequence[Selection]
    notes: Sequence[str]

    def save(self, folder: Path) -> None:
        kept = [selection.experts_E.tolist() for selection in self.selections]
        values = {"before": self.before.record(), "after": self.after.record(), "kept_experts": kept}
        write_versioned(folder / RECORD, values)

    def show(self, console: RunConsole, folder: Path, model: ModelConfig) -> None:
        console.print(self._sizes())
        if (scores := self._scores()).rows:
            console.print(scores)
        lines = [*self.notes, *self._cautions(), f"The pruned model is in {folder}"]
        # What shaped the whole model is in the new config.json by now, and would contradict it.
        spent = ["model.config={}"] * bool(model.config) + ["model.upcycle=null"] * (model.upcycle is not None)
        overrides = shlex.join([f"model.path={folder}", *spent, *["model.moe=null"] * (model.moe is not None)])
        lines.append(f"To recover more, run polymoe train with a new output, and with {overrides}")
        console.print("\n".join(lines))

    def _sizes(self) -> Table:
        before, after = self.before.record(), self.after.record()
        table = number_table("", "Whole", "Pruned", "Ratio")
        for title, key in (
            ("Experts in a layer", "experts"),
            ("Units in an expert", "width"),
            ("Parameters", "parameters"),
            ("Weights on disk", "bytes"),
            ("Tokens/s, forward pass", "tokens_per_second"),
        ):
            cells = [in_units(side[key]) if key == "bytes" else f"{side[key]:,.0f}" for side in (before, after)]
            table.add_row(title, *cells, f"{after[key] / before[key]:.2f}")
        return table

    def _changes(self) -> Iterator[tuple[Task, str, Change]]:
        (scores, examples), (later, later_examples) = self.before.evaluation, self.after.evaluation
        for task in (task for task in self.tasks if scores[task.name]["loss"] is not None):
            for kind in ("loss", *generation_scores(scores[task.name])):
                if kind in examples[task.name]:
                    yield task, kind, examples[task.name][kind].change_to(later_examples[task.name][kind])
                elif kind in later[task.name]:
                    yield task, kind, Change(scores[task.name][kind], later[task.name][kind])

    def _scores(self) -> Table:
        table = number_table("Task", "Score", "Whole", "Pruned", "Change", "95% interval")
        for task, kind, change in self._changes():
            table.add_row(Text(task.name + " (watched)" * task.is_watched), Text(kind), *change_cells(change))
        return table

    def _cautions(self) -> Iterator[str]:
        losses = [(task, change) for task, kind, change in self._changes() if kind == "loss"]
        if unscored := [task.name for task in self.tasks if not len(task.eval)]:
            yield f"No eval examples, and so no scores: {', '.join(unscored)}."
        if fell := [task.name for task, change in losses if change.high < 0]:
            yield (
                f"The loss fell for {', '.join(fell)}. That need not mean better answers: a pruned model may only be "
                "less sure of its mistakes."
            )
        if harmed := [task.name for task, change in losses if task.is_watched and change.low > 0]:
            yield f"Experts were not scored on {', '.join(harmed)}. To protect a watched task, give it 'train' data."
        if not any(generation_scores(score) for score in self.after.evaluation.scores.values()):
            yield "A small rise in loss can hide a large fall in accuracy. A task's 'generate' section measures that."


def candidates_table(tasks: Sequence[Task], whole: Checked, tried: Sequence[Checked], chosen: Checked) -> Table:
    names = [task.name for task in tasks if not task.is_watched]
    table = number_table("Experts × units", "Damage", "Largest rise in loss", "")
    for candidate in tried:
        rise, name = max(
            (own - was, name) for own, was, name in zip(candidate.losses, whole.losses, names, strict=True)
        )
        largest = Text(f"{rise:.4f} ({name})" if rise > 0 else "none")
        shape = "{} × {:,}".format(*candidate.shape)
        table.add_row(shape, f"{candidate.damage(whole):.4f}", largest, "chosen" * (candidate is chosen))
    return table
