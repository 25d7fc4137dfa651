import pytest
import torch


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
