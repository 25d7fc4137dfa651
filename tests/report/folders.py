"""Run folders of every kind, filled without a model."""

import numpy as np

from benchmarks.large_run import moe_groups
from polymoe.config import dump_yaml
from polymoe.evidence.changes import ExampleScores
from polymoe.evidence.evaluations import add_evaluation
from polymoe.evidence.history import Group, History
from polymoe.report.runs import read_runs
from polymoe.store.checkpoints import MONITOR_FILE, write_record
from polymoe.store.folder import RunFolder
from polymoe.store.versioned import write_versioned
from tests.monitor.synthetic import simulate

TASKS = ['<b>&"', "</script>", "数学", "code/python"]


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


def with_prefix():
    """The own tokens of two tasks are unrelated. Their prefix gives both the same gradient, twice as long."""
    random, history = np.random.default_rng(0), History(["a", "b"], [Group("l", "layer", 0)], has_prefix=True)
    means_2TD, examples_T2 = np.stack([np.eye(2, 16), 2 * np.eye(16)[[2, 2]]]), np.full((2, 2), 4)
    for step in range(1, 33):
        halves = (means_2TD[:, :, None] + random.normal(size=(2, 2, 2, 16)) / 200).reshape(8, 16)
        gram_2G2G = (halves @ halves.T).reshape(2, 4, 2, 4)
        history.evidence.add(step, gram_2G2G[None, 0, :, 0], examples_T2)
        history.prefix.add_gradients(step, gram_2G2G, examples_T2, 1.0)
        history.prefix.add_step(np.zeros(0, int), np.full(2, 54 * 8), np.full(2, 8))
        history.add_step(np.zeros((2, 2, 0), int))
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


def scored_folder(
    path,
    losses,
    *,
    correct=None,
    training=None,
    shares=None,
    examples=40,
    noise=0.02,
    digest="d",
    history=None,
    **config,
):
    """A finished run that was evaluated every 100 steps, where each task had these `losses` and so many `correct`.

    A task's training loss falls, unless `training` has its ends. One that is not in `shares` is watched. With
    `examples=None`, it is a run of a release that kept no scores of single examples.
    """
    folder, random = RunFolder(bare_folder(path, [])), np.random.default_rng(list(str(path.name).encode()))
    shares, last = shares or dict.fromkeys(losses, 1 / len(losses)), 100 * (len(next(iter(losses.values()))) - 1)
    size = examples or 40
    counts, difficulty = np.arange(size) % 7 + 3, np.sin(np.arange(size)) / 4
    for step in range(0, last + 1, 10):
        line, scores = {}, {}
        for task, share in shares.items() if step else ():
            ends = (training or {}).get(task, (3, 1))
            line |= {f"train/loss/{task}": np.interp(step, (0, last), ends), f"train/target_share/{task}": share}
        for task, values in losses.items() if step % 100 == 0 else ():
            spread = difficulty + random.normal(0, noise, size)
            sums = counts * (values[step // 100] + spread - np.average(spread, weights=counts))
            scores[task] = {"loss": ExampleScores(digest, sums, counts)}
            if task in (correct or {}):
                scores[task]["exact_match"] = ExampleScores(digest, np.arange(size) < correct[task][step // 100])
            line |= {f"eval/{name}/{task}": each.mean for name, each in scores[task].items()}
        folder.metrics.append(step, line)
        if scores and examples:
            add_evaluation(folder, step, scores, ())
    tasks = {t: {"eval": "e.jsonl", "weight": 1.0} | ({"train": "t.jsonl"} if t in shares else {}) for t in losses}
    defaults = {"tasks": tasks, "train": {"steps": last, "lr": 3e-4}, "eval": {"every": 100}, "monitor": {"every": 5}}
    folder.config.write_text(dump_yaml(defaults | config), encoding="utf-8")
    folder.note(steps=last)
    if history is None:
        folder.checkpoints.path(last).mkdir(parents=True)
    else:
        add_checkpoint(folder.checkpoints, last, history)
    best = 100 * int(np.nan_to_num(np.mean([losses[task][1:] for task in shares], axis=0), nan=np.inf).argmin() + 1)
    ends = {task: {"before": values[0], "after": values[-1]} for task, values in losses.items()}
    write_versioned(folder.summary, {"status": "finished", "step": last, "best_step": best, "tasks": ends})
    return path


def read(path):
    (run,) = read_runs([path])
    return run


def inspection_folder(path, history):
    losses = {f"inspect/loss/{task}": 1.0 + t for t, task in enumerate(history.tasks)}
    return bare_folder(path, ({"step": step, "routing/imbalance": 1.5, **losses} for step in range(1, 121)), history)
