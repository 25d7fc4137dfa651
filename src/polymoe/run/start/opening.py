"""Finds out what `model.path` is, for a job that is given no checkpoint."""

import os
from pathlib import Path

from polymoe.config import Config, load_config
from polymoe.errors import UserError
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.model_spec import ModelSpec
from polymoe.run.start.from_adapter import from_adapter
from polymoe.run.start.from_run import from_run
from polymoe.run.start.record import Start, is_run, is_start
from polymoe.run.start.settings import taken_over
from polymoe.store.folder import RunFolder


def open_model(config: Config, training: bool = False) -> tuple[Config, ModelSpec]:
    """Returns the config with what it takes over from its source. A run that resumes does not look at that again."""
    model, path = config.model, str(config.model.path)
    last = RunFolder(config.output).checkpoints.last() if training else None
    if last is not None and Start.read(last) is not None:
        saved = SavedModel.open(config.output)
        spec, stored = saved.spec, str(load_config(saved.folder.config).model.path)
        if stored.endswith(os.sep + os.path.normpath(path)):  # once a folder is gone, its name reads as one on the hub
            model = model.model_copy(update={"path": stored})
    elif not model.from_scratch and is_start(path):
        if training and Path(path).is_absolute():
            _require_apart(config.output, Path(path))
        spec = from_run(config) if is_run(path) else from_adapter(config)
    elif is_run(str(run := Path(path).parent.parent)) and Path(path).parent == RunFolder(run).checkpoints.folder:
        raise UserError(f"model.path: {path} is a checkpoint. Give its run, {run}, whose last one is taken.")
    else:
        return config, ModelSpec.read(model, config.train.seed)
    return config.model_copy(update={"model": taken_over(model, spec.settings)}), spec


def _require_apart(output: Path, source: Path) -> None:
    """Another folder within the source does no harm, and a search with the same output has its trials there."""
    place, run = output.resolve(), RunFolder(source.resolve())
    if place == run.path or place.is_relative_to(run.model) or place.is_relative_to(run.checkpoints.folder):
        longer = " To train that run for longer, restore its own model.path instead." * is_run(str(source))
        raise UserError(
            f"output: {output} is among the files of model.path, which is only read. Choose another.{longer}"
        )
