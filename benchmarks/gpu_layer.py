"""Forward + backward of the routed experts on a GPU, beside transformers and the dense bound, and monitored."""

import argparse
import copy
from functools import partial

import torch
from gpu_timing import DEVICE, count_waits, print_row, take_turns
from layer import TOLERANCES, Layer, require_close
from timing import DTYPES

import polymoe
from polymoe.kernels.interface import describe_backend

SHAPES = {  # tokens, hidden size, expert width, experts, choices
    "G1": (24576, 1536, 256, 128, 8),
    "G2": (32768, 4096, 512, 128, 8),
    "G3": (32768, 2048, 768, 128, 8),
}
TINY = (32, 32, 16, 2, 2)
TASKS, EXAMPLES = 8, 32
BACKENDS = ("triton", "grouped_mm", "loop")


def dense_bound(tokens, hidden, width, experts, choices, dtype):
    """The six products alone, as batched matmuls on evenly sized, gathered inputs with preallocated outputs."""

    def pair(*shape):
        return torch.randn(2, experts, *shape, dtype=dtype, device=DEVICE)

    rows = tokens * choices // experts
    (x, out_hidden), (pre, out_pre), (act, out_act) = (pair(rows, size) for size in (hidden, 2 * width, width))
    (gate_up, grad_gate_up), (down, grad_down) = pair(2 * width, hidden), pair(hidden, width)
    products = [(x, gate_up.mT, out_pre), (act, down.mT, out_hidden), (x, down, out_act), (x.mT, act, grad_down)]
    products += [(pre, gate_up, out_hidden), (pre.mT, x, grad_gate_up)]
    return lambda: [torch.bmm(left, right, out=out) for left, right, out in products]


def step_on(layer, backend):
    def run():
        layer.module.backend = backend
        return layer.step("polymoe")

    return run


def compiled_peer(layer):
    """It has the layer's weights and inputs, and a module of its own, whose implementation never changes."""
    twin = copy.copy(layer)
    twin.module = copy.copy(layer.module)
    twin.module.config = copy.copy(layer.module.config)
    twin.module.compile(dynamic=False)
    return partial(twin.step, "grouped_mm")


def monitored(layer, step, mode, tiny):
    tasks, task_ids = [str(task) for task in range(TASKS)], torch.arange(EXAMPLES) % TASKS
    monitor = polymoe.Monitor(layer.module, tasks, mode == "exact", **{"buckets": 256} if tiny else {})

    def run():
        with monitor.record(task_ids):
            step()
        assert monitor.finish().gram[""].isfinite().all()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    options = parser.parse_args()
    torch.manual_seed(0)
    polymoe.register()
    tokens, hidden, width, _, choices = shape = TINY if options.tiny else SHAPES[options.shape]
    with torch.device(DEVICE):
        layer = Layer(*shape, skewed=False, dtype=(dtype := DTYPES[options.dtype]))

    peers = {"transformers, grouped_mm": partial(layer.step, "grouped_mm")}
    if dtype == torch.bfloat16 and not options.tiny:  # the compiler takes grouped matmul in no other dtype
        peers["transformers, grouped_mm, compiled"] = compiled_peer(layer)
    ours = {f"polymoe, {backend}": step_on(layer, backend) for backend in options.backends}
    for run in (peers | ours).values():
        require_close(run(), layer.step("grouped_mm"), TOLERANCES[dtype])
    first = next(iter(ours))
    watched = {
        f"{first}, {TASKS} tasks, {mode}": monitored(layer, ours[first], mode, options.tiny)
        for mode in ("exact", "sketch")
    }
    candidates = peers | {"dense batched matmuls": dense_bound(*shape, dtype)} | ours | watched
    timings = take_turns(candidates, options.tiny)

    print(f"Tokens, hidden size, expert width, experts and choices: {shape}.", end=" ")
    print(f"In {options.dtype}, auto takes {describe_backend('auto', layer.x.device, dtype)}.\n")
    print_row("", "ms", "TFLOP/s", "Speed", "Monitor's cost", "Host waits", "Peak, MiB", header=True)
    flops, peer = 18 * tokens * choices * hidden * width, min(timings[name].ms for name in peers)
    for name, (ms, peak) in timings.items():
        speed = f"{flops / ms / 1e9:.0f}", f"{peer / ms:.2f}×"
        cells = ("", "", f"{ms / timings[first].ms:.2f}×") if name in watched else (*speed, "")
        print_row(name, f"{ms:.2f}", *cells, str(count_waits(candidates[name])), f"{peak:.0f}")


if __name__ == "__main__":
    main()
