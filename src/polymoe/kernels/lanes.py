"""Runs whole experts side by side on PyTorch's own threads.

An expert's products are too small to split well, and its element-wise passes are smaller still. So each thread, a
lane, takes whole experts and keeps their rows in its own cache.

The lanes are an OpenMP parallel region, inside which PyTorch and BLAS run single-threaded. A pool of Python threads
would compete with OpenMP's workers, which spin for milliseconds after every operator. Where PyTorch has no OpenMP
with the GNU interface, experts run one after another and each operator uses all threads.
"""

import ctypes
import heapq
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")

# How much longer an expert takes when all threads split it.
_SPLIT_PENALTY = 1.15
_Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    # Looking through PyTorch's own library finds the OpenMP runtime that it is linked to, whatever else is loaded.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [_Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def plan_lanes(costs: Mapping[int, int]) -> tuple[list[int], list[int]]:
    """Returns the experts so large that all threads should split them, and those for the lanes, largest first."""
    threads = torch.get_num_threads()
    by_cost = sorted(costs, key=costs.__getitem__, reverse=True)
    if threads == 1 or _openmp_parallel() is None:
        return by_cost, []

    def duration(num_split: int) -> float:
        loads = [0] * threads
        for expert in by_cost[num_split:]:
            heapq.heapreplace(loads, loads[0] + costs[expert])
        return _SPLIT_PENALTY * sum(costs[expert] for expert in by_cost[:num_split]) / threads + max(loads)

    num_split = min(range(min(len(by_cost), threads) + 1), key=duration)
    return by_cost[:num_split], by_cost[num_split:]


def run_lanes(experts: Sequence[int], compute: Callable[[int], T], commit: Callable[[int, T], object]) -> None:
    """Each free lane computes the next expert. Results are committed one at a time and in the given order, so that
    sums do not depend on timing. No lane waits for its turn: whoever finds the next result ready commits it."""
    waiting, uncommitted = deque(experts), deque(experts)
    results: dict[int, T] = {}
    committing = threading.Lock()
    errors: list[BaseException] = []
    inference = torch.is_inference_mode_enabled()

    def commit_ready() -> None:
        while uncommitted and uncommitted[0] in results:
            expert = uncommitted.popleft()
            commit(expert, results.pop(expert))

    def lane(_: object) -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                while not errors and (expert := _take(waiting)) is not None:
                    results[expert] = compute(expert)
                    if committing.acquire(blocking=False):
                        commit_ready()
                        committing.release()
        except BaseException as error:  # nothing can be raised through the C runtime
            errors.append(error)

    parallel = _openmp_parallel()
    assert parallel is not None
    parallel(_Region(lane), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    commit_ready()
    assert not uncommitted


def _take(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
