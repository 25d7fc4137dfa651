"""Tells whether a base model is still the one that a run began with. Checkpoints store these values."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.models.formats.weight_files import bytes_of, read_in_pieces, read_weights
from polymoe.models.upcycling import polymoe_layers
from polymoe.nn.local_experts import LocalExperts, local_experts, split_weights
from polymoe.ranks.collectives import Ranks

_FINGERPRINT_SAMPLES = 256
_FIRST_VALUES = 64
# These say where a config came from, or are set by polymoe whatever the file says.
_NO_PART_OF_THE_MODEL = ("transformers_version", "architectures", "dtype", "torch_dtype", "use_cache")


def weights_digest(source: str) -> str:
    """Hashes the tensors as they are stored, so neither a run's precision and ranks nor the shards matter."""
    digests = {name: digest for piece in read_in_pieces(source) for name, digest in tensor_digests(piece).items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def weights_sample(source: str) -> int | None:
    """Sums only the start of each tensor, which tells models apart. It is None if there are no weights to read."""
    try:
        tensors = read_weights(source)
    except UserError:
        return None
    starts = (bytes_of(tensors[name].flatten()[:_FIRST_VALUES]) for name in sorted(tensors))
    return zlib.crc32(b"".join(starts)) if tensors else None


def tensor_digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(tensors, pool.map(_tensor_digest, tensors.values()), strict=True))


def _tensor_digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(bytes_of(tensor)).hexdigest()}"


def frozen_fingerprint(module: torch.nn.Module) -> str:
    """Identifies the base under a set of adapters by samples of each weight, the same in fp32 and bf16 and however
    the experts are split. Take it before sharding, on all ranks together."""
    digest = hashlib.sha256()
    # Upcycling rescales these, which rounds differently in bf16.
    rescaled = {
        w for layer in polymoe_layers(module).values() for name, w in layer.named_parameters() if "down" in name
    }
    split = {
        w: local for part in module.modules() if (local := local_experts(part)) for w in split_weights(part).values()
    }
    for parameter in module.parameters():
        if not parameter.requires_grad and parameter not in rescaled:
            first, size, total = split.get(parameter, LocalExperts(0, 1, 1))
            stride = parameter.numel() * total // size // _FINGERPRINT_SAMPLES + 1
            samples = parameter.flatten()[-(parameter.numel() * first // size) % stride :: stride]
            data = samples.bfloat16().float().cpu().numpy().tobytes()
            ranks = Ranks.world() if size < total else Ranks()
            digest.update(b"".join(ranks.gather(data, "the base's fingerprint")[: total // size]))
    return digest.hexdigest()


def architecture_values(architecture: Any) -> dict[str, Any]:
    return json.loads(architecture.to_json_string(use_diff=False))


def architecture_changes(old: Any, new: Any, all_keys: bool, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Without `all_keys` it compares only the keys that both have, since transformers' releases add and drop some."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted(old.keys() | new.keys() if all_keys else old.keys() & new.keys()):
            if not name.startswith("_") and name not in _NO_PART_OF_THE_MODEL:
                yield from architecture_changes(old.get(name), new.get(name), all_keys, f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new
