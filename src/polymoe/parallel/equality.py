"""Gives ranks the first one's weights, without sending those that they have already."""

import ctypes
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from polymoe.ranks.collectives import Ranks


def make_equal(ranks: Ranks, tensors: Mapping[str, Tensor]) -> None:
    """Ranks have usually just read the same files. On the host, a broadcast would take all of that through gloo, and
    give each rank a private copy of the pages that they share. Between GPUs it is left to NCCL."""
    if ranks.size == 1:
        return
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        checksums = list(pool.map(_checksum, tensors.values()))
    by_rank = ranks.gather(checksums, "the checksums of the weights")
    for number, (name, tensor) in enumerate(tensors.items()):
        found = {own[number] for own in by_rank}
        if None in found or len(found) > 1:
            ranks.copy_first(tensor, f"the first rank's {name}")


def _checksum(tensor: Tensor) -> int | None:
    if not tensor.is_cpu or type(tensor) is not Tensor or tensor.layout != torch.strided:
        return None
    values = tensor.contiguous()
    # Not through NumPy, after which a tensor can never be resized.
    return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
