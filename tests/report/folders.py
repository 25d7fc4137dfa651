"""Run folders of every kind, filled without a model."""

import json

import numpy as np

from polymoe.config import dump_yaml
from polymoe.evidence.history import Group, History
from polymoe.evidence.routing import WINDOWS
from polymoe.store.checkpoints import MONITOR_FILE, write_record
from polymoe.store.folder import RunFolder
from polymoe.store.versioned import write_versioned
from tests.monitor.synthetic import simulate

TASKS = ['<b>&"', "</script>", "数学", "code/python"]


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


def small_history(tasks=TASKS, sizes=(8, 8, 6), steps=120, measured=32, seed=0):
    """The first two tasks conflict in every other cell, the first and third agree and choose the same experts, and
    the fourth is nearly all noise."""
    random, groups = np.random.default_rng(seed), [*moe_groups(sizes), Group("<i>head</i>", "module")]
    means_CTD = np.zeros((sum(group.num_cells for group in groups), 4, 16))
    means_CTD[:, 0, 0], means_CTD[:, 1, 1], means_CTD[:, 3, 3] = 1, 1, 0.02
    means_CTD[1::2, 1, 0] = -random.uniform(0.3, 2, len(means_CTD[1::2]))
    means_CTD[:, 2, 0], means_CTD[:, 2, 2] = 1, 3
    history = simulate(means_CTD[:, : len(tasks)], groups, steps=measured, examples=8, noise=2, seed=seed, tasks=tasks)
    history.evidence.last_step_B *= steps // max(measured, 1)
    if sizes:
        shares_TE = np.hstack([random.dirichlet(np.ones(size), 4) for size in sizes])
        shares_TE[2], shares_TE[:, -1] = shares_TE[0], 0
        for _ in range(steps):
            history.windows.add(random.poisson(200 * shares_TE[: len(tasks), None].repeat(2, axis=1)))
    history.step = steps
    return history


def training_lines(tasks, steps):
    """The second task gets worse. Task t has t + 1 parts of the targets."""
    random, parts = np.random.default_rng(0), sum(range(len(tasks) + 1))
    for step in range(steps + 1):
        losses = {task: 2 + (0.5 if t == 1 else -1 / (t + 1)) * step / steps for t, task in enumerate(tasks)}
        line = {"step": step}
        if step % 40 == 0:
            line |= {"eval/loss": np.mean(list(losses.values()))} | {f"eval/loss/{t}": x for t, x in losses.items()}
        if step:
            line |= {"train/loss": np.mean(list(losses.values())), "routing/divergence": 0.1 * step / steps}
            line |= {"routing/imbalance": 1.5 + random.random() / 5, "routing/imbalance_max": 2 + random.random()}
            line |= {"routing/idle_experts": int(random.integers(3))}
            for t, task in enumerate(tasks):
                line[f"train/loss/{task}"] = losses[task] + random.normal() / 20
                line[f"train/target_share/{task}"] = (t + 1) / parts
                line[f"routing/entropy/{task}"] = 2 - t * step / steps / 10 + random.normal() / 100
                line[f"monitor/grad_norm/{task}"] = (t + 1) * random.uniform(1, 1.3) if step % 4 == 0 else None
        yield line


def bare_folder(path, lines, history=None):
    folder = RunFolder(path)
    with folder.claimed():
        for line in lines:
            folder.metrics.append(line["step"], line)
    if history:
        history.save(path / MONITOR_FILE)
    return path


def training_folder(path, history=None, tasks=TASKS, steps=120, lr=1e-4):
    tasks = history.tasks if history else tasks
    folder = RunFolder(bare_folder(path, training_lines(tasks, steps)))
    config = {"model": {"path": "tiny-moe"}, "tasks": {task: {"weight": 1} for task in tasks}, "output": str(path)}
    folder.config.write_text(dump_yaml(config | {"train": {"steps": steps, "lr": lr}}), encoding="utf-8")
    if history:
        add_checkpoint(folder.checkpoints, steps, history)
    write_summary(path, "finished", steps, {})
    return path


def add_checkpoint(checkpoints, step, history):
    with checkpoints.adding(step) as draft:
        draft.mkdir()
        history.save(draft / MONITOR_FILE)
        write_record(draft, step, None, {}, {}, {})


def write_summary(path, status, step, losses):
    tasks = {task: {"before": 2.0, "after": loss} for task, loss in losses.items()}
    write_versioned(RunFolder(path).summary, {"status": status, "step": step, "tasks": tasks})


def inspection_folder(path, history):
    losses = {f"inspect/loss/{task}": 1.0 + t for t, task in enumerate(history.tasks)}
    return bare_folder(path, ({"step": step, "routing/imbalance": 1.5, **losses} for step in range(1, 121)), history)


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
    bare_folder(path, [], history)

    # Formatting ten million numbers would take longer than the report. A prime number of lines leaves the means noisy.
    keys = ["train/loss", "routing/imbalance", "routing/imbalance_max", "routing/idle_experts"]
    for key in ("train/loss", "train/target_share", "routing/entropy"):
        keys += [f"{key}/{task}" for task in tasks]
    rare = [f"{key}/{task}" for key in ("eval/loss", "monitor/grad_norm") for task in tasks]
    pool = [json.dumps({key: 1 + random.random() for key in keys + rare * (i % 50 == 0)})[1:] for i in range(997)]
    with RunFolder(path).metrics.path.open("w") as file:
        file.writelines(f'{{"step": {step}, {pool[step % len(pool)]}\n' for step in range(steps + 1))
    return path
