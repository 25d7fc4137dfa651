"""Fills the folder of a large run with random data, for the report's benchmark and its tests."""

import json

import numpy as np

from polymoe.evidence.history import Group, History
from polymoe.evidence.routing import WINDOWS
from polymoe.store.checkpoints import MONITOR_FILE
from polymoe.store.folder import RunFolder


def moe_groups(sizes):
    """The model's layer 0 is dense."""
    groups = []
    for layer, size in enumerate(sizes):
        block = f"model.layers.{layer + 1}.mlp"
        groups += [
            Group(f"{block}.experts", "experts", layer, size),
            Group(block, "layer", layer),
            Group(f"{block}.gate", "router", layer),
            Group(f"{block}.shared_expert", "shared", layer),
            Group(block, "input", layer),
        ]
    return groups


def large_folder(path, layers=48, experts=128, num_tasks=26, steps=100_001):
    """Noise that does not compress: cosines all over their range, every verdict, and counts of every magnitude."""
    random = np.random.default_rng(0)
    tasks = [f"a-task-with-a-name-{task}" for task in range(num_tasks)]
    history = History(tasks, moe_groups([experts] * layers))
    evidence, history.step = history.evidence, steps
    evidence.num_steps, evidence.block_size = 3200, 100
    is_own_P = evidence.first_P == evidence.second_P
    cells = evidence.products_BCP.shape[1:]
    mean_CP = np.where(is_own_P, 1, random.uniform(-1, 1, cells)).astype(np.float32)
    noise_CP = np.where(is_own_P, 0.1, random.uniform(0.1, 6, cells)).astype(np.float32)
    for block in evidence.products_BCP:
        block[...] = mean_CP + noise_CP * (random.random(cells, np.float32) - 0.5) * 2
    evidence.weights_BP[:], evidence.steps_T[:], evidence.examples_T[:] = 1, 3200, 25_600
    evidence.last_step_B[:] = np.arange(1, 33) * (steps // 32)
    evidence.squares_CT[:], evidence.signal_CT[:] = random.random((2, *evidence.squares_CT.shape))
    evidence.noisy_CT[:] = 1

    starts = [0, *(steps - 1 - size * 9 // 10 for size in reversed(WINDOWS)), steps]
    shape = (len(starts), num_tasks, 1, layers * experts)
    counts = (
        random.poisson(random.lognormal(7, 1.5, shape).repeat(2, axis=2)) * (np.array(starts) > 0)[:, None, None, None]
    )
    history.windows.restore({"steps": np.array(starts), "totals": counts.cumsum(axis=0)})
    with RunFolder(path).claimed():
        history.save(path / MONITOR_FILE)

    # Formatting ten million numbers would take longer than the report. A prime number of lines leaves the means noisy.
    keys = ["train/loss", "routing/imbalance", "routing/imbalance_max", "routing/idle_experts"]
    for key in ("train/loss", "train/target_share", "routing/entropy"):
        keys += [f"{key}/{task}" for task in tasks]
    rare = [f"{key}/{task}" for key in ("eval/loss", "monitor/grad_norm") for task in tasks]
    pool = [json.dumps({key: 1 + random.random() for key in keys + rare * (i % 50 == 0)})[1:] for i in range(997)]
    with RunFolder(path).metrics.path.open("w") as file:
        file.writelines(f'{{"step": {step}, {pool[step % len(pool)]}\n' for step in range(steps + 1))
    return path
