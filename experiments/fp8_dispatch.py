"""Does sending tokens in FP8 change what a run learns? Fine-tunes Granite on two expert ranks, with and without it.

python -m experiments.fp8_dispatch DATA
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from experiments.granite_tasks import GRANITE, task_sections
from polymoe.config import dump_yaml

TASKS = ("gsm8k", "mbpp", "banking77", "tatoeba_en_zh")
# One process differs from two ranks only by rounding, which shows how small a difference means nothing.
ARMS = {
    "bf16": ["parallel.experts=2", "--nproc", "2"],
    "FP8": ["parallel.experts=2", "parallel.fp8_dispatch=true", "--nproc", "2"],
    "one process": [],
}


def write_config(data: Path, output: Path) -> Path:
    sections = task_sections(data)
    config = {
        "model": {"path": GRANITE, "lora": {"rank": 8}},
        "tasks": {name: sections[name] for name in TASKS},
        "train": {"steps": 30, "tokens_per_step": 1024, "lr": 1e-3, "precision": "bf16"},
        "eval": {"every": 0, "max_examples": 48},
        "monitor": {"every": 0},
    }
    output.mkdir(parents=True, exist_ok=True)
    (output / "config.yaml").write_text(dump_yaml(config))
    return output / "config.yaml"


def train(config: Path, arm: str, seed: int) -> dict[str, float]:
    """Returns the mean over the tasks of the eval loss, before and after. A finished run is only read."""
    folder = config.parent.resolve() / f"{arm.replace(' ', '-')}-{seed}"
    command = [sys.executable, "-m", "polymoe", "train", config, f"train.seed={seed}", f"output={folder}", *ARMS[arm]]
    subprocess.run(command, stdout=sys.stderr, check=True)
    tasks = json.loads((folder / "summary.json").read_text())["tasks"]
    return {key: fmean(task[key] for task in tasks.values()) for key in ("before", "after")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the tasks")
    parser.add_argument("--output", type=Path, default=Path("runs/fp8-dispatch"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    config = write_config(arguments.data, arguments.output)
    print("| Seed | Before | After, in bf16 | FP8 minus that | One process minus that |\n|---|---|---|---|---|")
    for seed in range(arguments.seeds):
        plain, *others = (train(config, arm, seed) for arm in ARMS)
        changes = " | ".join(f"{other['after'] - plain['after']:+.4f}" for other in others)
        print(f"| {seed} | {plain['before']:.4f} | {plain['after']:.4f} | {changes} |", flush=True)


if __name__ == "__main__":
    main()
