"""Turns `train.device` into a device that works, and says why where a GPU does not."""

import os
from pathlib import Path

import torch

from polymoe.errors import UserError

_DEVICE_FILES = Path("/dev")


def choose_device(asked: str) -> torch.device:
    """With several ranks, "cuda" is the device that the job has made current."""
    name = asked if asked != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name) + 1  # zeros alone may need no kernel
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        found = f"{name!r}, which auto chose," if asked == "auto" else repr(name)
        others = "'cpu'" if name.startswith("cuda") else "'auto'"
        others += " or another 'cuda:N'" if torch.cuda.device_count() > 1 else ""
        raise UserError(
            f"train.device: {found} is not available here ({_cause(error)}). Mend that, or use {others}."
        ) from None
    return probe.device


def unused_gpu_warning(asked: str) -> str | None:
    """Says so if `auto` takes the CPU only because a PyTorch that was built for CUDA cannot start it."""
    if asked != "auto" or torch.version.cuda is None or torch.cuda.is_available() or not _has_nvidia_gpu():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"Warning: this host has an NVIDIA GPU, but the job runs on the CPU, because PyTorch for CUDA "
            f"{torch.version.cuda} cannot use it ({_cause(error)}). Install a driver and a PyTorch that fit together, "
            "or set train.device=cpu."
        )
    return None


def _has_nvidia_gpu() -> bool:
    """One that the user has hidden does not count. PyTorch counts without CUDA, but not with a broken driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    return torch.cuda.device_count() > 0 or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _cause(error: Exception) -> str:
    """After the first line, PyTorch goes on to advice on debugging."""
    if isinstance(error, NotImplementedError):  # its text lists every backend that this build does have
        return "this PyTorch was built without it"
    return str(error).strip().partition("\n")[0][:400].rstrip(". ") or type(error).__name__
