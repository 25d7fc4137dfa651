"""Does bf16 learn as well as fp32? Runs the same LoRA training in both, and prints the eval losses.

python -m experiments.precision gsm8k/train.jsonl gsm8k/eval.jsonl
"""

import argparse
import gc
import tempfile
from pathlib import Path
from typing import Any

import polymoe
from polymoe.config import load_config


class Losses(polymoe.Callback):
    def __init__(self) -> None:
        self.train: list[float] = []
        self.eval: list[float] = []

    def on_step(self, run: Any, metrics: dict[str, float]) -> None:
        self.train += [metrics["train/loss"]] if "train/loss" in metrics else []
        self.eval += [metrics["eval/loss"]] if "eval/loss" in metrics else []


def main(train: Path, evaluation: Path, overrides: list[str]) -> None:
    config = {
        "model": {"path": "ibm-granite/granite-3.1-1b-a400m-instruct", "lora": {"rank": 8}},
        "tasks": {"task": {"train": train, "eval": evaluation, "prompt": "{question}", "response": "{answer}"}},
        "train": {"steps": 16, "tokens_per_step": 640, "lr": 1e-3},
        "eval": {"max_examples": 16},
    }
    runs = {"fp32": Losses(), "bf16": Losses()}
    for precision, losses in runs.items():
        with tempfile.TemporaryDirectory() as output:
            settings = load_config(config | {"output": output}, [*overrides, f"train.precision={precision}"])
            polymoe.train(settings, callbacks=[losses], quiet=True)
        gc.collect()  # a model refers to itself, and must go before the next one loads
    print("| Precision | Eval loss before | After | Change |\n|---|---|---|---|")
    for precision, losses in runs.items():
        before, after = losses.eval[0], losses.eval[-1]
        print(f"| {precision} | {before:.4f} | {after:.4f} | {after - before:+.4f} |")
    gap = max(abs(wide - narrow) for wide, narrow in zip(runs["fp32"].train, runs["bf16"].train, strict=True))
    print(f"\nThe training losses of a step differ by at most {gap:.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="records with a question and an answer")
    parser.add_argument("eval", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `polymoe train`")
    arguments = parser.parse_args()
    main(arguments.train, arguments.eval, arguments.overrides)
