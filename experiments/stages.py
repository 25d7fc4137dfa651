"""Do stages or experts save interactions in examples/multitask_rl.py? Prints the tables of experiments/README.md.

python -m experiments.stages
"""

import argparse
import json
import math
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from examples import multitask_rl as rl
from experiments.intervals import difference, markdown, mean_interval
from experiments.probe import Figures, probe
from experiments.problems import Problem

# One expert that takes every token is a dense block, here with the MoE's active parameters.
DENSE = {"num_experts": 1, "top_k": 1, "expert_size": 98, "shared_expert_size": None}
PROBED_ROUNDS = (1, 3, 6)
PROBED_EXAMPLES = 4096  # of each task

Run = dict[str, Any]


class Arm(NamedTuple):
    is_dense: bool = False
    has_stages: bool = True
    recalls: bool = True


ARMS = {
    "MoE, stages": Arm(),
    "MoE, no stages": Arm(has_stages=False),
    "Dense, stages": Arm(is_dense=True),
    "Dense, no stages": Arm(is_dense=True, has_stages=False),
    "MoE, stages, no recall": Arm(recalls=False),
}
EXAMPLE = next(iter(ARMS))


def probe_replays(learner: rl.Learner, actors: list[rl.Actor], seed: int) -> Figures:
    """Compares all tasks, solved or not, on the merged weights, so that all arms and steps are measured alike."""
    examples = [actor.sample(learner.planner, PROBED_EXAMPLES) for actor in deepcopy(actors)]  # with their generators
    pool = rl.Examples(*map(torch.cat, zip(*examples, strict=True)))

    def loss(model: nn.Module, rows: Tensor, task_ids: Tensor) -> Tensor:
        return rl.example_losses(model, rl.Examples(*(column[rows] for column in pool))).mean()

    rows = list(torch.arange(len(pool.states)).split(PROBED_EXAMPLES))
    problem = Problem(rl.NAMES, rows, [], rl.WorldModel, loss)
    return probe(deepcopy(learner.stages).merge(), problem, rl.BATCH, PROBED_EXAMPLES // 4, seed)


def run_arm(rounds: int, name: str, seed: int) -> Run:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    arm = ARMS[name]
    limits = {} if arm.has_stages else {"min_steps": rounds * rl.ROUND + 1}
    learner = rl.Learner(rl.WorldModel(**(DENSE if arm.is_dense else {})), seed, **limits)
    actors, probes = [rl.Actor(task, seed) for task in rl.TASKS], {}
    for number in range(1, rounds + 1):
        rl.run_round(learner, actors, arm.recalls)
        if number in PROBED_ROUNDS:
            probes[str(number * rl.ROUND)] = probe_replays(learner, actors, seed)
        if not learner.stages.unsolved:
            break
    return {
        "interactions": [actor.interactions for actor in actors],
        "solved": [name not in learner.stages.unsolved for name in rl.NAMES],
        "final": [actor.test(learner.planner, rl.EPISODES) for actor in actors],
        "steps": number * rl.ROUND,
        "stage": learner.stages.stage,
        "probes": probes | {"Last": probe_replays(learner, actors, seed)},
    }


def interactions_table(results: dict[str, list[Run]]) -> str:
    thresholds, rows = [task.threshold for task in rl.TASKS], []
    totals = {name: np.array([sum(run["interactions"]) for run in runs]) for name, runs in results.items()}
    for name, runs in results.items():
        # Ratios are averaged by their logarithms.
        mean, half_width = mean_interval(np.log(totals[name] / totals[EXAMPLE]))
        ratio = f"{math.exp(mean):.2f} ({math.exp(mean - half_width):.2f} to {math.exp(mean + half_width):.2f})"
        solved, kept = np.array([run["solved"] for run in runs]), np.array([run["final"] for run in runs]) >= thresholds
        cells = [f"{mean_interval(totals[name] / 1000):.0f}", "" if name == EXAMPLE else ratio]
        rows.append([name, *cells, f"{solved.sum()} of {solved.size}", f"{kept.sum()} of {kept.size}"])
    return markdown(["Arm", "Interactions, thousands", "Over the first row's", "Solved", "Solved at the end"], rows)


def probes_table(results: dict[str, list[Run]], kind: str) -> str:
    """`kind` is "stages" or "no stages". A run that has ended stays at its last figures."""

    def row(step: str) -> list[str]:
        def values(block: str, key: str) -> np.ndarray:
            return np.array(
                [run["probes"].get(step, run["probes"]["Last"])[key] for run in results[f"{block}, {kind}"]]
            )

        cells = [step]
        for key in ("block/mean", "block/max"):
            dense, moe = values("Dense", key), values("MoE", key)
            cells += [f"{dense.mean():+.3f}", f"{moe.mean():+.3f}", difference(moe - dense)]
        return cells + [f"{mean_interval(values('MoE', f'routing/{key}')):.2f}" for key in ("divergence", "overlap")]

    header = [f"Step, {kind}", "Mean conflict, dense", "MoE", "Δ", "Max, dense", "MoE", "Δ", "Divergence", "Overlap"]
    return markdown(header, [*map(row, [*(str(number * rl.ROUND) for number in PROBED_ROUNDS), "Last"])])


def main(seeds: int, rounds: int, output: Path, mapper: Any = map) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    jobs, results = [(name, seed) for seed in range(seeds) for name in ARMS], {name: list[Run]() for name in ARMS}
    for (name, _), run in zip(jobs, mapper(partial(run_arm, rounds), *zip(*jobs, strict=True)), strict=True):
        results[name].append(run)
        output.write_text(json.dumps(results), encoding="utf-8")
    print(interactions_table(results), *(probes_table(results, kind) for kind in ("stages", "no stages")), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/stages.json"), help="for every seed's figures")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds: found {arguments.seeds}. An interval needs at least 2.")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        main(arguments.seeds, rl.MOST_ROUNDS, arguments.output, processes.map)
