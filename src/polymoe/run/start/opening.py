"""Finds out what `model.path` is, for a job that is given no checkpoint."""

import os

from polymoe.config import Config, load_config
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.model_spec import ModelSpec
from polymoe.run.start.from_adapter import from_adapter
from polymoe.run.start.from_run import from_run
from polymoe.run.start.record import Start, is_run, is_start
from polymoe.run.start.settings import taken_over
from polymoe.store.folder import RunFolder


def open_model(config: Config, resumes: bool = False) -> tuple[Config, ModelSpec]:
    """Returns the config with what it takes over from its source. A run that `resumes` does not look at that again."""
    model, path = config.model, str(config.model.path)
    last = RunFolder(config.output).checkpoints.last() if resumes else None
    if last is not None and Start.read(last) is not None:
        saved = SavedModel.open(config.output)
        spec, stored = saved.spec, str(load_config(saved.folder.config).model.path)
        if stored.endswith(os.sep + os.path.normpath(path)):  # once a folder is gone, its name reads as one on the hub
            model = model.model_copy(update={"path": stored})
    elif not model.from_scratch and is_start(path):
        spec = from_run(config) if is_run(path) else from_adapter(config)
    else:
        return config, ModelSpec.read(model, config.train.seed)
    return config.model_copy(update={"model": taken_over(model, spec.settings)}), spec
