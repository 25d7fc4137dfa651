"""Compiles the kernel. The package's build runs this file by its path, so it imports nothing of polymoe."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

FOLDER = Path(__file__).parent
# Zig is a C compiler that pip can install, and it links for an old glibc on any machine.
ZIG = (sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-gnu.2.17", "-s")
_FLAGS = ("-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall", "-Wextra", "-Werror")


class InstructionSet(NamedTuple):
    title: str
    needs: tuple[str, ...]  # as `torch.cpu.get_capabilities` names them
    lanes: int
    in_bf16: bool
    cpu: str


_AVX2 = ("avx2", "fma3", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# The fastest comes first.
INSTRUCTION_SETS = {
    "avx512_bf16": InstructionSet("AVX-512 BF16", (*_AVX512, "avx512_bf16"), 16, True, "x86_64_v4+avx512bf16"),
    "avx512": InstructionSet("AVX-512", _AVX512, 16, False, "x86_64_v4"),
    "avx2": InstructionSet("AVX2", _AVX2, 8, False, "x86_64_v3"),
}


def library_path(name: str, folder: Path = FOLDER) -> Path:
    """The name has a digest of the source, so that a checkout never loads a library that it has outgrown."""
    source = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("csrc/*.[ch]")))
    return folder / f"{name}-{hashlib.sha256(source).hexdigest()[:8]}.so"


def compile_library(name: str, folder: Path, compiler: Sequence[str] | None = None) -> Path:
    """With a `compiler` that targets a lesser processor, the library emulates its instruction set."""
    chosen, path = INSTRUCTION_SETS[name], library_path(name, folder)
    compiler = compiler or (*ZIG, "-O2", f"-mcpu={chosen.cpu}", f"-mprefer-vector-width={32 * chosen.lanes}")
    shape = f"-DLANES={chosen.lanes}", f"-DPAIRS={int(chosen.in_bf16)}"
    with TemporaryDirectory() as cache:  # the home folder may be read-only
        variables = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
        subprocess.run([*compiler, *_FLAGS, *shape, FOLDER / "csrc/kernel.c", "-o", path], env=variables, check=True)
    return path


def compile_all(folder: Path) -> list[Path]:
    for outdated in folder.glob("*.so"):
        outdated.unlink()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(compile_library, folder=folder), INSTRUCTION_SETS))
