"""Does the monitor predict what training on one task does to another? Prints the tables of experiments/README.md.

python -m experiments.transfer DATA
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import polymoe
from experiments.granite_tasks import GRANITE, TASKS, task_sections
from experiments.transfer_tables import changes_table, ranking_table, verdict_table
from polymoe.cli.streams import printing_to_stderr
from polymoe.config import Config, load_config
from polymoe.run.evaluate.commands import evaluate_config
from polymoe.run.inspect import inspect_to_json

# About 1,200 tokens of each task, if its examples' common prefix counts once.
EVAL_EXAMPLES = {
    "gsm8k": 8,
    "svamp": 16,
    "mbpp": 12,
    "banking77": 32,
    "tatoeba_en_zh": 32,
    "shakespeare": 32,
    "taskmaster4_coffee": 16,
    "mts_dialog": 8,
}
SETTINGS = {
    "model": {"path": GRANITE, "lora": {"rank": 8}},
    "train": {"steps": 8, "tokens_per_step": 1024, "lr": 1e-3, "precision": "bf16"},
    "eval": {"max_examples": 1},
    "monitor": {"every": 0},
}
RELATED, NO_CHAT = ("gsm8k", "svamp"), "shakespeare"


def eval_losses(data: Path, overrides: list[str], source: str | None = None, seed: int = 0) -> dict[str, float]:
    """Returns every task's loss on the starting model, or after training on `source` alone.

    They are scored apart from the run, which would score the starting model again each time.
    """
    tasks = task_sections(data)
    watched = {name: task | {"train": None, "max_examples": EVAL_EXAMPLES[name]} for name, task in tasks.items()}
    with tempfile.TemporaryDirectory() as output:

        def config(tasks: dict[str, Any], *more: str) -> Config:
            return load_config(SETTINGS | {"tasks": tasks, "output": output}, [*overrides, *more])

        if source is not None:
            polymoe.train(config({source: tasks[source]}, f"train.seed={seed}"), quiet=True)
            gc.collect()  # a model refers to itself, and must go before the next one loads
        scores = evaluate_config(config(watched, "eval.max_examples=null"), None if source is None else Path(output))
        gc.collect()
    return {name: score["loss"] for name, score in scores.items()}


def inspected(data: Path, overrides: list[str]) -> dict[str, Any] | None:
    """Returns what `polymoe inspect --json` prints for the starting model."""
    with tempfile.TemporaryDirectory() as output, printing_to_stderr():
        return inspect_to_json(load_config(SETTINGS | {"tasks": task_sections(data), "output": output}, overrides))


def stored(file: Path, measure: Callable[[], Any]) -> Any:
    """Measures only what no earlier call has."""
    if not file.exists():
        (draft := file.with_suffix(".draft")).write_text(json.dumps(measure()), encoding="utf-8")
        draft.replace(file)
        print(f"{file.stem}: done at {time.process_time():.0f} s of CPU time", file=sys.stderr)
    return json.loads(file.read_text(encoding="utf-8"))


def main(data: Path, seeds: int, output: Path, overrides: list[str]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    losses = partial(eval_losses, data, overrides)
    before = stored(output / "start.json", losses)
    after = [
        {source: stored(output / f"{source}-{seed}.json", partial(losses, source, seed)) for source in TASKS}
        for seed in range(seeds)
    ]
    print_tables(before, after, stored(output / "inspection.json", partial(inspected, data, overrides)))


def print_tables(before: dict[str, float], after: list[dict[str, dict[str, float]]], figures: dict[str, Any]) -> None:
    tasks = list(before)

    def matrix(pairs: dict[str, dict[str, Any]], dtype: type = float) -> Any:
        return np.array([[pairs[source].get(target) for target in tasks] for source in tasks], dtype)

    start = np.array(list(before.values()))
    gains = 1 - np.stack([matrix(losses) for losses in after]) / start
    predictors = {  # a task without signal has no cosine, which counts as 0
        "Own tokens": np.nan_to_num(matrix(figures["cosine"])),
        "With the prefix": np.nan_to_num(matrix(figures["cosine_with_prefix"])),
        "Routing": -matrix(figures["routing_divergence"]),
    }
    related = tasks.index(RELATED[0]), tasks.index(RELATED[1])
    verdicts = {"own tokens": figures["verdict"], "whole examples": figures["verdict_with_prefix"]}
    print(
        changes_table(tasks, start, gains),
        ranking_table(predictors, gains, related, tasks.index(NO_CHAT)),
        *(f"On {name}:\n\n{verdict_table(matrix(pairs, str), gains)}" for name, pairs in verdicts.items()),
        sep="\n\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"it has the folders {', '.join(TASKS)}, with train and eval files")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `polymoe train`")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--output", type=Path, default=Path("runs/transfer"), help="it resumes from here, so change it with overrides"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds: found {arguments.seeds}. The agreement between seeds needs at least 2.")
    main(arguments.data, arguments.seeds, arguments.output, arguments.overrides)
