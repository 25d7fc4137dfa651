"""Searches the demo's learning rate from a poor start, with and without pruning, and repeats the best trial."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from polymoe.config import load_config
from polymoe.run.demo import write_demo


def polymoe(*arguments):
    subprocess.run([sys.executable, "-m", "polymoe", *map(str, arguments)], check=True)


def last_line(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def search(config, output, settings):
    started = time.perf_counter()
    polymoe("tune", config, *settings, f"output={output}")
    ends = [last_line(trial) for trial in output.glob("search/trial-*")]
    best = load_config(output / "best.yaml")
    return {
        "steps": sum(end["step"] for end in ends),
        "seconds": round(time.perf_counter() - started),
        "loss at the start's rate": last_line(output / "search/trial-0")["eval/loss"],
        "best loss": last_line(output / f"search/trial-{best.output.name.removeprefix('best-')}")["eval/loss"],
        "best rate": best.train.lr,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", type=Path, help="Keeps the searches there, and resumes them.")
    options = parser.parse_args()
    settings = [
        f"train={{steps: {options.steps}, tokens_per_step: 512, seq_len: 128, lr: 2e-5}}",
        f"eval={{every: {max(options.steps // 10, 1)}, max_examples: 10}}",
        "monitor.every=0",
        f"tune={{trials: {options.trials}, space: {{train.lr: {{low: 1e-5, high: 1e-1, log: true}}}}}}",
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = (options.output or Path(name)).absolute()
        config = write_demo(folder)
        pruned = search(config, folder / "pruned", settings)
        polymoe("train", best := folder / "pruned/best.yaml")
        repeated = last_line(load_config(best).output)["eval/loss"]
        whole = search(config, folder / "whole", [*settings, "tune.prune=false"])
    print(f"With pruning: {pruned}\nWithout: {whole}")
    print(f"best.yaml gives {repeated}. Pruning took {pruned['steps'] / whole['steps']:.0%} of the steps.")


if __name__ == "__main__":
    main()
