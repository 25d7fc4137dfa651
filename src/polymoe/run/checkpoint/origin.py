"""What an export must know of a run besides its weights: the tokens that end its answers, and its base's files.

A run keeps this in `model/origin`. A full run also keeps the base's side files there, so that it needs no base later.
Format 1 has no such folder, so for its runs both are worked out from what there is.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from polymoe.config import ModelConfig
from polymoe.data import Task
from polymoe.data.chat import ChatTemplate
from polymoe.errors import UserError
from polymoe.models.architecture import load_architecture
from polymoe.models.fingerprints import tensor_digests
from polymoe.models.formats.base_checkpoint import BaseCheckpoint, RunOrigin, side_files
from polymoe.models.formats.config_files import describes, read_json, stop_tokens
from polymoe.models.formats.quantization import scheme_of
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.formats.weight_files import read_weights
from polymoe.models.internals import build_skeleton
from polymoe.run.model_spec import ModelSpec
from polymoe.store.versioned import read_versioned, write_versioned

_FOLDER, _RECORD = "origin", "origin.json"


def save_origin(model_folder: Path, spec: ModelSpec, tasks: Sequence[Task]) -> None:
    (folder := model_folder / _FOLDER).mkdir()
    end_tokens, base = list[int](), None
    if spec.start is not None and spec.start.source is not None:
        end_tokens, base = spec.start.source.origin()
    elif spec.settings.lora is None and not spec.settings.from_scratch:
        base = BaseCheckpoint.read(source := str(spec.settings.path))
        trained = StoredNames(build_skeleton(spec.architecture), base.names).weights
        digests = tensor_digests({name: tensor for name, tensor in read_weights(source).items() if name not in trained})
        base = replace(base, digests=digests)
    record: dict[str, Any] = {"end_tokens": sorted(set(end_tokens).union(*(task.train.end_tokens for task in tasks)))}
    if base is not None:
        for path in base.side_files:
            shutil.copyfile(path, folder / path.name)
        record["base"] = {"shards": base.shards, "wide": base.in_fp32, "digests": base.digests}
    write_versioned(folder / _RECORD, record)


def read_origin(model_folder: Path, spec: ModelSpec, settings: ModelConfig, base_path: str | None) -> RunOrigin:
    """`settings` are those that the run was started with, and `base_path` is where its base is now."""
    base = None
    if (folder := model_folder / _FOLDER).exists():
        record = read_versioned(folder / _RECORD, "Restore it from a copy.")
        end_tokens = record["end_tokens"]
        if kept := record.get("base"):
            base = BaseCheckpoint(side_files(str(folder)), kept["shards"], kept["wide"], kept["digests"])
    else:
        end_tokens = _format1_end_tokens(model_folder, spec.tokenizer)
    if base is None and base_path is not None:
        if settings.lora is None:
            base = _format1_base(base_path, settings, spec.architecture, model_folder)
        else:  # loading the adapters checks it
            base = BaseCheckpoint.read(base_path, scheme_of(spec.architecture))
    generation_config = model_folder / GENERATION_CONFIG_NAME
    return RunOrigin(settings, base, base_path, spec.tokenizer, end_tokens, generation_config, spec.is_packed)


def _format1_end_tokens(model_folder: Path, tokenizer: Any) -> list[int]:
    tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        of_base = stop_tokens(read_json(model_folder / GENERATION_CONFIG_NAME))
        with suppress(UserError):  # a run cannot have used a template that fails
            for name in ChatTemplate(tokenizer, "model.tokenizer", of_base).stops:
                ending = tokenizer.encode(name, add_special_tokens=False)
                tokens += ending if len(ending) == 1 else []
    return tokens


def _format1_base(source: str, settings: ModelConfig, architecture: Any, model_folder: Path) -> BaseCheckpoint | None:
    """Returns None if another model has taken the place of the base, as far as its configs tell."""
    with suppress(UserError, OSError, ValueError):
        base = BaseCheckpoint.read(source)
        has_settings = any(path.name == GENERATION_CONFIG_NAME for path in base.side_files)
        if describes(load_architecture(settings.model_copy(update={"path": source})), architecture) and (
            not has_settings or _generation_settings(source) == _generation_settings(str(model_folder))
        ):
            return base
    return None


def _generation_settings(source: str) -> dict[str, Any]:
    settings = GenerationConfig.from_pretrained(source).to_diff_dict()
    return {key: value for key, value in settings.items() if key != "transformers_version" and not key.startswith("_")}
