"""Does an MoE have less gradient conflict than a dense block? Prints the tables of experiments/README.md.

python -m experiments.conflict
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from experiments.arms import Snapshot, active_parameters, at_same_loss, make_arms, total_parameters, train
from experiments.conflict_tables import tables
from experiments.intervals import seeds_and_output
from experiments.probe import Figures, probe
from experiments.problems import Problem, language_problem, world_problem


class Design(NamedTuple):
    make_problem: Callable[[int], Problem]
    steps: int
    per_task: int  # examples in a training batch
    probe_per_task: int  # and in a batch for de-biased cosines
    every: int  # steps between snapshots
    probed_steps: tuple[int, ...]


DESIGNS = {
    "World model": Design(world_problem, 1500, 50, 1000, every=15, probed_steps=(0, 150, 600, 1500)),
    "Language model": Design(language_problem, 800, 8, 80, every=20, probed_steps=(0, 80, 320, 800)),
}


def run_seed(design: Design, seed: int) -> dict[str, Any]:
    """Both arms train on the same batches, and are probed on the same batches."""
    problem = design.make_problem(seed)
    arms = make_arms(problem, seed)
    runs = {
        arm: train(model, problem, design.steps, design.per_task, design.every, seed) for arm, model in arms.items()
    }
    points = []
    for step in design.probed_steps:
        index = step // design.every

        def measure(snapshot: Snapshot, batch_seed: int = (seed + 1) * 1_000_003 + step) -> Figures:
            figures = probe(snapshot.model, problem, design.per_task, design.probe_per_task, batch_seed)
            return {"step": snapshot.step, "loss": snapshot.loss, **figures}

        same_step = {arm: measure(run[index]) for arm, run in runs.items()}
        matched = at_same_loss(runs, index).items()
        same_loss = {arm: same_step[arm] if chosen.step == step else measure(chosen) for arm, chosen in matched}
        points.append({"step": same_step, "loss": same_loss})
    blocks = {arm: model.layers[0] for arm, model in arms.items()}
    return {
        "parameters": {arm: [active_parameters(block), total_parameters(block)] for arm, block in blocks.items()},
        "points": points,
    }


def main(designs: dict[str, Design], seeds: int, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in designs}
    for name, design in designs.items():
        for seed in range(seeds):
            results[name].append(run_seed(design, seed))
            output.write_text(json.dumps(results), encoding="utf-8")
            print(f"{name}, seed {seed}: done at {time.process_time():.0f} s of CPU time", file=sys.stderr)
        print(f"### {name}", *tables(results[name]), sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the models are too small to gain from more
    main(DESIGNS, *seeds_and_output(__doc__, "runs/conflict.json"))
