"""The files of a transformers checkpoint: finding, reading and writing them, and digests that identify a base."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from polymoe.errors import UserError
from polymoe.models.architecture import blamed_on

WEIGHTS_SETTING = "transformers_weights"  # of a config: the file or index to load instead of the usual ones
_USUAL_WEIGHTS = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, f"{WEIGHTS_NAME}.index.json")

# Side files are known by name, since a model's folder may also hold code, weights in other formats and a user's data.
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken", "chat_template.jinja", "chat_template.json"),
)
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_TERMS = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY", "USAGE_POLICY", "README")
PAPERS = tuple(name + suffix for name in _TERMS for suffix in ("", "-MODEL", ".md", ".txt"))
_SIDE_FILES = (CONFIG_NAME, "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES, *PAPERS)

_DTYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


def is_one_of(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def side_files(source: str) -> list[Path]:
    """Of a folder or a hub name: the configs, the tokenizer's and processor's files, the licence and the model card."""
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(str(cached_file(source, CONFIG_NAME))).parent
        with suppress(OSError):  # without a connection, the cache has what there is
            snapshot_download(source, revision=folder.name, allow_patterns=list(_SIDE_FILES))
    return sorted(path for path in folder.iterdir() if path.is_file() and is_one_of(path, _SIDE_FILES))


def weight_files(source: str) -> list[Path]:
    """Those that transformers would load from a folder or a hub name. There is at least one."""
    named = json.loads(Path(str(cached_file(source, CONFIG_NAME))).read_bytes()).get(WEIGHTS_SETTING)
    names = [named] if named else _USUAL_WEIGHTS
    for name in names:
        if (found := _find(source, name)) is None:
            continue
        if not name.endswith(".index.json"):
            return [Path(found)]
        if shards := sorted(set(json.loads(Path(found).read_bytes())["weight_map"].values())):
            return [Path(str(cached_file(source, shard))) for shard in shards]
    raise UserError(f"model.path: {source} has no weights in {' or '.join(names)}. Give a whole model's folder.")


def _find(source: str, name: str) -> str | None:
    try:
        return cached_file(source, name)
    except OSError:
        return None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Mapped, so that only what is used is read."""
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def write_weights(folder: Path, shards: Mapping[str, Mapping[str, Tensor]], values: Callable[[str], Tensor]) -> None:
    """`shards` has each file's tensors on the meta device. `values` is asked for one at a time, in that order."""
    for name, shard in shards.items():
        _write_shard(folder / name, shard, values)
    if list(shards) != [SAFE_WEIGHTS_NAME]:
        index = {
            "metadata": {"total_size": sum(like.nbytes for shard in shards.values() for like in shard.values())},
            "weight_map": {key: name for name, shard in shards.items() for key in shard},
        }
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")


def _write_shard(path: Path, shard: Mapping[str, Tensor], values: Callable[[str], Tensor]) -> None:
    """safetensors' own writer needs a file's tensors all at once, and one file may be the whole model."""
    keys = sorted(shard, key=lambda key: -shard[key].itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key in keys:
        like = shard[key]
        span = [start, start := start + like.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            file.write(bytes_of(values(key).to(shard[key].dtype)))


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


# These say where a config came from, or are set by polymoe whatever the file says.
_NO_PART_OF_THE_MODEL = ("transformers_version", "architectures", "dtype", "torch_dtype", "use_cache")


def weights_digest(source: str) -> str:
    """Of the tensors as they are stored, so it depends neither on a run's precision and ranks, nor on the shards."""
    digests: dict[str, str] = {}
    with blamed_on(f"model.path: cannot load weights from {source}", "Restore them."):
        for path in weight_files(source):
            digests |= tensor_digests(read_tensors(path))
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def tensor_digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(tensors, pool.map(_tensor_digest, tensors.values()), strict=True))


def _tensor_digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(bytes_of(tensor)).hexdigest()}"


def architecture_values(architecture: Any) -> dict[str, Any]:
    return json.loads(architecture.to_json_string(use_diff=False))


def architecture_changes(old: Any, new: Any, all_keys: bool, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Without `all_keys`, only those that both have: each release of transformers adds and drops some."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys() if all_keys else old.keys() & new.keys()):
            if not name.startswith("_") and name not in _NO_PART_OF_THE_MODEL:
                yield from architecture_changes(old.get(name), new.get(name), all_keys, f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new
