import os

import pytest
import torch

from polymoe.kernels import linear
from polymoe.kernels.cpu import fallback, library
from tests.kernels import instruction_sets


@pytest.fixture
def nan_buffers():
    """In deterministic mode, PyTorch fills every fresh tensor with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def use_tiles(monkeypatch):
    """Sets the Triton backend's choices, whatever the call. By default they are so small that any size has several."""
    from polymoe.kernels.triton_backend import tiles

    def use(choices=None):
        tile = tiles.Tile(16, 32, 16, 4, 2)
        small = tiles.TileSet((tile,), (tile,), (tile,), tile._replace(n=16))
        monkeypatch.setattr(tiles, "tile_set_for", lambda *_: choices or small)

    return use


@pytest.fixture(scope="module", params=[*instruction_sets.COMPILED, *instruction_sets.FALLBACKS])
def dtypes(request, tmp_path_factory):
    """Puts the CPU backend on one instruction set and two threads, and gives the dtypes that it computes in."""
    name, folder, threads = request.param, tmp_path_factory.getbasetemp(), torch.get_num_threads()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    kernel = instruction_sets.load(name, folder) if name in instruction_sets.COMPILED else None
    is_bf16 = name.endswith("bf16")
    served = [torch.bfloat16] if is_bf16 else [torch.float32, torch.bfloat16, torch.float16]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "library_for", lambda dtype: kernel if dtype in served else None)
        patch.setattr(fallback, "has_fast_bf16", lambda _: is_bf16)
        patch.setattr(linear, "_LEAST_WORK", 0)
        torch.set_num_threads(2)
        yield served
    torch.set_num_threads(threads)
