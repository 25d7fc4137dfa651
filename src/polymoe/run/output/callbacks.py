"""Hooks into `polymoe.train`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from polymoe.config import Config
from polymoe.monitor.monitor import Monitor


@dataclass
class RunState:
    """What a callback sees. `step` is the last finished step, also straight after a resume."""

    config: Config
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    monitor: Monitor
    step: int = 0
    stopping: bool = False
    rank: int = 0

    def stop(self) -> None:
        """Ends the run on all ranks after this step, with a checkpoint from which it can resume."""
        self.stopping = True


class Callback:
    """Override the hooks that you need, and pass instances to `polymoe.train(config, callbacks=[...])`.

    Each rank calls the callbacks that it was given, at the same steps.
    """

    def on_start(self, run: RunState) -> None:
        """The model is loaded, and restored if the run resumes."""

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        """With the step's line of `metrics.jsonl`, which has `eval/` keys if the step was evaluated.

        Step 0 is the evaluation before training.
        """

    def on_checkpoint(self, run: RunState, path: Path) -> None:
        """A checkpoint is whole and on disk. With this hook, the run waits for each write."""

    def on_end(self, run: RunState, summary: dict[str, Any]) -> None:
        """The run has finished, or a callback has stopped it."""


class Callbacks:
    """Calls polymoe's callbacks, and then the user's inside `uncaptured`, so that their prints reach the console."""

    def __init__(
        self,
        builtin: Sequence[Callback],
        users: Sequence[Callback],
        uncaptured: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._builtin, self._users, self._uncaptured = builtin, users, uncaptured
        # Such a callback may store `run.model` beside the checkpoint, so no step may come in between.
        hooks = [getattr(callback.on_checkpoint, "__func__", None) for callback in users]
        self.hear_of_checkpoints = any(hook is not Callback.on_checkpoint for hook in hooks)

    def notify(self, call: Callable[[Callback], None]) -> None:
        for callback in self._builtin:
            call(callback)
        for callback in self._users:
            with self._uncaptured():
                call(callback)
