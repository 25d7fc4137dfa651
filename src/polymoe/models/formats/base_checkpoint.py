"""The checkpoint that a run began with, and what else an export takes from outside the trained model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.fingerprints import tensor_digests
from polymoe.models.formats.config_files import add_stop_tokens, read_json, write_json
from polymoe.models.formats.side_files import copy_side_files, side_files
from polymoe.models.formats.weight_files import read_shards, read_weights


@dataclass(frozen=True)
class BaseCheckpoint:
    """It describes a checkpoint without holding the values of its tensors."""

    side_files: list[Path]
    shards: dict[str, list[str]]  # the tensors in each file, which is named as a safetensors file
    in_fp32: list[str]  # those that a checkpoint in 16 bits keeps in fp32
    digests: dict[str, str] | None = None  # of those that do not train, if this was kept from the start of a run

    @classmethod
    def read(cls, source: str) -> "BaseCheckpoint":
        shards = {_safetensors_name(path): shard for path, shard in read_shards(source)}
        tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
        in_fp32 = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
        if 2 * sum(tensors[name].numel() for name in in_fp32) > sum(tensor.numel() for tensor in tensors.values()):
            in_fp32 = []
        return cls(side_files(source), {name: list(shard) for name, shard in shards.items()}, in_fp32)

    @property
    def names(self) -> list[str]:
        return [name for shard in self.shards.values() for name in shard]

    def config(self) -> dict[str, Any]:
        return next((read_json(path) for path in self.side_files if path.name == CONFIG_NAME), {})

    def tensors(self, source: str, names: Sequence[str]) -> dict[str, Tensor] | None:
        """Returns None unless `source` still has them all as they were."""
        with suppress(UserError, KeyError):
            stored = read_weights(source)
            tensors = {name: stored[name] for name in names}
            if self.digests is None or tensor_digests(tensors).items() <= self.digests.items():
                return tensors
        return None


def _safetensors_name(path: Path) -> str:
    return path.with_suffix(".safetensors").name.replace("pytorch_model", "model")


@dataclass(frozen=True)
class RunOrigin:
    """It is what a run tells an export besides the trained model."""

    settings: ModelConfig
    base: BaseCheckpoint | None  # None if the model began with random weights, or nothing is known of its base
    base_path: str | None  # where the base is now
    tokenizer: Any
    end_tokens: list[int]  # those that end the run's answers and documents
    generation_config: Path  # the run's, for a base that has none

    def write_side_files(self, folder: Path, with_processor: bool) -> None:
        files = [] if self.base is None else self.base.side_files
        copy_side_files(folder, files, self.tokenizer, with_processor)
        # As JSON, since transformers refuses to save some settings that it loads.
        values = read_json(next((p for p in files if p.name == GENERATION_CONFIG_NAME), self.generation_config))
        add_stop_tokens(values, self.end_tokens)
        write_json(folder / GENERATION_CONFIG_NAME, values)
