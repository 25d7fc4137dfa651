"""Timing on a CPU: candidates that take turns, and the machine's rate, which they are held against."""

import platform
import re
import resource
import statistics
import time
import timeit
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

MIN_SECONDS = 40
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
RATE_SIZE, TRIAL_SIZE = 2048, 512
HOPELESS = 4  # times as slow as the best, at the trial's size


class Rate(NamedTuple):
    flops: float  # a second
    route: str

    def __str__(self):
        return f"{self.flops / 1e9:.0f} GFLOP/s ({self.route})"


def take_turns(candidates, rounds, min_seconds=MIN_SECONDS):
    """After one untimed round. Quick shapes get more rounds, since single timings are noisy."""
    seconds, deadline = {name: [] for name in candidates}, time.perf_counter() + min_seconds
    while min(map(len, seconds.values())) <= rounds or time.perf_counter() < deadline:
        for name, run in candidates.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def machine_rate():
    """The best rate of a 2048³ product by any of PyTorch's routes. An emulated dtype is ruled out on a small one."""
    trial = {route: _flops(product, TRIAL_SIZE) for route, product in _routes(TRIAL_SIZE).items()}
    hopeful = [route for route in trial if HOPELESS * trial[route] > max(trial.values())]
    products = _routes(RATE_SIZE)
    return max(Rate(_flops(products[route], RATE_SIZE), route) for route in hopeful)


def _routes(size):
    routes = {}
    for name, dtype in DTYPES.items():
        x, weight, out = torch.randn(3, size, size).to(dtype)
        routes[f"torch.mm, {name}"] = partial(torch.mm, x, weight.T, out=out)
        try:
            product = partial(F.linear, x.to_mkldnn(), weight.to_mkldnn())
            product()
        except RuntimeError:  # this build has no oneDNN, or oneDNN lacks the dtype on this processor
            continue
        routes[f"oneDNN, {name}"] = product
    return routes


def _flops(product, size):
    return 2 * size**3 / min(timeit.repeat(product, number=1, repeat=5))


def peak_gib():
    # Linux's rusage starts from the peak of the parent process.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def describe_machine():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    capabilities = torch.cpu.get_capabilities()
    sets = ", ".join(name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if capabilities.get(name))
    name = found[1] if found else platform.processor()
    return f"{name} ({sets or platform.machine()}), {torch.get_num_threads()} threads, torch {torch.__version__}"
