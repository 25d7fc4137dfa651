"""Identifies a pretrained base: every byte of its weights, and its architecture."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from polymoe.models.architecture import blamed_on
from polymoe.models.checkpoint_files import bytes_of, read_tensors, weight_files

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
