"""Every way in which the CPU backend can compute. What this processor lacks is emulated: the same source, with the same
vectors and tiles, is compiled for AVX2, and the one bf16 instruction is spelled out."""

import os
import sys

import pytest
import torch
from filelock import FileLock

from polymoe.kernels.cpu import build, library

# `make test-sanitized` sets this, and loads the sanitizer's runtime into Python.
IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
_SANITIZED = ("gcc", "-O1", "-g", "-fsanitize=address", "-march=x86-64-v3", "-Wno-psabi")
_EMULATED = (*build.ZIG, "-O1", "-mcpu=x86_64_v3", "-Wno-psabi")

COMPILED = list(build.INSTRUCTION_SETS)
FALLBACKS = ["PyTorch", "PyTorch in bf16"]


def can_run(name):
    return sys.platform == "linux" and all(map(torch.cpu.get_capabilities().get, build.INSTRUCTION_SETS[name].needs))


def load(name, folder):
    """The installed library must be there, if this processor can run it."""
    if not can_run("avx2"):
        pytest.skip("needs Linux and AVX2")
    if can_run(name) and not IS_SANITIZED:
        return library.Library(name, build.library_path(name))
    with FileLock(folder / f"{name}.lock"):
        if not build.library_path(name, folder).exists():
            build.compile_library(name, folder, _SANITIZED if IS_SANITIZED else _EMULATED)
    return library.Library(name, build.library_path(name, folder))
