"""Compiles the kernel. The package's build runs this file by its path, so it imports nothing of polymoe."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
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
    return folder / f"lib{name}.so"


def compile_library(name: str, folder: Path = FOLDER, compiler: Sequence[str] | None = None) -> Path:
    """With a `compiler` that targets a lesser processor, the library emulates its instruction set."""
    chosen, path = INSTRUCTION_SETS[name], library_path(name, folder)
    compiler = compiler or (*ZIG, "-O2", f"-mcpu={chosen.cpu}", f"-mprefer-vector-width={32 * chosen.lanes}")
    shape = f"-DLANES={chosen.lanes}", f"-DPAIRS={int(chosen.in_bf16)}"
    subprocess.run([*compiler, *_FLAGS, *shape, FOLDER / "csrc/kernel.c", "-o", path], check=True)
    return path
