"""All that knows CUDA's graphs: it tries a function, records it, and says what memory that took."""

import gc
import warnings
from collections.abc import Callable

import torch


class Recorder:
    """Its graphs share their memory, so one's results must have been used before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.taken_bytes = 0
        # All end together, since one would free the workspace of cuBLAS that they share (pytorch/pytorch#193402).
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def can_record(self, run: Callable[[], None]) -> bool:
        """Runs it, and says whether it ended without making the host wait. A recording that fails harms the process."""
        gc.collect()  # what is left of an earlier autograd graph would tie the weights to its stream
        torch.cuda.synchronize(self._device)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"), torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("error")
            try:
                run()
            except RuntimeError:  # any other fault shows again when the pass is made as usual
                return False
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                torch.cuda.synchronize(self._device)
        return True

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that launches the same kernels on the same memory."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # Other threads may use the GPU meanwhile, as NCCL's watchdog does.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            before = torch.cuda.memory_reserved(self._device)
            run()
        self.taken_bytes += torch.cuda.memory_reserved(self._device) - before
        return graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None
