"""Named tensors to and from PyTorch's distributed checkpoint format, with no code run on loading."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from polymoe.errors import UserError
from polymoe.store.checkpoints import Checkpoint, delete_advice

# The format's index is a pickle. These are all that an index of tensors is made of. BytesStorageMetadata is left out
# on purpose: PyTorch unpickles such entries without restriction.
_INDEX_PARTS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath  # where it was saved, perhaps on another system; never used
        if name not in _INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which polymoe does not load")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


@contextmanager
def _one_process() -> Iterator[None]:
    """PyTorch wraps errors for sending between ranks, and warns that there are none."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as wrapped:
            raise next(iter(wrapped.failures.values()))[0] from None


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    with _one_process():
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)


def load_tensors(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Fills the given tensors in place."""
    checkpoint.verify()
    reader = _Reader(checkpoint.path)
    try:
        reader.read_metadata()  # on its own, since `load` logs and retries when this fails
        with _one_process():
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{checkpoint.path}: cannot be loaded ({cause}). {delete_advice(checkpoint.path)}") from error
