"""At equal compute, does any balancer beat the plain sum with searched weights?

A small MoE language model learns the demo's four tasks from scratch, through `polymoe.train`. The learning rate and
the sum's weights are searched on a validation split, with a seed of their own. Every arm is then trained with the same
new seeds, and scored on a test split. It prints the tables of experiments/README.md.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

import polymoe
from experiments.intervals import mean_interval
from polymoe.config import load_config
from polymoe.data.demo_corpus import write_demo_corpus
from polymoe.run.demo import MODEL

RATES = (1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2)
SEARCH_SEED = 1000
WEIGHT_RANGE = 4  # each task's weight is log-uniform, from its inverse up to this
BALANCERS = {
    "`pcgrad`": ["balance.method=pcgrad"],
    "`pcgrad`, per expert": ["balance.method=pcgrad", "balance.per_expert=true"],
    "`mgda`": ["balance.method=mgda"],
    "`cagrad`": ["balance.method=cagrad"],
    "`upgrad`": ["balance.method=upgrad"],
    "`imtl`": ["balance.method=imtl"],
    "`score`": ["balance.method=score"],
    "Adaptive sampling": ["balance.sampling.every=10"],
}
FOR_MEAN, FOR_WORST = "Sum, weights searched for the mean", "Sum, weights searched for the worst"
# On a model this small, a step with a Gram matrix takes about twice the time of a plain one.
LONGER = ", twice the steps"


class Run(NamedTuple):
    losses: dict[str, float]
    seconds: float  # of the processor, which other jobs on the machine change little

    @property
    def mean(self) -> float:
        return fmean(self.losses.values())

    @property
    def worst(self) -> float:
        return max(self.losses.values())


def write_project(folder: Path, steps: int) -> dict[str, Any]:
    tasks = write_demo_corpus(folder)
    for name in tasks:
        lines = (folder / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
        splits = {"train": [line for n, line in enumerate(lines) if n % 10 > 1]}
        for split, part in (splits | {"validation": lines[0::10], "test": lines[1::10]}).items():
            (folder / f"{name}.{split}.jsonl").write_bytes(b"".join(part))
    return {
        "model": {"config": MODEL | {"hidden_size": 64, "intermediate_size": 64}, "tokenizer": folder / "tokenizer"},
        "tasks": {name: task | {"train": folder / f"{name}.train.jsonl"} for name, task in tasks.items()},
        "train": {"steps": steps, "tokens_per_step": 1024, "microbatch_tokens": 1536, "seq_len": 64, "device": "cpu"},
        "eval": {"every": 0},
        "checkpoint": {"every": 0},
        "monitor": {"every": 0},
        "cache": folder / "cache",
    }


def train(job: tuple[dict[str, Any], str, list[str]]) -> Run:
    base, split, settings = job
    torch.set_num_threads(1)
    folder = base["cache"].parent
    tasks = {name: task | {"eval": folder / f"{name}.{split}.jsonl"} for name, task in base["tasks"].items()}
    with tempfile.TemporaryDirectory() as output:
        config = load_config(base | {"tasks": tasks, "output": output}, settings)
        started = time.process_time()
        summary = polymoe.train(config, quiet=True)
    return Run({name: task["after"] for name, task in summary["tasks"].items()}, time.process_time() - started)


def as_settings(weights: dict[str, float]) -> list[str]:
    return [f"tasks.{name}.weight={weight}" for name, weight in weights.items() if weight != 1]


def print_table(arms: dict[str, list[Run]]) -> None:
    def by_seed(arm: str, measure: str) -> np.ndarray:
        return np.array([getattr(run, measure) for run in arms[arm]])

    print("| Arm | Time | Mean loss | Δ | Δ longer | Worst loss | Δ | Δ longer |\n|---|---|---|---|---|---|---|---|")
    for name in arms:
        cells = [name, f"{np.median(by_seed(name, 'seconds') / by_seed(FOR_MEAN, 'seconds')):.1f}"]
        for measure, searched in (("mean", FOR_MEAN), ("worst", FOR_WORST)):
            cells.append(f"{mean_interval(own := by_seed(name, measure)):.3f}")
            for rival in (searched, searched + LONGER):
                cells.append("" if name == rival else f"{mean_interval(own - by_seed(rival, measure)):+.3f}")
        print(f"| {' | '.join(cells)} |")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=16, help="of the search for the sum's weights")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args(argv)
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool,
    ):
        base = write_project(Path(name), arguments.steps)

        def validate(candidates: list[list[str]]) -> list[Run]:
            return list(pool.map(train, [(base, "validation", [*c, f"train.seed={SEARCH_SEED}"]) for c in candidates]))

        def test(arms: dict[str, list[str]]) -> dict[str, list[Run]]:
            seeds = [f"train.seed={seed}" for seed in range(arguments.seeds)]
            distinct = list(dict.fromkeys(map(tuple, arms.values())))  # a search may end at equal weights
            runs = list(pool.map(train, [(base, "test", [*own, seed]) for seed in seeds for own in distinct]))
            return {arm: runs[distinct.index(tuple(own)) :: len(distinct)] for arm, own in arms.items()}

        by_rate = validate([[f"train.lr={rate}"] for rate in RATES])
        base["train"]["lr"] = RATES[int(np.argmin([run.mean for run in by_rate]))]
        powers = np.random.default_rng(SEARCH_SEED).uniform(-1, 1, (arguments.trials, len(base["tasks"])))
        powers[0] = 0
        trials = [dict(zip(base["tasks"], row, strict=True)) for row in (WEIGHT_RANGE**powers).round(2).tolist()]
        searched = validate([as_settings(weights) for weights in trials])
        for_mean, for_worst = (
            trials[int(np.argmin(v))] for v in zip(*((r.mean, r.worst) for r in searched), strict=True)
        )
        print(f"Learning rate {base['train']['lr']}. Weights for the mean {for_mean}, for the worst {for_worst}.\n")

        sums = {FOR_MEAN: as_settings(for_mean), FOR_WORST: as_settings(for_worst)}
        longer = {arm + LONGER: [*own, f"train.steps={2 * arguments.steps}"] for arm, own in sums.items()}
        arms = test({"Sum, equal weights": []} | sums | BALANCERS | longer)
    print_table(arms)
    print(f"\n| Arm | {' | '.join(base['tasks'])} |\n|---|{'---|' * len(base['tasks'])}")
    for arm, runs in arms.items():
        print(f"| {arm} | {' | '.join(f'{fmean(run.losses[task] for run in runs):.2f}' for task in base['tasks'])} |")


if __name__ == "__main__":
    main()
