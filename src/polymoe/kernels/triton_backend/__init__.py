"""The backend on fused Triton kernels. Importing this package, or its `factors`, does not load Triton.

Inside a kernel, the suffixes M, N and K are a tile's rows, its columns and the depth that is summed over.
"""

import os
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.precision import is_ampere_or_newer
from polymoe.kernels.rows import Call, Kept, Wanted
from polymoe.kernels.triton_backend.factors import LazyFactors


def forward(call: Call, kept: Kept | None) -> Tensor:
    check(call.x_NH)
    from polymoe.kernels.triton_backend import passes

    return passes.forward(call, kept)


def backward(call: Call, kept: Kept, wanted: Wanted, grad_NH: Tensor) -> tuple[Tensor, Tensor]:
    from polymoe.kernels.triton_backend import passes

    return passes.backward(call, kept, wanted, grad_NH)


def multiply_out(factors: LazyFactors, out: Tensor) -> None:
    """Fills `out` with the gradient of the factors that a sink kept, on the current stream. The host does not wait."""
    check(out)
    from polymoe.kernels.triton_backend.outer import fill_gradient

    fill_gradient(factors, out)


@cache
def _obstacle() -> str | None:
    """Says what keeps Triton from running on a GPU here. It builds its driver and its launchers from C at first use."""
    # Asked outright, since a cache that another host has filled may hold the driver and lack a launcher.
    if not any(map(shutil.which, os.environ.get("CC", "gcc clang").split())):
        return "needs a C compiler. Install gcc or clang"
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except (subprocess.CalledProcessError, OSError, RuntimeError, AssertionError, ImportError) as error:
        return f"could not build Triton's driver: {error} Install Python's headers, and check that libcuda.so is found"
    return None


def check(tensor: Tensor) -> None:
    """Refuses a tensor that the kernels cannot take."""
    if find_spec("triton") is None:
        raise UserError("The 'triton' backend needs Triton. Run `pip install triton`, or use backend='auto'.")
    from polymoe.kernels.triton_backend.blocks import INTERPRETED

    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UserError(f"The 'triton' backend was given {tensor.dtype}. Use bf16, fp16 or fp32, or backend='auto'.")
    if not INTERPRETED and not is_ampere_or_newer(tensor.device):
        raise UserError(
            f"The 'triton' backend needs an Ampere or newer GPU, and was given tensors on {tensor.device}. Use "
            "backend='auto', or start Python with TRITON_INTERPRET=1 to run the kernels slowly on a CPU."
        )
    if not INTERPRETED and (obstacle := _obstacle()) is not None:
        raise UserError(f"The 'triton' backend {obstacle}, or use backend='auto'.")
