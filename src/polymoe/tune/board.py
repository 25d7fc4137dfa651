"""Follows the study while others work on it: shows the trials, and keeps the results up to date."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from polymoe.report.trials import Trial, table, unbeaten
from polymoe.run.display import plain_console
from polymoe.tune.plan import Plan
from polymoe.tune.results import write_results
from polymoe.tune.study import Study, open_study

_SECONDS_BETWEEN_LOOKS = 1.0


@contextmanager
def following(plan: Plan) -> Iterator[None]:
    with open_study(plan) as study:
        board, ended = _Board(study), threading.Event()

        def follow() -> None:
            while not ended.wait(_SECONDS_BETWEEN_LOOKS):
                with suppress(Exception):  # the last look raises what has not passed by then
                    board.look()

        thread = threading.Thread(target=follow, name="polymoe-board", daemon=True)
        try:
            with board.live:
                thread.start()
                try:
                    yield
                finally:
                    ended.set()
                    thread.join()
        finally:
            board.look(always_write=True)
            board.console.print(board.table(study.trials()))


class _Board:
    def __init__(self, study: Study) -> None:
        self._study, self._settings, self.console = study, study.plan.settings, plain_console(sys.stdout)
        self._told = {trial.number for trial in study.trials() if trial.state != "running"}
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def look(self, always_write: bool = False) -> None:
        trials = self._study.trials()
        news = [trial for trial in trials if trial.state != "running" and trial.number not in self._told]
        for trial in news:
            self._tell(trial)
            self._told.add(trial.number)
        if news or always_write:
            write_results(self._study)
        if self.console.is_terminal and self.live.is_started:
            self.live.update(self.table(trials, most=max(self.console.height - 6, 1)), refresh=True)

    def _tell(self, trial: Trial) -> None:
        line = f"Trial {trial.number} {trial.status}"
        if trial.error:
            text = f"{line}, with {trial.describe()}\n{trial.error}\n"
        else:
            scores = [f"{key} {trial.metrics[key]:.5g}" for key in self._settings.objective if key in trial.metrics]
            text = f"{line} at step {trial.step}: {', '.join(scores)}, with {trial.describe()}"
        self.console.print(text, soft_wrap=True)

    def table(self, trials: Sequence[Trial], most: int | None = None) -> Table:
        """Where not all fit: the running, the best and the latest."""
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
