"""The speed and memory of Granite's LoRA steps with `model.quantize`, beside the wide model's.

The steps are those of `whole_model.py`, in bf16. The sides take turns in fresh processes.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from peer import GRANITE
from timing import describe_machine, median_ratio
from whole_model import in_fresh_process, run_polymoe, write_config

SIDES = {"wide": "null", "int4": "int4", "fp8": "fp8"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each process")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    runs = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        run = partial(run_polymoe, write_config(GRANITE, options.steps + 1, Path(folder)), "train.precision=bf16")
        for side in list(SIDES) * options.rounds:
            runs[side].append(in_fresh_process(partial(run, f"model.quantize={SIDES[side]}")))
    seconds = {side: [statistics.median(result.seconds) for result in results] for side, results in runs.items()}
    print(f"{describe_machine()}\n\n| Experts | Seconds a step, median (range) | Speed | Peak memory, GiB |")
    print("|---" * 4 + "|")
    for side, times in seconds.items():
        print(
            f"| {side} | {statistics.median(times):.2f} ({min(times):.2f}–{max(times):.2f}) "
            f"| {median_ratio(seconds['wide'], times):.0%} | {max(result.peak_gib for result in runs[side]):.2f} |"
        )


if __name__ == "__main__":
    main()
