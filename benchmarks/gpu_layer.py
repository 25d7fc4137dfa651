"""Forward + backward of the routed experts on a GPU in bf16, beside transformers and the dense bound, and monitored."""

import argparse
from functools import partial

import torch
from gpu_timing import DEVICE, FUSED, GROUPED, PEER, measure, print_row, side
from layer import TOLERANCES, Layer, require_close

import polymoe

SHAPES = {  # tokens, hidden size, expert width, experts, choices
    "G1": (24576, 1536, 256, 128, 8),
    "G2": (32768, 4096, 512, 128, 8),
    "G3": (32768, 2048, 768, 128, 8),
}
TINY = (32, 32, 16, 2, 2)
TASKS, EXAMPLES = 8, 32


def dense_bound(tokens, hidden, width, experts, choices):
    """The six products alone, as batched matmuls on evenly sized, gathered inputs with preallocated outputs."""

    def pair(*shape):
        return torch.randn(2, experts, *shape, dtype=torch.bfloat16, device=DEVICE)

    rows = tokens * choices // experts
    (x, out_hidden), (pre, out_pre), (act, out_act) = (pair(rows, size) for size in (hidden, 2 * width, width))
    (gate_up, grad_gate_up), (down, grad_down) = pair(2 * width, hidden), pair(hidden, width)
    products = [(x, gate_up.mT, out_pre), (act, down.mT, out_hidden), (x, down, out_act), (x.mT, act, grad_down)]
    products += [(pre, gate_up, out_hidden), (pre.mT, x, grad_gate_up)]
    return lambda: [torch.bmm(left, right, out=out) for left, right, out in products]


def bf16_layer(shape):
    with torch.device(DEVICE):
        return Layer(*shape, skewed=False, dtype=torch.bfloat16)


def check_agreement(layer, ours):
    results = []
    for name in (ours, PEER):
        with side(name) as implementation:
            results.append([layer.forward(implementation).detach(), *layer.step(implementation)])
    require_close(*results, TOLERANCES[torch.bfloat16])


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
    options = parser.parse_args()
    torch.manual_seed(0)
    tokens, hidden, width, _, choices = shape = TINY if options.tiny else SHAPES[options.shape]
    layer, times = bf16_layer(shape), {}

    def row(name, run, kept=None, plain=None):
        times[name], peak = measure(run, options.tiny)
        speed = f"{18 * tokens * choices * hidden * width / times[name] / 1e9:.0f}", f"{times[PEER] / times[name]:.2f}×"
        cells = ("", "", f"{times[name] / times[plain]:.2f}×") if plain else (*speed, "")
        print_row(name, f"{times[name]:.2f}", *cells, "" if kept is None else f"{kept:.0f}", f"{peak:.0f}")

    print(f"Tokens, hidden size, expert width, experts and choices: {shape}.\n")
    print_row("", "ms", "TFLOP/s", "Speed", "Monitor's cost", "Kept for backward, MiB", "Peak, MiB", header=True)
    with side(PEER) as implementation:
        row(PEER, partial(layer.step, implementation), kept=layer.kept_mib(implementation))
    row("dense batched matmuls", dense_bound(*shape))
    for name in (GROUPED, FUSED):  # Triton is last, so that a fault in it costs no other row
        check_agreement(layer, name)
        with side(name) as implementation:
            step = partial(layer.step, implementation)
            row(name, step, kept=layer.kept_mib(implementation))
            for mode in ("exact", "sketch") if name == FUSED else ():
                row(f"{name}, {TASKS} tasks, {mode}", monitored(layer, step, mode, options.tiny), plain=name)


if __name__ == "__main__":
    main()
