"""The stored tensors of a transformers checkpoint, and how they are read and written.

Whatever looks at a base's tensors gets them from `StoredTensors`. Only `from_pretrained` opens the files itself.
"""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from itertools import accumulate, groupby
from pathlib import Path

import torch
from safetensors import safe_open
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
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.float8_e8m0fnu: "F8_E8M0"},
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class StoredTensors:
    """Making this checks that each file is whole. `shards` and `shapes` have the tensors on the meta device."""

    def __init__(self, source: str) -> None:
        self.source = source
        with _reading(source):
            self.shards = {path: _shapes_in(path) for path in weight_files(source)}
        self.shapes = {name: like for shard in self.shards.values() for name, like in shard.items()}
        self._files = {name: path for path, shard in self.shards.items() for name in shard}

    def read(self, names: Iterable[str], mapped: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields them file by file. Of `mapped` ones, only what is used is read, and it stays resident while any tensor
        of that call and file lives. Linux refuses to map a file that is larger than the memory."""
        for path, own in groupby(sorted(names, key=self._files.__getitem__), self._files.__getitem__):
            if path.suffix != ".safetensors":
                tensors = _unpickle(path)
                yield from ((name, tensors[name]) for name in own)
                continue
            with _reading(path), safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
                yield from ((name, file.get_tensor(name)) for name in own)

    @contextmanager
    def reader(self) -> Iterator[Callable[[str], Tensor]]:
        """Yields a function that reads one tensor. Files stay open, since a header may list tens of thousands."""
        with ExitStack() as stack:

            @cache
            def getter(path: Path) -> Callable[[str], Tensor]:
                if path.suffix != ".safetensors":
                    return _unpickle(path).__getitem__
                return stack.enter_context(safe_open(path, "pt", backend="pread")).get_tensor

            def read(name: str) -> Tensor:
                with _reading(path := self._files[name]):
                    return getter(path)(name)

            yield read


def _shapes_in(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        return {name: tensor.to("meta") for name, tensor in _unpickle(path).items()}
    with _reading(path), safe_open(path, "pt", backend="pread") as file:
        entries = {name: file.get_slice(name) for name in file.offset_keys()}
        return {
            name: torch.empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device="meta")
            for name, entry in entries.items()
        }


def _unpickle(path: Path) -> dict[str, Tensor]:
    with _reading(path):
        values = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _reading(place: str | Path) -> AbstractContextManager[None]:
    fix = "A file may be cut short or damaged, so download or restore it."
    return blamed_on(f"model.path: cannot load weights from {place}", fix)


def read_in_pieces(source: str) -> Iterator[dict[str, Tensor]]:
    """Reading all values in this way never keeps a whole file resident."""
    stored = StoredTensors(source)
    ends = accumulate(like.nbytes for like in stored.shapes.values())
    for _, piece in groupby(zip(stored.shapes, ends, strict=True), lambda item: item[1] // _PIECE_BYTES):
        yield dict(stored.read(name for name, _ in piece))


def read_weights(source: str) -> dict[str, Tensor]:
    stored = StoredTensors(source)
    return dict(stored.read(stored.shapes, mapped=True))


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
            if Path(source).is_dir() and (absent := [shard for shard in shards if not _find(source, shard)]):
                raise UserError(f"model.path: {source} lacks {absent[0]}, which {name} lists. Download or restore it.")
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
