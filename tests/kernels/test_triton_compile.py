"""The kernels as a GPU would get them, compiled without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.cases import needs_triton

pytestmark = needs_triton

SHARED_KIB = {80: 163, 90: 227}
SMALLEST_SHARED_KIB = 99  # sm86 and sm89, which take the tiles of sm80
PRODUCTS = {"_project_kernel", "_outer_kernel", "_pairs_kernel", "_fold_kernel"}
SCENES = ["plain", "inference", "transposed", "lora", "narrow", "awkward", "few_rows", "activations", "fp32"]


def compile_for(capability, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", str(capability), *arguments]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert kernels
    return kernels


def check(kernel, capability):
    scene, tile, constants = kernel["scene"], kernel["tile"], kernel["constants"]
    limit = SMALLEST_SHARED_KIB if capability == 80 and kernel["is_first"] else SHARED_KIB[capability]
    assert kernel["shared"] <= 1024 * limit, kernel
    assert not kernel["atomics"], kernel
    if kernel["kernel"] not in PRODUCTS or scene == "awkward":  # odd widths cannot be loaded in vectors
        return
    assert not kernel["spilled"], kernel
    is_one_step = kernel["kernel"] == "_project_kernel" and constants["IN"] <= tile[2]  # with nothing to overlap
    assert kernel["async_copies"] or is_one_step, kernel
    assert (kernel["wgmma"] or kernel["mma"]) == (scene != "fp32"), kernel
    if min(constants["OUT"], constants["IN"]) >= 128:
        assert kernel["narrow_accesses"] <= 1, kernel  # a bias
        assert kernel["wgmma"] == (capability == 90 and tile[0] >= 64 and scene != "fp32"), kernel


def test_each_kernel_compiles_for_hopper_and_its_products_use_wgmma():
    kernels = compile_for(90, "plain", "--sample")
    assert {kernel["kernel"] for kernel in kernels if kernel["wgmma"]} == PRODUCTS
    for kernel in kernels:
        check(kernel, 90)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("scene", SCENES)
def test_every_kernel_and_tile_compiles(scene, capability):
    for kernel in compile_for(capability, scene):
        check(kernel, capability)
