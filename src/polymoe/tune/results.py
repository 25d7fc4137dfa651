"""Follows a study and keeps its results up to date: `best.yaml`, its page, and the best trials' checkpoints."""

import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import optuna
from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from polymoe.config import dump_yaml, load_config
from polymoe.report.search_page import Objective, Trial, ranked, render_search, table, unbeaten
from polymoe.run.output.console import plain_console
from polymoe.store.files import atomic, write_text
from polymoe.store.ownership import is_best_config, is_report
from polymoe.tune.spec import SearchSpec, as_json
from polymoe.tune.study import Study, open_study

_BEST_SHARE, _FEWEST_TRIALS = 0.25, 4
_SECONDS_BETWEEN_REFRESHES = 1.0


@contextmanager
def following(spec: SearchSpec) -> Iterator[None]:
    """Meanwhile a thread prints each trial that ends, and rewrites the results."""
    with open_study(spec) as study:
        progress, ended = _SearchProgress(study), threading.Event()

        def follow() -> None:
            while not ended.wait(_SECONDS_BETWEEN_REFRESHES):
                with suppress(Exception):  # the last refresh raises what has not passed by then
                    progress.refresh()

        thread = threading.Thread(target=follow, name="polymoe-search", daemon=True)
        try:
            with progress.live:
                thread.start()
                try:
                    yield
                finally:
                    ended.set()
                    thread.join()
        finally:
            progress.refresh(always_write=True)
            progress.console.print(progress.table(study.trials()))


class _SearchProgress:
    def __init__(self, study: Study) -> None:
        self._study, self._settings, self.console = study, study.spec.settings, plain_console(sys.stdout)
        self._printed = {trial.number for trial in study.trials() if trial.state != "running"}
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def refresh(self, always_write: bool = False) -> None:
        trials = self._study.trials()
        ended = [trial for trial in trials if trial.state != "running" and trial.number not in self._printed]
        for trial in ended:
            self._print_ended(trial)
            self._printed.add(trial.number)
        if ended or always_write:
            write_results(self._study)
        if self.console.is_terminal and self.live.is_started:
            self.live.update(self.table(trials, most=max(self.console.height - 6, 1)), refresh=True)

    def _print_ended(self, trial: Trial) -> None:
        line = f"Trial {trial.number} {trial.status}"
        if trial.error:
            text = f"{line}, with {trial.describe()}\n{trial.error}\n"
        else:
            scores = [f"{key} {trial.metrics[key]:.5g}" for key in self._settings.objective if key in trial.metrics]
            text = f"{line} at step {trial.step}: {', '.join(scores)}, with {trial.describe()}"
        self.console.print(text, soft_wrap=True)

    def table(self, trials: Sequence[Trial], most: int | None = None) -> Table:
        """Where not all fit, it shows the running, the best and the latest."""
        front = unbeaten(trials, self._settings.objective)
        shown = sorted(trials, key=lambda t: (t.state != "running", t.number not in front, -t.number))[:most]
        shown.sort(key=lambda trial: trial.number)
        headings, *rows = table(shown, list(self._settings.space), list(self._settings.objective))
        result = Table(box=box.SIMPLE_HEAD)
        for heading in ("", *headings):
            result.add_column(Text(heading), justify="right", overflow="fold")
        for trial, row in zip(shown, rows, strict=True):
            result.add_row("*" if trial.number in front else "", *map(Text, row))
        return result


def write_results(study: Study) -> None:
    spec, folder, objective = study.spec, study.spec.folder, study.spec.settings.objective
    with folder.lock("results"):
        trials = study.trials()
        order = ranked(trials, objective)
        if order:
            # A folder of its own for each winner, since a run cannot resume with other values.
            changes = {"output": spec.config.output / f"best-{order[0].number}", "checkpoint": spec.config.checkpoint}
            # What the trial ran with, if it ran here: later commands may differ in settings that change rounding.
            stored = folder.trial(order[0].number).config
            config = load_config(stored) if stored.exists() else spec.configure(order[0].values)
            config = spec.like_first_trials(config, folder.trial(order[0].number)).model_copy(update=changes)
            heading = f"# Trial {order[0].number} of `polymoe tune`, which rewrites this file.\n"
            write_text(folder.best, heading + dump_yaml(json.loads(as_json(config))), is_best_config)
        kept = {trial.number for trial in order[: spec.settings.keep]}
        for trial in trials:
            if trial.state != "running" and trial.number not in kept:
                folder.trial(trial.number).checkpoints.remove_all()
        shares = {key: importance(study, trials, {key: way}) for key, way in objective.items()}
        page = render_search(
            spec.config.output.name,
            trials,
            space=list(spec.settings.space),
            objective=objective,
            tasks=list(spec.config.tasks),
            watched=[name for name, task in spec.config.tasks.items() if task.is_watched],
            leaders={trial.number: folder.trial(trial.number) for trial in order[:2]},
            importance={key: found for key, found in shares.items() if found},
        )
        with atomic(folder.report, is_report) as draft:
            draft.write_bytes(page.encode(errors="replace"))


def importance(study: Study, trials: Sequence[Trial], objective: Objective) -> dict[str, float]:
    """It goes by the trials' order, since Optuna would leave out the pruned ones, which show best what is bad."""
    scores = {
        trial.number: (-math.inf if trial.state == "finished" else -trial.step, *trial.costs(objective))
        for trial in trials
        if trial.state in ("finished", "pruned")
    }
    order = sorted(scores.values())
    if len(order) < _FEWEST_TRIALS or order[math.ceil(_BEST_SHARE * len(order)) - 1] == order[-1]:
        return {}
    by_rank = optuna.create_study()
    by_rank.add_trials(
        optuna.create_trial(params=t.params, distributions=t.distributions, value=order.index(scores[t.number]))
        for t in study.inner.get_trials(deepcopy=False)
        if t.number in scores
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
    return optuna.importance.get_param_importances(by_rank, evaluator=evaluator)
