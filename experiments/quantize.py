"""What do packed experts cost in quality? Runs the same LoRA training on the wide model and with `model.quantize`.

python -m experiments.quantize DATA
"""

import argparse
import gc
import tempfile
from pathlib import Path
from typing import Any

import polymoe
from polymoe.config import load_config

INTENT = "What is the intent of this message to a bank?\n{text}"
TASKS = {
    "gsm8k": ("jsonl", "{question}", "{answer}"),
    "mbpp": ("jsonl", "{text}", "{code}"),
    "banking77": ("csv", INTENT, "{category}"),
}


class EvalLosses(polymoe.Callback):
    def __init__(self) -> None:
        self.seen: list[list[float]] = []

    def on_step(self, run: Any, metrics: dict[str, float]) -> None:
        if "eval/loss" in metrics:
            self.seen.append([metrics[f"eval/loss/{task}"] for task in TASKS])


def main(data: Path, overrides: list[str]) -> None:
    tasks = {
        name: {side: data / name / f"{side}.{suffix}" for side in ("train", "eval")}
        | {"prompt": prompt, "response": response}
        for name, (suffix, prompt, response) in TASKS.items()
    }
    config = {
        "model": {"path": "ibm-granite/granite-3.1-1b-a400m-instruct", "lora": {"rank": 8}},
        "tasks": tasks,
        "train": {"steps": 24, "tokens_per_step": 2048, "lr": 1e-3, "precision": "bf16"},
        "eval": {"every": 24, "max_examples": 64},
    }
    print("| Experts |", " | ".join(TASKS), "|\n" + "|---" * (1 + len(TASKS)) + "|")
    for quantize in (None, "fp8", "int4"):
        with tempfile.TemporaryDirectory() as output:
            settings = load_config(config | {"output": output}, [*overrides, f"model.quantize={quantize or 'null'}"])
            polymoe.train(settings, callbacks=[losses := EvalLosses()], quiet=True)
        gc.collect()  # a model refers to itself, and must go before the next one loads
        cells = (f"{before:.4f} → {after:.4f}" for before, after in zip(losses.seen[0], losses.seen[-1], strict=True))
        print(f"| {quantize or 'wide'} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"it has the folders {', '.join(TASKS)}, with train and eval files")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `polymoe train`")
    arguments = parser.parse_args()
    main(arguments.data, arguments.overrides)
