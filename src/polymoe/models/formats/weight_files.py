"""The stored weights of a transformers checkpoint: which formats are accepted, and how they are read and written.

Whatever looks at a base's tensors gets them from `read_shards`. Only `from_pretrained` opens the files itself.
"""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from polymoe.errors import UserError
from polymoe.models.internals import blamed_on

WEIGHTS_SETTING = "transformers_weights"  # of a config: the file or index to load instead of the usual ones
_USUAL_WEIGHTS = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, f"{WEIGHTS_NAME}.index.json")
_PIECE_BYTES = 1 << 28
_DTYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


def require_readable_weights(config: dict[str, Any], place: str) -> None:
    """Refuses a format by what config.json says of it, before any weights are fetched."""
    for section in (config, config.get("text_config") or {}):
        if quantisation := section.get("quantization_config"):
            raise UserError(
                f"{place}: a quantised checkpoint ({quantisation.get('quant_method', 'quantization_config')}), which "
                "polymoe cannot train. Use the model's bf16 or fp32 weights."
            )


def read_shards(source: str) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Yields each file with its tensors as they are stored. They are memory-mapped, so only what is used is read."""
    with blamed_on(f"model.path: cannot load weights from {source}", "Restore them."):
        for path in weight_files(source):
            if path.suffix == ".safetensors":
                yield path, load_file(path)
            else:
                values = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                yield path, {name: value for name, value in values.items() if isinstance(value, Tensor)}


def read_in_pieces(source: str) -> Iterator[dict[str, Tensor]]:
    """Each piece has a mapping of its own, so that reading all values never keeps a whole file resident."""
    for path, shard in read_shards(source):
        ends = accumulate(tensor.nbytes for tensor in shard.values())
        for _, piece in groupby(zip(shard, ends, strict=True), lambda item: item[1] // _PIECE_BYTES):
            fresh = load_file(path) if path.suffix == ".safetensors" else shard
            yield {name: fresh[name] for name, _ in piece}


def read_weights(source: str) -> dict[str, Tensor]:
    return {name: tensor for _, shard in read_shards(source) for name, tensor in shard.items()}


def weight_files(source: str) -> list[Path]:
    """Finds the files that transformers would load from a folder or a hub name. There is at least one."""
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
    """safetensors' writer needs a file's tensors all at once, and one file may be the whole model."""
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
