"""The checkpoint that a run began with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.models.architecture import blamed_on
from polymoe.models.formats.config_files import read_json
from polymoe.models.formats.weight_files import read_tensors, side_files, tensor_digests, weight_files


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
            tensors = read_named(source, names)
            if self.digests is None or tensor_digests(tensors).items() <= self.digests.items():
                return tensors
        return None


def _read_shards(source: str) -> dict[str, dict[str, Tensor]]:
    with blamed_on(f"model.path: cannot load weights from {source}", "Restore them."):
        return {_safetensors_name(path): read_tensors(path) for path in weight_files(source)}


def read_named(source: str, names: Sequence[str]) -> dict[str, Tensor]:
    tensors = {name: tensor for shard in _read_shards(source).values() for name, tensor in shard.items()}
    return {name: tensors[name] for name in names}


def _safetensors_name(path: Path) -> str:
    return path.with_suffix(".safetensors").name.replace("pytorch_model", "model")
