"""LoRA training steps of a real MoE: `polymoe train` beside transformers + PEFT in its fastest setting.

Both train rank-8 adapters on attention and experts with AdamW and clipping, on the same 4 × 256 tokens of Python's
documentation a step, every token a target, without recomputation. The sides alternate in fresh processes, and a
process's first step is not timed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from peer import GRANITE, fastest_setting, load_peer, passages, text_of
from timing import describe_machine, machine_rate, peak_gib
from transformers import AutoTokenizer

import polymoe
from polymoe.config import load_config
from polymoe.data import Mixture
from polymoe.nn.block import find_blocks
from polymoe.nn.packed_experts import weight_shapes
from polymoe.run.model_spec import ModelSpec

ROWS, WIDTH, RANK, TRIAL_LAYERS = 4, 256, 8, 2
TOKENS = ROWS * WIDTH
# How far the sides' first losses may differ.
TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2}


class Result(NamedTuple):
    dtype: str
    seconds: list[float]
    first_loss: float
    trainable: int
    peak_gib: float

    @classmethod
    def of(cls, dtype, model, seconds, losses):
        trainable = sum(weight.numel() for name, weight in model.named_parameters() if "lora" in name)
        return cls(dtype, seconds[1:], losses[0], trainable, peak_gib())


def write_config(name, steps, folder):
    """Whatever is not named here has its default. A document's last token is the end token that polymoe adds."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    pieces = passages(tokenizer, WIDTH - 1 - len(tokenizer("").input_ids), ROWS * steps + 1)
    for side, chosen in {"train": pieces[1:], "eval": [pieces[0][:16]]}.items():
        lines = [json.dumps({"text": text_of(tokenizer, piece)}) for piece in chosen]
        (folder / f"{side}.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return {
        "model": {"path": name, "lora": {"rank": RANK}},
        "tasks": {"text": {"train": folder / "train.jsonl", "eval": folder / "eval.jsonl", "text": "{text}"}},
        "train": {"steps": steps, "tokens_per_step": TOKENS, "device": "cpu"},
        "cache": folder / "cache",
    }


def tokens_of_steps(config, spec):
    """Those that polymoe will draw, as [steps, rows, width]."""
    mixture = Mixture(spec.tasks(config), seed=config.train.seed, tokens_per_step=TOKENS)
    steps = [[sample.example.tokens for sample in mixture.next_step()] for _ in range(config.train.steps)]
    return np.array(steps, np.int64).reshape(config.train.steps, ROWS, WIDTH)


def step_flops(spec):
    """4 for each token and active weight: the forward product and the input's gradient. An embedding needs none."""
    model = spec.skeleton()
    sizes = {w: shape.numel() for w, shape in weight_shapes(model).items() if not w.requires_grad and w.ndim > 1}
    if (embedding := model.get_input_embeddings().weight) is not model.get_output_embeddings().weight:
        del sizes[embedding]
    for block in find_blocks(model):
        for weight in sizes.keys() & set(block.experts.module.parameters()):
            sizes[weight] *= model.config.num_experts_per_tok / block.num_experts
    return 4 * TOKENS * sum(sizes.values())


class Watch(polymoe.Callback):
    def __init__(self):
        self.seconds, self.losses = [], []

    def on_step(self, run, metrics):
        if run.step:
            assert metrics["train/tokens"] == TOKENS
            self.seconds.append(TOKENS / metrics["train/tokens_per_second"])
            self.losses.append(metrics["train/loss"])

    def on_end(self, run, summary):
        dtype = "bf16" if any(weight.dtype == torch.bfloat16 for weight in run.model.parameters()) else "fp32"
        self.result = Result.of(dtype, run.model, self.seconds, self.losses)


def run_polymoe(config, *overrides):
    with tempfile.TemporaryDirectory() as output:
        polymoe.train(load_config(config | {"output": output}, overrides), callbacks=[watch := Watch()], quiet=True)
    return watch.result


def with_peft(name, setting, layers=None):
    from peft import LoraConfig, get_peft_model  # here, so that polymoe's processes do not hold it

    lora = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(load_peer(name, setting, layers), lora).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)

    def step(rows):
        tokens = torch.from_numpy(rows)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def peft_trial(name, rows, setting):
    return partial(with_peft(name, setting, TRIAL_LAYERS)[1], rows)


def run_peft(name, setting, steps):
    (model, step), seconds, losses = with_peft(name, setting), [], []
    for rows in steps:
        start = time.perf_counter()
        losses.append(step(rows))
        seconds.append(time.perf_counter() - start)
    return Result.of(setting.dtype, model, seconds, losses)


def in_fresh_process(work):
    """All sides run without glibc's thread cache, as `polymoe train` does by itself."""
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    threads = (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, threads) as pool:
        return pool.submit(work).result()


def print_table(runs, peer, bound):
    everything = [result for results in runs.values() for result in results]
    assert len({result.trainable for result in everything}) == 1, "the sides train different adapters"
    for result in everything:
        for other in everything:
            tolerance = max(TOLERANCES[result.dtype], TOLERANCES[other.dtype])
            assert abs(result.first_loss - other.first_loss) < tolerance, "the sides compute different losses"
    seconds = {side: [s for result in results for s in result.seconds] for side, results in runs.items()}
    median = {side: statistics.median(times) for side, times in seconds.items()}
    print("| | dtype | Seconds a step, median (range) | Tokens/s | Speed | Over the step bound | Peak memory, GiB |")
    print("|---" * 7 + "|")
    for side, results in runs.items():
        speed = f"{median[peer] / median[side]:.2f}×" if peer else ""
        print(
            f"| {side} | {results[0].dtype} | {median[side]:.1f} ({min(seconds[side]):.1f}–{max(seconds[side]):.1f}) "
            f"| {TOKENS / median[side]:.1f} | {speed} | {median[side] / bound:.2f} "
            f"| {max(result.peak_gib for result in results):.2f} |"
        )


def compare(options, folder):
    values = write_config(options.model, options.steps + 1, folder)
    spec = ModelSpec.read((config := load_config(values)).model, config.train.seed)
    steps, peer = tokens_of_steps(config, spec), None
    turns = ours = [("polymoe train", partial(run_polymoe, values))] * ("default" in options.sides)
    if "peer" in options.sides:
        setting = fastest_setting(partial(peft_trial, options.model, steps[0]))
        peer = f"transformers + PEFT, {setting.backend}"
        # polymoe runs before and after each of the peer's turns, so a drift of the machine favours neither.
        turns = ours + [(peer, partial(run_peft, options.model, setting, steps)), *ours] * options.rounds
    if "bf16" in options.sides:
        turns = [*turns, ("polymoe train, `precision: bf16`", partial(run_polymoe, values, "train.precision=bf16"))]
    runs, rate = defaultdict(list), machine_rate()
    for side, work in turns:
        runs[side].append(in_fresh_process(work))
        print(f"{side}: {runs[side][-1]}", file=sys.stderr)
        rate = max(rate, machine_rate())
    bound = step_flops(spec) / rate.flops
    print(f"{describe_machine()}. The machine's rate is {rate}, and the step bound {bound:.2f} s.\n")
    print_table(runs, peer, bound)


def main():
    parser, sides = argparse.ArgumentParser(description=__doc__), ["default", "peer", "bf16"]
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--rounds", type=int, default=1, help="the peer's processes")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each process")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
