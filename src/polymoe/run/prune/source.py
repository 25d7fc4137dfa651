"""Pruning cuts the files of a plain checkpoint. A run or an adapter is first merged into one."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from polymoe.config import ModelConfig
from polymoe.errors import UserError, in_units
from polymoe.models.formats.base_checkpoint import BaseCheckpoint, RunOrigin
from polymoe.models.formats.config_files import read_json
from polymoe.models.formats.merged import export_merged
from polymoe.models.formats.quantization import scheme_of
from polymoe.models.pruning.shapes import Prunable
from polymoe.models.upcycling import layer_settings
from polymoe.run.checkpoint.origin import read_origin
from polymoe.run.checkpoint.saved_model import SavedModel
from polymoe.run.model_spec import ModelSpec
from polymoe.run.precision import choose_precision
from polymoe.run.session import Session
from polymoe.run.start.record import is_run
from polymoe.store.files import free_space
from polymoe.store.folder import RunFolder


def needs_merge(session: Session) -> bool:
    return session.saved is not None or session.spec.start is not None


def describe(session: Session) -> str:
    if (saved := session.saved) is not None:
        return f"Pruning step {saved.checkpoint.step:,} of the run {saved.folder.path}."
    if (start := session.spec.start) is not None:
        return start.description
    output = session.config.output
    other = f" For the model that was trained in {output}, give that to --checkpoint." * RunFolder(output).is_run()
    return f"Pruning {session.spec.settings.path}.{other}"


def foresee(session: Session) -> Prunable | None:
    """Refuses what it can before any weights load. A run with polymoe's own layers shows its class only when merged."""
    spec, has_own_layers = session.spec, layer_settings(session.spec.architecture) is not None
    if spec.experts_by_task:
        raise _no_stock_class("no transformers class has its experts_by_task")
    if needs_merge(session) and spec.is_packed:
        raise UserError(
            "model: adapters on packed experts can only be merged into wide ones, which take several times the memory. "
            "Prune their base and train the result. Or merge them with polymoe export --bf16, and prune that folder."
        )
    if needs_merge(session):
        return None if has_own_layers else Prunable(spec.architecture.to_dict())
    if spec.settings.from_scratch or spec.settings.upcycle is not None:
        raise UserError("model: its experts are yet to be trained. Train it, and then prune with --checkpoint RUN.")
    if has_own_layers:
        raise _no_stock_class(f"{spec.settings.path} has polymoe's own layers")
    return prunable_of(spec.settings)


def prunable_of(settings: ModelConfig) -> Prunable:
    return Prunable(read_json(Path(str(cached_file(str(settings.path), CONFIG_NAME)))) | settings.config)


def on_model(session: Session, settings: ModelConfig) -> Session:
    """Returns the same job on a plain checkpoint. New adapters would change nothing, so it has none."""
    spec = ModelSpec.read(settings.model_copy(update={"lora": None, "new_tokens": []}), session.spec.seed)
    if len(spec.tokenizer) < len(session.spec.tokenizer):
        raise UserError(
            "model.new_tokens: the model is yet to learn them, so the pruned one could not have them. Prune with "
            "model.new_tokens=[], and add them when you train the result."
        )
    asked, placement = session.config.train.precision, session.placement
    precision = choose_precision(asked, placement.device, spec, session.world, gradients=False)
    return replace(session, spec=spec, saved=None, placement=replace(placement, precision=precision))


def merge(session: Session, folder: Path, output: Path) -> list[str]:
    """Writes the run or the adapter as `polymoe export` does, in its base's width, and returns notes for the user."""
    spec, saved, start = session.spec, session.saved, session.spec.start
    if saved is None and start is not None and is_run(start.path):
        saved = SavedModel.open(Path(start.path))
    if saved is not None:
        origin = read_origin(saved.folder.model, saved.spec, *saved.started_with())
        # Only a base whose files have a digest can be verified without holding it.
        streamed = _can_stream(saved.spec) and bool(saved.checkpoint.state.get("base", {}).get("weights"))
        module = saved.load(torch.float32, streamed)
    else:
        assert start is not None
        assert start.source is not None
        start.source.verify(0, 1)
        start.source.fill(module := spec.build(torch.float32, streamed=(streamed := _can_stream(spec))))
        origin = _origin(spec, module.generation_config, start.source.origin()[0], folder)
    dtype = torch.bfloat16 if _stored_dtype(origin) in ("bfloat16", "float16") else torch.float32
    require_room(output, module.num_parameters() * dtype.itemsize, "the merged model, which is removed afterwards,")
    written = export_merged(module, replace(origin, is_packed=streamed), folder, dtype)
    if written.obstacle is not None:
        raise _no_stock_class(f"no transformers class computes this model, because of {written.obstacle}")
    del module
    gc.collect()  # the model refers to itself, and must go before the check loads another
    written.check()
    rounded = ["The whole model is the trained one as an export with --bf16 has it."]
    return rounded * (dtype == torch.bfloat16) + written.notes


def require_room(output: Path, size: float, what: str) -> None:
    if size > (free := free_space(output)):
        raise UserError(f"{output}: {what} takes {in_units(size)}, and {in_units(free)} is free. Choose another disk.")


def write_side_files(spec: ModelSpec, generation_config: Any, folder: Path) -> None:
    _origin(spec, generation_config, [], folder).write_side_files(folder, with_processor=True)


def _origin(spec: ModelSpec, generation: Any, end_tokens: list[int], folder: Path) -> RunOrigin:
    generation.to_json_file(folder / GENERATION_CONFIG_NAME)  # for a base that has none
    base = BaseCheckpoint.read(path := str(spec.settings.path), scheme_of(spec.architecture))
    return RunOrigin(spec.settings, base, path, spec.tokenizer, end_tokens, folder / GENERATION_CONFIG_NAME, False)


def _can_stream(spec: ModelSpec) -> bool:
    return spec.settings.lora is not None and not spec.settings.from_scratch and not layer_settings(spec.architecture)


def _stored_dtype(origin: RunOrigin) -> str | None:
    config = origin.base.config() if origin.base else {}
    sections = config, config.get("text_config") or {}
    return next((section[key] for section in sections for key in ("dtype", "torch_dtype") if section.get(key)), None)


def _no_stock_class(reason: str) -> UserError:
    return UserError(f"model: {reason}, and a pruned model is always of a stock class. Prune another model.")
