"""What the GPU benchmarks share: a clock that waits for the device, turns, and counts of the host's waits."""

import statistics
import time
import warnings
from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The GPU idles until the host has launched a burst's first kernels, which a long burst makes up for.
ROUNDS, BURST = 3, 10


class Timing(NamedTuple):
    ms: float  # the median over the rounds
    peak_mib: float  # beyond what was held before


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(candidates, tiny):
    """Each turn is a short burst of calls. An untimed call comes first, in which kernels are compiled and tuned."""
    rounds, calls = (1, 1) if tiny else (ROUNDS, BURST)
    times, peaks = {name: [] for name in candidates}, dict.fromkeys(candidates, float("nan"))
    for run in candidates.values():
        run()
    for _ in range(rounds):
        for name, run in candidates.items():
            if DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            start = clock()
            for _ in range(calls):
                run()
            times[name].append(1000 * (clock() - start) / calls)
            if DEVICE == "cuda":
                peaks[name] = (torch.cuda.max_memory_allocated() - held) / 2**20
    return {name: Timing(statistics.median(times[name]), peaks[name]) for name in candidates}


def count_waits(run):
    """Counts how often a call makes the host wait for the GPU, as PyTorch's own check sees it."""
    if DEVICE != "cuda":
        return 0
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def print_row(*cells, header=False):
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)
