"""Named tensors to and from PyTorch's distributed checkpoint format, with no code run on loading."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from polymoe.errors import UserError
from polymoe.nn.local_experts import LocalExperts
from polymoe.parallel.gradients import is_sharded, local_part
from polymoe.ranks.collectives import LostRank, Ranks
from polymoe.ranks.failures import naming_lost_ranks
from polymoe.store.checkpoints import Checkpoint, checksums, delete_advice
from polymoe.store.files import naming_full_disk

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


class _Writer(dcp.FileSystemWriter):
    """Fills the hooks of `async_save` with what polymoe adds: one copy of each value, checksums and a commit."""

    def __init__(self, folder: Path, ranks: Ranks, commit: Callable[[dict[str, int]], None]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or else it would use a GPU's streams
        self._folder, self._ranks, self._commit = folder, ranks, commit

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """PyTorch's own staging would copy a replicated weight on every rank."""
        return _snapshot(state_dict, self._ranks)

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank adds the checksum of its own file, which its host still has in memory, to its results."""
        with naming_full_disk(self._folder.parent):  # here, since an error loses its cause on its way between ranks
            (written := super().write_data(*args, **kwargs)).wait()
        own = checksums(self._folder.glob(f"__{self._ranks.rank}_*"))
        return written.then(lambda done: (done.value(), own))

    def finish(self, metadata: dcp.Metadata, results: list[Any]) -> None:
        """Runs on rank 0, while the others wait for its outcome."""
        with naming_full_disk(self._folder.parent):
            super().finish(metadata, [written for written, _ in results])
            self._commit({name: value for _, part in results for name, value in part.items()})


class _SharePlanner(dcp.DefaultLoadPlanner):
    """Fills plain tensors that are to hold only some of the stored experts."""

    def __init__(self, shares: Mapping[str, LocalExperts]) -> None:
        super().__init__()
        self._shares = shares

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, tensor in self.state_dict.items():
            stored, offsets, size = self.metadata.state_dict_metadata.get(name), [0] * tensor.ndim, list(tensor.shape)
            if name in self._shares:
                offsets[0], _, size[0] = self._shares[name]
            if not isinstance(stored, dcp.TensorStorageMetadata) or list(stored.size) != size:
                raise ValueError(f"it has no {name} of shape {size}")
            part = dcp.ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
            items += create_read_items_for_chunk_list(name, stored, [part])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn]


def _expect_no_group() -> None:
    """PyTorch warns of that even when it is told. `catch_warnings` would not do, since saving has its own thread."""
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")


@contextmanager
def _unwrapping_errors(rank: int = 0) -> Iterator[None]:
    """PyTorch wraps errors for sending between ranks."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        if rank in wrapped.failures:
            raise wrapped.failures[rank][0] from None
        other, (error, _) = min(wrapped.failures.items())
        if isinstance(error, UserError):  # any rank may be the first to end, so all give the same message
            raise error from None
        raise LostRank(f"Rank {other} failed to write its part of a checkpoint: {error!r}") from None


def _snapshot(tensors: dict[str, Tensor], world: Ranks) -> dict[str, Tensor]:
    """Copies the tensors to host memory. Of the ranks that hold the same values, only one takes them."""
    pieces = {(name, _piece(tensor)): local_part(tensor).nbytes for name, tensor in tensors.items()}
    holders = defaultdict[tuple[str, tuple[int, ...]], list[int]](list)
    sizes = world.gather(pieces, "the list of tensors for a checkpoint")
    for rank, held in enumerate(sizes):
        for piece in held:
            holders[piece].append(rank)
    loads, own = [0] * world.size, {}
    for piece, ranks in holders.items():
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += sizes[writer][piece]
        if writer == world.rank:
            own[piece[0]] = tensors[piece[0]].to("cpu", copy=True)
    return own


def _piece(tensor: Any) -> tuple[int, ...]:
    """Says which part of the whole tensor this rank has."""
    if not is_sharded(tensor):
        return ()
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return tuple(place for place, placement in places if not placement.is_replicate())


def start_saving(
    tensors: dict[str, Tensor], folder: Path, ranks: Ranks, commit: Callable[[dict[str, int]], None]
) -> Future[Any]:
    """Returns once the tensors are copied. When all ranks have written theirs, rank 0 calls `commit` with the files'
    checksums, still in the background."""
    _expect_no_group()
    writer = _Writer(folder, ranks, commit)
    options: dict[str, Any] = {"process_group": ranks.group, "no_dist": ranks.size == 1}
    return cast(Future[Any], dcp.async_save(tensors, storage_writer=writer, async_stager=writer, **options))


def finish_saving(saving: Future[Any], ranks: Ranks) -> None:
    """Waits for the write, and raises what it has raised on any rank."""
    with naming_lost_ranks("the other ranks' parts of a checkpoint"), _unwrapping_errors(ranks.rank):
        saving.result()


def stored_shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
    with _naming_damage(checkpoint):
        entries = _Reader(checkpoint.path).read_metadata().state_dict_metadata
    return {name: entry.size for name, entry in entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}


def load_tensors(
    tensors: dict[str, Tensor], checkpoint: Checkpoint, shares: Mapping[str, LocalExperts] | None = None
) -> None:
    """Fills the given tensors in place, without the other ranks. `shares` names plain ones that are part of a stack."""
    reader = _Reader(checkpoint.path)
    with _naming_damage(checkpoint):
        reader.read_metadata()  # on its own, since `load` logs and retries when this fails
        _expect_no_group()
        with _unwrapping_errors():
            dcp.load(tensors, storage_reader=reader, planner=_SharePlanner(shares) if shares else None, no_dist=True)


@contextmanager
def _naming_damage(checkpoint: Checkpoint) -> Iterator[None]:
    checkpoint.verify()
    try:
        yield
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{checkpoint.path}: cannot be loaded ({cause}). {delete_advice(checkpoint.path)}") from error
