"""What the GPU benchmarks share: the choice of backend, a clock that waits for the device, and peak memory."""

import statistics
import time
from contextlib import contextmanager
from unittest import mock

import torch

import polymoe
from polymoe.nn import stacked_experts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# For each side: transformers' name for its experts implementation, and polymoe's backend.
SIDES = {
    "transformers, grouped_mm": ("grouped_mm", None),
    "polymoe, grouped_mm": ("polymoe", "grouped_mm"),
    "polymoe, triton": ("polymoe", "triton"),
}
PEER, GROUPED, FUSED = SIDES


@contextmanager
def side(name):
    """Gives the name of the implementation. The backend is that of all models, so that the sides can share one."""
    implementation, backend = SIDES[name]
    polymoe.register()
    with mock.patch.object(stacked_experts, "experts", lambda *a, **k: polymoe.experts(*a, **k | {"backend": backend})):
        yield implementation


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(run, tiny):
    """Milliseconds a call, as the median of several bursts, and the most MiB that were allocated beyond what was held.

    An untimed call comes first, in which the kernels are compiled and tuned.
    """
    run()
    held = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    bursts, calls, times = (1, 1, []) if tiny else (5, 3, [])
    for _ in range(bursts):
        start = clock()
        for _ in range(calls):
            run()
        times.append(1000 * (clock() - start) / calls)
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else float("nan")
    return statistics.median(times), (peak - held) / 2**20


def print_row(*cells, header=False):
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)
