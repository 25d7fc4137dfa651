"""Writes a trained model as its base checkpoint with other weights, and the side files of any export."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_tokenizer
from polymoe.models.formats.base_checkpoint import Base
from polymoe.models.formats.config_files import add_stop_tokens, read_json, write_json
from polymoe.models.formats.stored_names import StoredNames, usual_tensors
from polymoe.models.formats.weight_files import PAPERS, PROCESSOR_FILES, TOKENIZER_FILES, is_one_of, write_weights

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Layout:
    """Which tensor goes into which file, and where its values come from."""

    shards: dict[str, list[str]]
    names: StoredNames
    untouched: Mapping[str, Tensor] = field(default_factory=dict)  # the base's, where the model has no such weight
    wide: Collection[str] = ()

    @classmethod
    def usual(cls, module: Any) -> "Layout":
        tensors = usual_tensors(module, _unique_tensors(module))
        shards = split_torch_state_dict_into_shards(tensors).filename_to_tensors
        return cls(shards, StoredNames(module, tensors))

    @classmethod
    def like(cls, base: Base, names: StoredNames, untouched: Mapping[str, Tensor], module: Any) -> "Layout":
        kept = names.sources.keys() | untouched.keys()
        shards = {file: own for file, stored in base.shards.items() if (own := [key for key in stored if key in kept])}
        # A family may let its checkpoints leave a weight out, which a run can then train.
        state = module.state_dict(keep_vars=True)
        stored = {id(state[weight]) for source in names.sources.values() for weight in source.weights}
        if absent := {key: t for key, t in _unique_tensors(module).items() if id(state[key]) not in stored}:
            shards[max(shards)] += usual_tensors(module, absent)
            names = StoredNames(module, [key for shard in shards.values() for key in shard])
        return cls(shards, names, untouched, base.wide)

    def wide_weights(self) -> set[str]:
        sources = self.names.sources
        return {weight for key in self.wide if key in sources for weight in sources[key].weights}

    def write(self, folder: Path, module: Any, dtypes: Mapping[str, torch.dtype], dtype: torch.dtype) -> None:
        """`dtypes` has one for each tensor of the model, and `dtype` is for the others."""
        state, sources = module.state_dict(), self.names.sources
        shapes = {name: torch.empty_like(tensor, device="meta", dtype=dtypes[name]) for name, tensor in state.items()}

        def like(key: str) -> Tensor:
            if key in sources:
                return self.names.tensor(key, shapes)
            tensor = self.untouched[key]
            is_wide = key in self.wide or needs_fp32(module, key)
            own = tensor.dtype if not tensor.is_floating_point() else torch.float32 if is_wide else dtype
            return torch.empty_like(tensor, device="meta", dtype=own)

        def by_weight(key: str) -> tuple[str, ...]:
            return sources[key].weights if key in sources else (key,)

        shards = {file: {key: like(key) for key in sorted(keys, key=by_weight)} for file, keys in self.shards.items()}
        write_weights(
            folder, shards, lambda key: self.names.tensor(key, state) if key in sources else self.untouched[key]
        )


def _unique_tensors(module: Any) -> dict[str, Tensor]:
    """On the meta device, and a tied weight once."""
    state = module.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: t.detach().to("meta") for name, t in state.items() if first[id(t)] == name}


def needs_fp32(module: Any, name: str) -> bool:
    return any(part in name for part in module._keep_in_fp32_modules_strict or ())


def copy_side_files(folder: Path, files: Sequence[Path], patterns: Collection[str]) -> None:
    for path in (path for path in files if is_one_of(path, patterns)):
        if path.name.endswith("config.json") and b'"auto_map"' in path.read_bytes():
            write_json(folder / path.name, read_json(path))
        else:
            shutil.copyfile(path, folder / path.name)


def write_side_files(folder: Path, files: Sequence[Path], tokenizer: Any, with_processor: bool) -> None:
    """The base's own tokenizer files are kept if they give the run's tokenizer: saving it anew renames its class for
    this version of transformers, and leaves out the files that other programs read."""
    if _is_in(files, tokenizer):
        copy_side_files(folder, files, TOKENIZER_FILES)
        if (templates := files[0].parent / "additional_chat_templates").is_dir():
            (folder / templates.name).mkdir()
            copy_side_files(folder / templates.name, sorted(templates.iterdir()), ["*.jinja"])
    else:
        tokenizer.save_pretrained(folder)
    copy_side_files(folder, files, (*PAPERS, *PROCESSOR_FILES) if with_processor else PAPERS)


def _is_in(files: Sequence[Path], tokenizer: Any) -> bool:
    def behaviour(one: Any) -> tuple[object, ...]:
        rules = one.backend_tokenizer.to_str() if hasattr(one, "backend_tokenizer") else one.get_vocab()
        return rules, one.chat_template, one.special_tokens_map

    if files:
        with suppress(UserError):  # the base may have none
            return behaviour(load_tokenizer(ModelConfig(path=str(files[0].parent)))) == behaviour(tokenizer)
    return False


def write_generation_config(folder: Path, files: Sequence[Path], of_run: Path, end_tokens: Collection[int]) -> None:
    """As JSON, since transformers refuses to save some settings that it loads."""
    settings = read_json(next((path for path in files if path.name == GENERATION_CONFIG), of_run / GENERATION_CONFIG))
    add_stop_tokens(settings, end_tokens)
    write_json(folder / GENERATION_CONFIG, settings)
