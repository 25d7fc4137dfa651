"""The backend on fused Triton kernels, and the gradient factors that it delivers. This file does not load Triton.

Inside a kernel, the suffixes M, N and K are a tile's rows, its columns and the depth that is summed over.
"""

import os
import shutil
import subprocess
from functools import cache, cached_property
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polymoe.errors import UserError
from polymoe.kernels.arguments import GradientFactors
from polymoe.kernels.devices import is_ampere_or_newer, nvidia_generation
from polymoe.kernels.rows import Call, Kept, Wanted

# The tiles are made for the tensor cores of Ampere, Ada, Hopper and the consumer cards of Blackwell.
_SUITED_GENERATIONS = (8, 9, 12)


class Rows(NamedTuple):
    """Stands for `values[index_R]`, or `values` itself. The values of a row are adjacent in memory."""

    values: Tensor
    index_R: Tensor | None = None

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def num_rows(self) -> int:
        return len(self.values if self.index_R is None else self.index_R)

    def columns(self, span: slice) -> "Rows":
        return Rows(self.values[:, span], self.index_R)

    def gathered(self) -> Tensor:
        return self.values if self.index_R is None else self.values.index_select(0, self.index_R)


class LazyFactors(GradientFactors):
    """Any sink can read `left` and `right`. The kernels read `sides`, which spares them a copy for every choice."""

    def __init__(self, weight: str, first_expert: int, left: Rows | Tensor, right: Rows | Tensor, ends: Tensor) -> None:
        vars(self).update(weight=weight, first_expert=first_expert, ends=ends)  # the fields are frozen
        self.sides = tuple(side if isinstance(side, Rows) else Rows(side.contiguous()) for side in (left, right))

    @cached_property
    def left(self) -> Tensor:
        return self.sides[0].gathered()

    @cached_property
    def right(self) -> Tensor:
        return self.sides[1].gathered()

    @cached_property
    def bounds(self) -> Tensor:
        """In this [E, G + 1], an expert's group g has the rows from column g up to column g + 1."""
        num_groups = self.ends.shape[1]
        return F.pad(self.ends.flatten(), (1, 0)).unfold(0, num_groups + 1, num_groups)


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


def suits(gpu: int) -> bool:
    """Says whether `auto` may take this backend on the GPU with this index."""
    return nvidia_generation(torch.device("cuda", gpu)) in _SUITED_GENERATIONS and _obstacle() is None


# This is all that `torch.compiler.assume_constant_result` does, besides importing the compiler.
suits._dynamo_marked_constant = True  # type: ignore[attr-defined]


def missing_on(device: torch.device) -> str | None:
    """Says what the host lacks, if this backend would suit its GPU."""
    return _obstacle() if nvidia_generation(device) in _SUITED_GENERATIONS else None


@cache
def _obstacle() -> str | None:
    """Says what keeps Triton from running on a GPU here. It builds its driver and its launchers from C at first use."""
    if find_spec("triton") is None:
        return "needs Triton. Run `pip install triton`"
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
        raise UserError(f"The 'triton' backend {_obstacle()}, or use backend='auto'.")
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
