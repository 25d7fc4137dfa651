"""Compiles the Triton backend's kernels for a GPU that need not be there, and prints a line of JSON for each.

    python -m tests.kernels.compile_ahead 90 plain lora

The real host code runs on meta tensors, so every kernel is specialised exactly as in a launch. It needs a process
without TRITON_INTERPRET.
"""

import argparse
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from polymoe.kernels.activations import NAMED, Gated, resolve_activation
from polymoe.kernels.arguments import WEIGHT_NAMES
from polymoe.kernels.function import KernelOptions, _call
from polymoe.kernels.rows import Kept, RowOrder, Wanted, kept_widths
from polymoe.kernels.triton_backend import LazyFactors, fold, grams, outer, passes, project, row_tables, tiles

EXPERTS, CHOICES, GROUPS, BUCKETS_SIDE = 128, 8, 17, 128


def layer(tokens=32768, hidden=4096, width=512, dtype=torch.bfloat16, activation="swiglu", **options):
    """Forward and backward. The options are `rank`, `bias`, `transposed`, `monitor` and `forward_only`."""

    def empty(*shape, dtype=dtype):
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return tensor.mT.contiguous().mT if options.get("transposed") and tensor.ndim == 3 else tensor

    function, rank, weights = resolve_activation(activation), options.get("rank"), []
    for size_out, size_in in ((width * (1 + isinstance(function, Gated)), hidden), (hidden, width)):
        weights += [empty(EXPERTS, size_out, size_in), empty(EXPERTS, size_out) if options.get("bias") else None]
        weights += [empty(EXPERTS, rank, size_in), empty(EXPERTS, size_out, rank)] if rank else [None, None]
    order = RowOrder(empty(tokens * CHOICES, dtype=torch.int64), empty(EXPERTS, GROUPS, dtype=torch.int64))
    inputs = [empty(tokens, hidden), empty(tokens, CHOICES), *order, *weights]
    call = _call(inputs, KernelOptions("triton", activation, [2.0, 2.0], keep=True))
    if options.get("forward_only"):
        passes.forward(call, None)
        return
    kept = Kept(*(empty(tokens * CHOICES, size) for size in kept_widths(call.up, call.down)))
    passes.forward(call, kept)
    buffers = {
        name: torch.atleast_3d(torch.empty_like(weight))
        for name, weight in zip(WEIGHT_NAMES, weights, strict=True)
        if weight is not None
    }
    sink = SimpleNamespace(wants=lambda _: True, receive=monitor) if options.get("monitor") else None
    passes.backward(call, kept, Wanted(True, True, buffers, sink), empty(tokens, hidden))


def monitor(factors):
    """A sink that runs every kernel there is for factors."""
    (left, right), groups = factors.sides, GROUPS - 1
    for other in (factors, LazyFactors(factors.weight, 0, left, right, factors.ends)):
        grams.cross_gram(factors, other, groups, 2048)
    out = left.values.new_empty(EXPERTS, left.width, right.width)
    outer.fill_gradient(LazyFactors("", 0, factors.left, factors.right, factors.ends), out)
    sums = torch.empty(EXPERTS, groups, left.width, right.width, device="meta")
    for is_empty in (False, True):
        outer.add_group_gradients(left, right, factors.bounds[:, :-1], sums, is_empty)
    sides = [min(side.width, BUCKETS_SIDE) for side in factors.sides]
    blocks = triton.cdiv(left.width, sides[0]) * triton.cdiv(right.width, sides[1])
    shifts, signs = (factors.ends.new_empty(blocks),) * 2, [sums.new_empty(blocks, side) for side in sides]
    fold.add_folded(factors, sums.new_empty(EXPERTS, groups, *sides), shifts, signs)


SCENES = {
    "plain": lambda: layer(monitor=True),
    "lora": lambda: layer(hidden=1024, dtype=torch.float16, rank=8, bias=True),
    "narrow": lambda: layer(hidden=1024, width=8, monitor=True),
    "transposed": lambda: layer(hidden=2880, width=2880, transposed=True, rank=64),
    "awkward": lambda: [layer(hidden=1001, width=333, rank=3, bias=True), layer(hidden=1001, width=512)],
    "few_rows": lambda: layer(tokens=16, monitor=True),
    "fp32": lambda: layer(dtype=torch.float32, monitor=True),
    "activations": lambda: [layer(tokens=16, activation=name) for name in (*NAMED, torch.tanh)],
    "inference": lambda: layer(forward_only=True),
}


def describe(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    return {
        "shared": compiled.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "wgmma": "wgmma.mma_async" in ptx,
        "mma": "mma.sync" in ptx,
        "async_copies": bool(re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)),
        "narrow_accesses": len(re.findall(r"(?:ld|st)\.global\.b16", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(capability, scenes, sample):
    target, seen = GPUTarget("cuda", capability, 32), set()
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    tiles.nvidia_generation = lambda _: capability // 10

    def compile_instead(kernel, grid, choices, *arguments, **constants):
        if sample and (kind := (kernel, constants.get("EPILOGUE"))) in seen:
            return
        for number, tile in enumerate(choices[: 1 if sample else None] or [None]):
            compiled = kernel.warmup(*arguments, grid=grid, **constants, **(tile.options() if tile else {}))
            if compiled.hash not in seen:
                seen.add(kind if sample else compiled.hash)
                facts = {"scene": scene, "kernel": compiled.name, "tile": tile, "is_first": number == 0}
                print(json.dumps(facts | describe(compiled) | {"constants": constants}), flush=True)

    for module in (fold, outer, grams, row_tables, project):
        module.launch = compile_instead
    for scene in scenes:
        SCENES[scene]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("scenes", nargs="+", choices=SCENES)
    parser.add_argument("--sample", action="store_true", help="each kernel and epilogue once, with its first tile")
    main(**vars(parser.parse_args()))
