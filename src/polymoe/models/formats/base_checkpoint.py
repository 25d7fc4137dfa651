"""The checkpoint that a run began with, and what else an export takes from outside the trained model.

Its side files are those beside the weights: configs, the tokenizer, the processor, the licence and the model card.
"""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, split_torch_state_dict_into_shards
from torch import Tensor
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_tokenizer
from polymoe.models.fingerprints import tensor_digests
from polymoe.models.formats.config_files import add_stop_tokens, read_json, write_json
from polymoe.models.formats.quantization import Scheme, WideView
from polymoe.models.formats.weight_files import StoredTensors
from polymoe.models.streaming import on_demand

# Side files are known by name, since a model's folder may also hold code, weights in other formats and a user's data.
_TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken", "chat_template.jinja", "chat_template.json"),
)
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_DOCUMENT_NAMES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY", "USAGE_POLICY", "README")
_DOCUMENTS = tuple(name + suffix for name in _DOCUMENT_NAMES for suffix in ("", "-MODEL", ".md", ".txt"))
_SIDE_FILES = (CONFIG_NAME, GENERATION_CONFIG_NAME, *_TOKENIZER_FILES, *_PROCESSOR_FILES, *_DOCUMENTS)


@dataclass(frozen=True)
class BaseCheckpoint:
    """It describes a checkpoint without holding the values of its tensors, and a quantised one as if it were wide."""

    side_files: list[Path]
    shards: dict[str, list[str]]  # the tensors in each file, which is named as a safetensors file
    in_fp32: list[str]  # those that a checkpoint in 16 bits keeps in fp32
    digests: dict[str, str] | None = None  # of those that do not train, if this was kept from the start of a run
    scheme: Scheme | None = None

    @classmethod
    def read(cls, source: str, scheme: Scheme | None = None) -> "BaseCheckpoint":
        tensors = WideView(stored := StoredTensors(source), scheme).shapes
        shards = {_safetensors_name(path): list(shard) for path, shard in stored.shards.items()}
        if scheme is not None:  # its own files would grow up to eightfold
            shards = split_torch_state_dict_into_shards(dict(sorted(tensors.items()))).filename_to_tensors
        in_fp32 = [name for name, tensor in tensors.items() if tensor.dtype == torch.float32]
        if 2 * sum(tensors[name].numel() for name in in_fp32) > sum(tensor.numel() for tensor in tensors.values()):
            in_fp32 = []
        return cls(side_files(source), shards, in_fp32, scheme=scheme)

    @property
    def names(self) -> list[str]:
        return [name for shard in self.shards.values() for name in shard]

    def config(self) -> dict[str, Any]:
        return next((read_json(path) for path in self.side_files if path.name == CONFIG_NAME), {})

    def tensors(self, source: str, names: Sequence[str]) -> dict[str, Tensor] | None:
        """Returns None unless `source` still has them all as they were. Read them through `materialize`."""
        with suppress(UserError, KeyError):
            view, tensors = WideView(StoredTensors(source), self.scheme), {}
            for name, weight in view.read(names, mapped=True):
                widen = partial(view.widened, weight, torch.float32)
                tensors[name] = weight if isinstance(weight, Tensor) else on_demand(view.shapes[name].float(), widen)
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
    is_packed: bool  # whether the experts were, in which case the model and its check are streamed

    def write_side_files(self, folder: Path, with_processor: bool) -> None:
        """The base's tokenizer files are kept if they give the run's tokenizer: saving it anew renames its class for
        this version of transformers, and leaves out the files that other programs read."""
        files = [] if self.base is None else self.base.side_files
        if _hold_tokenizer(files, self.tokenizer):
            _copy(folder, files, _TOKENIZER_FILES)
            if (templates := files[0].parent / "additional_chat_templates").is_dir():
                (folder / templates.name).mkdir()
                _copy(folder / templates.name, sorted(templates.iterdir()), ["*.jinja"])
        else:
            self.tokenizer.save_pretrained(folder)
        _copy(folder, files, (*_DOCUMENTS, *_PROCESSOR_FILES) if with_processor else _DOCUMENTS)
        # As JSON, since transformers refuses to save some settings that it loads.
        values = read_json(next((p for p in files if p.name == GENERATION_CONFIG_NAME), self.generation_config))
        add_stop_tokens(values, self.end_tokens)
        write_json(folder / GENERATION_CONFIG_NAME, values)


def side_files(source: str) -> list[Path]:
    """`source` is a folder or a hub name."""
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(str(cached_file(source, CONFIG_NAME))).parent
        with suppress(OSError):  # without a connection, the cache has what there is
            snapshot_download(source, revision=folder.name, allow_patterns=list(_SIDE_FILES))
    return sorted(path for path in folder.iterdir() if path.is_file() and _is_one_of(path, _SIDE_FILES))


def _hold_tokenizer(files: Sequence[Path], tokenizer: Any) -> bool:
    def behaviour(one: Any) -> tuple[object, ...]:
        rules = one.backend_tokenizer.to_str() if hasattr(one, "backend_tokenizer") else one.get_vocab()
        return rules, one.chat_template, one.special_tokens_map

    if files:
        with suppress(UserError):  # the base may have none
            return behaviour(load_tokenizer(ModelConfig(path=str(files[0].parent)))) == behaviour(tokenizer)
    return False


def _copy(folder: Path, files: Sequence[Path], patterns: Collection[str]) -> None:
    for path in (path for path in files if _is_one_of(path, patterns)):
        if path.name.endswith("config.json") and b'"auto_map"' in path.read_bytes():
            write_json(folder / path.name, read_json(path))
        else:
            shutil.copyfile(path, folder / path.name)


def _is_one_of(path: Path, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)
