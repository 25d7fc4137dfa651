"""What packing costs and saves, in LoRA training steps of a real MoE, whose depth may be cut.

`width` trains on short examples in microbatches of several sizes, each in fresh processes. `sharing` trains on real
tasks with and without shared prefixes, on the same steps in turn. Its `--data` has the folders gsm8k, mbpp, banking77
and tatoeba_en_zh, with the files that `task_sections` names.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine, peak_gib
from transformers.utils import logging

from polymoe.config import ModelConfig, TrainConfig, load_config
from polymoe.data import Example, Mixture, Sample
from polymoe.run.model_spec import ModelSpec
from polymoe.run.placement import Placement, reusing_memory
from polymoe.run.precision import choose_precision
from polymoe.run.train.batches import local_microbatches
from polymoe.run.train.step import Trainer

RANK, TARGETS = 8, 4
TASK_SETS = {"Four tasks": ["gsm8k", "mbpp", "banking77", "tatoeba_en_zh"], "banking77": ["banking77"]}


def task_sections(data):
    intent, chinese = "What is the intent of this message to a bank?\n{text}", "Translate into Chinese: {english}"
    sections = {
        "gsm8k": {"train": "train.jsonl", "prompt": "{question}", "response": "{answer}"},
        "mbpp": {"train": "train.jsonl", "prompt": "{text}", "response": "{code}"},
        "banking77": {"train": "train.csv", "prompt": intent, "response": "{category}"},
        "tatoeba_en_zh": {"train": "train.tsv", "prompt": chinese, "response": "{chinese}"},
    }
    sections["tatoeba_en_zh"]["columns"] = ["english", "chinese", "credit"]
    return {name: section | {"train": data / name / section["train"]} for name, section in sections.items()}


def load(arguments, layers):
    """Returns the model's spec, the placed model, and a line that describes it."""
    changes = {"num_hidden_layers": layers} if layers else {}
    spec = ModelSpec.read(ModelConfig(path=arguments.model, lora={"rank": RANK}, config=changes), seed=0)
    placement = Placement.choose(TrainConfig(device="cpu"))
    precision = choose_precision(arguments.precision, placement.device, spec, placement.world, gradients=True)
    placement = replace(placement, precision=precision)
    model = placement.place(placement.build(spec))
    depth = f"CUT to its first {layers} layers" if layers else "with all its layers"
    return spec, model, f"{arguments.model}, {depth}, on {placement}. {describe_machine()}"


def timed_step(trainer, samples, settings):
    """The time includes packing."""
    start = time.perf_counter()
    metrics = trainer.step(1, local_microbatches(samples, trainer.model, settings))
    return time.perf_counter() - start, metrics


def short_examples(tokens, vocabulary):
    """They have 100 tokens on average, and few targets, so that the head hides little of attention's cost."""
    random, samples = np.random.default_rng(0), []
    while (length := int(np.clip(random.lognormal(4.5, 0.5), 16, 256))) <= tokens:
        example = Example(random.integers(vocabulary, size=length), np.arange(length) >= length - TARGETS)
        samples.append(Sample(0, len(samples), example))
        tokens -= length
    return samples


def one_width(arguments):
    width, (spec, model, description) = arguments.one_width, load(arguments, arguments.width_layers)
    settings = TrainConfig(lr=0, seq_len=width, microbatch_tokens=width, share_prefixes=False)
    trainer, vocabulary = Trainer(model, settings, ["text"]), spec.architecture.vocab_size
    timed_step(trainer, short_examples(256, vocabulary), settings)
    before = peak_gib()
    timed_step(trainer, short_examples(width, vocabulary), settings)  # a run faults its memory in only once
    seconds, metrics = timed_step(trainer, short_examples(max(width, 2 * arguments.tokens), vocabulary), settings)
    found = {"ms": 1e3 * seconds / metrics["train/tokens"], "peak": peak_gib(), "growth": peak_gib() - before}
    print(json.dumps(found | {"model": description}))


def width(arguments):
    runs = {width: [] for width in arguments.widths}
    for _ in range(arguments.width_rounds):
        for width, results in runs.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--one-width", str(width)]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results.append(json.loads(output.splitlines()[-1]))
    first = runs[arguments.widths[0]]
    print(f"\n{first[0]['model']}\n")
    print("| `seq_len` | ms a token | Cost | Peak memory, GiB | Of that, the step's |\n" + "|---" * 5 + "|")
    for width, results in runs.items():
        cost = statistics.median(result["ms"] / base["ms"] for result, base in zip(results, first, strict=True))
        ms, peak, growth = (statistics.median(result[key] for result in results) for key in ("ms", "peak", "growth"))
        print(f"| {width:,} | {ms:.3f} | {cost:.2f}× | {peak:.2f} | {growth:.2f} |", flush=True)


def sharing(arguments):
    spec, model, description = load(arguments, arguments.layers)
    with tempfile.TemporaryDirectory() as cache:
        config = load_config(
            {"model": {"path": arguments.model}, "tasks": task_sections(arguments.data), "cache": cache}
        )
        tasks = {task.name: task for task in spec.tasks(config)}
        print(f"\n{description}\n")
        print("| Tasks | Tokens saved | Tokens/s without | Tokens/s with | Speed, median (range) | Loss differs by |")
        print("|---" * 6 + "|")
        for title, names in TASK_SETS.items():
            mixture = Mixture([tasks[name] for name in names], seed=0, tokens_per_step=arguments.tokens)
            print(f"| {title} | {' | '.join(compare_sharing(model, mixture, names, arguments.rounds))} |", flush=True)


def compare_sharing(model, mixture, names, rounds):
    """The learning rate is 0, so that both sides see the same weights."""
    settings = {share: TrainConfig(lr=0, share_prefixes=share) for share in (False, True)}
    trainer, seconds, metrics = Trainer(model, settings[True], names), {False: [], True: []}, {False: [], True: []}
    timed_step(trainer, mixture.next_step()[:4], settings[True])
    for number in range(rounds):
        samples = mixture.next_step()
        for share in (False, True) if number % 2 else (True, False):
            took, found = timed_step(trainer, samples, settings[share])
            seconds[share].append(took)
            metrics[share].append(found)
    tokens = sum(found["train/tokens"] for found in metrics[True])
    speeds = [without / shared for without, shared in zip(seconds[False], seconds[True], strict=True)]
    pairs = zip(metrics[False], metrics[True], strict=True)
    return [
        f"{statistics.mean(found['train/saved_share'] for found in metrics[True]):.0%}",
        *(f"{tokens / sum(seconds[share]):,.0f}" for share in (False, True)),
        f"{statistics.median(speeds):.2f}× ({min(speeds):.2f}–{max(speeds):.2f})",
        f"{max(abs(shared['train/loss'] / without['train/loss'] - 1) for without, shared in pairs):.0e}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("width", "sharing"))
    parser.add_argument("--data", type=Path, help="the tasks' folder, without which `sharing` is left out")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4096, help="of a step; `width` times at least twice as many")
    parser.add_argument("--layers", type=int, default=0, help="for `sharing`; 0 keeps all")
    parser.add_argument("--rounds", type=int, default=3, help="for `sharing`")
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 8192, 32_768])
    parser.add_argument("--width-layers", type=int, default=1, help="0 keeps all")
    parser.add_argument("--width-rounds", type=int, default=5)
    parser.add_argument("--one-width", type=int, help="run one width in this process")
    options = parser.parse_args()
    if options.only == "sharing" and options.data is None:
        parser.error("sharing needs --data")
    logging.set_verbosity_error()  # or it lists every weight of the layers that were cut
    logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    with reusing_memory():
        if options.one_width:
            one_width(options)
        else:
            if options.only != "sharing":
                width(options)
            if options.only != "width" and options.data:
                sharing(options)
