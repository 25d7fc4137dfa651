"""Tasks whose population cosines are known, without a model."""

import numpy as np

from polymoe.evidence.history import Group, History


def unit_vectors(cosine, size):
    means = np.zeros((2, size))
    means[0, 0], means[1, :2] = 1, (cosine, np.sqrt(1 - cosine**2))
    return means


def simulate(means_CTD, groups, *, steps, examples, noise, seed, tasks=None):
    """Each example's gradient is its task's mean plus Gaussian noise whose expected norm is `noise`. The number of
    examples in each half varies from step to step."""
    random, (num_cells, num_tasks, size) = np.random.default_rng(seed), means_CTD.shape
    history = History(tasks or [f"task{task}" for task in range(num_tasks)], groups)
    for step in range(1, steps + 1):
        examples_T2 = random.poisson(examples / 2, (num_tasks, 2))
        counts = examples_T2[..., None]
        spread = random.normal(size=(num_cells, num_tasks, 2, size)) * noise * np.sqrt(counts / size)
        halves = (means_CTD[:, :, None] * counts + spread).reshape(num_cells, -1, size)
        history.evidence.add(step, halves @ halves.swapaxes(1, 2), examples_T2)
        history.step = step
    return history


def one_module(cosine, size=64, **budget):
    return simulate(unit_vectors(cosine, size)[None], [Group("m", "module")], **budget)
