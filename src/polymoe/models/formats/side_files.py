"""The files beside a checkpoint's weights: configs, the tokenizer, the processor, the licence and the model card."""

import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from polymoe.config import ModelConfig
from polymoe.errors import UserError
from polymoe.models.architecture import load_tokenizer
from polymoe.models.formats.config_files import read_json, write_json

# Side files are known by name, since a model's folder may also hold code, weights in other formats and a user's data.
_TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken", "chat_template.jinja", "chat_template.json"),
)
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_DOCUMENT_NAMES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY", "USAGE_POLICY", "README")
_DOCUMENTS = tuple(name + suffix for name in _DOCUMENT_NAMES for suffix in ("", "-MODEL", ".md", ".txt"))
_SIDE_FILES = (CONFIG_NAME, GENERATION_CONFIG_NAME, *_TOKENIZER_FILES, *_PROCESSOR_FILES, *_DOCUMENTS)


def side_files(source: str) -> list[Path]:
    """`source` is a folder or a hub name."""
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(str(cached_file(source, CONFIG_NAME))).parent
        with suppress(OSError):  # without a connection, the cache has what there is
            snapshot_download(source, revision=folder.name, allow_patterns=list(_SIDE_FILES))
    return sorted(path for path in folder.iterdir() if path.is_file() and _is_one_of(path, _SIDE_FILES))


def copy_side_files(folder: Path, files: Sequence[Path], tokenizer: Any, with_processor: bool) -> None:
    """The base's tokenizer files are kept if they give the run's tokenizer: saving it anew renames its class for
    this version of transformers, and leaves out the files that other programs read."""
    if _hold_tokenizer(files, tokenizer):
        _copy(folder, files, _TOKENIZER_FILES)
        if (templates := files[0].parent / "additional_chat_templates").is_dir():
            (folder / templates.name).mkdir()
            _copy(folder / templates.name, sorted(templates.iterdir()), ["*.jinja"])
    else:
        tokenizer.save_pretrained(folder)
    _copy(folder, files, (*_DOCUMENTS, *_PROCESSOR_FILES) if with_processor else _DOCUMENTS)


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


def _is_one_of(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)
