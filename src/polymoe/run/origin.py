"""What an export must know of a run besides its weights: the tokens that end its answers, and its base's files.

A run keeps this in `model/origin`. A full run also keeps the base's side files there, so that it needs no base later.
"""

import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymoe.data import Task
from polymoe.data.chat import ChatTemplate
from polymoe.errors import UserError
from polymoe.models.checkpoint_files import bytes_of, read_tensors, side_files, weight_files
from polymoe.models.export_configs import read_json, stop_tokens
from polymoe.run.setup import Blueprint
from polymoe.store.files import read_versioned, write_versioned

_FOLDER, _RECORD = "origin", "origin.json"
_SAMPLED_VALUES = 64


@dataclass(frozen=True)
class Base:
    """A checkpoint without the values of its tensors."""

    side_files: list[Path]
    shards: dict[str, list[str]]  # the tensors in each file, which is named as a safetensors file
    wide: list[str]  # those that a checkpoint in 16 bits keeps in fp32
    checksum: int  # of the start of each tensor

    @classmethod
    def read(cls, source: str) -> "Base":
        shards = {_safetensors_name(path): read_tensors(path) for path in weight_files(source)}
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        wide = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
        if 2 * sum(tensors[name].numel() for name in wide) > sum(tensor.numel() for tensor in tensors.values()):
            wide = []
        return cls(side_files(source), {name: list(shard) for name, shard in shards.items()}, wide, _checksum(tensors))

    @classmethod
    def find(cls, source: str) -> "Base | None":
        with suppress(OSError):
            if weight_files(source) and (base := cls.read(source)).config():
                return base
        return None

    def config(self) -> dict[str, Any]:
        return next((read_json(path) for path in self.side_files if path.name == "config.json"), {})

    def tensors(self, source: str) -> dict[str, Tensor] | None:
        """None unless `source` still is this checkpoint."""
        tensors = {name: tensor for path in weight_files(source) for name, tensor in read_tensors(path).items()}
        return tensors if tensors and _checksum(tensors) == self.checksum else None


def _safetensors_name(path: Path) -> str:
    return path.with_suffix(".safetensors").name.replace("pytorch_model", "model")


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        start = bytes_of(tensors[name].flatten()[:_SAMPLED_VALUES])
        checksum = zlib.crc32(start, zlib.crc32(name.encode(), checksum))
    return checksum


def save_origin(model_folder: Path, blueprint: Blueprint, tasks: Sequence[Task]) -> None:
    (folder := model_folder / _FOLDER).mkdir()
    record: dict[str, Any] = {"end_tokens": sorted({token for task in tasks for token in task.train.end_tokens})}
    if blueprint.settings.lora is None and not blueprint.settings.from_scratch:
        base = Base.read(str(blueprint.settings.path))
        for path in base.side_files:
            shutil.copyfile(path, folder / path.name)
        record["base"] = {"shards": base.shards, "wide": base.wide, "checksum": base.checksum}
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
