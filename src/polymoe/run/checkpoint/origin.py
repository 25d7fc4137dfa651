"""What an export must know of a run besides its weights: the tokens that end its answers, and its base's files.

A run keeps this in `model/origin`. A full run also keeps the base's side files there, so that it needs no base later.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from polymoe.config import ModelConfig
from polymoe.data import Task
from polymoe.data.chat import ChatTemplate
from polymoe.errors import UserError
from polymoe.models.architecture import build_skeleton, load_architecture
from polymoe.models.formats.base_checkpoint import Base, read_named
from polymoe.models.formats.config_files import describes, read_json, stop_tokens
from polymoe.models.formats.stored_names import StoredNames
from polymoe.models.formats.weight_files import side_files, tensor_digests
from polymoe.run.model_spec import ModelSpec
from polymoe.store.versioned import read_versioned, write_versioned

_FOLDER, _RECORD = "origin", "origin.json"


def matching_base(source: str, settings: ModelConfig, architecture: Any, model_folder: Path) -> Base | None:
    """For a full run from before bases were recorded, which may find another model in the place of its own."""
    with suppress(UserError, OSError, ValueError):
        base = Base.read(source)
        has_settings = any(path.name == "generation_config.json" for path in base.side_files)
        if describes(load_architecture(settings.model_copy(update={"path": source})), architecture) and (
            not has_settings or _generation_settings(source) == _generation_settings(str(model_folder))
        ):
            return base
    return None


def _generation_settings(source: str) -> dict[str, Any]:
    settings = GenerationConfig.from_pretrained(source).to_diff_dict()
    return {key: value for key, value in settings.items() if key != "transformers_version" and not key.startswith("_")}


def save_origin(model_folder: Path, spec: ModelSpec, tasks: Sequence[Task]) -> None:
    (folder := model_folder / _FOLDER).mkdir()
    record: dict[str, Any] = {"end_tokens": sorted({token for task in tasks for token in task.train.end_tokens})}
    if spec.settings.lora is None and not spec.settings.from_scratch:
        base = Base.read(source := str(spec.settings.path))
        for path in base.side_files:
            shutil.copyfile(path, folder / path.name)
        stored = [name for shard in base.shards.values() for name in shard]
        trained = StoredNames(build_skeleton(spec.architecture), stored).sources
        digests = tensor_digests(read_named(source, [name for name in stored if name not in trained]))
        record["base"] = {"shards": base.shards, "wide": base.wide, "digests": digests}
    write_versioned(folder / _RECORD, record)


def read_origin(model_folder: Path, tokenizer: Any) -> tuple[list[int], Base | None]:
    """The end tokens, and the base if the run has kept a description of it."""
    if not (folder := model_folder / _FOLDER).exists():
        return _usual_end_tokens(model_folder, tokenizer), None
    record = read_versioned(folder / _RECORD, "Restore it from a copy.")
    return record["end_tokens"], Base(side_files(str(folder)), **record["base"]) if "base" in record else None


def _usual_end_tokens(model_folder: Path, tokenizer: Any) -> list[int]:
    """For runs from before they were recorded."""
    tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        of_base = stop_tokens(read_json(model_folder / "generation_config.json"))
        with suppress(UserError):  # a run cannot have used a template that fails
            for name in ChatTemplate(tokenizer, "model.tokenizer", of_base).stops:
                ending = tokenizer.encode(name, add_special_tokens=False)
                tokens += ending if len(ending) == 1 else []
    return tokens
