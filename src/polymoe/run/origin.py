"""What an export must know of a run besides its weights: the tokens that end its answers, and its base's files.

A run keeps this in `model/origin`. A full run also keeps the base's side files there, so that it needs no base later.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from polymoe.config import ModelConfig
from polymoe.data import Task
from polymoe.data.chat import ChatTemplate
from polymoe.errors import UserError
from polymoe.models.architecture import blamed_on, build_skeleton, load_architecture
from polymoe.models.base_digest import tensor_digests
from polymoe.models.checkpoint_files import read_tensors, side_files, weight_files
from polymoe.models.export_configs import describes, read_json, stop_tokens
from polymoe.models.stored_names import StoredNames
from polymoe.run.setup import Blueprint
from polymoe.store.files import read_versioned, write_versioned

_FOLDER, _RECORD = "origin", "origin.json"


@dataclass(frozen=True)
class Base:
    """A checkpoint without the values of its tensors."""

    side_files: list[Path]
    shards: dict[str, list[str]]  # the tensors in each file, which is named as a safetensors file
    wide: list[str]  # those that a checkpoint in 16 bits keeps in fp32
    digests: dict[str, str] | None = None  # of those that do not train, if this was kept from the start of a run

    @classmethod
    def read(cls, source: str) -> "Base":
        shards = _read_shards(source)
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        wide = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
        if 2 * sum(tensors[name].numel() for name in wide) > sum(tensor.numel() for tensor in tensors.values()):
            wide = []
        return cls(side_files(source), {name: list(shard) for name, shard in shards.items()}, wide)

    def config(self) -> dict[str, Any]:
        return next((read_json(path) for path in self.side_files if path.name == "config.json"), {})

    def tensors(self, source: str, names: Sequence[str]) -> dict[str, Tensor] | None:
        """None unless `source` still has them all as they were."""
        with suppress(UserError, KeyError):
            tensors = _read_named(source, names)
            if self.digests is None or tensor_digests(tensors).items() <= self.digests.items():
                return tensors
        return None


def _read_shards(source: str) -> dict[str, dict[str, Tensor]]:
    with blamed_on(f"model.path: cannot load weights from {source}", "Restore them."):
        return {_safetensors_name(path): read_tensors(path) for path in weight_files(source)}


def _read_named(source: str, names: Sequence[str]) -> dict[str, Tensor]:
    tensors = {name: tensor for shard in _read_shards(source).values() for name, tensor in shard.items()}
    return {name: tensors[name] for name in names}


def _safetensors_name(path: Path) -> str:
    return path.with_suffix(".safetensors").name.replace("pytorch_model", "model")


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


def save_origin(model_folder: Path, blueprint: Blueprint, tasks: Sequence[Task]) -> None:
    (folder := model_folder / _FOLDER).mkdir()
    record: dict[str, Any] = {"end_tokens": sorted({token for task in tasks for token in task.train.end_tokens})}
    if blueprint.settings.lora is None and not blueprint.settings.from_scratch:
        base = Base.read(source := str(blueprint.settings.path))
        for path in base.side_files:
            shutil.copyfile(path, folder / path.name)
        stored = [name for shard in base.shards.values() for name in shard]
        trained = StoredNames(build_skeleton(blueprint.architecture), stored).sources
        digests = tensor_digests(_read_named(source, [name for name in stored if name not in trained]))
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
