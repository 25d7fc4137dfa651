"""Do stages or experts save interactions in examples/multitask_rl.py? Prints the tables of experiments/README.md.

python -m experiments.stages
"""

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
from experiments.intervals import difference, markdown, mean_interval, seeds_and_output
from experiments.probe import Figures, probe
from experiments.problems import Problem

# One expert that takes every token is a dense block, here with the MoE's active parameters.
DENSE = {"num_experts": 1, "top_k": 1, "expert_size": 98, "shared_expert_size": None}
PROBED_ROUNDS = (1, 3, 6)
PROBED_EXAMPLES = 4096  # of each task

Run = dict[str, Any]
Results = dict[str, list[Run]]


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
KINDS = ("stages", "no stages")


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


def arms_table(results: Results) -> str:
    def row(name: str, runs: list[Run]) -> list[str]:
        solved = np.array([run["solved"] for run in runs])
        kept = np.array([run["final"] for run in runs]) >= [task.threshold for task in rl.TASKS]
        thousands, steps = mean_interval(_interactions(runs) / 1000), mean_interval(run["steps"] for run in runs)
        return [
            name,
            f"{thousands:.0f}",
            f"{steps:.0f}",
            *(f"{tasks.sum()} of {tasks.size}" for tasks in (solved, kept)),
        ]

    header = ["Arm", "Interactions, thousands", "Steps", "Solved", "Still solved at the end"]
    return markdown(header, [row(*item) for item in results.items()])


def ratios_table(results: Results) -> str:
    def row(first: str, second: str) -> list[str]:
        """Each seed gives a ratio, and those are averaged by their logarithms."""
        mean, half = mean_interval(np.log(_interactions(results[first]) / _interactions(results[second])))
        return [first, second, f"{math.exp(mean):.2f}", f"{math.exp(mean - half):.2f} to {math.exp(mean + half):.2f}"]

    pairs = [(f"{block}, stages", f"{block}, no stages") for block in ("MoE", "Dense")]
    pairs += [(f"MoE, {kind}", f"Dense, {kind}") for kind in KINDS]
    return markdown(["Interactions of", "Over those of", "Ratio", "95% interval"], [row(*pair) for pair in pairs])


def _interactions(runs: list[Run]) -> np.ndarray:
    return np.array([sum(run["interactions"]) for run in runs])


def probes_table(results: Results) -> str:
    def row(label: str, step: str, kind: str) -> list[str]:
        def values(block: str, key: str) -> np.ndarray:
            probes = [run["probes"] for run in results[f"{block}, {kind}"]]
            return np.array([by_step.get(step, by_step["Last"])[key] for by_step in probes])  # a run may have ended

        cells = [label]
        for key in ("block/mean", "block/max"):
            dense, moe = values("Dense", key), values("MoE", key)
            cells += [f"{dense.mean():+.3f}", f"{moe.mean():+.3f}", difference(moe - dense)]
        return cells + [f"{mean_interval(values('MoE', f'routing/{key}')):.2f}" for key in ("divergence", "overlap")]

    *early, late = (str(number * rl.ROUND) for number in PROBED_ROUNDS)
    rows = [row(step, step, "stages") for step in early]  # no stage has begun by then
    rows += [row(f"{step}, {kind}", step, kind) for step in (late, "Last") for kind in KINDS]
    return markdown(
        ["Step", "Mean conflict, dense", "MoE", "Δ", "Max, dense", "MoE", "Δ", "Divergence", "Overlap"], rows
    )


def main(seeds: int, rounds: int, output: Path, mapper: Any = map) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    jobs, results = [(name, seed) for seed in range(seeds) for name in ARMS], {name: list[Run]() for name in ARMS}
    for (name, _), run in zip(jobs, mapper(partial(run_arm, rounds), *zip(*jobs, strict=True)), strict=True):
        results[name].append(run)
        output.write_text(json.dumps(results), encoding="utf-8")
    print(arms_table(results), ratios_table(results), probes_table(results), sep="\n\n")


if __name__ == "__main__":
    seeds, output = seeds_and_output(__doc__, "runs/stages.json")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        main(seeds, rl.MOST_ROUNDS, output, processes.map)
