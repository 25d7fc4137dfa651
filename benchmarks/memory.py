"""The memory estimate of `polymoe train` beside the measured peak, on a CPU under Linux.

The peak is the growth of resident memory from the moment of the estimate to the end of a short run that evaluates,
measures and saves. Give names of cases to run only those.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

import polymoe
from polymoe.config import dump_yaml, load_config
from polymoe.data.demo_corpus import write_demo_corpus
from polymoe.run.forecast.forecast import Forecast


def scratch(family, **sizes):
    common = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6, "num_key_value_heads": 6}
    return {"config": {"model_type": family, "vocab_size": 16_384} | common | sizes, "tokenizer": "./tokenizer"}


QWEN = scratch("qwen3_moe", num_experts=32, num_experts_per_tok=4, moe_intermediate_size=192)
MIXTRAL = scratch("mixtral", num_local_experts=4, num_experts_per_tok=2, intermediate_size=1024)
SMALL = {"hidden_size": 96, "num_hidden_layers": 2, "vocab_size": 1024, "num_local_experts": 4, "intermediate_size": 96}
SMALL_MIXTRAL, SMALL_GPT_OSS = scratch("mixtral", **SMALL), scratch("gpt_oss", **SMALL, head_dim=16)
GRANITE = {"path": "ibm-granite/granite-3.1-1b-a400m-instruct"}
LORA, LONG = "model.lora.rank=8", ("train.tokens_per_step=4096", "train.microbatch_tokens=4096", "train.steps=2")
DOCUMENT = "{train: document.txt, holdout: 0}"
MANY = [f"tasks.t{number}={DOCUMENT}" for number in range(196)]


def one_example(tokens):
    return f"tasks={{long: {DOCUMENT}}}", f"train.seq_len={tokens}", "train.steps=2"


CASES = {
    "qwen": (QWEN,),
    "qwen-lora": (QWEN, LORA),
    "mixtral": (MIXTRAL,),
    "mixtral-lora": (MIXTRAL, LORA),
    "mixtral-long": (MIXTRAL, *LONG),
    "mixtral-long-recompute": (MIXTRAL, *LONG, "train.recompute=true"),
    "granite-lora": (GRANITE, LORA, "train.tokens_per_step=1024", "train.steps=2"),
    "one-example": (MIXTRAL, *one_example(8192)),
    "one-example-eager": (SMALL_GPT_OSS, *one_example(4096)),
    "200-tasks": (SMALL_MIXTRAL, *MANY, "train.steps=32", "monitor.every=1", "checkpoint.every=0", "train.seq_len=16"),
}


def measure(model, *overrides):
    noted, make = [], Forecast.make

    def noting(*arguments):
        noted.extend([forecast := make(*arguments), psutil.Process().memory_info().rss])
        return forecast

    with tempfile.TemporaryDirectory() as name, mock.patch.object(Forecast, "make", noting):
        config = {
            "model": model,
            "tasks": write_demo_corpus(Path(name)),
            "train": {"steps": 3, "tokens_per_step": 2048, "seq_len": 256, "device": "cpu", "precision": "fp32"},
            "eval": {"max_examples": 2},
            "checkpoint": {"every": 1},
            "monitor": {"every": 2},
            "output": "run",
            "cache": "cache",
        }
        (Path(name) / "document.txt").write_text(" ".join(map(str, range(5000))))
        (path := Path(name) / "config.yaml").write_text(dump_yaml(config))
        polymoe.train(load_config(path, overrides), quiet=True)
    forecast, before = noted
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return forecast.demands[0].least, forecast.demands[0].size, peak


if __name__ == "__main__":
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")  # as `polymoe train` does by itself
    print("| Case | Lower bound, MiB | Estimate, MiB | Measured, MiB | Estimate / measured |\n|---|---|---|---|---|")
    for case in sys.argv[1:] or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes = process.submit(measure, *CASES[case]).result()
        cells = " | ".join(f"{size / 2**20:,.0f}" for size in sizes)
        print(f"| {case} | {cells} | {sizes[1] / sizes[2]:.2f} |", flush=True)
