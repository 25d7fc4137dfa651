"""Compiles the CPU kernel while the package is built. Elsewhere than on Linux x86-64, PyTorch's products run."""

import platform
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "polymoe/kernels/cpu"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        source = Path(self.root, "src", PACKAGE)
        compile_all = runpy.run_path(str(source / "build.py"))["compile_all"]
        if version == "editable":
            compile_all(source)
            return
        build_data["force_include"] |= {str(p): f"{PACKAGE}/{p.name}" for p in compile_all(Path(self._scratch.name))}
        build_data |= {"pure_python": False, "tag": "py3-none-manylinux2014_x86_64"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
