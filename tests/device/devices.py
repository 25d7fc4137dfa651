"""The devices of a test that takes the fixture `device`. Its id names them, so `-k cuda` picks a real GPU."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.kernels.cases import needs_cuda

SIMULATED = {
    "plain": {},
    "native": {"grouped_products": True, "flash_attention": True},
    "without_fp64": {"fp64": False},
}


class Device(NamedTuple):
    name: str
    call: Callable  # takes an importable function and its arguments


def on_devices(*simulated):
    """The test runs on these kinds of simulated device, and with two backends on a GPU where there is one."""
    devices = [pytest.param(name, marks=marks) for name, marks in _devices(simulated, fast=simulated)]
    return pytest.mark.parametrize("device", devices, indirect=True)


def cases_on_devices(argument, cases, simulated, fast):
    """Likewise for each case. `fast` gives some cases a simulated device, and the other simulations are slow."""
    pairs = [pytest.param(c, name, marks=marks) for c in cases for name, marks in _devices(simulated, [fast.get(c)])]
    return pytest.mark.parametrize((argument, "device"), pairs, indirect=["device"])


def _devices(simulated, fast):
    for kind in simulated:
        yield f"simulated-{kind}", () if kind in fast else pytest.mark.slow
    for backend in ("auto", "grouped_mm"):
        yield f"cuda-{backend}", needs_cuda
