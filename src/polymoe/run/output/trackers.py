"""Mirrors the metrics and the monitor's heatmaps to TensorBoard and to Weights & Biases."""

import secrets
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from polymoe.config import Config
from polymoe.errors import UserError, missing_extra
from polymoe.run.output.callbacks import Callback, RunState
from polymoe.store.files import write_text
from polymoe.store.folder import RunFolder


def require_wandb() -> ModuleType:
    try:
        return import_module("wandb")
    except ImportError:
        raise missing_extra("wandb", "wandb", "wandb.project") from None


class Trackers(Callback):
    def __init__(self, config: Config, folder: RunFolder, first_step: int) -> None:
        self._wandb = None if config.wandb.project is None else _start_wandb(config, folder)
        # Hides what an earlier process wrote past its last checkpoint.
        self._writer = SummaryWriter(str(folder.tensorboard), purge_step=first_step, flush_secs=10)

    def on_step(self, run: RunState, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, run.step)
        if self._wandb is not None:
            self._wandb.log({"step": run.step, **metrics})

    def on_checkpoint(self, run: RunState, path: Path) -> None:
        from polymoe.report.heatmaps import heatmap_images  # matplotlib is slow to import

        images = heatmap_images(run.monitor.history)
        for tag, image in images.items():
            self._writer.add_image(tag, image, run.step, dataformats="HWC")
        self._writer.flush()
        if self._wandb is not None:
            pictures = {f"heatmaps/{tag}": require_wandb().Image(image) for tag, image in images.items()}
            self._wandb.log({"step": run.step, **pictures})

    def close(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """This is an `ExitStack` callback, so that W&B hears of the error that ends a run."""
        try:
            self._writer.close()
        finally:
            if self._wandb is not None:
                self._wandb.finish(**({} if error is None else {"exit_code": 1}))


def _start_wandb(config: Config, folder: RunFolder) -> Any:
    wandb = require_wandb()
    if not folder.wandb_id.exists():
        write_text(folder.wandb_id, secrets.token_hex(8))
    try:
        run = wandb.init(
            project=config.wandb.project,
            name=folder.path.name,
            id=folder.wandb_id.read_text(encoding="utf-8").strip(),
            resume="allow",
            reinit="create_new",  # a run that the caller has open stays the caller's
            dir=folder.path,
            config=config.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise UserError(f"wandb.project: W&B did not start ({error}). Log in, or set WANDB_MODE=offline.") from None
    # W&B's own step cannot go back, as it must when a run resumes from its last checkpoint.
    run.define_metric("*", step_metric="step")
    return run
