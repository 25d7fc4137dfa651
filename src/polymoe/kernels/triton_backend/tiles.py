"""Tile choices for each kind of GPU, and the launch that picks among them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from polymoe.kernels.devices import nvidia_generation
from polymoe.kernels.triton_backend import Rows
from polymoe.kernels.triton_backend.blocks import INTERPRETED

Grid = Callable[[dict[str, Any]], tuple[int, ...]]

_SMALLEST_SIDE = 16  # of `tl.dot`
_NARROW_SIDE = 32
_VECTOR_BYTES = 16
# Below this many rows for an average expert, a large tile would be mostly empty, and timing it would say little.
_FEW_ROWS = 64

# For each kind of launch: the kernel, its constants by name, and those that it takes after the arguments.
_compiled: dict[tuple[object, ...], tuple[Any, dict[str, Any], list[Any]]] = {}


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sides = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return sides | {"num_warps": self.warps, "num_stages": self.stages}


class TileSet(NamedTuple):
    """The first of each is used without tuning. Tiles over sorted rows all have one height, and so share one table."""

    project: tuple[Tile, ...]
    pull_back: tuple[Tile, ...]
    outer: tuple[Tile, ...]
    monitor: Tile  # these kernels add to their output, so they cannot be run on trial


# One wide tile that fills a multiprocessor, and narrower ones of which two fit and hide each other's epilogue.
HOPPER = TileSet(
    project=(Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3)),
    pull_back=(Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 4)),
    outer=(Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3)),
    monitor=Tile(128, 128, 64, 8, 3),
)
# Also for all other GPUs: the first choices fit the 99 KiB of the smaller ones, and tuning skips what does not.
AMPERE = TileSet(
    project=(Tile(128, 128, 32, 4, 4), Tile(128, 256, 32, 8, 4), Tile(128, 128, 64, 4, 3)),
    pull_back=(Tile(128, 128, 32, 8, 4), Tile(128, 128, 64, 8, 3)),
    outer=(Tile(128, 128, 32, 4, 4), Tile(128, 256, 32, 8, 4)),
    monitor=Tile(128, 128, 32, 8, 3),
)
FEW_ROWS = TileSet(
    project=(Tile(32, 128, 64, 4, 4),),
    pull_back=(Tile(32, 64, 64, 4, 4),),
    outer=(Tile(128, 128, 16, 8, 2),),
    monitor=Tile(64, 64, 32, 4, 2),
)
FP32 = TileSet(
    project=(Tile(64, 64, 16, 4, 3),),
    pull_back=(Tile(64, 64, 16, 8, 3),),
    outer=(Tile(64, 64, 16, 4, 3),),
    monitor=Tile(64, 64, 16, 8, 2),
)


def tile_set_for(like: Tensor, num_rows: int, num_experts: int) -> TileSet:
    if like.dtype == torch.float32:
        return FP32
    if num_rows < _FEW_ROWS * num_experts:
        return FEW_ROWS
    return HOPPER if nvidia_generation(like.device) == 9 else AMPERE


def side_for(size: int, largest: int) -> int:
    return min(max(1 << (size - 1).bit_length(), _SMALLEST_SIDE), largest)


@cache
def fitted(tiles: tuple[Tile, ...], m: int | None, n: int, k: int | None) -> tuple[Tile, ...]:
    """Shrinks the tiles to a small product. A narrow one, such as LoRA's, only waits for memory and is not tuned."""
    shrunk = [
        Tile(side_for(m or tile.m, tile.m), side_for(n, tile.n), side_for(k or tile.k, tile.k), *tile[3:])
        for tile in tiles
    ]
    if min(m or n, n) <= _NARROW_SIDE:
        return (shrunk[0]._replace(warps=4),)
    return tuple(dict.fromkeys(shrunk))


def for_outer_products(tiles: tuple[Tile, ...], m: int, n: int, *sides: Rows) -> tuple[Tile, ...]:
    """A gather inside the loop takes every other pipeline stage for its index, so the same buffers need more."""
    tiles = fitted(tiles, m, n, None)
    if not any(side.index_R is not None and _is_aligned(side.values) for side in sides):
        return tiles
    return tuple(tile._replace(stages=2 * tile.stages - 1) for tile in tiles)


def _is_aligned(rows: Tensor) -> bool:
    """Only then are its loads sure to be pipelined."""
    return all(
        size * rows.itemsize % _VECTOR_BYTES == 0 for size in (rows.storage_offset(), rows.stride(0), rows.shape[1])
    )


def launch(kernel: Any, grid: Grid, tiles: tuple[Tile, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the device of the first argument. Several tiles are timed once for each set of constants and dtypes.

    A step of a few thousand tokens waits for the host, and Triton takes several times as long to find a compiled kernel
    as to launch it. So each is remembered here, under all that Triton may have compiled it for.
    """
    tiles, gpu = tiles if _may_tune() else tiles[:1], arguments[0].get_device()
    key = (kernel.fn, gpu, tiles, *constants.items(), *map(_specialization, arguments)) if gpu >= 0 else ()
    with torch.cuda.device(gpu):
        if (known := _compiled.get(key)) is not None:
            compiled, options, rest = known
            compiled[(*grid(options), 1, 1)[:3]](*arguments, *rest)
            return
        options = tiles[0].options() if len(tiles) == 1 else {}
        runner = _tuned(kernel, tiles, tuple(constants)) if len(tiles) > 1 else kernel
        compiled = runner[grid](*arguments, **constants, **options)
    if gpu >= 0 and not INTERPRETED and torch.version.hip is None:  # for AMD's GPUs it also compiles by size
        options = constants | (runner.best_config.kwargs if len(tiles) > 1 else options)
        _compiled[key] = compiled, options, [options[name] for name in kernel.arg_names[len(arguments) :]]


def _specialization(argument: Any) -> object:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % _VECTOR_BYTES == 0
    if isinstance(argument, int):
        return argument == 1, argument % 16 == 0, argument.bit_length() < 32
    return type(argument)


def _may_tune() -> bool:
    """Timings differ from run to run, and tiles in their rounding."""
    return not INTERPRETED and not torch.are_deterministic_algorithms_enabled()


@cache
def _tuned(kernel: Any, tiles: tuple[Tile, ...], key: tuple[str, ...]) -> Any:
    configs = [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in tiles
    ]
    return triton.autotune(configs, key=list(key), cache_results=True)(kernel)
