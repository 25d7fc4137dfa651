"""Mirrors the metrics to TensorBoard."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from polymoe.run.callbacks import Callback, RunState


class TensorBoard(Callback):
    def __init__(self, folder: Path, first_step: int) -> None:
        # Hides what an earlier process wrote past its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, run.step)

    def on_checkpoint(self, run: RunState, path: Path) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
