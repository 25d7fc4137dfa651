"""Forms the process group of `--ray local`. Its ranks meet in a file, as a TCP store listens on all interfaces."""

import secrets
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig

_TorchBackend: Any = TorchConfig().backend_cls


@dataclass
class LocalTorchConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _LocalBackend


class _LocalBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: LocalTorchConfig) -> None:
        worker_group.execute(_join, backend_config, Path(backend_config.folder, secrets.token_hex(8)))


def _join(settings: LocalTorchConfig, file: Path) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    store, timeout = dist.FileStore(str(file), size), timedelta(seconds=settings.timeout_s)
    dist.init_process_group(settings.backend, store=store, rank=rank, world_size=size, timeout=timeout)
